"""What a run of format 1 meant by the keys that its recipe lacks. Its files stay as they are until it is resumed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from anytune.runs.record import RECIPE_FILE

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
    # Start-up need not wait for this import.
    from anytune.runs.asking import alpaca_share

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
