"""From a recipe to a model that is ready for its next step: read, check, plan and load."""

import dataclasses
import functools
from collections.abc import Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from torch import Tensor

from anytune.data.audit import Audit
from anytune.data.readers.sources import pinned
from anytune.data.splits import Splits, encoder_for, inputs_of, read_splits
from anytune.errors import InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, check_tf32, choose_precision
from anytune.hardware.selection import choose_device
from anytune.models.adapters.lora import Lora, attach, attached_lora
from anytune.models.adapters.methods import Originals
from anytune.models.loading.load import load_model, refuse_if_not_causal
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import checkpoint_reader
from anytune.models.network import Network, prepare_network
from anytune.models.overflow import upcast
from anytune.models.vocabulary import is_tied
from anytune.notices import notify
from anytune.planner import summary as plans
from anytune.planner.decisions import Plan
from anytune.planner.exportable import describe_exports
from anytune.planner.fitting import why_it_does_not_fit
from anytune.planner.schedule import Schedule
from anytune.planner.search import MemoryPlan, Planner, Sizing
from anytune.planner.workspace import Workspace, reused_plan
from anytune.recipe.files import require_to_start
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import StoredAdapter, read_adapter
from anytune.runs.checkpoints import Checkpoint
from anytune.runs.claim import EarlierRun, check_usable
from anytune.runs.saved_recipe import began_in_format_1
from anytune.runs.tensor_files import saved_weights
from anytune.training import identity as format_1
from anytune.training.identity import Identity, identify
from anytune.training.new_tokens import SpecialTokens, special_tokens, with_token_rows
from anytune.training.processes import assembly
from anytune.training.processes.team import Team
from anytune.training.start import find_start, method_of, note_inherited, sizing_for
from anytune.training.stepper import Stepper


@dataclass(frozen=True)
class Inputs:
    """A recipe, as it was asked for and resolved, and all that it names, read and checked."""

    asked: Recipe
    recipe: Recipe
    out: Path
    # The run that is in `out`.
    earlier: EarlierRun | None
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
    # These two go into its identity.
    implied: Mapping[str, Any]
    data_commits: dict[str, str]

    @property
    def meta_model(self) -> Any:
        return self.source.meta_model()

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Where it resumes."""
        return self.earlier.checkpoint if self.earlier and self.recipe.resume else None

    def starting_values(self, model: Any, unread: Set[str] = frozenset()) -> Lora:
        """`model` is the loaded base. Whole weights that are `unread` keep just their shapes."""
        if self.stored:
            return self.start
        originals = checkpoint_reader(self.source)

        def read(name: str) -> Tensor:
            return self.start.whole.values[name] if name in unread else originals(name)

        return method_of(self.recipe).start(model, self.start, self.recipe.seed, read, self.meta_model)

    @functools.cached_property
    def identity(self) -> Identity:
        """This downloads the weights."""
        identity = identify(self.asked, self.recipe, self.source, self.splits, self.start, self.started)
        return dataclasses.replace(identity, implied=dict(self.implied), data_commits=self.data_commits)


@dataclass(frozen=True)
class Job(Inputs):
    """It has passed every check that needs no weights."""

    device: Device
    precision: Precision
    sizing: Sizing
    planner: Planner
    memory: MemoryPlan
    # None for one process.
    team: Team | None = None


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


def read_inputs(asked: Recipe, earlier: EarlierRun | None) -> Inputs:
    require_to_start(asked, "data", "out")
    out = check_usable(asked)
    before = Identity.of_run(out, earlier.record) if earlier and asked.resume else None
    started = datetime.fromisoformat(before.started) if before else datetime.now().replace(microsecond=0)
    start = find_start(asked, before, out)
    source, tokenizer = start.source, start.tokenizer()
    # The base may have been named only now.
    check_usable(start.recipe)
    known, commits = len(tokenizer), dict(before.data_commits) if before else {}
    resolved: dict[str, Any] = {"model": source.name, "revision": source.commit, "out": str(out)}
    resolved |= {key: pinned(entries, commits) for key in ("data", "eval_data") if (entries := getattr(asked, key))}
    recipe = start.recipe.model_copy(update=resolved)
    encoder = encoder_for(recipe, tokenizer, started, is_resumed=before is not None)
    read = functools.partial(read_splits, source=source, encoder=encoder, offered_columns=start.offered_columns)
    way_on = format_1.format_1_advice(out, earlier) if before and earlier else ""
    try:
        if before and began_in_format_1(before.implied):
            recipe, splits, audit = format_1.read_as_in_format_1(recipe, before.fingerprints, read)
        else:
            splits, audit = read(recipe)
    except InputError as error:
        if not way_on or (earlier and earlier.is_finished) or isinstance(error.__cause__, OSError):
            raise
        # Data that is not found was not misread, and this raises its error as it is.
        inputs_of(recipe, source)
        raise InputError(f"The run in '{out}' cannot be resumed: {error} {way_on}") from error
    encoder.match_generation_prompt(audit.datasets[0].share_with)
    recipe, implied = recipe.model_copy(update={"columns": splits.columns}), start.implied_for(splits)
    if before is None:
        note_inherited(recipe, implied)
    special = special_tokens(source.meta_model(), tokenizer, known, splits, start.lora, recipe.init_adapter)
    begins = start.lora, start.stored, start.folder, implied, commits
    inputs = Inputs(asked, recipe, out, earlier, started, source, splits, audit, special, *begins)
    if before is not None:
        before.refuse_changes(inputs.identity, out, way_on)
    return inputs


def plan_for(inputs: Inputs, team: Team | None = None) -> Job:
    """After the inputs, since the first trials on a device take seconds."""
    recipe = inputs.recipe
    if recipe.max_steps is not None and recipe.epochs != 1:
        notify(f"max_steps {recipe.max_steps} wins over epochs {recipe.epochs}.")
    if team is None:
        device, free_memory = choose_device(recipe.device), None
        precision = choose_precision(device, recipe.precision)
    else:
        if recipe.batch_size < team.size:
            notify(f"batch_size is {recipe.batch_size} over all {team.size} processes, so some will have no rows.")
        offer = assembly.common_offer(team, recipe)
        device, precision, free_memory = offer.device, offer.precision, offer.free_memory
    if recipe.tf32:
        check_tf32(device, precision)
    sizing = sizing_for(
        recipe, inputs.source, inputs.meta_model, device, precision, inputs.start, inputs.splits, free_memory
    )
    planner = sizing.planner()
    if not (memory := planner.plan()).fits:
        raise InputError(why_it_does_not_fit(sizing, planner, inputs.splits))
    read = {field.name: getattr(inputs, field.name) for field in dataclasses.fields(inputs)}
    return Job(**read, device=device, precision=precision, sizing=sizing, planner=planner, memory=memory, team=team)


def prepare(job: Job) -> Prepared:
    """Load the model, adapt it and decide how it will run."""
    recipe = job.recipe
    with _loaded(job) as model:
        if job.stored is not None:
            job.stored.check_base(model, str(recipe.init_adapter))
        if not (parts := job.team and job.team.member.parts):
            refuse_if_not_causal(job.source, model)
        # The weights that train whole, and that this process does not hold until they are sharded.
        away = job.start.whole.values.keys() & parts.keepers.keys() if parts else set()
        start = job.starting_values(model, away)
        start, untrained = with_token_rows(model, start, job.special, is_stored=job.stored is not None)
        _tell_if_peft_would_tie(job.source, model, start)
        stored_plan = job.checkpoint.state()["plan"] if job.checkpoint else None
        if stored_plan and stored_plan["is_widened"]:
            upcast(model)
        start, lora, values = _adapt(model, start, job, away)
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
        **plans.describe_adapter(job.meta_model, lora),
        **plans.describe_tokens(model, job.audit.encoder.tokenizer, lora, untrained),
        **plans.describe_steps(recipe, job.splits, schedule),
        **plans.describe_processes(recipe, job.sizing, planner, memory),
        **plans.describe_memory(job.sizing, planner, memory),
        **plans.describe_saving(recipe, lora, schedule),
        **describe_exports(job.source, lora, job.audit.encoder.tokenizer),
    }
    dismiss_child()
    if job.team is None:
        return Prepared(Stepper(Workspace(network, planner, memory), recipe), start, lora, schedule, plan)
    # It would keep whole weights alive while they are sharded.
    del lora
    leader = assembly.assemble(job.team, network, start, planner, memory, values)
    return Prepared(leader, start, attached_lora(model).holding(leader.parameters), schedule, plan)


def _tell_if_peft_would_tie(source: ModelSource, model: Any, lora: Lora) -> None:
    """PEFT goes by the config, and would give the head the embedding's token rows."""
    if lora.tokens.trained and source.says_tied and not is_tied(model):
        notify(
            "the base has a head of its own, though transformers reads its config as tied. For PEFT to use the head's "
            "token rows, load the base with tie_word_embeddings=False."
        )


def _loaded(job: Job) -> AbstractContextManager[Any]:
    source, storage, may_upcast = job.source, job.sizing.storage, job.precision.may_upcast
    if job.team is None:
        return nullcontext(load_model(source, storage, may_upcast, reference=job.recipe.kernels == "reference"))
    return assembly.loaded(
        job.team, source, storage, may_upcast, job.sizing.parallelism, job.identity.fingerprints["model"]
    )


def _adapt(model: Any, start: Lora, job: Job, away: Set[str]) -> tuple[Lora, Lora, Originals]:
    """The start, the adapter on the model, and a reader of the values that training goes on from.

    Added tokens' frozen rows keep the start's values, as in any run.
    """
    values: Originals
    if job.checkpoint is None:
        values = start.trained_tensors().__getitem__ if job.stored else checkpoint_reader(job.source)
    elif start.whole.is_model:
        values = saved_weights(job.checkpoint.path, job.meta_model)
    else:
        stored = read_adapter(job.checkpoint.path).fitted_to(job.meta_model, str(job.checkpoint.path)).lora
        if stored.tokens.ids != start.tokens.ids:
            # Another device may judge a doubtful token otherwise, and the checkpoint has the last word.
            start = dataclasses.replace(start, tokens=stored.tokens)
        values = stored.trained_tensors().__getitem__
    here = {name: x.to("meta") if name in away else x for name, x in start.trained_tensors().items()}
    lora = attach(model, start.holding(here), job.recipe.dropout)
    for name, parameter in lora.trained_tensors().items():
        if job.checkpoint is not None and name not in away:
            parameter.detach().copy_(values(name))
    return start, lora, values


def _plan_loaded(job: Job, network: Network, start: Lora, stored: dict[str, Any] | None) -> tuple[Planner, MemoryPlan]:
    """A trial of the loaded model may have turned a fast path off, and its own layers can now be measured."""
    sizing = dataclasses.replace(job.sizing, lora=start) if start.tokens.trained or start.tokens.size else job.sizing
    planner = sizing.planner(network)
    if stored and (reused := reused_plan(stored, job.recipe, planner, network)):
        return planner, reused
    is_as_planned = sizing is job.sizing and planner.footprint.paths == job.planner.footprint.paths
    memory = job.memory if is_as_planned and network.packing == "flat" else planner.plan()
    if not memory.fits:
        raise InputError(why_it_does_not_fit(sizing, planner, job.splits, network))
    return planner, memory
