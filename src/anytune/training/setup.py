"""What `train` and `plan` both make of a recipe, with no weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.memory import Room, room_on
from anytune.hardware.precision import Precision
from anytune.models.loading import choose_storage
from anytune.models.lora import Lora
from anytune.models.source import ModelSource
from anytune.models.targets import short_names
from anytune.notices import in_units, notify
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import StoredAdapter, read_adapter
from anytune.runs.peft_format import usual_rank_and_alpha
from anytune.runs.record import home_of, read_record
from anytune.training.inputs import Splits
from anytune.training.method import checked_method, method_of, refuse_quantized_masters
from anytune.training.new_tokens import with_room_for_new_tokens
from anytune.training.sizing import Sizing, reads_stored_weights
from anytune.training.spread import Spread, why_not_sharded


def starting_adapter(
    recipe: Recipe, source: ModelSource, copy: Path | None = None
) -> tuple[Recipe, Lora, StoredAdapter | None]:
    """A new one has no values yet. Also the recipe, with what a stored adapter decides.

    A `copy` of init_adapter is read in its place.
    """
    recipe, skeleton = checked_method(recipe, source), source.skeleton()
    if recipe.init_adapter is None:
        refuse_quantized_masters(recipe, source, shapes := method_of(recipe).shapes(skeleton, source.checkpoint_dtype))
        return recipe, shapes, None
    folder = Path(recipe.init_adapter).expanduser()
    stored = read_adapter(copy or folder).fitted_to(skeleton, recipe.init_adapter)
    refuse_quantized_masters(recipe, source, stored.lora)
    stored.tell_if_base_differs(recipe.quantize, recipe.init_adapter)
    stored.tell_if_rope_differs(recipe.rope_scaling, recipe.init_adapter)
    lora, (rank, alpha) = stored.lora, usual_rank_and_alpha(stored.lora)
    own = {
        "method": "dora" if lora.is_dora else "lora",
        "rank": rank,
        "alpha": alpha,
        "targets": tuple(short_names(skeleton, lora.modules)),
        "rslora": lora.rslora,
        "init": "default",
        "modules_to_save": tuple(short_names(skeleton, lora.whole.modules)) or None,
        "bias": lora.whole.bias,
    }
    if overruled := [key for key in own if key in recipe.model_fields_set and getattr(recipe, key) != own[key]]:
        notify(f"init_adapter brings its own {' and '.join(overruled)}; the recipe's values are not used.")
    return recipe.model_copy(update={**own, "init_adapter": str(folder.resolve())}), lora, stored


def starting_tokenizer(recipe: Recipe, source: ModelSource, start: Lora) -> Any:
    """A run goes on with the template that it was trained with, and token rows mean what their tokenizer says."""
    # The checkpoint of a full fine-tune is a model, with its run's tokenizer.
    given = recipe.init_adapter or (source.name if source.commit is None else None)
    folder = home_of(Path(given)) if given else None
    has_own_tokens = start.tokens.trained or start.tokens.resizes(source.skeleton())
    return source.tokenizer(folder if folder and (has_own_tokens or read_record(folder)) else None)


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
