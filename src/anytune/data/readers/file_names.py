"""What a file's name says: its format, whether it only describes the data, and which split it belongs to.

Paths are relative, with forward slashes.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath
from typing import TypeAlias

from anytune.data.readers.rows import quoted
from anytune.errors import InputError

_ENDINGS = {
    "JSON": (".jsonl", ".json", ".ndjson", ".jsonlines"),
    "CSV": (".csv",),
    "TSV": (".tsv", ".tab"),
    "Excel": (".xlsx", ".xlsm", ".xls", ".ods"),
    "Parquet": (".parquet", ".pq"),
    "Arrow": (".arrow", ".feather"),
    "text": (".txt", ".md", ".markdown", ".text"),
}
FORMATS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings}

# Programs and conventions give these names to files that hold no rows.
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements)(\.\w\w)?(\.md|\.txt|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state|config|dataset-metadata|datapackage|croissant)\.json"
    r"|cache-\w+\.arrow|_success|_(common_)?metadata",
    re.IGNORECASE,
)
# A table that stands alone under such a name may be the data itself.
_SELDOM_DATA = re.compile(
    r"(metadata|manifest|checksums?)\.(jsonl?|csv|tsv)"
    r"|(.*[._-])?(metadata|manifest|meta|schema|stats|statistics)\.json|(info|index)\.json",
    re.IGNORECASE,
)

# A split's name that asks for validation, or else test, or else train. Data without splits is read whole.
HELD_OUT = "held-out"

_SPLIT_WORDS = {
    "test": {"test", "testing", "testset", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev", "holdout", "heldout"},
    "train": {"train", "training", "trainset"},
}

# The files of each split. Those under None belong to no split.
FilesBySplit: TypeAlias = Mapping[str | None, list[str]]

_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")
_WORDS_FOR_DATA = {"data", "dataset", "set", "split", "rows", "examples", "samples"}


def stem_and_ending(name: str) -> tuple[str, str]:
    """Splits a name, without any compression's ending: 'd/A.CSV.gz' gives 'd/A' and '.csv'."""
    unpacked = re.sub(r"\.(gz|zst|xz|bz2)$", "", name, flags=re.IGNORECASE)
    ending = PurePath(unpacked).suffix
    return unpacked.removesuffix(ending), ending.lower()


def format_by_name(name: str) -> str | None:
    return FORMATS.get(stem_and_ending(name)[1])


def is_about_the_data(path: str) -> bool:
    """Whether a file, such as a README or dataset_info.json, never holds rows."""
    return bool(_NEVER_DATA.fullmatch(PurePath(path).name))


def is_named_as_manifest(path: str) -> bool:
    """Whether a file, such as metadata.csv, seldom or never holds rows."""
    return is_about_the_data(path) or bool(_SELDOM_DATA.fullmatch(PurePath(path).name))


@dataclass(frozen=True)
class SplitRequest:
    """The split and the subset that the recipe asks for."""

    split: str = "train"
    subset: str | None = None
    # Whether the rows are for evaluation. `split` and `subset` were then given for the training data.
    held_out: bool = False


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def kind_of_split(name: str) -> str | None:
    """The split for which the name has a word: "train", "validation", "test", or None.

    A name with words for two splits is held out, since that mistake costs less.
    """
    words = words_of(name)
    return next((kind for kind, own in _SPLIT_WORDS.items() if own.intersection(words)), None)


def choose_split(name: str, splits: Sequence[str], request: SplitRequest, flag: str = "--split") -> str:
    """The split to read among those that data `name` has. `flag` is the option that a message suggests."""
    evaluates = request.held_out or request.split == HELD_OUT
    order = ["validation", "test"] if evaluates else [request.split]
    if request.split == HELD_OUT and not request.held_out:
        order.append("train")
    for wanted in order:
        if wanted in splits:
            return wanted
        kind = next((kind for kind, own in _SPLIT_WORDS.items() if wanted in own), None)
        alike = [split for split in splits if kind is not None and kind_of_split(split) == kind]
        if len(alike) == 1 or (alike and evaluates):
            return alike[0]
    if not evaluates:
        raise InputError(f"Data '{name}' has no split '{request.split}', only {quoted(splits)}. Choose with {flag}.")
    if len(splits) != 1:
        fix = "Name a file" if request.held_out else f"Choose with {flag}"
        raise InputError(f"Data '{name}' has no validation or test split to hold out, only {quoted(splits)}. {fix}.")
    return splits[0]


def split_remark(name: str, chosen: str, splits: Sequence[str], request: SplitRequest) -> list[str]:
    """The remark that says which split was taken, in a list that is empty if there was no choice."""
    others = [split for split in splits if split != chosen]
    if not others and not request.held_out and request.split != HELD_OUT:
        return []
    use = "held out" if request.held_out else "read"
    return [f"In '{name}', split '{chosen}' was {use}" + (f", and not {quoted(others)}." if others else ".")]


def splits_of_folder(paths: Sequence[str], wanted: str, is_saved_dict: bool) -> FilesBySplit:
    """Sorts a folder's files into splits. As in `datasets`, shards in data/ win, then folders' names, then files'.

    Unlike `datasets`, this takes chats.jsonl for the train split beside chats_val.jsonl, knows split words in any case,
    holds out training_data/test.jsonl, and keeps shards of different names apart outside data/ too.
    """
    if is_saved_dict:
        return _grouped({path: path.split("/")[0] if "/" in path else None for path in paths})
    shards = {path: _shard_name(path) if str(PurePosixPath(path).parent) == "data" else None for path in paths}
    if names := set(filter(None, shards.values())):
        # A lone name, as in data/part-00000-of-00002.parquet, sets nothing apart.
        if len(names) == 1 and wanted not in names and not any(map(kind_of_split, names)):
            shards = {path: name and "train" for path, name in shards.items()}
        return _grouped(shards)
    if all(format_by_name(path) == "text" for path in paths):
        return splits_of_matches(paths, wanted)
    by_folder = {path: _split_by_folder(path) for path in paths}
    found = {path: _split_by_name(path, wanted) for path in paths}
    for path, split in by_folder.items():
        # A folder's name wins, unless the file is named as a custom split that the user asked for.
        if split and (found[path] != wanted or kind_of_split(wanted)):
            found[path] = split
    named = [path for path, split in found.items() if split]
    if len(set(found.values())) == 2 and len(named) < len(paths) and all(map(_names_a_topic, named)):
        found = dict.fromkeys(paths)
    # Without a train split, files of no split stand for it, unless the others may be named after topics.
    if all(_names_a_split_alone(path, split) for path, split in found.items() if split):
        found = _with_a_train_split(found)
    in_folders = set(filter(None, by_folder.values()))
    found = {path: None if split in in_folders and not by_folder[path] else split for path, split in found.items()}
    return _grouped(_with_shards_apart(found))


def splits_of_matches(paths: Sequence[str], wanted: str) -> FilesBySplit:
    """Sorts a glob's matches or documents into splits. All are wanted, unless their names plainly say otherwise."""
    found = {path: _split_by_name(path, wanted) for path in paths}
    kinds = {kind_of_split(split) for split in found.values() if split}
    if None in found.values() and not ("train" in kinds and len(kinds) > 1):
        found = {path: split if split and _names_a_split_alone(path, split) else None for path, split in found.items()}
    return _grouped(_with_a_train_split(found))


def _grouped(found: Mapping[str, str | None]) -> FilesBySplit:
    splits: dict[str | None, list[str]] = {}
    for path, split in found.items():
        splits.setdefault(split, []).append(path)
    return splits


def _with_a_train_split(found: dict[str, str | None]) -> dict[str, str | None]:
    """If only held-out splits are named, the files of no split become the train split."""
    named = set(filter(None, found.values()))
    if not named or any(kind_of_split(split) == "train" for split in named):
        return found
    return {path: split or "train" for path, split in found.items()}


def _with_shards_apart(found: dict[str, str | None]) -> dict[str, str | None]:
    """Makes a split of each name that shards in one folder have, such as good-* and bad-*."""
    pooled = "train" if any(found.values()) else None
    shards = {path: name for path, split in found.items() if split == pooled and (name := _shard_name(path))}
    sets = {(PurePosixPath(path).parent, name) for path, name in shards.items()}
    return found | shards if len(sets) > len({folder for folder, _ in sets}) else found


def _shard_name(path: str) -> str | None:
    shard = _SHARD.match(PurePosixPath(path).name)
    return shard[1] if shard else None


def _names_a_topic(path: str) -> bool:
    """Whether 'training' or 'dev' is an everyday word in this name, as in strength_training.csv or dev_tools.csv."""
    names = [words_of(name) for name in stem_and_ending(path)[0].split("/") if kind_of_split(name)]
    return bool(names) and all(
        len(words) > 1 and _WORDS_FOR_DATA.isdisjoint(words) and (words[-1] == "training" or words[0] == "dev")
        for words in names
    )


def _names_a_split_alone(path: str, split: str) -> bool:
    """Whether a name is just a word for train, or ends in a word for a held-out split."""
    *folders, file = path.split("/")
    names = [words_of(name) for name in (*folders, re.sub(r"-\d{5}-of-.*|\..*", "", file))]
    kind = kind_of_split(split)
    return not kind or any(words and kind_of_split(words[-1]) and (kind != "train" or not words[1:]) for words in names)


def _split_by_folder(path: str) -> str | None:
    folders, _, file = path.rpartition("/")
    kind, own = kind_of_split(folders), kind_of_split(file)
    # training_data/test.jsonl is still held out.
    return own if kind == "train" and own and _names_a_split_alone(file, own) else kind


def _split_by_name(path: str, wanted: str) -> str | None:
    *folders, stem = stem_and_ending(path)[0].split("/")
    shard = _shard_name(path)
    if shard and (kind_of_split(shard) or shard == wanted):
        return shard
    if wanted in (stem, *folders) and kind_of_split(wanted) is None:
        return wanted
    if format_by_name(path) == "text":
        # A document's title may have such a word by chance.
        stem = "" if " " in stem else "".join(words_of(stem)[-1:])
    return kind_of_split(" ".join([*folders, stem]))
