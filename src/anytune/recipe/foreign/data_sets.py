"""What both trainers say of their data: where `datasets` would load it from, and how its rows are laid out."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from anytune.recipe.foreign.translation import Translation, shown
from anytune.recipe.schema import flag

# `datasets` takes these in place of a name, beside `data_files`.
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
# anytune finds these by itself, so data that replaces the file's need not have them.
_DETECTED = {
    *(("messages", "messages"), ("messages", "conversations"), ("role", "role"), ("role", "from")),
    *(("content", "content"), ("content", "value"), ("text", "text"), ("instruction", "instruction")),
    *(("input", "input"), ("prompt", "input"), ("response", "output")),
}
_OF_ONE_SOURCE = ("split", "subset", "max_rows")

# A limit of so few steps tries a recipe out, and teaches nothing in either trainer.
_TRIAL_STEPS = 20


@dataclass
class DataSet:
    """One of a file's data sets. anytune has one setting for all of them, so they are compared before any is set."""

    translation: Translation
    key: str
    data: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    # Their keys for each of ours.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # Their key that asks for Alpaca's preamble and headings, if one does.
    worded_as_alpaca_by: str | None = None

    def set(self, *keys: str, **ours: Any) -> None:
        self.settings |= ours
        for name in ours:
            self.origins[name] = list(dict.fromkeys([*self.origins.get(name, ()), *keys]))

    def locate(self, source_key: str, source: str | None, replaced_by: str = "data", is_axolotl: bool = False) -> None:
        """From the arguments of `datasets.load_dataset`. Axolotl does not look for files inside a local path."""
        read, key = self.translation, self.key
        own = [f"{key}.{name}" for name in ("data_files", "data_dir", "split", "name", "revision")]
        if replaced_by in read.flags:
            read.unused(f"{flag(replaced_by)} replaces these", source_key, *own)
            return
        split = read.text(f"{key}.split", "train")
        if first := re.fullmatch(r"(\w+)\[0?:(\d+)\]", split):
            self.set(f"{key}.split", max_rows=int(first[2]))
            split = first[1]
        elif re.search(r"[\[+]", split):
            read.refuse(f"{key}.split", "only a whole split or its first rows can be read", ("split", "max_rows"))
            split = split.partition("[")[0]
        files = read.get(f"{key}.data_files")
        files = read.names(f"{key}.data_files.{split}" if isinstance(files, dict) else f"{key}.data_files")
        folder = read.text(f"{key}.data_dir")
        if source is None:
            read.refuse(source_key, "a data set needs it", (replaced_by,))
        elif is_axolotl and os.path.isfile(source):  # noqa: PTH113
            self.data = [source]
        elif (source in _FILE_FORMATS and (files or folder)) or (is_axolotl and files and os.path.lexists(source)):
            self.data = [str(PurePosixPath(folder or "", name)) if folder else name for name in files or [""]]
        elif (files or folder) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not os.path.lexists(source):
            why = "single files of a Hub data set cannot be chosen. Download them"
            read.refuse(own[0] if files else own[1], why, (replaced_by,))
        elif files or folder:
            self.data = [_inside(source, folder, name) for name in files or [""]]
        else:
            self.data = [source]
        if source == "text" or read.get(f"{key}.ds_type") == "text" or any(x.endswith(".txt") for x in self.data):
            why = "each line of a text file would be a row, and anytune reads the file as one text. Make it JSON Lines"
            read.refuse(source_key, why, (replaced_by,))
        self.origins["data"] = [source_key, *own[:2]]
        # Files that are named one by one are their split.
        self.set(f"{key}.split", split=None if files or split == "train" else split)
        self.set(f"{key}.name", subset=read.text(f"{key}.name", self.settings.get("subset")))
        read.only(f"{key}.revision", ("main",), "only a data set's newest commit is read", (replaced_by,))

    @property
    def has_usual_columns(self) -> bool:
        return set((self.settings.get("columns") or {}).items()) <= _DETECTED


def _inside(source: str, folder: str | None, name: str) -> str:
    is_absolute = PureWindowsPath(name).anchor or "://" in name
    return name if is_absolute else "/".join(filter(None, (source.rstrip("/"), folder, name)))


def set_data(read: Translation, data_sets: Sequence[DataSet]) -> None:
    is_replaced = "data" in read.flags
    are_mixed = any(x.settings.get("columns") != data_sets[0].settings.get("columns") for x in data_sets)
    for data_set in data_sets:
        if not is_replaced:
            read.set(*data_set.origins.get("data", [data_set.key]), data=data_set.data or None)
        if (is_replaced or are_mixed) and data_set.settings.get("columns") and data_set.has_usual_columns:
            read.unused("anytune finds these columns by itself", *data_set.origins.pop("columns"))
            del data_set.settings["columns"]
    if data := [name for data_set in data_sets for name in data_set.data]:
        read.values["data"] = data
    for name in dict.fromkeys(name for data_set in data_sets for name in data_set.settings):
        if is_replaced and name in _OF_ONE_SOURCE:
            continue
        # A file that lacks the named columns keeps its own shape.
        asking = [x for x in data_sets if name != "columns" or x.settings.get(name)]
        values = [data_set.settings.get(name) for data_set in asking]
        disagree = any(value != values[0] for value in values) or (name == "max_rows" and len(values) > 1)
        if disagree and name not in read.flags:
            key, wanted = asking[0].key.rpartition(".")[0], ", ".join(shown(x or "none") for x in values)
            read.refuse(key, f"one {name} applies to all data, and these need {wanted}", (name,))
        for data_set in data_sets:
            read.set(*data_set.origins.get(name, ()), **{name: data_set.settings.get(name)})
    # The alpaca template has that wording itself, and so gives it to chat and exports too.
    asking_keys = [x.worded_as_alpaca_by for x in data_sets if x.worded_as_alpaca_by]
    if asking_keys and str(read.flags.get("chat_template", read.values.get("chat_template"))).lower() != "alpaca":
        read.set(*asking_keys, alpaca_preamble=True)


def read_packing(read: Translation, packing: str, limit: str, ours: str) -> None:
    """A step of packs holds many more rows than one of ours, so the same number of steps would train far fewer."""
    if not read.boolean(packing):
        return
    read.differs("a step has batch_size rows, and not as many packs, so an epoch has more and smaller steps")
    if read.whole(limit, 0) > _TRIAL_STEPS:
        why = f"with {limit} it says how much is trained, and anytune's steps count rows, not packs"
        read.refuse(packing, why, (ours, "batch_size"))
