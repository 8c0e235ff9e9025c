"""Which files of a folder or a Hub repository hold the wanted rows. Paths are relative, with forward slashes."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from anytune.data.readers.files import format_by_name
from anytune.data.readers.rows import listed
from anytune.data.readers.splits import Request, choose_split, kind_of_split, split_remark, words_of
from anytune.errors import InputError, did_you_mean

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements)(\.\w\w)?(\.md|\.txt|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state|config)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")


@dataclass
class Choice:
    files: list[str]
    remarks: list[str] = field(default_factory=list)
    uses_split: bool = False
    uses_subset: bool = False


def is_hidden(name: str) -> bool:
    """Also what editors and file managers leave behind."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def is_about_the_data(path: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(PurePosixPath(path).name))


def in_order(paths: Sequence[str]) -> list[str]:
    """part2 comes before part10, on every system."""
    return sorted(paths, key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))


def choose_files(name: str, paths: Sequence[str], configs: Any, request: Request) -> Choice:
    """`configs` is that entry of the data set's card, if it has one."""
    paths = in_order([path for path in paths if not any(map(is_hidden, path.split("/")))])
    choice = Choice(paths)
    config = _choose_config(name, configs, request, choice)
    if config is not None and config.get("data_files"):
        splits = _declared_splits(name, config, paths)
    else:
        folder = str(config.get("data_dir") or "") if config is not None else request.subset or ""
        inside = [path for path in paths if path.startswith(folder.strip("/") + "/")]
        choice.uses_subset |= bool(inside)
        choice.files = inside or paths
        _keep_data_files(name, choice)
        splits = named_splits(choice.files, has_split_folders="dataset_dict.json" in paths, wanted=request.split)
    take_split(name, splits, request, choice)
    return choice


def take_split(name: str, splits: dict[str | None, list[str]], request: Request, choice: Choice) -> None:
    """Files under None are named after no split."""
    named = {split: files for split, files in splits.items() if split is not None}
    unnamed = splits.get(None, [])
    if not named:
        return
    if unnamed and not any(kind_of_split(split) == "train" for split in named):
        named["train"], unnamed = unnamed, []
    chosen = choose_split(name, list(named), request)
    choice.files, choice.uses_split = named[chosen], True
    if len(named) > 1 or request.held_out:
        others = [file for split, files in named.items() if split != chosen for file in files]
        (remark,) = split_remark(name, chosen, list(named), request)
        choice.remarks.append(remark + (f" That leaves out {listed(others, 4)}." if others else ""))
    if unnamed:
        choice.remarks.append(f"In '{name}', files named after no split were passed over: {listed(unnamed)}.")


def named_splits(paths: Sequence[str], has_split_folders: bool, wanted: str) -> dict[str | None, list[str]]:
    found = {path: path.split("/")[0] if has_split_folders else _split_by_name(path, wanted) for path in paths}
    kinds = {kind_of_split(split) for split in found.values() if split}
    if not has_split_folders and None in found.values() and not ("train" in kinds and len(kinds) > 1):
        found = {path: split if split and _names_a_split_alone(path, split) else None for path, split in found.items()}
    splits: dict[str | None, list[str]] = {}
    for path, split in found.items():
        splits.setdefault(split, []).append(path)
    return splits


def _names_a_split_alone(path: str, split: str) -> bool:
    """With no other split beside them, strength_training.csv and dev_tools.csv are topics. chats_test.csv is not."""
    *folders, file = path.split("/")
    names = [words_of(name) for name in (*folders, re.sub(r"-\d{5}-of-.*|\..*", "", file))]
    most = 1 if kind_of_split(split) == "train" else len(path)
    return not kind_of_split(split) or any(0 < len(x) <= most and kind_of_split(x[-1]) for x in names)


def _split_by_name(path: str, wanted: str) -> str | None:
    *folders, file = path.split("/")
    stem = file.removesuffix(".gz").rpartition(".")[0] or file
    shard = _SHARD.match(stem)
    if shard and (kind_of_split(shard[1]) or shard[1] == wanted):
        return shard[1]
    if wanted in (stem, *folders) and kind_of_split(wanted) is None:
        return wanted
    if format_by_name(file) == "text":
        # A document's title may have such a word by chance.
        stem = "" if " " in stem else "".join(words_of(stem)[-1:])
    return kind_of_split(" ".join([*folders, stem]))


def _keep_data_files(name: str, choice: Choice) -> None:
    formats = {path: format_by_name(path) for path in choice.files if not is_about_the_data(path)}
    # Beside tables, a text file is a note or a prompt.
    kept = [path for path, kind in formats.items() if kind not in (None, "text")]
    kept = kept or [path for path, kind in formats.items() if kind]
    if not kept:
        found = f"only {listed(choice.files)}" if choice.files else "nor any other"
        raise InputError(
            f"Data '{name}' has no JSON, CSV, TSV, Excel, Parquet, Arrow or text files, {found}. "
            "Name a file itself, or give it such an ending."
        )
    if others := in_order(list(formats.keys() - set(kept))):
        choice.remarks.append(f"In '{name}', these were not taken for data: {listed(others)}. Name one to read it.")
    choice.files = kept


def _choose_config(name: str, configs: Any, request: Request, choice: Choice) -> dict[str, Any] | None:
    entries = configs if isinstance(configs, list) else []
    by_name = {str(entry.get("config_name", "default")): entry for entry in entries if isinstance(entry, dict)}
    if not by_name:
        return None
    if request.subset in by_name:
        choice.uses_subset = True
        return by_name[request.subset]
    if request.subset is not None and not request.held_out:
        hint = did_you_mean(request.subset, by_name)
        raise InputError(f"Data '{name}' has no subset '{request.subset}', only {listed(by_name, 20)}.{hint}")
    defaults = [key for key, entry in by_name.items() if entry.get("default") or key == "default" or len(by_name) == 1]
    if not defaults:
        raise InputError(f"Data '{name}' has several subsets: {listed(by_name, 20)}. Choose one with --subset.")
    if others := [key for key in by_name if key != defaults[0]]:
        choice.remarks.append(f"Of '{name}', the default subset '{defaults[0]}' was read, and not {listed(others)}.")
    return by_name[defaults[0]]


def _declared_splits(name: str, config: dict[str, Any], paths: Sequence[str]) -> dict[str | None, list[str]]:
    declared = config["data_files"]
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str | None, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, patterns = (
            (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        )
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            parts = PurePosixPath(str(config.get("data_dir") or ""), str(pattern)).parts
            found = [path for path in paths if _matches(path.split("/"), parts) and not is_about_the_data(path)]
            files = splits.setdefault(str(split), [])
            files[:] = dict.fromkeys([*files, *found])
    if not any(splits.values()):
        raise InputError(
            f"The card (README.md) of data '{name}' lists no file that is there. Name the files themselves."
        )
    return {split: files for split, files in splits.items() if files}


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
