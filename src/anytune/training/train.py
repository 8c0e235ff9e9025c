"""A whole training job, as `anytune.train` runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from anytune.distributed.environment import Launch
from anytune.errors import AnytuneError, InputError, TrainingError
from anytune.hardware.device import forked_random_state
from anytune.hardware.memory import explaining_lack_of_memory, kept_within, memory_released
from anytune.hardware.precision import planned_arithmetic
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify
from anytune.planner.schedule import advise_on_lr
from anytune.planner.summary import print_plan
from anytune.recipe.files import require_to_start
from anytune.recipe.schema import Recipe
from anytune.runs.claim import EarlierRun, claim_folder, writable_out
from anytune.runs.record import REPORT_FILE, Run
from anytune.training import identity
from anytune.training.identity import ChangedError, Identity
from anytune.training.job import Job, plan_for, prepare, read_inputs
from anytune.training.loggers import check_loggers
from anytune.training.processes.follower import follow
from anytune.training.processes.meeting import join
from anytune.training.processes.team import Team, team_of
from anytune.training.running import Running


@memory_released()
def train(recipe: Recipe, team: Team | None = None) -> Run:
    """Without a `team`, it starts the processes that the recipe asks for."""
    require_to_start(recipe, "data", "out")
    out = writable_out(recipe)
    with claim_folder(recipe) as earlier, quiet_transformers(), torch.inference_mode(False), torch.enable_grad():
        if earlier is not None and earlier.is_finished:
            summary = _summary_if_unchanged(recipe, out, earlier)
        else:
            check_loggers(recipe)
            with team_of(recipe.processes) if team is None and recipe.processes > 1 else nullcontext(team) as own:
                summary = _run(plan_for(read_inputs(recipe, earlier), own))
    return Run(out, summary["steps"], summary["loss"], summary["eval_loss"])


def train_launched(launch: Launch, job: str, read_recipe: Callable[[], Recipe]) -> Run:
    """In each process that torchrun or Slurm has started. Only the first reads the recipe."""
    if launch.rank:
        return follow(*join(launch, job))
    with team_of(launch.size, launch, job) as team:
        recipe = read_recipe()
        if recipe.processes not in (1, launch.size):
            notify(
                f"processes is {recipe.processes}, but {launch.launcher} has started {launch.size}, and those train."
            )
        team.result = train(recipe.model_copy(update={"processes": launch.size}), team)
    return team.result


def _summary_if_unchanged(recipe: Recipe, out: Path, finished: EarlierRun) -> dict[str, Any]:
    try:
        read_inputs(recipe, finished)
    except InputError as error:
        # A cluster clears its scratch space, and the job may come round again after that.
        if isinstance(error, ChangedError) or not Identity.of_run(out, finished.record).was_given(recipe):
            raise
        notify(f"the run's inputs could not be compared: {error}")
    notify(f"the run in '{out}' has already finished.")
    # The folder may be read-only, and its result is whole.
    with suppress(OSError, InputError):
        identity.upgrade_finished_run(out, finished)
    if not (out / REPORT_FILE).exists():
        _report(out)
    return finished.record["summary"]


def _run(job: Job) -> dict[str, Any]:
    job.audit.print_in_short()
    advise_on_lr(job.recipe)
    with (
        planned_arithmetic(job.device, job.recipe.tf32),
        forked_random_state(job.device),
        _explained_failures(job),
        kept_within(job.device, job.sizing.free_memory),
    ):
        prepared = prepare(job)
        print_plan(prepared.plan)
        running = Running(job, prepared)
        with running.stop:
            try:
                running.run()
            finally:
                _report(job.out)
        # All that matters is saved, so a signal need not wait for these.
        if running.add_samples():
            _report(job.out)
    return running.folder.record["summary"]


def _report(out: Path) -> None:
    # Start-up need not wait for this import.
    from anytune.runs.report.page import write_report

    try:
        write_report([out], out / REPORT_FILE)
    except (OSError, AnytuneError) as error:
        notify(f"{REPORT_FILE} could not be written: {error}. 'anytune report' tries again.")


@contextmanager
def _explained_failures(job: Job) -> Iterator[None]:
    smaller = " or --method lora" if job.recipe.method == "full" else " or --quantize nf4"
    advice = "a shorter --max-length" + smaller * (job.sizing.storage.quantize in ("none", "int8"))
    if job.sizing.parallelism.is_sharded:
        advice = f"a lower --memory-limit, more processes, or {advice}"
    try:
        with explaining_lack_of_memory(job.device, advice):
            yield
    except OSError as error:
        raise TrainingError(f"The run in '{job.out}' stopped: {error}. Once that is mended, pass --resume.") from error
