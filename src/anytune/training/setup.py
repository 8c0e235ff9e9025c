"""What `train` and `plan` both make of a recipe, with no weights."""

from pathlib import Path

from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.targets import short_names
from anytune.models.loading.source import ModelSource
from anytune.notices import notify
from anytune.planner.fitting import planner_for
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


def sizing_for(recipe, source, meta_model, device, precision, lora, rows, free_memory=None):  # TEMPORARY
    lora = with_room_for_new_tokens(meta_model, lora, rows.added_ids)
    return planner_for(recipe, source, device, precision, lora, rows, free_memory).sizing
