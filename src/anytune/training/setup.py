"""What `train` and `plan` both make of a recipe, with no weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from anytune.data.splits import Splits
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory, free_memory_on
from anytune.hardware.precision import Precision
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.targets import short_names
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import choose_storage
from anytune.notices import in_units, notify
from anytune.planner.parallelism import Parallelism, why_not_sharded
from anytune.planner.sizing import Sizing, reads_stored_weights
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import StoredAdapter
from anytune.runs.peft_format import usual_rank_and_alpha
from anytune.training.method import checked_method, method_of, refuse_quantized_masters
from anytune.training.new_tokens import with_room_for_new_tokens


def starting_adapter(
    recipe: Recipe, source: ModelSource, stored: StoredAdapter | None = None, is_resumed: bool = False
) -> tuple[Recipe, Lora, StoredAdapter | None]:
    """The recipe with what a stored adapter decides, the adapter that trains, and the stored one fitted to the base."""
    recipe, meta_model = checked_method(recipe, source), source.meta_model()
    if stored is None or (origin := recipe.init_adapter) is None:
        refuse_quantized_masters(
            recipe, source, shapes := method_of(recipe).shapes(meta_model, source.checkpoint_dtype)
        )
        return recipe, shapes, None
    stored = stored.fitted_to(meta_model, origin)
    refuse_quantized_masters(recipe, source, stored.lora)
    stored.note_if_base_differs(recipe.quantize, origin)
    stored.note_if_rope_differs(recipe.rope_scaling or None, origin)
    lora, (rank, alpha) = stored.lora, usual_rank_and_alpha(stored.lora)
    own = {
        "method": "dora" if lora.is_dora else "lora",
        "rank": rank,
        "alpha": alpha,
        "targets": tuple(short_names(meta_model, lora.modules)),
        "rslora": lora.rslora,
        "init": "default",
        "modules_to_save": tuple(short_names(meta_model, lora.whole.modules)) or None,
        "bias": lora.whole.bias,
    }
    overruled = [key for key in own if key in recipe.model_fields_set and getattr(recipe, key) != own[key]]
    # These would train weights that the adapter does not have.
    lacked = [x for x in overruled if x in ("method", "modules_to_save", "bias") and own[x] in ("lora", None, "none")]
    if lacked and not is_resumed:
        raise InputError(
            f"The recipe sets {' and '.join(lacked)}, but init_adapter '{origin}' was trained without, and only its "
            "own weights train. Leave that out, or merge the adapter with 'anytune export --to merged' and give the "
            "result as the model."
        )
    if overruled:
        notify(f"init_adapter brings its own {' and '.join(overruled)}; the recipe's values are not used.")
    return recipe.model_copy(update={**own, "init_adapter": str(Path(origin).expanduser().resolve())}), lora, stored


def sizing_for(
    recipe: Recipe,
    source: ModelSource,
    meta_model: Any,
    device: Device,
    precision: Precision,
    lora: Lora,
    rows: Splits,
    free_memory: FreeMemory | None = None,
) -> Sizing:
    free_memory = free_memory or free_memory_on(device, recipe.memory_limit_bytes, recipe.processes)
    if recipe.memory_limit is not None and not free_memory.is_requested:
        notify(
            f"memory_limit is {recipe.memory_limit}, but there is only {in_units(free_memory.limit_bytes)} to plan with."
        )
    if device.is_cpu and free_memory.is_requested and free_memory.earlier_peak_bytes > free_memory.limit_bytes:
        _tell_of_peak(free_memory, rows)
    if recipe.keep_best and device.is_cpu:
        # The best weights so far, and for a moment those that beat them.
        copies = 2 * 4 * sum(tensor.numel() for tensor in lora.trained_tensors().values())
        free_memory = replace(free_memory, taken_bytes=free_memory.taken_bytes + copies)
    storage = choose_storage(source, meta_model, device.torch_device, precision.compute, recipe.quantize)
    reference = recipe.kernels == "reference"
    # Any other matmul would widen the whole head for each pass.
    narrow = bool(storage.narrow) and not reference and reads_stored_weights(device, storage)
    sizing = Sizing(
        meta_model,
        replace(storage, narrow_vocabulary=narrow),
        device,
        free_memory,
        with_room_for_new_tokens(meta_model, lora, rows.added_ids),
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
    if recipe.recompute == "all" and not (sizing.is_fused or meta_model.supports_gradient_checkpointing):
        raise InputError(
            f"recompute 'all' cannot be used: transformers cannot recompute the layers of '{source.name}'."
        )
    return _spread_out(sizing, recipe.processes, recipe.shard)


def _tell_of_peak(free_memory: FreeMemory, rows: Splits) -> None:
    """The plan covers only what comes after the data has been read."""
    if isinstance(rows.training, StoredExamples):
        store = rows.training.store
        notify(
            f"the process had taken {in_units(free_memory.earlier_peak_bytes)} by the time the data was read, and "
            f"memory_limit is {in_units(free_memory.limit_bytes)}. A row is read whole, and the longest is "
            f"{store.origin(int(store.index['full_length'].argmax()))}."
        )


def _spread_out(sizing: Sizing, processes: int, shard: str) -> Sizing:
    """The first way that fits, from the fastest to the smallest."""
    if processes == 1:
        if shard == "fsdp":
            notify("shard is 'fsdp', but one process holds the whole model. Pass --processes to share it out.")
        return sizing.with_tables_placed()
    sizing, obstacle = (
        replace(sizing, parallelism=Parallelism(processes)),
        why_not_sharded(sizing.meta_model, sizing.storage),
    )
    if obstacle and shard == "fsdp":
        raise InputError(f"shard 'fsdp' cannot be used: {obstacle}.")
    whole = sizing.with_tables_placed()
    if obstacle and shard == "auto" and not whole.planner().plan().fits:
        notify(f"the model cannot be sharded: {obstacle}.")
    ways = [whole] * (shard != "fsdp") + ([] if obstacle or shard == "none" else sizing.sharded())
    plans = ((way, way.planner().plan()) for way in ways[:-1])
    return next((way for way, plan in plans if plan.fits), ways[-1])
