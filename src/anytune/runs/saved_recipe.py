"""A run's own recipe, read as that run means it wherever its folder now lies."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anytune.recipe.files import make_recipe, read_yaml
from anytune.recipe.schema import Recipe
from anytune.runs.migration import implied_keys
from anytune.runs.record import RECIPE_FILE, read_record


def saved_rows_name(key: str) -> str:
    return f"saved_{key}.jsonl"


def read_run_recipe(folder: Path) -> dict[str, Any]:
    """The values in a run's recipe.yaml. Those of format 1 gain the keys that say what they meant then."""
    return implied_keys(folder, read_record(folder) or {}) | read_yaml(folder / RECIPE_FILE)


def recipe_for(file: str | os.PathLike[str] | None, keys: Mapping[str, Any], edits: Sequence[str] = ()) -> Recipe:
    """As `make_recipe`. With `resume`, a run's folder and its recipe each stand for the other."""
    resumes = keys.get("resume") and isinstance(keys.get("out"), (str, os.PathLike))
    if file is None and resumes and not ("data" in keys and {"model", "init_adapter"} & keys.keys()):
        saved = Path(keys["out"]).expanduser() / RECIPE_FILE
        file = saved if os.path.isfile(saved) else None  # noqa: PTH113 (it raises for no path)
    path = Path(file or "").expanduser().absolute()
    if path.name != RECIPE_FILE or not (record := read_record(path.parent)):
        return _as_its_run_read_it(make_recipe(file, keys, edits), keys)
    values, moved = read_yaml(path), {"out": path.parent} if keys.get("resume") else {}
    for key in ("data", "eval_data"):
        is_replaced = key == "eval_data" and keys.get("eval_split") is not None
        if values.get(key) == str(Path(str(values.get("out")), saved_rows_name(key))) and not is_replaced:
            moved[key] = path.parent / saved_rows_name(key)
    migrated = {key: value for key, value in implied_keys(path.parent, record).items() if key not in values}
    return make_recipe(path, {**migrated, **moved, **keys}, edits)


def _as_its_run_read_it(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    """For a resume of a run that began in format 1, when no built-in or foreign recipe gave these keys."""
    out = Path(recipe.out or "").expanduser()
    if not recipe.resume or implied_keys(out, read_record(out) or {}).get("inherit", True):
        return recipe
    newer = {"long_rows", "eos_token", "classify"} - flags.keys()
    return recipe.model_copy(update={key: Recipe.model_fields[key].default for key in newer})
