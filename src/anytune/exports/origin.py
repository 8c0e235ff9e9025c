"""The model that an export derives from, and that model's licence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from anytune.errors import InputError
from anytune.exports.subject import Subject
from anytune.models.loading.companion_files import CARD_FILE
from anytune.models.loading.source import ModelSource
from anytune.notices import notify
from anytune.recipe import yaml_text
from anytune.runs.provenance import record_of
from anytune.runs.record import MODEL_FILES, result_files_of

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Origin:
    # A Hub id, or a path if there is no commit.
    name: str
    commit: str | None
    # The keys of the model's own card that give its licence.
    licence: dict[str, Any]


def origin_of(subject: Subject) -> Origin:
    """A full fine-tune is loaded from its own folder, which has no card, so its licence is that of its base."""
    line = list(_lineage(subject.source))
    base = line[:2][-1] if subject.trained.is_full_run else line[0]
    return Origin(base.name, base.commit, _licence(line[-1]))


def _lineage(source: ModelSource) -> Iterator[ModelSource]:
    """The model, and then where to find the files of each full fine-tune's base in turn."""
    seen = set()
    while source.name not in seen:
        yield source
        seen.add(source.name)
        record = {} if source.commit else record_of(Path(source.name))
        if result_files_of(record) != MODEL_FILES or "base" not in record:
            return
        source = replace(source, name=record["base"]["model"], commit=record["base"]["revision"])


def _licence(source: ModelSource) -> dict[str, Any]:
    if source.commit is None and not Path(source.name).exists():
        notify(f"the base '{source.name}' is gone, so the card says that its licence holds, and cannot name it.")
    try:
        if (file := source.file(CARD_FILE)) is None:
            return {}
        header = REGEX_YAML_BLOCK.search(file.read_text("utf-8-sig"))
        metadata = dict((header and yaml_text.load(header[2])) or {})
    except (InputError, ValueError, TypeError, yaml.YAMLError):
        notify("the base's model card cannot be read, so this one says that its licence holds, and cannot name it.")
        return {}
    return {key: metadata[key] for key in _LICENCE_KEYS if _is_text_or_texts(metadata.get(key))}


def _is_text_or_texts(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(x, str) for x in value))
