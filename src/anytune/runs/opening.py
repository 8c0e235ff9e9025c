"""Finds the adapter that a name stands for and the base that it goes on, and checks that base against its run.

The rules are those of transformers' `from_pretrained`.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.models.loading.checkpoint import computation_fingerprint, fingerprint
from anytune.models.loading.folders import holds_model, json_values
from anytune.models.loading.hub import fetch_tokenizer_files, hub_file, listed_files, newest_file
from anytune.models.loading.source import ModelSource, is_hub_id
from anytune.notices import notify
from anytune.runs.adapter_files import CONFIG_FILE, WEIGHTS_FILE, StoredAdapter, base_of, find_adapter
from anytune.runs.checkpoints import CHECKSUMS_FILE, OPTIMIZER_FILE, STATE_FILE
from anytune.runs.record import (
    CLASSES_FILE,
    EXPORT_FILE,
    GENERATION_FILE,
    GITIGNORE_FILE,
    PROMPT_KEYS_FILE,
    RECIPE_FILE,
    RECORD_FILE,
    SYSTEM_FILE,
    read_record,
    run_folder_of,
)

# The files that shape a prompt, and that tell an export or an uploaded run from any other model.
_PROMPT_FILES = (SYSTEM_FILE, EXPORT_FILE, PROMPT_KEYS_FILE, CLASSES_FILE, GITIGNORE_FILE)
_RUN_FILES = (GENERATION_FILE, RECORD_FILE, RECIPE_FILE)
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")


@dataclass(frozen=True)
class Opened:
    """What a name stood for: a run, an adapter or a model."""

    # The folder that was named, or a Hub repository's in the cache.
    folder: Path
    # None for a model. Its `base_model` is the base to load.
    adapter: StoredAdapter | None
    is_on_hub: bool = False
    # Whether the base is the weights in the adapter's own folder.
    has_own_base: bool = False


def open_adapter(name: str, revision: str | None) -> Opened:
    """Opens a folder, or a Hub repository at `revision`.

    A folder's adapter goes on the weights beside it, if there are any. On the Hub, it goes on the base that it names.
    """
    if is_hub_id(name):
        return _on_hub(name, revision)
    folder = Path(name).expanduser()
    if (adapter := find_adapter(folder)) is None:
        return Opened(folder, None)
    model, commit = base_of(folder, adapter)
    return Opened(folder, replace(adapter, base_model=model, revision=commit), has_own_base=holds_model(folder))


def _on_hub(name: str, revision: str | None) -> Opened:
    folder = newest_file(name, revision, "config.json", CONFIG_FILE).parent

    def fetched(filename: str) -> bool:
        return hub_file(name, folder.name, filename, trusts_cache=True) is not None

    if not fetched(CONFIG_FILE):
        if {SYSTEM_FILE, EXPORT_FILE, PROMPT_KEYS_FILE} & set(listed_files(name, folder.name)):
            for filename in _PROMPT_FILES:
                fetched(filename)
        return Opened(folder, None, is_on_hub=True)
    if not fetched(WEIGHTS_FILE):
        fetched("adapter_model.bin")
    for filename in (*_PROMPT_FILES, *_RUN_FILES, *_VOCABULARY_FILES):
        fetched(filename)
    fetch_tokenizer_files(name, folder.name)
    adapter = find_adapter(folder)
    if adapter is not None and adapter.base_model == name:
        adapter = replace(adapter, revision=folder.name)
    return Opened(folder, adapter, is_on_hub=True)


def is_detached_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint outside its run, and so lacks the run's tokenizer, template and recipe."""
    return (
        (folder / OPTIMIZER_FILE).is_file() and (folder / CHECKSUMS_FILE).is_file() and run_folder_of(folder) == folder
    )


def record_of(folder: Path) -> dict[str, Any]:
    """The run.json of a run or of a checkpoint's run; a detached checkpoint has a copy. Empty for any other folder."""
    if is_detached_checkpoint(folder):
        return json_values(folder / STATE_FILE).get("record") or {}
    return read_record(run_folder_of(folder)) or {}


def detached_settings(folder: Path, given: Collection[str]) -> dict[str, Any]:
    """The recipe's values for a checkpoint outside its run; empty for any other folder.

    Refuses if only the run knows the chat template or the system prompt, unless the user has `given` that key.
    """
    if not is_detached_checkpoint(folder):
        return {}
    record = record_of(folder)
    identity = record.get("identity") or {}
    settings = identity.get("settings") or {}
    if (system := (record.get("template") or {}).get("system")) is not None:
        settings = settings | {"system": system}
    is_lost = {
        "chat_template": not settings or identity.get("init_adapter"),
        "system": not settings or (record.get("audit") or {}).get("has_one_system"),
    }
    if lost := [key for key in is_lost if is_lost[key] and settings.get(key) is None and key not in given]:
        what = " and the ".join("system prompt" if key == "system" else "chat template" for key in lost)
        raise InputError(
            f"Checkpoint '{folder}' is not in its run, which alone knows the {what} that it was "
            "trained with. Put it back in that run's checkpoints folder, or pass "
            f"{' and '.join('--' + key.replace('_', '-') for key in lost)}."
        )
    return settings


def check_base_is_same(adapter: Path, source: ModelSource, is_chosen: bool, advice: str) -> bool | None:
    """Returns whether the base differs from the one that the adapter's run trained on, or None if that is unknown.

    A different base is refused, with `advice`, unless the user chose it. A run of format 1 cannot tell a harmless edit
    of the config from another base, so it only gets a note.
    """
    try:
        record = record_of(adapter)
        known, commit = record["identity"]["fingerprints"], record["identity"]["commit"]
        key, fingerprint_of = (
            ("computation", computation_fingerprint) if "computation" in known else ("model", fingerprint)
        )
        is_other = (source.commit is None or source.commit != commit) and known[key] != fingerprint_of(source)
    except (KeyError, TypeError):
        return None
    if not is_other:
        return False
    if is_chosen:
        notify(f"'{source.name}' has other weights, or another config, than '{adapter}' was trained on.")
        return True
    if key == "model" and record.get("format_version") == 1:
        notify(
            f"the config or the weights of '{source.name}' have changed since '{adapter}' was trained, and a run that "
            f"old cannot tell which. If it was more than a setting such as use_cache: {advice}."
        )
        return None
    raise InputError(
        f"The base of '{adapter}' has changed since training: '{source.name}' has other weights, or another "
        f"config. {advice}."
    )
