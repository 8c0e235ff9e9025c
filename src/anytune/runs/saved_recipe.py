"""A run's own recipe, read as that run means it wherever its folder now lies."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anytune.notices import notify
from anytune.recipe.files import borrowed_values, checked_recipe, make_recipe, read_yaml
from anytune.recipe.kinds import MIGRATED, OF_ENCODING, OF_TOKENIZER
from anytune.recipe.schema import Recipe
from anytune.runs.migration import began_in_format_1, implied_keys
from anytune.runs.record import RECIPE_FILE, read_record

_REWORDED = OF_TOKENIZER | OF_ENCODING - {"max_length"}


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
        return (file and _as_its_run_read_it(file, keys, edits)) or make_recipe(file, keys, edits)
    values, moved = read_yaml(path), {"out": path.parent} if keys.get("resume") else {}
    for key in ("data", "eval_data"):
        is_replaced = key == "eval_data" and keys.get("eval_split") is not None
        if values.get(key) == str(Path(str(values.get("out")), saved_rows_name(key))) and not is_replaced:
            moved[key] = path.parent / saved_rows_name(key)
    migrated = {key: value for key, value in implied_keys(path.parent, record).items() if key not in values}
    return make_recipe(path, {**migrated, **moved, **keys}, edits)


def _as_its_run_read_it(file: str | os.PathLike[str], flags: Mapping[str, Any], edits: Sequence[str]) -> Recipe | None:
    """For the resume of a run that began in format 1, from a built-in recipe or another trainer's file. Else None.

    Those then gave other wordings, and were refused less often. Their other keys are compared with the run's as usual.
    """
    values = borrowed_values(file, flags, edits)
    out, resumes = ({**values, **flags}.get(key) for key in ("out", "resume"))
    if not (values and resumes and isinstance(out, (str, os.PathLike))):
        return None
    record = read_record(folder := Path(out).expanduser()) or {}
    if not began_in_format_1(implied_keys(folder, record)):
        return None
    notify(f"'{file}' is read as it was when the run began, with the template and wording in '{folder / RECIPE_FILE}'.")
    then = {key: x for key, x in record["identity"]["settings"].items() if key in _REWORDED - MIGRATED}
    return checked_recipe({key: x for key, x in values.items() if key not in _REWORDED} | then, flags, {})
