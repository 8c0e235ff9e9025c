"""What a run takes from the one that it starts from, for the keys that its own recipe does not set."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.notices import abridged, notify
from anytune.recipe import COLUMN_KEYS, TOKENIZER_KEYS
from anytune.recipe.files import make_recipe
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import StoredAdapter, base_of
from anytune.runs.opening import record_of
from anytune.runs.trained_recipe import LOST_SYSTEM, is_system_lost, saved_values, trained_system

_LONGEST_SHOWN = 60


def _given(recipe: Recipe) -> set[str]:
    return {key for key in recipe.model_fields_set if getattr(recipe, key) is not None}


def unset_in(recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose keys the recipe leaves out, or gives as null."""
    return {key: value for key, value in values.items() if key not in _given(recipe)}


def offered_by_start(recipe: Recipe, adapter: StoredAdapter | None) -> dict[str, Any]:
    """The unset keys that init_adapter, or else a model that anytune trained, has a value for."""
    folder = Path(recipe.init_adapter or recipe.model or "").expanduser()
    saved = saved_values(folder, record_of(folder), _given(recipe))
    values = {key: value for key, value in saved.items() if key in COLUMN_KEYS | TOKENIZER_KEYS}
    if recipe.system is None:
        if (system := trained_system(folder, saved)) is None and is_system_lost(folder):
            raise InputError(f"'{folder}' {LOST_SYSTEM}")
        values |= {"system": system, "empty_system_turn": system == ""}
    if adapter is not None:
        base, revision = base_of(folder, adapter)
        # A checkpoint names the base as it lay then, and the run's recipe as it lay last.
        base = saved.get("model", base) if base == adapter.base_model else base
        values |= {"model": base, "revision": revision if recipe.model in (None, base) else None}
        values |= {"quantize": adapter.quantize, "rope_scaling": adapter.rope_scaling}
    offered = unset_in(
        recipe, {key: x for key, x in values.items() if x not in (None, Recipe.model_fields[key].default)}
    )
    checked = make_recipe(None, offered)
    return {key: getattr(checked, key) for key in offered}


def tell_of_inherited(recipe: Recipe, inherited: Mapping[str, Any]) -> None:
    shown = {key: abridged(json.dumps(x, ensure_ascii=False), _LONGEST_SHOWN) for key, x in inherited.items()}
    if shown:
        taken = ", ".join(f"{key} {value}" for key, value in shown.items())
        notify(f"as in '{recipe.init_adapter or recipe.model}': {taken}. --no-inherit would take none.")
