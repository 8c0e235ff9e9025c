"""What the readers of other trainers' files share: the record of what became of each key, and of the data sets."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NoReturn

from anytune.errors import InputError, did_you_mean
from anytune.notices import abridged, notify, say
from anytune.recipe.foreign.document import Document, entry_of
from anytune.recipe.objectives import OBJECTIVES
from anytune.recipe.schema import Recipe, flag
from anytune.recipe.values import JUDGEMENTS

# Reasons why a key is not used.
SPEED = "these change only speed or memory, which anytune plans itself"
REPORTING = "these change only what is logged or saved, and are not used"
ALREADY_SO = "these ask for what anytune does anyway"
FROM_THE_MODEL = "the model's own files settle these"

_REPORT_COLUMN = 28
_LONGEST_SHOWN = 120
_MOST_REFUSALS = 40

# `datasets.load_dataset` takes these in place of a data set's name, beside `data_files`.
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
# Uses and columns that anytune detects, so that data which replaces the file's need not have these columns.
_DETECTED_COLUMNS = {
    *(("messages", "messages"), ("messages", "conversations"), ("role", "role"), ("role", "from")),
    *(("content", "content"), ("content", "value"), ("text", "text"), ("instruction", "instruction")),
    *(("input", "input"), ("prompt", "input"), ("response", "output")),
}
# The same for rows whose answers are judged.
_DETECTED_IN_PREFERENCES = _DETECTED_COLUMNS | {
    *(("prompt", name) for name in ("prompt", "question", "instruction", "messages", "conversations")),
    *((use, use + ending) for use in ("chosen", "rejected") for ending in ("", "_response", ".1.content")),
    *(("prompt", "chosen.0.content"), ("response", "completion"), ("label", "label")),
}
# Keys that describe the file's own data, and so mean nothing once --data replaces it.
_SOURCE_KEYS = ("split", "subset", "max_rows")
# A limit of so few steps is a smoke test, and teaches nothing in either trainer.
_SMOKE_TEST_STEPS = 20


def shown(value: Any) -> str:
    """A value from the file, on one short line for a message."""
    if isinstance(value, list) and value:
        value = ",".join(map(shown, value))
    is_plain = isinstance(value, str) and value.isprintable() and value
    return abridged(value if is_plain else json.dumps(value, ensure_ascii=False, default=str), _LONGEST_SHOWN)


def if_misspelt(word: str, known: Collection[str], likeness: float) -> str:
    """`did_you_mean` with a higher cutoff, since dotted names share most of their letters."""
    return did_you_mean(word, get_close_matches(word, list(known), cutoff=likeness))


class Translation:
    """Another trainer's file while its keys, which are dotted paths, are turned into anytune's.

    Every key must be accounted for: translated by `set` or `copy`, passed over by `unused`, or rejected by `refuse`.
    Reading a key does not account for it. `raise_refusals` refuses any key that is left, so none is silently ignored.
    """

    def __init__(self, trainer: str, document: Document, flags: Mapping[str, Any]) -> None:
        self.trainer, self.document, self.flags = trainer, document, flags
        # The values of anytune's keys, and for messages the other trainer's keys that each came from.
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        # The keys that have been read, and the sections that hold them.
        self._asked: set[str] = set()
        self._sections: set[str] = set()
        self._accounted: set[tuple[str, ...]] = set()
        self._sources: dict[str, list[str]] = {}
        self._unused: dict[str, list[str]] = {}
        self._differences: list[str] = []
        self._refusals: list[str] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        self._sections.update(key[:end] for end, character in enumerate(key) if character == ".")
        try:
            value = functools.reduce(entry_of, key.split("."), self.document)
        except LookupError:
            value = None
        return default if value is None else value

    def has(self, key: str) -> bool:
        """Whether the file has the key, even as null."""
        section, _, name = key.rpartition(".")
        return name in dict(_entries(self.get(section) if section else self.document))

    def text(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "text", lambda x: str(x) if type(x) in (str, int, float) else None)

    def number(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a number", _number)

    def whole(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a whole number", lambda x: n if type(n := _number(x)) is int else None)

    def count(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a whole number from 1", lambda _: n if (n := self.whole(key)) > 0 else None)

    def boolean(self, key: str, default: Any = False) -> Any:
        return self._typed(key, default, "true or false", lambda x: {"true": True, "false": False}.get(str(x).lower()))

    def names(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a list of names", _names)

    def mapping(self, key: str) -> dict[str, Any]:
        return self._typed(key, {}, "a mapping", lambda x: x if isinstance(x, dict) else None)

    def _typed(self, key: str, default: Any, kind: str, convert: Callable[[Any], Any]) -> Any:
        if (value := self.get(key)) is None:
            return default
        if (converted := convert(value)) is None:
            raise InputError(f"{key} is {shown(value)}, but should be {kind}.")
        return converted

    def set(self, *keys: str, **ours: Any) -> None:
        """Set anytune's keys `ours` from the file's `keys`, or from those keys' defaults. None sets nothing."""
        ours = {name: value for name, value in ours.items() if value is not None}
        given = [key for key in keys if self.get(key) is not None]
        if not ours:
            self.unused("these leave anytune's default as it is", *given)
            return
        self.values |= ours
        self.origins |= dict.fromkeys(ours, " and ".join(given or keys[:1]))
        self._account(*given)
        for name in ours:
            self._sources.setdefault(name, []).extend(given or keys[:1])

    def copy(self, key: str, ours: str, getter: Callable[[str, Any], Any], default: Any = None) -> None:
        """Set anytune's key `ours` to the value of the file's `key`."""
        self.set(key, **{ours: getter(key, default)})

    def unused(self, reason: str, *patterns: str) -> None:
        """Pass over the keys that match, with a note that gives the reason. A pattern's last part may have a `*`."""
        for pattern in patterns:
            section, dot, last = pattern.rpartition(".")
            for name, value in _entries(self.get(section) if section else self.document):
                key = section + dot + name
                if fnmatchcase(name, last) and value is not None and not self._is_accounted(tuple(key.split("."))):
                    self._account(key)
                    self._unused.setdefault(reason, []).append(key)
            self.get(pattern)

    def differs(self, how: str) -> None:
        """Note a way in which anytune will train differently from the other trainer."""
        if how not in self._differences:
            self._differences.append(how)

    def refuse(self, key: str, why: str, unless: Collection[str] = ()) -> None:
        """Reject a key, unless the user has passed the flag for one of anytune's keys in `unless` to replace it."""
        if given := [name for name in unless if name in self.flags]:
            self.unused(f"{flag(given[0])} replaces these", key)
            return
        self._account(key)
        fix = f" Pass {' or '.join(map(flag, unless))} instead." if unless else ""
        stop = "" if why.endswith("?") else "."
        self._refusals.append(f"{key} is {shown(self.get(key, 'not set'))}, but {why}{stop}{fix}")

    def only(self, key: str, usual: Collection[Any], why: str, unless: Collection[str] = ()) -> None:
        """Refuse a key whose value is not one of `usual`, the values that ask for what anytune does anyway."""
        value = self.get(key)
        numbers = list(map(_number, value)) if isinstance(value, list) else _number(value)
        if value is None or value in usual or (numbers is not None and numbers in usual):
            self.unused(ALREADY_SO, key)
        else:
            self.refuse(key, why, unless)

    def refuse_kind(self, key: str, kind: str) -> NoReturn:
        """Refuse the whole file at once, because `key` shows that it is for another kind of training."""
        raise InputError(
            f"This is {kind} ({key} is {shown(self.get(key))}). anytune reads other trainers' recipes only for SFT and "
            "preferences. Its own keys for GRPO and distillation are reward and teacher."
        )

    def raise_refusals(self) -> None:
        """Refuse the keys that are not accounted for, and raise all refusals in one `InputError`."""
        for path, value in self._unaccounted(self.document, ()):
            if len(self._refusals) >= _MOST_REFUSALS:
                break
            key = ".".join(path)
            if value is None or value in ([], {}):
                self._unused.setdefault("these are empty", []).append(key)
            elif key in Recipe.model_fields and key not in self._asked:
                self._refusals.append(f"{key} is a key of anytune, and not of {self.trainer}. Pass {flag(key)}.")
            else:
                hint = if_misspelt(key, {name for name in self._asked if "*" not in name} - {key}, 0.85)
                self._refusals.append(f"{key} is not a key that anytune knows, and may change what is learned.{hint}")
        if self._refusals:
            listed = "".join(f"\n  {refusal}" for refusal in self._refusals[:_MOST_REFUSALS])
            raise InputError(
                f"This {self.trainer} recipe cannot be trained as it is:{listed}\n"
                "To do without a key, delete it, or put '~KEY' after the file's name."
            )

    def report(self, path: str, kept: Collection[str]) -> None:
        """Print what became of each key. `kept` are the recipe's keys, less those that a flag contradicted."""
        say(f"'{path}' is read as a recipe of {self.trainer}:")
        for name, keys in self._sources.items():
            ours = f"{name}: {shown(self.values[name])}"
            theirs = ", ".join(
                f"{key} is not set" if self.get(key) is None else f"{key}: {shown(self.get(key))}"
                for key in dict.fromkeys(keys)
            )
            replaced = " (a flag replaces it)" if name in self.flags or name not in kept else ""
            say(f"  {ours + replaced:<{_REPORT_COLUMN}}  <- {theirs}")
        for reason, keys in self._unused.items():
            notify(f"{reason}: {', '.join(keys)}.")
        for difference in self._differences:
            notify(f"unlike in {self.trainer}, {difference}.")

    def _account(self, *keys: str) -> None:
        self._accounted.update(tuple(key.split(".")) for key in keys)

    def _is_accounted(self, path: tuple[str, ...]) -> bool:
        return any(path[:length] in self._accounted for length in range(1, len(path) + 1))

    def _unaccounted(self, section: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        """The outermost keys that are not accounted for, with their values."""
        for name, value in _entries(section):
            if (path := (*place, name)) in self._accounted:
                continue
            if ".".join(path) in self._sections and value and isinstance(value, (dict, list)) and "." not in name:
                yield from self._unaccounted(value, path)
            else:
                yield path, value


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [(str(index), entry) for index, entry in enumerate(value)]
    return list(value.items()) if isinstance(value, dict) else []


def _number(value: Any) -> float | None:
    """The value as a number, or None. It may be text, since YAML reads 3e-4 as text."""
    if type(value) is int or (isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value)):
        return int(value)
    try:
        number = float(value) if type(value) in (str, float) else math.nan
    except ValueError:
        return None
    if math.isnan(number):
        return None
    return int(number) if number.is_integer() else number


def _names(value: Any) -> list[str] | None:
    entries = value if isinstance(value, list) else [value]
    return entries if all(isinstance(entry, str) for entry in entries) else None


@dataclass
class DataSet:
    """One of a file's data sets, and the values of anytune's keys that it needs.

    Most keys of anytune apply to all data, so `set_data` compares the data sets before it sets any key.
    """

    translation: Translation
    key: str
    data: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    # For each of anytune's keys, the file's keys that it came from.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # The file's key that asks for Alpaca's preamble and headings, if one does.
    worded_as_alpaca_by: str | None = None
    # The keys of its entries in `data`.
    own: dict[str, Any] = field(default_factory=dict)

    def set(self, *keys: str, **ours: Any) -> None:
        self.settings |= ours
        for name in ours:
            self.origins[name] = list(dict.fromkeys([*self.origins.get(name, ()), *keys]))

    def locate(
        self, source_key: str, source: str | None, replaced_by: str = "data", usual_folder: str | None = None
    ) -> None:
        """Find the data from the arguments of `datasets.load_dataset`, unless the flag for `replaced_by` is given.

        Axolotl, unlike torchtune, does not look for `data_files` inside a local `source`. `usual_folder` is the
        default of `data_dir`.
        """
        file, key, is_axolotl = self.translation, self.key, self.translation.trainer == "Axolotl"
        own = [f"{key}.{name}" for name in ("data_files", "data_dir", "split", "name", "revision")]
        if replaced_by in file.flags:
            file.unused(f"{flag(replaced_by)} replaces these", source_key, *own)
            return
        split, bracket, rows = file.text(f"{key}.split", "train").partition("[")
        if first := re.fullmatch(r"0?:(\d+)\]", rows):
            self.set(f"{key}.split", max_rows=int(first[1]))
            bracket = rows = ""
        elif "+" in split + rows or not (rows.endswith("]") or not bracket):
            file.refuse(f"{key}.split", "only one split, or one range of its rows, can be read", ("split", "max_rows"))
            bracket = rows = ""
        files = file.get(f"{key}.data_files")
        files = file.names(f"{key}.data_files.{split}" if isinstance(files, dict) else f"{key}.data_files")
        folder = file.text(f"{key}.data_dir", usual_folder)
        if source is None:
            file.refuse(source_key, "a data set needs it", (replaced_by,))
        elif is_axolotl and os.path.isfile(source):  # noqa: PTH113
            self.data = [source]
        elif (source in _FILE_FORMATS and (files or folder)) or (is_axolotl and files and os.path.lexists(source)):
            self.data = [str(PurePosixPath(folder or "", name)) if folder else name for name in files or [""]]
        elif (files or folder) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not os.path.lexists(source):
            if files:
                file.refuse(own[0], "single files of a Hub data set cannot be chosen. Download them", (replaced_by,))
            else:
                self.data = [f"hf://datasets/{source}/{folder}"]
        elif files or folder:
            self.data = [_path_inside(source, folder, name) for name in files or [""]]
        else:
            self.data = [source]
        if source == "text" or file.get(f"{key}.ds_type") == "text" or any(x.endswith(".txt") for x in self.data):
            why = "each line of a text file would be a row, and anytune reads the file as one text. Make it JSON Lines"
            file.refuse(source_key, why, (replaced_by,))
        self.origins["data"] = [source_key, *own[:2]]
        # Files that are named one by one are their split.
        split = ("train" if files else split) + bracket + rows
        self.set(f"{key}.split", split=None if split == "train" else split)
        if bracket and len(self.data) > 1:
            file.refuse(f"{key}.split", "anytune would take that range of each file. Name their folder", ("split",))
        self.set(f"{key}.name", subset=file.text(f"{key}.name", self.settings.get("subset")))
        file.only(f"{key}.revision", ("main",), "only a data set's newest commit is read", (replaced_by,))

    def can_keep(self, name: str) -> bool:
        """Whether anytune's key `name` can apply to this data set alone."""
        return name in (*_SOURCE_KEYS, "columns") and (name != "max_rows" or len(self.data) == 1) and bool(self.data)

    def keep(self, name: str) -> None:
        """Make the key one of this data set's entries, in place of the recipe's."""
        if (value := self.settings.pop(name, None)) is not None:
            self.own[name] = value
        self.origins["data"] += self.origins.pop(name, [])

    @property
    def entries(self) -> list[Any]:
        return [{"path": name, **self.own} if self.own else name for name in self.data]

    @property
    def has_usual_columns(self) -> bool:
        columns = self.settings.get("columns") or {}
        return set(columns.items()) <= (_DETECTED_IN_PREFERENCES if columns.keys() & JUDGEMENTS else _DETECTED_COLUMNS)


def _path_inside(source: str, folder: str | None, name: str) -> str:
    is_absolute = PureWindowsPath(name).anchor or "://" in name
    return name if is_absolute else "/".join(filter(None, (source.rstrip("/"), folder, name)))


def set_data(file: Translation, data_sets: Sequence[DataSet]) -> None:
    """Set `data` and the keys that the data sets need, and refuse a key on which they disagree."""
    is_replaced = "data" in file.flags
    are_mixed = any(x.settings.get("columns") != data_sets[0].settings.get("columns") for x in data_sets)
    for data_set in data_sets:
        if (is_replaced or are_mixed) and data_set.settings.get("columns") and data_set.has_usual_columns:
            file.unused("anytune finds these columns by itself", *data_set.origins.pop("columns"))
            del data_set.settings["columns"]
    for name in dict.fromkeys(name for data_set in data_sets for name in data_set.settings):
        if is_replaced and name in _SOURCE_KEYS:
            continue
        # A file that lacks the named columns keeps its own shape.
        asking = [x for x in data_sets if name != "columns" or x.settings.get(name)]
        values = [data_set.settings.get(name) for data_set in asking]
        disagree = any(value != values[0] for value in values) or (name == "max_rows" and len(values) > 1)
        if disagree and name not in file.flags and all(x.can_keep(name) for x in data_sets):
            for data_set in data_sets:
                data_set.keep(name)
            continue
        if disagree and name not in file.flags:
            key, wanted = asking[0].key.rpartition(".")[0], ", ".join(shown(x or "none") for x in values)
            file.refuse(key, f"one {name} applies to all data, and these need {wanted}", (name,))
        for data_set in data_sets:
            file.set(*data_set.origins.get(name, ()), **{name: data_set.settings.get(name)})
    for data_set in () if is_replaced else data_sets:
        file.set(*data_set.origins.get("data", [data_set.key]), data=data_set.entries or None)
    if data := [entry for data_set in data_sets for entry in data_set.entries]:
        file.values["data"] = data
    # The alpaca template has that wording itself, and so gives it to chat and exports too.
    asking_keys = [x.worded_as_alpaca_by for x in data_sets if x.worded_as_alpaca_by]
    if asking_keys and str(file.flags.get("chat_template", file.values.get("chat_template"))).lower() != "alpaca":
        file.set(*asking_keys, alpaca_preamble=True)


def set_loss_key(file: Translation, key: str, ours: str, default: float | None = None) -> None:
    """Copy a number of the file's loss, unless --objective has chosen a loss that does not read it."""
    chosen = str(file.flags.get("objective", "auto"))
    if chosen != "auto" and chosen in OBJECTIVES and ours not in OBJECTIVES[chosen].keys:
        file.unused("--objective replaces these", key)
    else:
        file.copy(key, ours, file.number, default)


def read_packing(file: Translation, packing: str, limit: str, ours: str) -> None:
    """Refuse packing with a step limit: a step of packs holds many more rows, so as many steps would train fewer."""
    if not file.boolean(packing):
        return
    file.differs("a step has batch_size rows, and not as many packs, so an epoch trains the same tokens in more steps")
    if file.whole(limit, 0) > _SMOKE_TEST_STEPS:
        why = f"with {limit} it says how much is trained, and anytune's steps count rows, not packs"
        file.refuse(packing, why, (ours, "batch_size"))
