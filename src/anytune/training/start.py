"""What a run starts from: a base model, a new or a stored adapter, a tokenizer, and the recipe keys that they imply.

A run that starts from an adapter, or from a model that anytune trained, inherits the keys that shaped that run, unless
its own recipe sets them. Nothing here loads the base's weights.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.images.families import why_no_images
from anytune.model_types import Tokenizer
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.methods import Method, check_loftq
from anytune.models.adapters.targets import short_names
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import weights_to_store
from anytune.models.towers import in_vision_tower
from anytune.notices import abridged, notify
from anytune.recipe import COLUMN_KEYS, TOKENIZER_KEYS
from anytune.recipe.files import make_recipe, require
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import CONFIG_FILE, StoredAdapter, base_of, read_adapter
from anytune.runs.opening import check_base_is_same, record_of
from anytune.runs.peft_format import usual_rank_and_alpha
from anytune.runs.record import INIT_ADAPTER_FOLDER, is_anytune_output, read_record, run_folder_of
from anytune.runs.trained_recipe import (
    LOST_SYSTEM,
    is_system_lost,
    saved_values,
    source_of,
    trained_system,
    with_adapter_of_model,
)
from anytune.training.identity import Identity

_METHOD_KEYS = tuple(field.name for field in dataclasses.fields(Method))
_LONGEST_SHOWN = 60


@dataclass(frozen=True)
class Start:
    # The recipe with every key that the start decides, except `offered_columns`.
    recipe: Recipe
    source: ModelSource
    # The adapter that trains. A new one has shapes and no values.
    lora: Lora
    stored: StoredAdapter | None
    # The folder that the stored adapter was read from.
    folder: Path | None
    # The run being resumed, if that folder is the run's own copy of its init_adapter.
    copied_in: Path | None
    # Values for keys that the recipe did not set, taken from the start or from the run being resumed.
    implied: Mapping[str, Any]
    # The start's `columns`, which apply only if the new rows have them.
    offered_columns: Mapping[str, str] | None

    def implied_for(self, splits: Splits) -> Mapping[str, Any]:
        """`implied`, with the offered columns if the rows had them."""
        return {**self.implied, "columns": self.offered_columns} if splits.takes_columns else self.implied

    def source_for(self, splits: Splits) -> ModelSource:
        """The model with its vision tower if the rows have images. Refuses what such rows, or their lack, rule out."""
        recipe = self.recipe
        if recipe.train_vision and recipe.init_adapter is None and not (splits.images and splits.images.per_row):
            raise InputError(
                "train_vision is set, but no training row has an image. 'anytune data' shows how rows are read."
            )
        if splits.images and recipe.objective == "distill":
            raise InputError(
                "A teacher cannot be shown images. Have it write answers with 'anytune predict', and train on those."
            )
        return self.source.seeing() if splits.images else self.source

    def tokenizer(self) -> Tokenizer:
        """The earlier run's tokenizer, if the trained template or token rows need it, and else the base's."""
        recipe, source, tokens = self.recipe, self.source, self.lora.tokens
        # The checkpoint of a full fine-tune is a local model, whose tokenizer lies in its run's folder.
        given = recipe.init_adapter or (source.name if source.commit is None else None)
        if self.copied_in is not None or given is None:
            return source.tokenizer(self.copied_in)
        run = run_folder_of(Path(given))
        is_trained = is_anytune_output(run) if recipe.inherit else read_record(run)
        return source.tokenizer(run if is_trained or tokens.trained or tokens.resizes(source.meta_model()) else None)


def find_start(recipe: Recipe, before: Identity | None = None, out: Path | None = None) -> Start:
    """Resolve and check what the recipe starts from.

    `before` is the run in `out` that is being resumed. It keeps what it inherited, since its start may be gone.
    """
    if recipe.inherit and (before is None or (before.init_adapter and not recipe.init_adapter)):
        recipe = with_adapter_of_model(recipe)
    if recipe.method == "full" and recipe.init_adapter is not None:
        raise InputError(
            "method 'full' cannot start from init_adapter. Merge that with 'anytune export --to merged', "
            "and give the result as the model."
        )
    folder, copied_in = Path(recipe.init_adapter).expanduser() if recipe.init_adapter else None, None
    if before and out and before.began_at(recipe.init_adapter) and (out / INIT_ADAPTER_FOLDER / CONFIG_FILE).is_file():
        folder, copied_in = out / INIT_ADAPTER_FOLDER, out
    stored = None if folder is None else read_adapter(folder)

    implied = dict(before.implied) if before else _inheritable(recipe, stored) if recipe.inherit else {}
    if (columns := _unset_in(recipe, implied).get("columns")) is not None:
        del implied["columns"]
    # A resume takes its commit from `before.pinned`, since a commit belongs to the model as that was named then.
    inherited = _unset_in(recipe, {key: x for key, x in implied.items() if before is None or key != "revision"})
    recipe = recipe.model_copy(update=inherited)

    if recipe.model is None and stored is not None and recipe.inherit:
        raise InputError(f"Adapter '{recipe.init_adapter}' does not name its base. Pass that with --model.")
    require(recipe, "model")
    try:
        source = source_of(recipe, before.pinned(str(recipe.model), recipe.revision) if before else None)
    except InputError as error:
        if "model" not in inherited:
            raise
        raise InputError(f"{error} That is the base which init_adapter names. Pass --model.") from error
    if folder and before is None and "model" in inherited:
        check_base_is_same(folder, source, False, "Pass --model: the original, or this one to train on it anyway")

    if recipe.processor_args and (reason := why_no_images(source.config)):
        raise InputError(f"processor_args is set, but {reason}. Leave it out.")
    if recipe.train_vision or (stored is not None and stored.changes_tower(source.meta_model())):
        source = source.seeing()
    recipe, meta_model = _checked_method(recipe, source), source.meta_model()
    if stored is None:
        lora = method_of(recipe).shapes(meta_model, source.checkpoint_dtype)
    else:
        stored = stored.fitted_to(meta_model, str(recipe.init_adapter))
        lora = stored.lora
    _refuse_training_quantized_weights(recipe, source, lora)
    if stored is not None:
        recipe = _with_keys_of_adapter(recipe, source, stored, is_resumed=before is not None)
    return Start(recipe, source, lora, stored, folder, copied_in, implied, columns)


def method_of(recipe: Recipe) -> Method:
    return Method(**{key: getattr(recipe, key) for key in _METHOD_KEYS})


def note_inherited(recipe: Recipe, inherited: Mapping[str, Any]) -> None:
    shown = [f"{key} {abridged(json.dumps(x, ensure_ascii=False), _LONGEST_SHOWN)}" for key, x in inherited.items()]
    if shown:
        origin = recipe.init_adapter or recipe.model
        notify(f"these keys are inherited from '{origin}': {', '.join(shown)}. --no-inherit turns this off.")


def _given(recipe: Recipe) -> set[str]:
    return {key for key in recipe.model_fields_set if getattr(recipe, key) is not None} - (
        {"lr"} if recipe.lr == "auto" else set()
    )


def _unset_in(recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `values` whose keys the recipe leaves out, or gives as null."""
    return {key: value for key, value in values.items() if key not in _given(recipe)}


def _inheritable(recipe: Recipe, adapter: StoredAdapter | None) -> dict[str, Any]:
    """Values for the recipe's unset keys, from init_adapter or else from a model that anytune trained."""
    folder = Path(recipe.init_adapter or recipe.model or "").expanduser()
    saved = saved_values(folder, record_of(folder), _given(recipe))
    values = {key: value for key, value in saved.items() if key in {*COLUMN_KEYS, *TOKENIZER_KEYS, "processor_args"}}
    if recipe.system is None:
        if (system := trained_system(folder, saved)) is None and is_system_lost(folder):
            raise InputError(f"'{folder}' {LOST_SYSTEM}")
        values |= {"system": system, "empty_system_turn": system == ""}
    if adapter is not None:
        base, revision = base_of(folder, adapter)
        # A checkpoint names the base's path when it was saved. The run's recipe has the latest path.
        base = saved.get("model", base) if base == adapter.base_model else base
        values |= {"model": base, "revision": revision if recipe.model in (None, base) else None}
        values |= {"quantize": adapter.quantize, "rope_scaling": adapter.rope_scaling}
    unusual = {key: x for key, x in values.items() if x not in (None, Recipe.model_fields[key].default)}
    offered = _unset_in(recipe, unusual)
    checked = make_recipe(None, offered)
    return {key: getattr(checked, key) for key in offered}


def _checked_method(recipe: Recipe, source: ModelSource) -> Recipe:
    """The recipe, with the keys that its method or its model has no use for reset."""
    if recipe.method != "full":
        recipe = recipe.model_copy(update={"quantize": source.quantize_for(recipe.quantize)})
        if recipe.init == "loftq" and recipe.init_adapter is None:
            check_loftq(source, is_quantized=recipe.quantize != "none")
        return recipe
    if source.quantization or recipe.quantize != "none":
        cause, fix = f"quantize is '{recipe.quantize}'", "Leave out quantize"
        if source.quantization:
            cause, fix = f"'{source.name}' is stored in {source.quantization.upper()}", "Give the unquantised model"
        raise InputError(f"method 'full' trains the base's own weights, but {cause}. {fix}, or use method 'lora'.")
    defaults = {
        key: Recipe.model_fields[key].default
        for key in (*_METHOD_KEYS, "dropout")
        if key not in ("method", "train_vision")
    }
    if unused := [key for key, default in defaults.items() if getattr(recipe, key) != default]:
        notify(f"method 'full' has no adapter, so it does not use the recipe's {', '.join(unused)}.")
    return recipe.model_copy(update=defaults)


def _refuse_training_quantized_weights(recipe: Recipe, source: ModelSource, lora: Lora) -> None:
    is_quantized = source.quantization or recipe.quantize != "none"
    if is_quantized and (both := lora.full.values.keys() & weights_to_store(source.meta_model()).keys()):
        raise InputError(f"modules_to_save takes in '{min(both)}', which is quantised. Leave out one or the other.")


def _with_keys_of_adapter(recipe: Recipe, source: ModelSource, stored: StoredAdapter, is_resumed: bool) -> Recipe:
    """The recipe with the method, rank and targets that init_adapter's matrices fix."""
    origin, lora, meta_model = str(recipe.init_adapter), stored.lora, source.meta_model()
    stored.note_if_base_differs(recipe.quantize, origin)
    stored.note_if_rope_differs(recipe.rope_scaling or None, origin)
    rank, alpha = usual_rank_and_alpha(lora)
    own = {
        "method": "dora" if lora.is_dora else "lora",
        "rank": rank,
        "alpha": alpha,
        "targets": tuple(short_names(meta_model, [x for x in lora.modules if not in_vision_tower(meta_model, x)])),
        "rslora": lora.rslora,
        "init": "default",
        "modules_to_save": tuple(short_names(meta_model, lora.full.modules)) or None,
        "bias": lora.full.bias,
        "train_vision": any(in_vision_tower(meta_model, name) for name in lora.modules),
    }
    overruled = [key for key in own if key in recipe.model_fields_set and getattr(recipe, key) != own[key]]
    # These keys ask to train weights that the adapter does not have.
    lacked = [
        x
        for x in overruled
        if x in ("method", "modules_to_save", "bias", "train_vision") and own[x] in ("lora", None, "none", False)
    ]
    if lacked and not is_resumed:
        raise InputError(
            f"The recipe sets {' and '.join(lacked)}, but init_adapter '{origin}' was trained without, and only its "
            "own weights train. Leave that out, or merge the adapter with 'anytune export --to merged' and give the "
            "result as the model."
        )
    if overruled:
        notify(
            f"init_adapter brings its own {' and '.join(overruled)}, which its stored matrices fix. "
            "The recipe's values are not used."
        )
    return recipe.model_copy(update={**own, "init_adapter": str(Path(origin).expanduser().resolve())})
