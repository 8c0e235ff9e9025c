"""Finds the adapter that a name stands for, and its base, by the rules of transformers' `from_pretrained`."""

from dataclasses import dataclass, replace
from pathlib import Path

from anytune.models.loading.folders import holds_model
from anytune.models.loading.hub import hub_file, listed_files, newest_file
from anytune.models.loading.source import fetch_tokenizer_files, is_hub_id
from anytune.runs.adapter_files import CONFIG_FILE, WEIGHTS_FILE, StoredAdapter, base_of, find_adapter
from anytune.runs.record import ASKING_FILE, EXPORT_FILE, GENERATION_FILE, RECIPE_FILE, RECORD_FILE, SYSTEM_FILE

# The system prompt, and the files that tell an export or an uploaded run from another's model.
_OF_ASKING = (SYSTEM_FILE, EXPORT_FILE, ASKING_FILE, ".gitignore")
_BESIDE_ADAPTER = (
    *_OF_ASKING,
    GENERATION_FILE,
    RECORD_FILE,
    RECIPE_FILE,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)


@dataclass(frozen=True)
class Opened:
    """A run, an adapter or a model."""

    # The folder that was named, or a Hub repository's in the cache.
    folder: Path
    # It names the base that it is to be put on.
    adapter: StoredAdapter | None
    is_on_hub: bool = False
    # The base is the weights that lie beside the adapter.
    has_own_base: bool = False


def open_adapter(name: str, revision: str | None) -> Opened:
    """A folder's adapter goes on the weights beside it, if there are any. On the Hub, it goes on the base it names.

    `revision` is that of a Hub repository.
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
        if {SYSTEM_FILE, EXPORT_FILE, ASKING_FILE} & set(listed_files(name, folder.name)):
            for filename in _OF_ASKING:
                fetched(filename)
        return Opened(folder, None, is_on_hub=True)
    if not fetched(WEIGHTS_FILE):
        fetched("adapter_model.bin")
    for filename in _BESIDE_ADAPTER:
        fetched(filename)
    fetch_tokenizer_files(name, folder.name)
    adapter = find_adapter(folder)
    if adapter is not None and adapter.base_model == name:
        adapter = replace(adapter, revision=folder.name)
    return Opened(folder, adapter, is_on_hub=True)
