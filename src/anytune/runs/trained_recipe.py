"""The recipe keys with which a run, an adapter or a model is opened again."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from anytune.recipe.kinds import OF_ENCODING, OF_PLACE, OF_TOKENIZER, OF_WEIGHTS
from anytune.runs.asking import read_public_keys
from anytune.runs.migration import implied_keys
from anytune.runs.opening import Opened
from anytune.runs.provenance import is_stray_checkpoint, stray_settings
from anytune.runs.record import RECIPE_FILE, has_lost_its_system, home_of, read_system
from anytune.runs.saved_recipe import read_run_recipe

LOST_SYSTEM = (
    "was trained on chats that shared a system prompt, which it did not save and its data no longer gives. "
    'Pass --system with that prompt, or --system "" for none.'
)


def trained_values(name: str, opened: Opened, record: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """`record` is the run.json, if `name` is a run's. The caller overrides the keys that are `given`."""
    values: dict[str, Any] = {"model": name}
    inherited = OF_ENCODING
    # A full fine-tune is its own base.
    if (adapter := opened.adapter) is not None:
        values = {"model": adapter.base_model, "revision": adapter.revision}
        values |= {"quantize": adapter.quantize or "none", "rope_scaling": adapter.rope_scaling}
        inherited |= OF_WEIGHTS if opened.has_own_base or opened.is_on_hub else OF_WEIGHTS | OF_PLACE
    saved = saved_values(opened.folder, record, given)
    values |= {key: value for key, value in saved.items() if key in inherited | OF_TOKENIZER}
    return values | {"revision": None} if "model" in given else values


def saved_values(folder: Path, record: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """All that a run, a checkpoint or an export says of its recipe, but for what its tokenizer has."""
    if is_stray_checkpoint(home := home_of(folder)):
        return implied_keys(home, record) | stray_settings(home, given)
    if record and (home / RECIPE_FILE).is_file():
        saved = read_run_recipe(home)
    elif record:
        saved = implied_keys(home, record) | record.get("identity", {}).get("settings", {})
    else:
        saved = read_public_keys(home)
    return {key: value for key, value in saved.items() if key not in OF_TOKENIZER}


def own_system(folder: Path, saved: Mapping[str, Any]) -> str | None:
    """The system prompt with which a run is asked. It is empty only if its chats opened with an empty turn."""
    if (system := read_system(folder)) is not None or has_lost_its_system(folder):
        return system
    return saved.get("system") or ("" if saved.get("empty_system_turn") and saved.get("system") == "" else None)
