"""From a recipe to a model that is ready for its next step: read, check, plan and load."""

import dataclasses
import functools
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, check_tf32, choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.loading import load_model
from anytune.models.lora import Lora, attach
from anytune.models.network import Network, prepare_network
from anytune.models.overflow import widen
from anytune.models.source import ModelSource
from anytune.models.stored import originals_of
from anytune.notices import notify
from anytune.recipe.files import require
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import CONFIG_FILE, StoredAdapter, read_adapter
from anytune.runs.checkpoints import Checkpoint
from anytune.runs.claim import Earlier, check_usable
from anytune.runs.model_files import restore_model
from anytune.runs.record import START_FOLDER
from anytune.training import plan as plans
from anytune.training.audit import Audit
from anytune.training.decisions import Plan
from anytune.training.exportable import describe_exports
from anytune.training.identity import Identity, identify
from anytune.training.inputs import Splits, encoder_for, max_length_for, read_splits
from anytune.training.method import method_of, source_of
from anytune.training.new_tokens import SpecialTokens, special_tokens, with_token_rows
from anytune.training.planner import MemoryPlan, Planner
from anytune.training.refusal import why_it_does_not_fit
from anytune.training.schedule import Schedule
from anytune.training.setup import sizing_for, starting_adapter, starting_tokenizer
from anytune.training.sizing import Sizing
from anytune.training.stepper import Stepper
from anytune.training.stored_plan import reused_plan
from anytune.training.workspace import Workspace


@dataclass(frozen=True)
class Inputs:
    """A recipe, as it was asked for and resolved, and all that it names, read and checked."""

    asked: Recipe
    recipe: Recipe
    out: Path
    # The run that is in `out`.
    earlier: Earlier | None
    started: datetime
    source: ModelSource
    splits: Splits
    audit: Audit
    special: SpecialTokens
    # A new adapter has only its shapes.
    start: Lora
    stored: StoredAdapter | None
    # Where that was read.
    start_folder: Path | None

    @property
    def skeleton(self) -> Any:
        return self.source.skeleton()

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Where it resumes."""
        return self.earlier.checkpoint if self.earlier and self.recipe.resume else None

    def starting_values(self, model: Any) -> Lora:
        """`model` is the loaded base."""
        if self.stored:
            return self.start
        return method_of(self.recipe).start(
            model, self.start, self.recipe.seed, originals_of(self.source), self.skeleton
        )

    @functools.cached_property
    def identity(self) -> Identity:
        """This downloads the weights."""
        return identify(self.asked, self.recipe, self.source, self.splits, self.start, self.started)


@dataclass(frozen=True)
class Job(Inputs):
    """It has passed every check that needs no weights."""

    device: Device
    precision: Precision
    sizing: Sizing
    planner: Planner
    memory: MemoryPlan


@dataclass(frozen=True)
class Prepared:
    stepper: Stepper
    # The adapter as it was before step 1, and the one on the model.
    start: Lora
    lora: Lora
    schedule: Schedule
    plan: Plan


def check(recipe: Recipe) -> Job:
    return plan_for(read_inputs(recipe, None))


def read_inputs(recipe: Recipe, earlier: Earlier | None) -> Inputs:
    require(recipe, "model", "data", "out")
    assert recipe.model is not None
    out = check_usable(recipe)
    before = Identity.of_run(out, earlier.record) if earlier and recipe.resume else None
    started = datetime.fromisoformat(before.started) if before else datetime.now().replace(microsecond=0)
    revision = before.pinned(recipe.model, recipe.revision) if before else recipe.revision
    source = source_of(recipe, revision)
    skeleton, asked = source.skeleton(), recipe
    copy = out / START_FOLDER
    has_copy = before is not None and before.began_at(recipe.init_adapter) and (copy / CONFIG_FILE).is_file()
    recipe, start, stored = starting_adapter(recipe, source, copy if has_copy else None)
    tokenizer = source.tokenizer(out) if has_copy else starting_tokenizer(recipe, source, start)
    start_folder = copy if has_copy else Path(recipe.init_adapter) if recipe.init_adapter else None
    known = len(tokenizer)
    resolved = {"model": source.name, "revision": source.commit, "out": str(out)}
    recipe = recipe.model_copy(update=resolved | {"max_length": max_length_for(recipe, source)})
    splits, audit = read_splits(recipe, source, encoder_for(recipe, tokenizer, started))
    special = special_tokens(skeleton, tokenizer, known, splits, start, recipe.init_adapter)
    inputs = Inputs(asked, recipe, out, earlier, started, source, splits, audit, special, start, stored, start_folder)
    if before is not None:
        before.refuse_changes(inputs.identity, out)
    return inputs


def plan_for(inputs: Inputs) -> Job:
    """After the inputs, since the first trials on a device take seconds."""
    recipe = inputs.recipe
    if recipe.max_steps is not None and recipe.epochs != 1:
        notify(f"max_steps {recipe.max_steps} wins over epochs {recipe.epochs}.")
    device = choose_device(recipe.device)
    precision = choose_precision(device, recipe.precision)
    if recipe.tf32:
        check_tf32(device, precision)
    sizing = sizing_for(recipe, inputs.source, inputs.skeleton, device, precision, inputs.start, inputs.splits)
    planner = sizing.planner()
    if not (memory := planner.plan()).fits:
        raise InputError(why_it_does_not_fit(sizing, planner))
    read = {field.name: getattr(inputs, field.name) for field in dataclasses.fields(inputs)}
    return Job(**read, device=device, precision=precision, sizing=sizing, planner=planner, memory=memory)


def prepare(job: Job) -> Prepared:
    """Load the model, adapt it and decide how it will run."""
    recipe = job.recipe
    model = load_model(job.source, job.sizing.storage, job.precision.may_widen, reference=recipe.kernels == "reference")
    if job.stored is not None:
        job.stored.check_base(model, str(recipe.init_adapter))
    start, untrained = with_token_rows(model, job.starting_values(model), job.special, is_stored=job.stored is not None)
    stored_plan = job.checkpoint.state()["plan"] if job.checkpoint else None
    if stored_plan and stored_plan["is_widened"]:
        widen(model)
    start, lora = _adapt(model, start, job)
    network = prepare_network(model.eval())
    compute = plans.describe_compute(recipe, network, job.device, job.precision)
    if getattr(job.source.text_config, "output_router_logits", False):
        notify("the model's expert-balancing loss is left off, since it depends on how rows are batched.")
    planner, memory = _plan_loaded(job, network, start, stored_plan)
    schedule = Schedule.of(recipe, len(job.splits.training))
    plan = {
        "model": plans.describe_model(job.source),
        **plans.describe_context(job.source),
        **compute,
        **plans.describe_adapter(job.skeleton, lora),
        **plans.describe_tokens(model, job.audit.encoder.tokenizer, lora, untrained),
        **plans.describe_steps(recipe, job.splits, schedule),
        **plans.describe_memory(job.sizing, planner, memory),
        **plans.describe_saving(recipe, lora, schedule),
        **describe_exports(job.source, lora, job.audit.encoder.tokenizer),
    }
    dismiss_child()
    return Prepared(Stepper(Workspace(network, planner, memory), recipe), start, lora, schedule, plan)


def _adapt(model: Any, start: Lora, job: Job) -> tuple[Lora, Lora]:
    """The start, and the adapter on the model. Added tokens' frozen rows keep the start's values, as in any run."""
    if job.checkpoint is None:
        return start, attach(model, start, job.recipe.dropout)
    if start.whole.is_model:
        lora = attach(model, start)
        restore_model(job.checkpoint.path, model, lora.whole.values)
        return start, lora
    stored = read_adapter(job.checkpoint.path).fitted_to(job.skeleton, str(job.checkpoint.path)).lora
    if stored.tokens.ids != start.tokens.ids:
        # Another device may judge a doubtful token otherwise, and the checkpoint has the last word.
        start = dataclasses.replace(start, tokens=stored.tokens)
    lora = attach(model, start, job.recipe.dropout)
    lora.take_values(stored.trained_tensors())
    return start, lora


def _plan_loaded(job: Job, network: Network, start: Lora, stored: dict[str, Any] | None) -> tuple[Planner, MemoryPlan]:
    """A trial of the loaded model may have turned a fast path off, and its own layers can now be measured."""
    sizing = dataclasses.replace(job.sizing, lora=start) if start.tokens.trained or start.tokens.size else job.sizing
    planner = sizing.planner(network)
    if stored and (reused := reused_plan(stored, job.recipe, planner, network)):
        return planner, reused
    is_as_planned = sizing is job.sizing and planner.footprint.paths == job.planner.footprint.paths
    memory = job.memory if is_as_planned and network.packing == "flat" else planner.plan()
    if not memory.fits and planner.room.is_requested:
        raise InputError(why_it_does_not_fit(sizing, planner, network))
    if not memory.fits:
        notify(
            "the loaded model needs more memory than its config suggested, and may not fit. The smallest plan is tried."
        )
    return planner, memory
