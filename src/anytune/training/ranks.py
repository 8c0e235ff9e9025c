"""Brings several ranks to their first step. Rank 0 reads the data and decides, and the workers copy its decisions.

The functions stand in the order in which the ranks call them. From the first step on, all ranks run the `Trainer`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.distributed.data_parallel import take_from_owner, take_from_rank_0
from anytune.distributed.world import ConnectedWorld
from anytune.errors import InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.collectives import device_of_process
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory, free_memory_on, map_large_blocks
from anytune.hardware.precision import Precision
from anytune.images.spans import ImageLoad
from anytune.inference.teacher import Teacher
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import ROWS_PARAMETER, Lora, attach, attached_lora
from anytune.models.experts import expert_stacks, is_expert_stack
from anytune.models.fused.decoder import use_fused_blocks
from anytune.models.loading.checkpoint import fingerprint, vision_fingerprint
from anytune.models.loading.load import probe_model, read_model
from anytune.models.loading.source import ModelSource
from anytune.models.network import Network
from anytune.models.overflow import upcast
from anytune.models.parts import Parts, borrowing
from anytune.models.vision import cache_features
from anytune.nn.sharders import is_dtensor
from anytune.notices import notify
from anytune.objectives.choice import make_objective
from anytune.objectives.objective import Objective
from anytune.ops.losses import LogitTransform
from anytune.planner.decisions import Plan
from anytune.planner.description import describe_compute
from anytune.planner.fitting import sizing_for
from anytune.planner.parallelism import Parallelism
from anytune.planner.schedule import Schedule
from anytune.planner.search import Planner
from anytune.planner.sizing import Sizing
from anytune.planner.workspace import Workspace, plan_from_json, plan_to_json
from anytune.recipe import CODE_KEYS
from anytune.recipe.schema import Recipe
from anytune.runs.trained_recipe import source_of
from anytune.training.precision import precision_of_all, precision_of_run
from anytune.training.stepper import Stepper

# A worker plans only after running out of memory, and then from at most this many rows.
_SAMPLE_ROWS = 64


def share_recipe(world: ConnectedWorld, recipe: Recipe | None = None) -> Recipe:
    """Rank 0's recipe. The workers get it without its data and its functions."""
    if recipe is not None:
        world.broadcast(recipe.model_dump(mode="json", exclude={"data", "eval_data", "template_args", *CODE_KEYS}))
        return recipe
    return Recipe.model_construct(**world.broadcast())


def agree_on_hardware(
    world: ConnectedWorld, recipe: Recipe, stored_plan: Mapping[str, Any] | None = None
) -> tuple[Device, Precision, FreeMemory]:
    """This rank's device, a precision that all ranks have, and the least free memory of any.

    Only rank 0 has the `stored_plan` of a checkpoint to resume from.
    """
    stored_plan = world.broadcast(stored_plan)
    if recipe.batch_size < world.size:
        notify(f"batch_size is {recipe.batch_size} over all {world.size} processes, so some will have no rows.")
    device = device_of_process(recipe.device, world.local_rank, may_see_one=world.launcher == "Slurm")
    precision = precision_of_run(device, recipe, stored_plan)
    own = {"device": str(device), "vendor": device.vendor, "precision": precision.name}
    memory = asdict(free_memory_on(device, recipe.memory_limit_bytes, world.ranks_on_machine))
    ranks = world.all_gather(own | {"memory": memory})
    if world.is_rank_0 and (other := next((i for i, x in enumerate(ranks) if x["vendor"] != device.vendor), None)):
        raise InputError(
            f"Rank 0 has {device}, and rank {other} has {ranks[other]['device']}. They cannot train together. "
            "Give every process a device of one make, or pass --device cpu."
        )
    if len(names := {rank["precision"] for rank in ranks}) > 1:
        precision = precision_of_all(world, device, names)
    memories = [FreeMemory(**rank["memory"]) for rank in ranks]
    least = min(memories, key=lambda memory: memory.usable_bytes - memory.taken_bytes)
    return device, precision, replace(least, host_bytes=min(memory.host_bytes for memory in memories))


@contextmanager
def loaded_on_rank_0(
    world: ConnectedWorld, source: ModelSource, sizing: Sizing, may_upcast: bool, model_fingerprint: str | None
) -> Iterator[tuple[CausalLM, Parts | None]]:
    """Every rank loads the model. Inside the block, the workers lend rank 0 any weights that it does not hold."""
    # Sharded experts that run their own code could not change their dtype.
    stacks = {name for name, weight in sizing.meta_model.named_parameters() if is_expert_stack(weight)}
    if sizing.parallelism.is_sharded and stacks - expert_stacks(sizing.meta_model).keys():
        may_upcast = False
    count = min(len(units := sizing.units), _SAMPLE_ROWS)
    world.broadcast(
        {
            "fingerprint": model_fingerprint,
            "may_upcast": may_upcast,
            "parallelism": asdict(sizing.parallelism),
            "storage": {key: getattr(sizing.storage, key) for key in ("narrow_vocabulary", "tables_in_host")},
            "rows": [
                replace(row, images=()).to_json()
                for index in range(count)
                for row in units[index * len(units) // count]
            ],
            "vision": source.sees and vision_fingerprint(source),
            "images": sizing.images and asdict(sizing.images),
            "unit_size": units.size,
            "longest_row": sizing.longest_row,
        }
    )
    model, parts = _load(world, source, sizing, may_upcast)
    layers = parts.layers if parts else {}
    with world.requesting(_lender(world, model, parts)), borrowing(model, layers, lambda names: world.request(*names)):
        probe_model(source, model, sizing.storage)
        yield model, parts


def send_setup(world: ConnectedWorld, objective: Objective, workspace: Workspace, start: Lora, unit_count: int) -> None:
    """What rank 0 has found out about the loaded model and decided, for `prepare_worker`."""
    network = {key: value for key, value in vars(workspace.network).items() if key != "model"}
    setup = {"lora": start, "network": network, "plan": plan_to_json(workspace), "unit_count": unit_count}
    # Tensors go as their shapes, and dataclasses as their fields.
    world.broadcast(json.dumps(setup, default=lambda x: {"shape": x.shape} if isinstance(x, Tensor) else vars(x)))
    # The frozen rows of added tokens are filled from these. A reference that goes back to the start needs it all.
    needs_all = objective.needs_start(start)
    values = {name: x for name, x in start.trained_tensors().items() if needs_all or name.endswith(ROWS_PARAMETER)}
    for tensors in (values, start.tokens.resized):
        list(world.broadcast_tensors(tensors.items()))


def prepare_worker(
    world: ConnectedWorld, recipe: Recipe, device: Device, precision: Precision, free_memory: FreeMemory
) -> tuple[Stepper, Objective, Schedule]:
    """A worker's side of `loaded_on_rank_0`, `send_setup` and `distribute`. It reads nothing but the models."""
    if teacher := Teacher.of(recipe):
        teacher.load(device, precision)
    source, loading = source_of(recipe), world.broadcast()
    source = source.seeing() if loading["vision"] else source
    if (fingerprint(source), source.sees and vision_fingerprint(source)) != (loading["fingerprint"], loading["vision"]):
        raise InputError(f"Its '{source.name}' has other weights or another config than that of rank 0.")
    images = loading["images"] and ImageLoad(**loading["images"])
    sample = Splits([Example.from_json(row, {}) for row in loading["rows"]], images=images)
    sizing = sizing_for(
        recipe,
        source,
        device,
        precision,
        Lora(),
        sample,
        free_memory,
        teacher.size(device, precision) if teacher else None,
    )
    sizing = replace(
        sizing,
        storage=replace(sizing.storage, **loading["storage"]),
        parallelism=Parallelism(**loading["parallelism"]),
        longest_row=loading["longest_row"],
        unit_size=loading["unit_size"],
    )
    model, parts = _load(world, source, sizing, loading["may_upcast"])
    cache_features(model, recipe.feature_cache_bytes)
    world.answer_requests(_lender(world, model, parts))

    setup = json.loads(world.broadcast(), object_hook=_meta_tensor)
    if setup["plan"]["is_widened"]:
        upcast(model)
    attach(model, lora := _receive_lora(world, setup["lora"]), recipe.dropout)
    transform = setup["network"].pop("logit_transform")
    network = Network(model, logit_transform=transform and LogitTransform(**transform), **setup["network"])
    if network.packing == "flat":
        use_fused_blocks(model.get_decoder())
    # Measuring runs the model, of which a rank that is to be sharded has only a part.
    planner = Planner.of(replace(sizing, lora=lora), network, measures=parts is None)
    workspace = Workspace(network, planner, plan_from_json(setup["plan"], planner))
    plan = describe_compute(recipe, network, device, precision)
    dismiss_child()
    distribute(world, workspace, parts, plan)
    objective = make_objective(recipe, None, None, lambda: Encoder(source.tokenizer()), teacher)
    objective.begin_at(model, lora)
    return Stepper(workspace, objective, recipe, world), objective, Schedule.of(recipe, setup["unit_count"])


def distribute(
    world: ConnectedWorld,
    workspace: Workspace,
    parts: Parts | None,
    plan: Plan,
    read_weight: Callable[[str], Tensor] | None = None,
) -> list[int]:
    """Give every rank the trained weights of rank 0, and shard the model. Returns each rank's frozen bytes.

    On rank 0, `read_weight` reads the trained weights that are not on its model.
    """
    choices = world.all_gather({topic: str(plan[topic]) for topic in ("attention", "kernels")})
    for rank, theirs in enumerate(choices if world.is_rank_0 else ()):
        for topic in sorted(topic for topic in theirs if theirs[topic] != choices[0][topic]):
            notify(f"rank {rank} has other {topic}: {theirs[topic]}. That changes only its speed and rounding.")
    model = workspace.network.model
    trained = list(attached_lora(model).trained_tensors())
    with world.communicating():
        if parts is None:
            for name in trained:
                take_from_rank_0(world, model, name)
        else:
            # FSDP takes a second to import.
            from anytune.distributed.sharding import shard

            workspace.network = shard(world, workspace.network, workspace.planner.sizing, parts, trained, read_weight)
    workspace.free()
    frozen: list[Any] = [x for x in (*model.parameters(), *model.buffers()) if not x.requires_grad]
    return world.all_gather(sum((x.to_local() if is_dtensor(x) else x).nbytes for x in frozen))


def _load(
    world: ConnectedWorld, source: ModelSource, sizing: Sizing, may_upcast: bool
) -> tuple[CausalLM, Parts | None]:
    parts = None
    if sizing.parallelism.is_sharded:
        map_large_blocks(sizing.device)
        home = torch.device("cpu") if sizing.parallelism.in_host else sizing.device.torch_device
        parts = Parts(sizing.meta_model, world.rank, world.size, home)
    model = read_model(source, sizing.storage, may_upcast, sizing.reference, parts)
    # A GPU in exclusive mode takes one process at a time.
    dismiss_child()
    world.connect_devices(sizing.device)
    return model, parts


def _lender(world: ConnectedWorld, model: CausalLM, parts: Parts | None) -> Callable[..., list[Tensor]]:
    return lambda *names: [take_from_owner(world, model, parts, name) for name in names] if parts else []


def _meta_tensor(fields: dict[str, Any]) -> Any:
    return torch.empty(fields["shape"], device="meta") if fields.keys() == {"shape"} else fields


def _receive_lora(world: ConnectedWorld, fields: Mapping[str, Any]) -> Lora:
    """Rank 0's adapter, with only the values that `send_setup` sends."""
    (lora,) = TypeAdapter(list[Lora], config=ConfigDict(arbitrary_types_allowed=True)).validate_python([fields])
    zeros = {name: torch.zeros(()).expand(x.shape) for name, x in lora.trained_tensors().items()}
    lora = lora.with_tensors(zeros | lora.full.values | dict(world.broadcast_tensors()))
    return replace(lora, tokens=replace(lora.tokens, resized=dict(world.broadcast_tensors())))
