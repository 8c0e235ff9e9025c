"""Recovers what a run of format 1 did not save: the system prompt that its chats shared, and the files that it read."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anytune.data.conversations import Conversation, Turn
from anytune.data.readers.file_names import format_by_name, is_about_the_data, kind_of_split
from anytune.data.readers.hub import hub_id
from anytune.data.readers.layouts import is_hidden
from anytune.data.readers.rows import ReadOptions, Row
from anytune.data.readers.sources import expanded, find_sources, is_glob
from anytune.data.shapes.interpreter import Interpreter
from anytune.errors import InputError
from anytune.recipe.schema import Recipe
from anytune.runs.saved_recipe import saved_entries

# The audit keeps at least this much of the start of its example, after what a template puts before it.
_CHARACTERS_RECORDED = 60
# The audit keeps a text of up to this many characters, and of a longer one half as many from each end.
_EXAMPLE_CHARACTERS = 600
_PLACEHOLDER = "QZ7"
# What a damaged record, or data that is gone, raises.
_UNAVAILABLE = (LookupError, TypeError, ValueError, OSError, InputError)

# The kinds of split that may have been read. None stands for the files that are named after no split.
_TRAINING_SPLITS = ({None, "train"}, {"train"}, {None}, {None, "train", "validation", "test"})
_HELD_OUT_SPLITS = ({"validation"}, {"test"}, {None, "train", "validation", "test"})


def system_of_format_1(folder: Path, record: dict[str, Any]) -> str | None:
    """The system prompt that the run's chats shared, from its data or else its record; or else the recipe's."""
    with suppress(*_UNAVAILABLE):
        settings, audit = record["identity"]["settings"], record["audit"]
        if not audit["has_one_system"]:
            return settings["system"]
        shown = audit["example"]["pieces"][0]["text"]
        for system in _candidate_systems(folder, settings, audit["example"]["origin"]):
            if system is not None and system.strip()[:_CHARACTERS_RECORDED] in shown:
                return system
        return _system_in_example(folder, shown)
    return None


def _candidate_systems(folder: Path, settings: dict[str, Any], origin: str) -> Iterator[str | None]:
    """The system prompt of the data's first row, if the data is still there, and then the recipe's."""
    with suppress(*_UNAVAILABLE):
        entry, choice = saved_entries(folder, "data")[0], (settings["split"], settings["subset"])
        if hub_id(entry) is not None:
            entry, choice = _cached_file(origin), ("train", None)
        interpreter = Interpreter(settings["columns"], settings["system"])
        reading = ReadOptions(known_columns=frozenset(interpreter.known_columns))
        row = next(find_sources([entry], *choice)[0].read(reading), None)
        chat = interpreter.interpret(row.fields).item if isinstance(row, Row) else None
        if isinstance(chat, Conversation) and chat.turns[0].role == "system":
            yield chat.turns[0].content
    yield settings["system"]


def _cached_file(origin: str) -> str:
    """The newest cached copy of the Hub file that a row came from. Opening a run downloads no data set."""
    from huggingface_hub.constants import HF_HUB_CACHE

    owner, name, path = origin.rpartition(", ")[0].split("/", 2)
    snapshots = Path(HF_HUB_CACHE, f"datasets--{owner}--{name}", "snapshots").iterdir()
    return str(max((x / path for x in snapshots if (x / path).is_file()), key=lambda file: file.lstat().st_mtime))


def _system_in_example(folder: Path, shown: str) -> str | None:
    """The text in the audit's example row at the place where the run's template puts a system prompt."""
    # Only a run whose data is gone needs these.
    from transformers import PreTrainedTokenizerFast

    from anytune.data.encoder import Encoder

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    ids = Encoder(tokenizer).prompt_ids(Conversation((Turn("system", _PLACEHOLDER), Turn("user", _PLACEHOLDER))), set())
    before, between, _ = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).split(_PLACEHOLDER)
    kept = shown if len(shown) <= _EXAMPLE_CHARACTERS else shown[: _EXAMPLE_CHARACTERS // 2]
    # Only the last of the text before the prompt is matched, since the rest may hold the date.
    anchor = before[-8:]
    start = kept.index(anchor, max(len(before) - 16, 0)) + len(anchor)
    system, end, _ = kept[start:].partition(between)
    return system if end.strip() else None


def candidate_recipes(recipe: Recipe) -> Iterator[Recipe]:
    """Yields the recipe with each list of files that its folders and globs may have stood for in format 1.

    That format pooled more of a folder's files than are chosen now. The caller tells the right list by its fingerprint.
    """
    wanted = _TRAINING_SPLITS if recipe.split == "train" else ({kind_of_split(recipe.split)},)
    lists = (
        _file_lists(recipe.data, recipe.subset, wanted),
        _file_lists(recipe.eval_data, recipe.subset, _HELD_OUT_SPLITS),
    )
    for data, eval_data in itertools.islice(itertools.product(*lists), 1, None):
        # Files have no splits, and no subsets but a workbook's sheets.
        is_chosen, has_sheets = data != recipe.data, any(format_by_name(str(x)) == "Excel" for x in data or ())
        narrowed = {"split": "train", "subset": recipe.subset if has_sheets else None} if is_chosen else {}
        yield recipe.model_copy(update={"data": data, "eval_data": eval_data, **narrowed})


def _file_lists(entries: Any, subset: str | None, choices: Sequence[set[Any]]) -> list[Any]:
    """The entries as they are, and then their files for each choice of splits."""
    if not entries or not all(isinstance(entry, str) for entry in entries):
        return [entries]
    found = [_files_by_split(entry, subset) for entry in entries]
    lists = (tuple(file for files in found for file in _of_kinds(files, kinds)) for kinds in choices)
    return list(dict.fromkeys([entries, *lists]))


def _of_kinds(files: dict[str, str | None], kinds: set[Any]) -> list[str]:
    return [file for file, kind in files.items() if kind in kinds] or list(files)


def _files_by_split(entry: str, subset: str | None) -> dict[str, str | None]:
    """Each data file of a folder or a glob, in order, with the kind of split that its name suggests."""
    path = Path(expanded(entry))
    if hub_id(entry) is not None or not (is_glob(str(path)) or path.is_dir()):
        return {entry: None}
    base = next(folder for folder in (path, *path.parents) if folder.is_dir())
    narrowed = base / subset if subset and (base / subset).is_dir() else base
    tops = base.glob(str(path.relative_to(base))) if base != path else [narrowed]
    found = {file.relative_to(base) for top in tops for file in (top, *top.rglob("*")) if file.is_file()}
    names = [x.as_posix() for x in found if not any(map(is_hidden, x.parts)) and (base / x).stat().st_size]
    names = [name for name in names if not is_about_the_data(name)]
    if base == path:
        readable = [name for name in names if format_by_name(name)]
        names = [name for name in readable if format_by_name(name) != "text"] or readable
    names.sort(key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))
    return {str(base / name): kind_of_split(name) for name in names} or {entry: None}
