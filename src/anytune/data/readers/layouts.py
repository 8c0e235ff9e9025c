"""Which files of a folder or a Hub repository hold the wanted rows. Paths are relative, with forward slashes.

Splits and formats are chosen by the rules of `datasets`, with more words for a held-out split.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from anytune.data.readers.cards import CARD_FILE, Card, declared_splits, folder_of
from anytune.data.readers.class_labels import Classes
from anytune.data.readers.files import FORMATS, format_by_name, stem_and_ending
from anytune.data.readers.manifests import is_about_the_data, is_named_as_manifest
from anytune.data.readers.rows import listed
from anytune.data.readers.split_files import Splits, splits_of_folder, splits_of_matches
from anytune.data.readers.splits import Request, choose_split, kind_of_split, split_remark
from anytune.errors import InputError, did_you_mean

# Of endings that are equally common, the first wins.
_PREFERRED = list(dict.fromkeys([".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".ndjson", *FORMATS]))
# These are read together with CSV files.
_GRIDS = {"TSV": "CSV", "Excel": "CSV"}


@dataclass
class Choice:
    files: list[str]
    remarks: list[str] = field(default_factory=list)
    uses_split: bool = False
    uses_subset: bool = False
    # The class names that the card gives.
    classes: Classes = field(default_factory=dict)
    # False for a file that was named itself.
    is_search: bool = False
    # Tables that were left out for their format. If what is read turns out to be a manifest, these are the data.
    other_formats: list[str] = field(default_factory=list)

    def keep(self, files: Sequence[str], remark: str) -> None:
        """Narrows the choice to `files`. The remark is followed by the names of those left out."""
        kept = set(files)
        if others := [file for file in self.files if file not in kept]:
            self.remarks.append(f"{remark}: {listed(others)}. Name one to read it.")
        self.files = [file for file in self.files if file in kept]


def is_hidden(name: str) -> bool:
    """Also what editors and file managers leave behind."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _visible_in_order(paths: Sequence[str]) -> list[str]:
    visible = (path for path in paths if not any(is_hidden(x) or x.startswith("__") for x in path.split("/")[:-1]))
    return _in_order([path for path in visible if not is_hidden(PurePosixPath(path).name)])


def _in_order(paths: Sequence[str]) -> list[str]:
    """part2 comes before part10, on every system."""
    return sorted(paths, key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))


def choose_files(name: str, paths: Sequence[str], card: Card | None, request: Request, folder: str = "") -> Choice:
    """The wanted files of a folder or repository, or of the `folder` inside it."""
    card, paths = card or Card(), _visible_in_order(paths)
    choice = Choice([], is_search=True)
    subset = _choose_subset(name, card, request, choice)
    choice.classes = card.classes_of(subset or request.subset)
    if subset is not None and card.configs[subset].get("data_files"):
        splits = declared_splits(card.configs[subset], [path for path in paths if not is_about_the_data(path)])
        if not splits:
            raise InputError(f"The card ({CARD_FILE}) of data '{name}' lists no file that is there. Name the files.")
        _take_split(name, splits, request, choice)
    else:
        inner = folder_of(card.configs[subset]) if subset is not None else (request.subset or "").strip("/")
        if inner and _inside(paths, str(PurePosixPath(folder, inner))):
            folder, choice.uses_subset = str(PurePosixPath(folder, inner)), True
        elif inner and subset is not None:
            raise InputError(f"The card ({CARD_FILE}) of data '{name}' names a folder '{inner}' that is not there.")
        _search(name, _inside(paths, folder), folder, request, choice)
    _keep_one_format(name, choice)
    _drop_copies(name, choice)
    return choice


def choose_matches(pattern: str, paths: Sequence[str], request: Request) -> Choice:
    """The wanted files among those that a glob matches. They may be of several formats."""
    choice = Choice(_in_order([path for path in paths if not is_hidden(PurePosixPath(path).name)]), is_search=True)
    if all(map(is_about_the_data, choice.files)):
        raise InputError(f"No data file matches '{pattern}', and none has that name. Check the pattern and its folder.")
    choice.keep(_without_manifests(choice.files), f"Of '{pattern}', these were not taken for data")
    splits = splits_of_matches(choice.files, request.split)
    # A pattern that finds one split has chosen it.
    if len(splits) > 1 or request.split in splits:
        _take_split(pattern, splits, request, choice)
    _drop_copies(pattern, choice)
    return choice


def _inside(paths: Sequence[str], folder: str) -> list[str]:
    return [path for path in paths if not folder or path.startswith(f"{folder}/")]


def _search(name: str, paths: Sequence[str], folder: str, request: Request, choice: Choice) -> None:
    """Chooses by the files' names, where no card lists them."""
    choice.files = [path for path in paths if not is_about_the_data(path)]
    readable = _without_manifests([path for path in choice.files if format_by_name(path)])
    if not readable:
        found = f"only {listed(paths)}" if paths else "nor any other"
        raise InputError(
            f"Data '{name}' has no JSON, CSV, TSV, Excel, Parquet, Arrow or text files, {found}. "
            "Name a file itself, or give it such an ending."
        )
    # Beside tables, a text file is a note or a prompt.
    tables = [path for path in readable if format_by_name(path) != "text"]
    choice.keep(tables or readable, f"In '{name}', these were not taken for data")
    prefix = f"{folder}/" if folder else ""
    inner = [path.removeprefix(prefix) for path in choice.files]
    splits = splits_of_folder(inner, request.split, is_saved_dict=f"{prefix}dataset_dict.json" in paths)
    texts = [path for path in readable if stem_and_ending(path)[1] == ".txt"]
    if len(texts) > len(tables) > 0 and splits.keys() == {None}:
        raise InputError(
            f"Data '{name}' has more text files ({listed(texts, 3)}) than tables ({listed(tables, 3)}), so it is "
            f"unclear which are the data. Name the files, or give a pattern such as '{name}/**/*.txt'."
        )
    _take_split(name, {split: [prefix + x for x in files] for split, files in splits.items()}, request, choice)


def _without_manifests(paths: Sequence[str]) -> list[str]:
    others = [path for path in paths if not is_named_as_manifest(path)]
    # A lone text file beside such a table is more likely its note than the data.
    has_data = len(others) > 1 or any(format_by_name(path) != "text" for path in others)
    return others if has_data else [path for path in paths if not is_about_the_data(path)]


def _take_split(name: str, splits: Splits, request: Request, choice: Choice) -> None:
    named = {split: files for split, files in splits.items() if split is not None}
    unnamed = splits.get(None, [])
    if not named:
        return
    trains = request.split == "train" and not request.held_out
    if trains and unnamed and all(kind_of_split(split) in ("validation", "test") for split in named):
        held = [file for files in named.values() for file in files]
        raise InputError(
            f"In '{name}', {listed(held, 3)} may be held out or not, and no file is named as the train split. "
            f"Name the files to train on, such as {listed(unnamed, 3)}."
        )
    chosen = choose_split(name, list(named), request)
    choice.files, choice.uses_split = named[chosen], True
    others = [file for split, files in named.items() if split != chosen for file in files]
    for remark in split_remark(name, chosen, list(named), request):
        choice.remarks.append(remark + (f" That leaves out {listed(others, 4)}." if others else ""))
    if unnamed:
        choice.remarks.append(f"In '{name}', files named after no split were passed over: {listed(unnamed)}.")


def _family(path: str) -> str | None:
    kind = format_by_name(path)
    return _GRIDS.get(kind or "", kind)


def _keep_one_format(name: str, choice: Choice) -> None:
    """A repository often has the same rows in several formats. The format of the commonest ending is read."""
    counts = Counter(ending for path in choice.files if (ending := stem_and_ending(path)[1]) in FORMATS)
    if counts:
        family = _family("file" + min(counts, key=lambda ending: (-counts[ending], _PREFERRED.index(ending))))
        kept = [path for path in choice.files if _family(path) == family]
        choice.other_formats += [path for path in choice.files if _family(path) not in (family, "text", None)]
        choice.keep(kept, f"Of '{name}', only the commonest format was read, and not")


def _drop_copies(name: str, choice: Choice) -> None:
    """Tables whose names differ only in their endings, as a.json, a.jsonl and a.jsonl.gz do, are one table."""
    best: dict[str, str] = {}
    tables = [path for path in choice.files if format_by_name(path) not in (None, "text")]
    for path in sorted(tables, key=lambda path: (_PREFERRED.index(stem_and_ending(path)[1]), len(path))):
        best.setdefault(stem_and_ending(path)[0], path)
    copies = set(tables) - set(best.values())
    choice.other_formats += sorted(copies)
    kept = [path for path in choice.files if path not in copies]
    choice.keep(kept, f"Of '{name}', these were taken for copies of a file with another ending")


def _choose_subset(name: str, card: Card, request: Request, choice: Choice) -> str | None:
    configs = card.configs
    if not configs:
        return None
    if request.subset in configs:
        choice.uses_subset = True
        return request.subset
    if request.subset is not None and not request.held_out:
        hint = did_you_mean(request.subset, configs)
        raise InputError(f"Data '{name}' has no subset '{request.subset}', only {listed(configs, 20)}.{hint}")
    defaults = [key for key, entry in configs.items() if entry.get("default") or key == "default" or len(configs) == 1]
    if not defaults:
        raise InputError(f"Data '{name}' has several subsets: {listed(configs, 20)}. Choose one with --subset.")
    if others := [key for key in configs if key != defaults[0]]:
        choice.remarks.append(f"Of '{name}', the default subset '{defaults[0]}' was read, and not {listed(others)}.")
    return defaults[0]
