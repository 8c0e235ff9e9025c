"""A data set's card: the YAML at the top of its README, which names its subsets, their files and their classes."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from anytune.data.readers.class_labels import Classes, classes_in_card
from anytune.errors import InputError, first_line

CARD_FILE = "README.md"


@dataclass(frozen=True)
class Card:
    # Both are by the subset's name.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    classes: dict[str, Classes] = field(default_factory=dict)

    def classes_of(self, subset: str | None) -> Classes:
        """None stands for the data of a card that lists no subsets."""
        if subset in self.classes:
            return self.classes[subset]
        return next(iter(self.classes.values())) if len(self.classes) == 1 and len(self.configs) <= 1 else {}

    def classes_of_file(self, path: str) -> Classes:
        for subset, config in self.configs.items():
            if declared_splits(config, [path]) or path.startswith(f"{folder_of(config)}/"):
                return self.classes_of(subset)
        return self.classes_of(None)


def read_card(file: Path, name: str) -> Card:
    """`name` is the data set's, for messages."""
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
            f"The top of the {CARD_FILE} of data '{name}' is not usable YAML: {first_line(error)}. Mend it."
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


def folder_of(config: dict[str, Any]) -> str:
    return "/".join(PurePosixPath(str(config.get("data_dir") or "").strip("/")).parts)


def declared_splits(config: dict[str, Any], paths: Sequence[str]) -> dict[str | None, list[str]]:
    """The files that a subset's `data_files` gives to each split. A file that two patterns match comes once."""
    declared = config.get("data_files") or []
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, patterns = (
            (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        )
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            found = matching(paths, str(PurePosixPath(folder_of(config), str(pattern))))
            splits.setdefault(str(split), []).extend(found)
    return {split: list(dict.fromkeys(files)) for split, files in splits.items() if files}


def matching(paths: Sequence[str], pattern: str) -> list[str]:
    parts = PurePosixPath(pattern).parts
    return [path for path in paths if _matches(path.split("/"), parts)]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
