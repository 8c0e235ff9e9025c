"""Keeps each tokenised data set on disk, under a key made from everything that it depends on."""

import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tokenizers
import transformers

from anytune.data.store import DamagedStoreError, Store, StoreWriter
from anytune.errors import InputError
from anytune.hardware.host import cache_folder
from anytune.notices import notify

# Beyond either, the files that were used longest ago are removed.
_MOST_BYTES = 20 * 10**9
_MOST_DAYS = 30
_SUFFIX, _UNFINISHED = ".tokens", ".unfinished"


@functools.cache
def _code() -> str:
    """A change to how rows are read must never meet tokens from before it, between releases too."""
    digest = hashlib.sha256(f"{transformers.__version__} {tokenizers.__version__}".encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def cached_store(describe: Callable[[], str], write: Callable[[StoreWriter], None]) -> tuple[Store, bool]:
    """The store, and whether it was already there. `describe` gives all that `write` depends on."""
    description, folder = describe(), cache_folder() / "tokens"
    path = folder / (hashlib.sha256(f"{_code()} {description}".encode()).hexdigest()[:32] + _SUFFIX)
    try:
        with path.open("rb") as file:
            store = Store(file)
        with suppress(OSError):
            path.touch()
        return store, True
    except DamagedStoreError:
        notify(f"the cached tokens in '{path}' are damaged, and are made again.")
    except OSError:
        pass

    def write_unchanged(writer: StoreWriter) -> None:
        write(writer)
        if describe() != description:
            raise InputError("The data changed while it was being read. Start again once it is complete.")

    try:
        return _saved(path, write_unchanged), False
    except OSError as error:
        notify(f"tokens cannot be cached in '{folder}' ({error.strerror}), so they go to a temporary file.")
    try:
        with tempfile.TemporaryFile() as tokens, tempfile.TemporaryFile() as scratch:
            write_unchanged(StoreWriter(tokens, scratch))
            return Store(tokens), False
    except OSError as error:
        raise InputError(f"The tokens cannot be written to '{tempfile.gettempdir()}': {error.strerror}.") from error


def _saved(path: Path, write: Callable[[StoreWriter], None]) -> Store:
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_old(path.parent)
    # Readable by its owner alone, since the text can be had back from it.
    descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
            write(StoreWriter(file, scratch))
        # Windows refuses while another process has the same file mapped, and then that one will do.
        with suppress(PermissionError):
            Path(unfinished).replace(path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    with path.open("rb") as finished:
        try:
            return Store(finished)
        except DamagedStoreError as error:
            raise OSError(0, "a damaged file there cannot be replaced") from error


def _remove_old(folder: Path) -> None:
    found = []
    for path in folder.iterdir():
        with suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for status, path in sorted(found, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        days = (time.time() - status.st_mtime) / 86_400
        # An unfinished file may be another process's work in progress.
        is_old = days > 1 if path.suffix == _UNFINISHED else days > _MOST_DAYS or (total > _MOST_BYTES and days > 1)
        if is_old and path.suffix in (_SUFFIX, _UNFINISHED):
            with suppress(OSError):
                path.unlink()
