"""Chooses the files of a folder or a Hub repository that hold the wanted rows. Paths are relative, with slashes.

The steps follow `datasets`: drop hidden files and manifests; take the subset and the split from the data set's card, or
else from the files' names; keep only the commonest format; and read no table twice under another ending.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from anytune.data.media import IMAGE_FILE
from anytune.data.readers.file_names import (
    FORMATS,
    FilesBySplit,
    SplitRequest,
    choose_split,
    format_by_name,
    is_about_the_data,
    is_named_as_manifest,
    kind_of_split,
    split_remark,
    splits_of_folder,
    splits_of_matches,
    stem_and_ending,
)
from anytune.data.readers.rows import quoted
from anytune.data.readers.values import Classes, classes_in_card
from anytune.errors import InputError, did_you_mean, first_line

CARD_FILE = "README.md"

# Among endings that are equally common, the first here wins.
_PREFERRED = list(dict.fromkeys([".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".ndjson", *FORMATS]))
# Each ending's format, with TSV and Excel counted as CSV.
_FAMILIES = {ending: "CSV" if kind in ("TSV", "Excel") else kind for ending, kind in FORMATS.items()}


@dataclass(frozen=True)
class Card:
    """A data set's card: the YAML at the top of its README, which names its subsets, their files and classes."""

    # Both are keyed by the subset's name.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    classes: dict[str, Classes] = field(default_factory=dict)

    def classes_of(self, subset: str | None) -> Classes:
        """The class names of a subset. None stands for the data of a card that lists no subsets."""
        if subset in self.classes:
            return self.classes[subset]
        return next(iter(self.classes.values())) if len(self.classes) == 1 and len(self.configs) <= 1 else {}

    def classes_of_file(self, path: str) -> Classes:
        for subset, config in self.configs.items():
            if _declared_splits(config, [path]) or path.startswith(f"{_folder_of(config)}/"):
                return self.classes_of(subset)
        return self.classes_of(None)


def read_card(file: Path, name: str) -> Card:
    """Reads a README's card, which is empty if there is none. `name` is the data set's, for messages."""
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
    top = re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)
    if top is None or not re.search("configs:|class_label:", top[1]):
        return Card()
    import yaml

    from anytune.recipe.yaml_text import load

    try:
        metadata = load(top[1])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"The top of the {CARD_FILE} of data '{name}' is not usable YAML: {first_line(error)}. Fix it."
        ) from error
    if not isinstance(metadata, dict):
        return Card()
    infos = _by_subset(metadata.get("dataset_info"))
    classes = {subset: classes_in_card(info.get("features")) for subset, info in infos.items()}
    configs = _by_subset(metadata.get("configs"))
    classes |= {subset: classes_in_card(x["features"]) for subset, x in configs.items() if "features" in x}
    return Card(configs, classes)


def _by_subset(entries: Any) -> dict[str, dict[str, Any]]:
    entries = entries if isinstance(entries, list) else [entries]
    return {str(entry.get("config_name", "default")): entry for entry in entries if isinstance(entry, dict)}


def _folder_of(config: dict[str, Any]) -> str:
    return "/".join(PurePosixPath(str(config.get("data_dir") or "").strip("/")).parts)


def _declared_splits(config: dict[str, Any], paths: Sequence[str]) -> dict[str | None, list[str]]:
    """The files that a subset's `data_files` gives to each split. A file that two patterns match comes once."""
    declared = config.get("data_files") or []
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        entry = entry if isinstance(entry, dict) else {"path": entry}
        split, patterns = entry.get("split", "train"), entry.get("path")
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            found = matching(paths, str(PurePosixPath(_folder_of(config), str(pattern))))
            splits.setdefault(str(split), []).extend(found)
    return {split: list(dict.fromkeys(files)) for split, files in splits.items() if files}


def matching(paths: Sequence[str], pattern: str) -> list[str]:
    """The paths that a glob pattern matches."""
    parts = PurePosixPath(pattern).parts
    return [path for path in paths if _matches(path.split("/"), parts)]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


@dataclass
class FileSelection:
    """The files chosen for one entry of `data`, with the remarks about how they were chosen."""

    files: list[str]
    remarks: list[str] = field(default_factory=list)
    uses_split: bool = False
    uses_subset: bool = False
    # The class names that the card gives.
    classes: Classes = field(default_factory=dict)
    # Whether a folder or a glob found the files. False for a file that the user named.
    is_search: bool = False
    # Tables that were left out for their format. If what is read turns out to be a manifest, these are the data.
    other_formats: list[str] = field(default_factory=list)

    def keep(self, files: Sequence[str], remark: str) -> None:
        """Narrows the selection to `files`. If that leaves any out, `remark` is recorded with their names."""
        kept = set(files)
        if others := [file for file in self.files if file not in kept]:
            self.remarks.append(f"{remark}: {quoted(others)}. Name one to read it.")
        self.files = [file for file in self.files if file in kept]


def is_hidden(name: str) -> bool:
    """Whether a file is hidden, or was left behind by an editor or a file manager."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _visible_in_order(paths: Sequence[str]) -> list[str]:
    """Drops hidden files, and sorts the rest so that part2 comes before part10, on every system."""
    visible = (path for path in paths if not is_hidden(PurePosixPath(path).name))
    return sorted(visible, key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))


def choose_files(name: str, paths: Sequence[str], card: Card, request: SplitRequest, folder: str = "") -> FileSelection:
    """Chooses the wanted files of a folder or a repository, or of the `folder` inside it."""
    paths = [path for path in paths if not any(is_hidden(x) or x.startswith("__") for x in path.split("/")[:-1])]
    paths, selection = _visible_in_order(paths), FileSelection([], is_search=True)
    subset = _choose_subset(name, card, request, selection)
    selection.classes = card.classes_of(subset or request.subset)
    if subset is not None and card.configs[subset].get("data_files"):
        splits = _declared_splits(card.configs[subset], [path for path in paths if not is_about_the_data(path)])
        if not splits:
            raise InputError(f"The card ({CARD_FILE}) of data '{name}' lists no file that is there. Name the files.")
        _take_split(name, splits, request, selection)
    else:
        inner = _folder_of(card.configs[subset]) if subset is not None else (request.subset or "").strip("/")
        if inner and _inside(paths, str(PurePosixPath(folder, inner))):
            folder, selection.uses_subset = str(PurePosixPath(folder, inner)), True
        elif inner and subset is not None:
            raise InputError(f"The card ({CARD_FILE}) of data '{name}' names a folder '{inner}' that is not there.")
        _search(name, _inside(paths, folder), folder, request, selection)
    _keep_one_format(name, selection)
    _drop_copies(name, selection)
    return selection


def choose_matches(pattern: str, paths: Sequence[str], request: SplitRequest) -> FileSelection:
    """Chooses the wanted files among a glob's matches, which may be of several formats."""
    selection = FileSelection(_visible_in_order(paths), is_search=True)
    if all(map(is_about_the_data, selection.files)):
        raise InputError(f"No data file matches '{pattern}', and none has that name. Check the pattern and its folder.")
    selection.keep(_without_manifests(selection.files), f"In '{pattern}', these were not taken for data")
    splits = splits_of_matches(selection.files, request.split)
    # A pattern that finds one split has chosen it.
    if len(splits) > 1 or request.split in splits:
        _take_split(pattern, splits, request, selection)
    _drop_copies(pattern, selection)
    return selection


def _inside(paths: Sequence[str], folder: str) -> list[str]:
    return [path for path in paths if not folder or path.startswith(f"{folder}/")]


def _search(name: str, paths: Sequence[str], folder: str, request: SplitRequest, selection: FileSelection) -> None:
    """Chooses files by their names, for data whose card does not list them."""
    selection.files = [path for path in paths if not is_about_the_data(path)]
    readable = _without_manifests([path for path in selection.files if format_by_name(path)])
    if not readable:
        found = f"only {quoted(paths)}" if paths else "nor any other"
        raise InputError(
            f"Data '{name}' has no JSON, CSV, TSV, Excel, Parquet, Arrow or text files, {found}. "
            "Name a file itself, or give it such an ending."
        )
    # Beside tables, a text file is a note or a prompt.
    tables = [path for path in readable if format_by_name(path) != "text"]
    # A table may name the images beside it.
    selection.files = [path for path in selection.files if not (tables and IMAGE_FILE.search(path))]
    selection.keep(tables or readable, f"In '{name}', these were not taken for data")
    prefix = f"{folder}/" if folder else ""
    inner = [path.removeprefix(prefix) for path in selection.files]
    splits = splits_of_folder(inner, request.split, is_saved_dict=f"{prefix}dataset_dict.json" in paths)
    texts = [path for path in readable if stem_and_ending(path)[1] == ".txt"]
    if len(texts) > len(tables) > 0 and splits.keys() == {None}:
        raise InputError(
            f"Data '{name}' has more text files ({quoted(texts, 3)}) than tables ({quoted(tables, 3)}), so it is "
            f"unclear which are the data. Name the files, or give a pattern such as '{name}/**/*.txt'."
        )
    images = {stem_and_ending(path)[0] for path in paths if IMAGE_FILE.search(path) and not tables}
    if 2 * len(captions := [path for path in texts if stem_and_ending(path)[0] in images]) > len(texts):
        raise InputError(
            f"Data '{name}' has text files that are named as its images are ({quoted(captions, 3)}), and these would "
            "train without the images. Add a metadata.csv with the columns file_name and text, or for the texts "
            f"alone give the pattern '{name}/**/*.txt'."
        )
    _take_split(name, {split: [prefix + x for x in files] for split, files in splits.items()}, request, selection)


def _without_manifests(paths: Sequence[str]) -> list[str]:
    others = [path for path in paths if not is_named_as_manifest(path)]
    # A lone text file beside such a table is more likely its note than the data.
    has_data = len(others) > 1 or any(format_by_name(path) != "text" for path in others)
    return others if has_data else [path for path in paths if not is_about_the_data(path)]


def _take_split(name: str, splits: FilesBySplit, request: SplitRequest, selection: FileSelection) -> None:
    """Narrows the selection to the requested split's files, if the data has splits."""
    named = {split: files for split, files in splits.items() if split is not None}
    unnamed = splits.get(None, [])
    if not named:
        return
    trains = request.split == "train" and not request.held_out
    if trains and unnamed and all(kind_of_split(split) in ("validation", "test") for split in named):
        held = [file for files in named.values() for file in files]
        raise InputError(
            f"In '{name}', {quoted(held, 3)} may be held out or not, and no file is named as the train split. "
            f"Name the files to train on, such as {quoted(unnamed, 3)}."
        )
    chosen = choose_split(name, list(named), request)
    selection.files, selection.uses_split = named[chosen], True
    others = [file for split, files in named.items() if split != chosen for file in files]
    for remark in split_remark(name, chosen, list(named), request):
        selection.remarks.append(remark + (f" That leaves out {quoted(others, 4)}." if others else ""))
    if unnamed:
        selection.remarks.append(
            f"In '{name}', files named after no split were passed over: {quoted(unnamed)}. "
            "They may be raw copies that hold the held-out rows too."
        )


def _keep_one_format(name: str, selection: FileSelection) -> None:
    """Keeps the format of the commonest ending, since a repository often has its rows in several formats."""
    endings = {path: ending for path in selection.files if (ending := stem_and_ending(path)[1]) in FORMATS}
    if counts := Counter(endings.values()):
        family = _FAMILIES[min(counts, key=lambda ending: (-counts[ending], _PREFERRED.index(ending)))]
        kept = [path for path, ending in endings.items() if _FAMILIES[ending] == family]
        selection.other_formats += [path for path in endings if _FAMILIES[endings[path]] not in (family, "text")]
        selection.keep(kept, f"In '{name}', only the commonest format was read, as these may repeat its rows")


def _drop_copies(name: str, selection: FileSelection) -> None:
    """Keeps one of the tables whose names differ only in their endings, such as a.json and a.jsonl.gz."""
    best: dict[str, str] = {}
    tables = [path for path in selection.files if format_by_name(path) not in (None, "text")]
    for path in sorted(tables, key=lambda path: (_PREFERRED.index(stem_and_ending(path)[1]), len(path))):
        best.setdefault(stem_and_ending(path)[0], path)
    copies = set(tables) - set(best.values())
    selection.other_formats += sorted(copies)
    kept = [path for path in selection.files if path not in copies]
    selection.keep(kept, f"In '{name}', these were taken for copies of a file with another ending")


def _choose_subset(name: str, card: Card, request: SplitRequest, selection: FileSelection) -> str | None:
    """The card's subset to read, or None if the card lists none."""
    configs = card.configs
    if not configs:
        return None
    if request.subset in configs:
        selection.uses_subset = True
        return request.subset
    if request.subset is not None and not request.held_out:
        hint = did_you_mean(request.subset, configs)
        raise InputError(f"Data '{name}' has no subset '{request.subset}', only {quoted(configs, 20)}.{hint}")
    defaults = [key for key, entry in configs.items() if entry.get("default") or key == "default" or len(configs) == 1]
    if not defaults:
        raise InputError(f"Data '{name}' has several subsets: {quoted(configs, 20)}. Choose one with --subset.")
    if others := [key for key in configs if key != defaults[0]]:
        selection.remarks.append(f"In '{name}', the default subset '{defaults[0]}' was read, and not {quoted(others)}.")
    return defaults[0]
