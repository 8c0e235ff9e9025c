"""`anytune.train`: claims the run folder, starts any other ranks, and takes each to the `Trainer`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from anytune.data.classes import note_classes
from anytune.distributed.environment import Launch
from anytune.distributed.launch import Program, run_launched, run_local
from anytune.distributed.world import ConnectedWorld, World
from anytune.errors import InputError, TrainingError
from anytune.hardware.allocator import tuned_allocator
from anytune.hardware.device import Device, forked_random_state
from anytune.hardware.memory import FreeMemory, explaining_lack_of_memory, memory_released
from anytune.hardware.precision import planned_arithmetic
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify
from anytune.planner.brief import print_plan
from anytune.planner.schedule import advise_on_lr
from anytune.recipe.files import require_to_start
from anytune.recipe.schema import Recipe
from anytune.runs.claim import EarlierRun, claim_folder, writable_out
from anytune.runs.result import OnStep, Run
from anytune.training.identity import ChangedError, Identity, upgrade_finished_run
from anytune.training.job import Inputs, Job, plan_job, read_inputs
from anytune.training.loggers import check_loggers
from anytune.training.prepare import prepare
from anytune.training.ranks import agree_on_hardware, prepare_worker, share_recipe
from anytune.training.recorder import Recorder
from anytune.training.reporting import finish_report, say_verdict
from anytune.training.trainer import Trainer


def train(recipe: Recipe, on_step: OnStep | None = None) -> Run:
    """Train in this process, with the further processes that the recipe asks for."""
    return _as_run(_claim_and_run(recipe, None, on_step))


def train_launched(launch: Launch, job: str, read_recipe: Callable[[], Recipe], on_step: OnStep | None = None) -> Run:
    """Train in one of the processes that torchrun or Slurm has started. Only rank 0 reads the recipe."""

    def program(world: ConnectedWorld) -> dict[str, Any] | None:
        if not world.is_rank_0:
            return _run_worker(world)
        recipe = read_recipe()
        if recipe.processes not in (1, world.size):
            notify(f"processes is {recipe.processes}, but {launch.launcher} has started {world.size}, and those train.")
        return _claim_and_run(recipe.model_copy(update={"processes": world.size}), world, on_step)

    return _as_run(run_launched(launch, job, program))


@memory_released()
def _claim_and_run(recipe: Recipe, launched: World | None, on_step: OnStep | None) -> dict[str, Any]:
    """Rank 0's part. Returns the fields of the `Run` as JSON."""
    require_to_start(recipe, "data", "out")
    out = writable_out(recipe)
    with claim_folder(recipe) as earlier, _training_mode():
        if earlier is not None and earlier.is_finished:
            summary = _summary_if_unchanged(recipe, out, earlier)
        else:
            check_loggers(recipe)

            def read() -> Program:
                return functools.partial(_run_rank_0, read_inputs(recipe, earlier), on_step)

            if launched is None and recipe.processes > 1:
                summary = run_local(recipe.processes, read, _run_worker)
            else:
                summary = _run_rank_0(read_inputs(recipe, earlier), on_step, launched or World())
    return {
        "path": str(out),
        "metrics": summary.get("metrics", {}),
        **{key: summary.get(key) for key in ("steps", "loss", "eval_loss", "reward", "eval_reward")},
    }


def _run_rank_0(inputs: Inputs, on_step: OnStep | None, world: World) -> dict[str, Any]:
    job = plan_job(inputs, world)
    job.audit.print_in_short()
    note_classes(job.splits.classes, job.recipe.classify and job.recipe.objective == "sft")
    advise_on_lr(job.recipe, job.source)
    with _using(job.device, job.recipe, job.planner.free_memory), _explained_failures(job):
        prepared = prepare(job, world)
        steps_left = prepared.schedule.steps - (job.checkpoint.step if job.checkpoint else 0)
        print_plan(prepared.plan, prepared.stepper.workspace, steps_left)
        recorder = Recorder(job, prepared, on_step)
        trainer = Trainer(prepared.stepper, prepared.objective, prepared.schedule, job.recipe.keep_best)
        trainer.run(recorder, job.checkpoint)
        # All that matters is saved, so a signal need not wait for the samples.
        recorder.add_samples()
    say_verdict(job.out)
    return recorder.folder.record["summary"]


@memory_released()
def _run_worker(world: ConnectedWorld) -> None:
    recipe = share_recipe(world)
    with _training_mode():
        device, precision, free_memory = agree_on_hardware(world, recipe)
        with _using(device, recipe, free_memory):
            stepper, objective, schedule = prepare_worker(world, recipe, device, precision, free_memory)
            Trainer(stepper, objective, schedule, recipe.keep_best).run()


def _as_run(fields: dict[str, Any]) -> Run:
    return Run(Path(fields.pop("path")), **fields)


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
        upgrade_finished_run(out, finished)
    with suppress(OSError):
        finish_report(out)
    return finished.record["summary"]


@contextmanager
def _training_mode() -> Iterator[None]:
    """The caller may have turned gradients off."""
    with quiet_transformers(), torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _using(device: Device, recipe: Recipe, free_memory: FreeMemory) -> Iterator[None]:
    """Set the process-wide state that training depends on, and restore the caller's afterwards."""
    with (
        planned_arithmetic(device, recipe.tf32),
        forked_random_state(device),
        tuned_allocator(device, free_memory),
    ):
        yield


@contextmanager
def _explained_failures(job: Job) -> Iterator[None]:
    sizing, advice = job.planner.sizing, "a shorter --max-length"
    if sizing.storage.quantize in ("none", "int8"):
        advice += " or --method lora" if job.recipe.method == "full" else " or --quantize nf4"
    if sizing.parallelism.is_sharded:
        advice = f"a lower --memory-limit, more processes, or {advice}"
    try:
        with explaining_lack_of_memory(job.device, advice):
            yield
    except OSError as error:
        raise TrainingError(f"The run in '{job.out}' stopped: {error}. Once that is mended, pass --resume.") from error
