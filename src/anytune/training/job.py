"""A whole training job: check everything, load, plan, train, save."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anytune.errors import InputError, TrainingError
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device, own_random_state
from anytune.hardware.memory import explaining_lack_of_memory, kept_within, peak_bytes
from anytune.hardware.precision import Precision, check_tf32, choose_precision, planned_arithmetic
from anytune.hardware.selection import choose_device
from anytune.models.loading import load_model
from anytune.models.lora import Lora, attach, new_lora
from anytune.models.network import prepare_network
from anytune.models.quiet import quiet_transformers
from anytune.models.source import ModelSource, find_model
from anytune.notices import count, notify, say
from anytune.recipe.files import require
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import (
    StoredAdapter,
    write_adapter,
)
from anytune.runs.folder import RunFolder, check_usable
from anytune.runs.result import Run
from anytune.training import plan as plans
from anytune.training.audit import Audit
from anytune.training.decisions import Plan
from anytune.training.inputs import Splits, encoder_for, max_length_for, read_splits
from anytune.training.loop import held_out_loss, run_steps
from anytune.training.new_tokens import SpecialTokens, special_tokens, with_token_rows
from anytune.training.planner import MemoryPlan, Planner
from anytune.training.progress import StepProgress
from anytune.training.refusal import why_it_does_not_fit
from anytune.training.schedule import Schedule, advise_on_lr
from anytune.training.setup import sizing_for, starting_adapter, starting_tokenizer
from anytune.training.sizing import Sizing
from anytune.training.stepper import Stepper
from anytune.training.workspace import Workspace


@dataclass(frozen=True)
class Job:
    """A recipe that has passed every check that needs no weights."""

    recipe: Recipe
    out: Path
    device: Device
    precision: Precision
    source: ModelSource
    skeleton: Any
    tokenizer: Any
    splits: Splits
    audit: Audit
    special: SpecialTokens
    # A new adapter gets its token rows once the weights have loaded.
    start: Lora
    stored: StoredAdapter | None
    sizing: Sizing
    planner: Planner
    memory: MemoryPlan


def train(recipe: Recipe) -> Run:
    with quiet_transformers(), torch.inference_mode(False), torch.enable_grad():
        job = check(recipe)
        job.audit.print_in_short()
        advise_on_lr(recipe.lr)
        with (
            planned_arithmetic(job.device, recipe.tf32),
            own_random_state(job.device),
            _explained_failures(job),
            kept_within(job.device, job.sizing.room),
        ):
            return _run(job)


def check(recipe: Recipe) -> Job:
    require(recipe, "model", "data", "out")
    assert recipe.model is not None
    out = check_usable(recipe)
    source = find_model(recipe.model, recipe.revision, recipe.trust_remote_code)
    skeleton = source.skeleton()
    recipe, start, stored = starting_adapter(recipe, skeleton)
    tokenizer = starting_tokenizer(recipe, source, start)
    known = len(tokenizer)
    resolved = {"model": source.name, "revision": source.commit, "out": str(out)}
    recipe = recipe.model_copy(update=resolved | {"max_length": max_length_for(recipe, source)})
    splits, audit = read_splits(recipe, source, encoder_for(recipe, tokenizer))
    special = special_tokens(skeleton, tokenizer, known, splits, start, recipe.init_adapter)
    if recipe.max_steps is not None and recipe.epochs != 1:
        notify(f"max_steps {recipe.max_steps} wins over epochs {recipe.epochs}.")
    # Last, since the first trials on a device take seconds.
    device = choose_device(recipe.device)
    precision = choose_precision(device, recipe.precision)
    if recipe.tf32:
        check_tf32(device, precision)
    sizing = sizing_for(recipe, source, skeleton, device, precision, start, splits)
    planner = sizing.planner()
    if not (memory := planner.plan()).fits:
        raise InputError(why_it_does_not_fit(sizing, planner))
    if stored is None:
        start = new_lora(skeleton, list(start.modules), recipe.rank, recipe.alpha, recipe.seed)
    return Job(
        recipe,
        out,
        device,
        precision,
        source,
        skeleton,
        tokenizer,
        splits,
        audit,
        special,
        start,
        stored,
        sizing,
        planner,
        memory,
    )


def prepare(job: Job) -> tuple[Stepper, Lora, Schedule, Plan]:
    """Load the model, adapt it and decide how it will run."""
    recipe = job.recipe
    model = load_model(job.source, job.sizing.storage, job.precision.may_widen, reference=recipe.kernels == "reference")
    if job.stored is not None:
        job.stored.check_base(model, str(recipe.init_adapter))
    start, untrained = with_token_rows(model, job.start, job.special, is_stored=job.stored is not None)
    lora = attach(model, start, recipe.dropout)
    network = prepare_network(model.eval())
    compute = plans.describe_compute(recipe, network, job.device, job.precision)
    if getattr(job.source.text_config, "output_router_logits", False):
        notify("the model's expert-balancing loss is left off, since it depends on how rows are batched.")
    # A trial of the loaded model may have turned a fast path off, and its own layers can now be measured.
    sizing = dataclasses.replace(job.sizing, lora=start) if start.tokens.trained else job.sizing
    planner = sizing.planner(network)
    is_as_planned = sizing is job.sizing and planner.footprint.paths == job.planner.footprint.paths
    memory = job.memory if is_as_planned and network.packing == "flat" else planner.plan()
    if not memory.fits and planner.room.is_requested:
        raise InputError(why_it_does_not_fit(sizing, planner, network))
    if not memory.fits:
        notify(
            "the loaded model needs more memory than its config suggested, and may not fit. The smallest plan is tried."
        )
    schedule = Schedule.of(recipe, len(job.splits.training))
    plan = {
        "model": plans.describe_model(job.source),
        **compute,
        **plans.describe_adapter(model, lora),
        **plans.describe_tokens(model, job.tokenizer, lora, untrained),
        **plans.describe_steps(recipe, job.splits, schedule),
        **plans.describe_memory(job.sizing, planner, memory),
    }
    dismiss_child()
    return Stepper(Workspace(network, planner, memory), recipe), lora, schedule, plan


def _run(job: Job) -> Run:
    stepper, lora, schedule, plan = prepare(job)
    plans.print_plan(plan)
    start = dataclasses.replace(job.start, tokens=lora.tokens.copied())
    started = time.perf_counter()
    first_eval_loss = held_out_loss(stepper, job.splits) if job.splits.held_out else None
    if first_eval_loss is not None:
        say(f"step 0/{schedule.steps}  held-out loss {first_eval_loss:.4f}")
    folder = RunFolder(job.out, job.recipe, job.audit.encoder, job.splits.read_again, _details(job, plan))
    history: list[dict[str, Any]] = []

    def save(status: str) -> None:
        stepper.finish()
        if status != "failed":
            write_adapter(job.out, stepper.network.model, lora)
        measured = {"seconds": time.perf_counter() - started, "peak_bytes": peak_bytes(job.device)}
        summary = {"status": status, **_summarise(history), "first_eval_loss": first_eval_loss, **measured}
        # An overflow may have changed the precision on the way, and a lack of memory the budget.
        final = plan | {"precision": plans.describe_precision(job.recipe, stepper.network, job.precision)}
        final |= plans.describe_memory(job.sizing, stepper.workspace.planner, stepper.workspace.memory)
        folder.finish(_details(job, final), summary)

    try:
        with StepProgress(schedule.steps, job.device) as progress:
            for metrics in run_steps(stepper, job.splits, schedule):
                history.append(metrics)
                folder.log_step(metrics)
                progress.update(metrics)
        _check_learned(start, lora)
    except TrainingError:
        save("failed")
        raise
    except BaseException:
        # After Ctrl-C or a lack of memory the weights are sound, and may have cost hours.
        if steps := _summarise(history)["steps"]:
            save("interrupted")
            notify(f"the adapter after {count(steps, 'step')} was saved in '{job.out}'.")
        else:
            save("failed")
        raise
    save("finished")
    summary = _summarise(history)
    return Run(job.out, summary["steps"], summary["loss"], summary["eval_loss"])


def _details(job: Job, plan: Plan) -> dict[str, Any]:
    return {
        "base": {"model": job.source.name, "revision": job.source.commit, "quantize": job.recipe.quantize},
        "plan": {topic: dataclasses.asdict(decision) for topic, decision in plan.items()},
        **job.splits.record,
    }


def _summarise(history: list[dict[str, Any]]) -> dict[str, Any]:
    applied = [metrics for metrics in history if "skipped" not in metrics]
    return {
        "steps": len(applied),
        "steps_skipped": len(history) - len(applied),
        "loss": applied[-1]["loss"] if applied else None,
        "eval_loss": history[-1].get("eval_loss") if history else None,
        "tokens": sum(metrics["tokens"] for metrics in applied),
    }


def _check_learned(start: Lora, result: Lora) -> None:
    first = start.trained_tensors()
    pairs = [(first[name], after.detach().cpu()) for name, after in result.trained_tensors().items()]
    if not all(after.isfinite().all() for _, after in pairs):
        raise TrainingError("The adapter's weights are not finite, so it was not saved. Try a lower --lr.")
    # B of an adapter on the head has grown with the vocabulary.
    if all(torch.equal(before.float(), after[: len(before)]) for before, after in pairs):
        raise TrainingError("Training changed no weight, so no adapter was saved. Check --lr and --targets.")


@contextmanager
def _explained_failures(job: Job) -> Iterator[None]:
    advice = "a shorter --max-length" + " or --quantize nf4" * (job.recipe.quantize == "none")
    try:
        with explaining_lack_of_memory(job.device, advice):
            yield
    except OSError as error:
        raise TrainingError(f"The run in '{job.out}' stopped: {error}.") from error
