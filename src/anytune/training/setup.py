"""The sizing that `train` and `plan` both make of a recipe, with no weights."""

from dataclasses import replace
from typing import Any

from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.memory import Room, room_on
from anytune.hardware.precision import Precision
from anytune.models.loading import choose_storage
from anytune.models.lora import Lora
from anytune.models.source import ModelSource
from anytune.notices import in_units, notify
from anytune.recipe.schema import Recipe
from anytune.training.inputs import Splits
from anytune.training.new_tokens import with_room_for_new_tokens
from anytune.training.sizing import Sizing, reads_stored_weights
from anytune.training.spread import Spread, why_not_sharded


def sizing_for(
    recipe: Recipe,
    source: ModelSource,
    skeleton: Any,
    device: Device,
    precision: Precision,
    lora: Lora,
    rows: Splits,
    room: Room | None = None,
) -> Sizing:
    room = room or room_on(device, recipe.memory_limit_bytes, recipe.processes)
    if recipe.memory_limit is not None and not room.is_requested:
        notify(f"memory_limit is {recipe.memory_limit}, but there is only {in_units(room.limit_bytes)} to plan with.")
    if recipe.keep_best and device.is_cpu:
        # The best weights so far, and for a moment those that beat them.
        copies = 2 * 4 * sum(tensor.numel() for tensor in lora.trained_tensors().values())
        room = replace(room, taken_bytes=room.taken_bytes + copies)
    storage = choose_storage(source, skeleton, device.torch_device, precision.compute, recipe.quantize)
    reference = recipe.kernels == "reference"
    # Any other matmul would widen the whole head for each pass.
    narrow = bool(storage.narrow) and not reference and reads_stored_weights(device, storage)
    sizing = Sizing(
        skeleton,
        replace(storage, narrow_vocabulary=narrow),
        device,
        room,
        with_room_for_new_tokens(skeleton, lora, rows.added_ids),
        rows.training,
        recipe.batch_size,
        longest_row=rows.longest_row,
        dropout=recipe.dropout,
        seed=recipe.seed if recipe.shuffle else None,
        share_prefix=recipe.share_prefix,
        recompute=recipe.recompute,
        reference=reference,
        rank=recipe.rank if recipe.init_adapter is None and lora.modules else None,
        optimizer=recipe.optimizer,
    )
    if recipe.recompute == "all" and not (sizing.is_fused or skeleton.supports_gradient_checkpointing):
        raise InputError(
            f"recompute 'all' cannot be used: transformers cannot recompute the layers of '{source.name}'."
        )
    return _spread_out(sizing, recipe.processes, recipe.shard)


def _spread_out(sizing: Sizing, processes: int, shard: str) -> Sizing:
    """The first way that fits, from the fastest to the smallest."""
    if processes == 1:
        if shard == "fsdp":
            notify("shard is 'fsdp', but one process holds the whole model. Pass --processes to share it out.")
        return sizing.with_tables_placed()
    sizing, obstacle = replace(sizing, spread=Spread(processes)), why_not_sharded(sizing.skeleton, sizing.storage)
    if obstacle and shard == "fsdp":
        raise InputError(f"shard 'fsdp' cannot be used: {obstacle}.")
    whole = sizing.with_tables_placed()
    if obstacle and shard == "auto" and not whole.planner().plan().fits:
        notify(f"the model cannot be sharded: {obstacle}.")
    ways = [whole] * (shard != "fsdp") + ([] if obstacle or shard == "none" else sizing.sharded())
    plans = ((way, way.planner().plan()) for way in ways[:-1])
    return next((way for way, plan in plans if plan.fits), ways[-1])
