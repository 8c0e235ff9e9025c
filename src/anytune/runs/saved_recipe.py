"""A run's own recipe, read as that run means it wherever its folder now lies."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from anytune.notices import notify
from anytune.recipe import LABELLING_KEYS, MIGRATED_KEYS, TOKENIZER_KEYS
from anytune.recipe.files import borrowed_values, checked_recipe, make_recipe, read_yaml
from anytune.recipe.schema import Recipe
from anytune.runs.record import RECIPE_FILE, read_record

_REWORDED = TOKENIZER_KEYS | LABELLING_KEYS - {"max_length"}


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
    then = {key: x for key, x in record["identity"]["settings"].items() if key in _REWORDED - MIGRATED_KEYS}
    return checked_recipe({key: x for key, x in values.items() if key not in _REWORDED} | then, flags, {})


# How format 1's audit tells of a row with damaged bytes, and of a file in a code page, which it names.
_DAMAGED, _IN_CODE_PAGE = "it holds bytes that are not text", "' is not UTF-8, and was read as "
_CODECS = {f"Windows-{number}": f"cp{number}" for number in (874, 932, 949, 950, *range(1250, 1258))}
_CODECS |= {"Windows-936": "gb18030", "Mac Roman": "mac_roman"}


def implied_keys(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The values that a run took for keys that its command did not set. Empty for a damaged record."""
    with suppress(KeyError, TypeError, AttributeError):
        return _keys_of_format_1(folder, record) if record["format_version"] == 1 else {**record["identity"]["implied"]}
    return {}


def began_in_format_1(implied: Mapping[str, Any]) -> bool:
    """By a run's `implied_keys`. A resume gives it a newer format, and keeps those."""
    return "inherit" in implied


def _keys_of_format_1(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Only those that may have mattered to the run. Its record does not say what shapes its eval_data had."""

    identity, data, audit = record["identity"], record["data"], record["audit"]
    settings = identity["settings"]
    has_eval_data = identity["fingerprints"]["eval_data"] is not None and settings["eval_split"] is None
    keys = {"max_length": settings["max_length"], "blank_answers": "train", "inherit": False}
    if has_eval_data or alpaca_share(record):
        keys["alpaca_preamble"] = True
    if has_eval_data or data["rows_cut"]:
        keys["long_text"] = "cut"
    if has_eval_data and audit["has_one_system"]:
        keys["share_system"] = False
    if settings["system"] == "":
        keys["empty_system_turn"] = True
    if encoding := _encoding(folder, audit):
        keys["encoding"] = encoding
    return keys


def _encoding(folder: Path, audit: dict[str, Any]) -> str | None:
    """Where detection might now give another, and one encoding is right for all the run's files."""
    guesses = [remark.split(_IN_CODE_PAGE)[:2] for remark in audit["remarks"] if _IN_CODE_PAGE in remark]
    if not guesses:
        skipped = [listing for listing in audit["listings"] if listing["heading"].endswith("skipped")]
        may_be_damaged = any(_DAMAGED in str(x["first"]) or x["rows"] > len(x["first"]) for x in skipped)
        return "utf-8" if may_be_damaged else None
    by_file = {Path(file[1:]).name: _CODECS.get(told.split(" (")[0].split(".")[0]) for file, told in guesses}
    codecs = {by_file.get(Path(entry).name) for key in ("data", "eval_data") for entry in saved_entries(folder, key)}
    return codecs.pop() if len(codecs) == 1 else None


def saved_entries(folder: Path, key: str) -> list[str]:
    """The names in `data` or `eval_data` of a run's recipe."""
    try:
        # Not by `read_yaml`, since the model library imports this module and does without pydantic.
        given = yaml.safe_load((folder / RECIPE_FILE).read_bytes()).get(key) or []
    except (OSError, ValueError, AttributeError, RecursionError, yaml.YAMLError):
        return []
    return [given] if isinstance(given, str) else given


def alpaca_share(record: Mapping[str, Any]) -> float:
    """The share of a run's rows that had an instruction, and so would get Alpaca's preamble."""
    # Every command imports this module, and start-up need not wait for these.
    from anytune.data.chat.named import ALPACA_PREAMBLES
    from anytune.data.shapes.interpreter import MAPPED

    shapes = record.get("data", {}).get("shapes", {})
    columns = record.get("identity", {}).get("settings", {}).get("columns") or {}
    rows = shapes.get("Alpaca", 0)
    # `columns` may name the instruction, or leave it to be detected. The audit's example row then has the preamble.
    example = str(record.get("audit", {}).get("example"))
    if "instruction" in columns or "input" in columns or any(text in example for text in ALPACA_PREAMBLES):
        rows += shapes.get(MAPPED, 0)
    return rows / max(sum(shapes.values()), 1)
