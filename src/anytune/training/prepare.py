"""Takes a job to its first step on rank 0: loads the model, puts the adapter on it and settles how it will run."""

import dataclasses
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from anytune.distributed.world import ConnectedWorld, World
from anytune.hardware.child import dismiss_child
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora, attach, attached_lora
from anytune.models.loading.load import load_model, refuse_if_not_causal
from anytune.models.loading.stored import checkpoint_reader
from anytune.models.network import prepare_network
from anytune.models.overflow import upcast
from anytune.models.parts import Parts
from anytune.models.vision import cache_features
from anytune.models.vocabulary import is_tied
from anytune.notices import notify
from anytune.objectives.choice import make_objective
from anytune.objectives.objective import Objective
from anytune.planner.decisions import Plan
from anytune.planner.description import describe_plan
from anytune.planner.fitting import workspace_for
from anytune.planner.schedule import Schedule
from anytune.runs.adapter_files import read_adapter
from anytune.runs.tensor_files import saved_weights
from anytune.training import ranks
from anytune.training.job import Job
from anytune.training.new_tokens import with_token_rows
from anytune.training.start import method_of
from anytune.training.stepper import Stepper


@dataclass(frozen=True)
class Prepared:
    stepper: Stepper
    objective: Objective
    schedule: Schedule
    # The adapter as it was before step 1, and the one on the model.
    start: Lora
    lora: Lora
    # The run's choices with their reasons, for the terminal and run.json.
    plan: Plan
    # Of each rank's frozen weights, if there are several ranks.
    frozen_bytes: list[int]


def prepare(job: Job, world: World | None = None) -> Prepared:
    recipe, stored_plan, unit_count = job.recipe, job.stored_plan, len(job.splits.training_units)
    schedule = Schedule.of(recipe, unit_count)
    # This tries the user's functions, so it comes before any weights load.
    objective = make_objective(recipe, job.splits, schedule, lambda: job.audit.encoder, job.teacher)
    if job.teacher:
        job.teacher.load(job.device, job.precision)
    with _loaded(job, world) as (model, parts):
        cache_features(model, recipe.feature_cache_bytes)
        if job.stored is not None:
            job.stored.check_base(model, str(recipe.init_adapter))
        if parts is None:
            refuse_if_not_causal(job.source, model)
        # Fully trained weights that rank 0 does not hold until they are sharded.
        absent = job.start.full.values.keys() & parts.owners.keys() if parts else set()
        start = _starting_values(job, model, absent)
        start, untrained = with_token_rows(model, start, job.special, is_stored=job.stored is not None)
        if stored_plan and stored_plan["is_widened"]:
            upcast(model)
        start, read_weight = _attach(job, model, start, absent)
        network = dataclasses.replace(prepare_network(model.eval()), temperature=recipe.temperature)
        workspace = workspace_for(job.planner, network, start, job.splits, stored_plan)
        tokenizer = job.audit.encoder.tokenizer
        plan = describe_plan(recipe, job.source, job.precision, job.splits, schedule, tokenizer, untrained, workspace)
    dismiss_child()
    if getattr(job.source.text_config, "output_router_logits", False):
        notify("the model's expert-balancing loss is left off, or micro-batches' sizes would change what is learned.")
    frozen_bytes = []
    if isinstance(world, ConnectedWorld):
        ranks.send_setup(world, objective, workspace, start, unit_count)
        frozen_bytes = ranks.distribute(world, workspace, parts, plan, read_weight)
    objective.begin_at(model, start)
    stepper = Stepper(workspace, objective, recipe, world)
    lora = attached_lora(model).with_tensors(stepper.parameters)
    return Prepared(stepper, objective, schedule, start, lora, plan, frozen_bytes)


@contextmanager
def _loaded(job: Job, world: World | None) -> Iterator[tuple[CausalLM, Parts | None]]:
    """The frozen base. Inside the block rank 0 can run it as if it were alone, even if it is loaded in parts."""
    sizing, may_upcast = job.planner.sizing, job.precision.may_upcast
    if isinstance(world, ConnectedWorld):
        with ranks.loaded_on_rank_0(
            world, job.source, sizing, may_upcast, job.identity.fingerprints["model"]
        ) as loaded:
            yield loaded
    else:
        yield load_model(job.source, sizing.storage, may_upcast, sizing.reference), None


def _starting_values(job: Job, model: CausalLM, absent: Set[str]) -> Lora:
    """The adapter before step 1. The `absent` weights keep just their shapes."""
    if job.stored:
        return job.start
    read_base = checkpoint_reader(job.source)

    def read(name: str) -> Tensor:
        return job.start.full.values[name] if name in absent else read_base(name)

    return method_of(job.recipe).start(model, job.start, job.recipe.seed, read, job.meta_model)


def _attach(job: Job, model: CausalLM, start: Lora, absent: Set[str]) -> tuple[Lora, Callable[[str], Tensor]]:
    """Put the adapter on the model, with any checkpoint's values. Returns the start, and a reader of those values.

    The frozen rows of added tokens keep the start's values, as in any run.
    """
    read: Callable[[str], Tensor]
    if start.tokens.trained and job.source.says_tied and not is_tied(model):
        # PEFT goes by the config, and would give the head the embedding's token rows.
        notify(
            "the base has a head of its own, though transformers reads its config as tied. For PEFT to use the head's "
            "token rows, load the base with tie_word_embeddings=False."
        )
    if job.checkpoint is None:
        read = start.trained_tensors().__getitem__ if job.stored else checkpoint_reader(job.source)
    elif start.full.is_model:
        read = saved_weights(job.checkpoint.path, job.meta_model)
    else:
        stored = read_adapter(job.checkpoint.path).fitted_to(job.meta_model, str(job.checkpoint.path)).lora
        if stored.tokens.ids != start.tokens.ids:
            # Another device may judge a doubtful token otherwise, and the checkpoint has the last word.
            start = dataclasses.replace(start, tokens=stored.tokens)
        read = stored.trained_tensors().__getitem__
    present = {name: x.to("meta") if name in absent else x for name, x in start.trained_tensors().items()}
    for name, parameter in attach(model, start.with_tensors(present), job.recipe.dropout).trained_tensors().items():
        if job.checkpoint is not None and name not in absent:
            parameter.detach().copy_(read(name))
    return start, read
