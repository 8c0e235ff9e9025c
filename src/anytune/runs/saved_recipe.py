"""Reads a run's recipe.yaml so that it means what it meant to that run, even if the folder has moved.

A recipe of format 1 lacks keys that were added later, so their values are inferred from the run's record. The run's
files stay as they are until it is resumed. Commands import this module at start-up, so it imports no torch.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from anytune.errors import InputError
from anytune.notices import notify
from anytune.recipe import CODE_KEYS, LABELLING_KEYS, MIGRATED_KEYS, TOKENIZER_KEYS
from anytune.recipe.files import borrowed_values, builtin_recipes, checked_recipe, make_recipe, read_yaml
from anytune.recipe.schema import Recipe
from anytune.runs.record import RECIPE_FILE, read_record

_PROMPT_KEYS = TOKENIZER_KEYS | LABELLING_KEYS - {"max_length"}
_TUNED_KEYS = {"lr", "epochs", "min_steps", "metrics", "batch_size", "keep_best"}

# The defaults of a run that records no objective, whatever `auto` would now make of its data and its method.
EARLIER_DEFAULTS = {"objective": "sft", "lr": 2e-4}

# The words with which format 1's audit reports a row with damaged bytes, and a file in a code page.
_DAMAGED, _IN_CODE_PAGE = "it holds bytes that are not text", "' is not UTF-8, and was read as "
_CODECS = {f"Windows-{number}": f"cp{number}" for number in (874, 932, 949, 950, *range(1250, 1258))}
_CODECS |= {"Windows-936": "gb18030", "Mac Roman": "mac_roman"}


def saved_rows_name(key: str) -> str:
    return f"saved_{key}.jsonl"


def read_run_recipe(folder: Path) -> dict[str, Any]:
    """The values in a run's recipe.yaml, with its `implied_keys`."""
    return implied_keys(folder, read_record(folder) or {}) | read_yaml(folder / RECIPE_FILE)


def recipe_for(file: str | os.PathLike[str] | None, keys: Mapping[str, Any], edits: Sequence[str] = ()) -> Recipe:
    """Like `make_recipe`, but aware of runs: with `resume`, either `out` or a run's recipe.yaml implies the other."""
    resumes = keys.get("resume") and isinstance(keys.get("out"), (str, os.PathLike))
    if file is None and resumes and not ("data" in keys and {"model", "init_adapter"} & keys.keys()):
        saved = Path(keys["out"]).expanduser() / RECIPE_FILE
        file = saved if os.path.isfile(saved) else None  # noqa: PTH113 (Path.is_file can raise)
    path = Path(file or "").expanduser().absolute()
    if path.name != RECIPE_FILE or not (record := read_record(path.parent)):
        return (file and _as_format_1_read_it(file, keys, edits)) or make_recipe(file, keys, edits)
    values, moved = read_yaml(path), {"out": path.parent} if keys.get("resume") else {}
    for key in ("data", "eval_data"):
        is_replaced = key == "eval_data" and keys.get("eval_split") is not None
        if values.get(key) == str(Path(str(values.get("out")), saved_rows_name(key))) and not is_replaced:
            moved[key] = path.parent / saved_rows_name(key)
    migrated = {key: value for key, value in implied_keys(path.parent, record).items() if key not in values}
    return make_recipe(path, {**migrated, **moved, **keys}, edits)


def recipe_to_continue(run: Path, keys: Mapping[str, Any]) -> Recipe:
    """The recipe of a new run that starts from a finished one's result. That run stays as it is."""
    if not (record := read_record(folder := run.expanduser().resolve())):
        raise InputError(f"'{run}' is not a run. To start from an adapter or a checkpoint, pass --init-adapter.")
    if (record.get("summary") or {}).get("status") != "finished":
        raise InputError(
            f"The run in '{run}' has not finished. Pass --out with its folder and --resume to go on with it."
        )
    if clash := next(
        (key for key in ("init_adapter", *["model"] * (record.get("result") == "model")) if key in keys), None
    ):
        raise InputError(f"{clash} is set, but the new run starts from the result of '{run}'. Leave it out.")
    values = read_run_recipe(folder)
    # Another seed gives the rows another order, and rollouts other draws.
    changes = {
        "out": f"{folder}-continued",
        "seed": values.get("seed", 0) + 1,
        "save_rollouts": None,
        "wandb_name": None,
    }
    if keys.get("epochs"):
        changes |= {"max_steps": None}
    if record.get("result") == "model":
        changes |= {"model": folder, "revision": None, "rope_scaling": None}
    else:
        changes |= {"init_adapter": folder}
    recipe = recipe_for(folder / RECIPE_FILE, {**changes, **keys})
    # The adapter brings these keys itself, and would otherwise have to overrule them.
    given = recipe.model_fields_set - ({"targets", "init", "modules_to_save"} - keys.keys())
    return Recipe.model_construct(given, **dict(recipe))


def _as_format_1_read_it(file: str | os.PathLike[str], flags: Mapping[str, Any], edits: Sequence[str]) -> Recipe | None:
    """The recipe that resumes a format-1 run which began from a built-in recipe or another trainer's file, or None.

    Those files then gave other templates and wordings, so these come from the run's record. The file's other keys are
    compared with the run's as usual.
    """
    values = borrowed_values(file, flags, edits)
    out, resumes = ({**values, **flags}.get(key) for key in ("out", "resume"))
    if not (values and resumes and isinstance(out, (str, os.PathLike))):
        return None
    record = read_record(folder := Path(out).expanduser()) or {}
    if not began_in_format_1(implied_keys(folder, record)):
        return None
    notify(f"'{file}' is read as it was when the run began, with the template and wording in '{folder / RECIPE_FILE}'.")
    settings = record["identity"]["settings"]
    # A built-in recipe has been tuned since, so all that it decided comes from the record.
    changed = _PROMPT_KEYS | (_TUNED_KEYS if str(file) in builtin_recipes() else set())
    as_trained = {key: x for key, x in settings.items() if key in changed - MIGRATED_KEYS}
    return checked_recipe({key: x for key, x in values.items() if key not in changed} | as_trained, flags, {})


def implied_keys(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The values that a run took for keys that its command did not set. Empty if the record is damaged."""
    with suppress(KeyError, TypeError, AttributeError):
        identity = record["identity"]
        keys = _keys_of_format_1(folder, record) if record["format_version"] == 1 else identity["implied"]
        # These count as the command's own keys, so a folder from elsewhere must not name code or allow it there.
        keys = {key: x for key, x in keys.items() if key not in ("trust_remote_code", *CODE_KEYS)}
        return ({} if "objective" in identity["settings"] else EARLIER_DEFAULTS) | keys
    return {}


def began_in_format_1(implied: Mapping[str, Any]) -> bool:
    """Whether a run with these `implied_keys` began in format 1. A resume raises its format and keeps those keys."""
    return "inherit" in implied


def _keys_of_format_1(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Format 1's behaviour as recipe keys, for only the keys that may have mattered to this run.

    The record does not describe the rows of eval_data, so with eval_data any of them may have.
    """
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
    """The encoding that format 1 used, if detection might give another and all of the run's files had the same one."""
    guesses = [remark.split(_IN_CODE_PAGE)[:2] for remark in audit["remarks"] if _IN_CODE_PAGE in remark]
    if not guesses:
        skipped = [listing for listing in audit["listings"] if listing["heading"].endswith("skipped")]
        may_be_damaged = any(_DAMAGED in str(x["first"]) or x["rows"] > len(x["first"]) for x in skipped)
        return "utf-8" if may_be_damaged else None
    by_file = {Path(file[1:]).name: _CODECS.get(name.split(" (")[0].split(".")[0]) for file, name in guesses}
    codecs = {by_file.get(Path(entry).name) for key in ("data", "eval_data") for entry in saved_entries(folder, key)}
    return codecs.pop() if len(codecs) == 1 else None


def saved_entries(folder: Path, key: str) -> list[str]:
    """The paths or Hub ids under `data` or `eval_data` in a run's recipe."""
    try:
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
