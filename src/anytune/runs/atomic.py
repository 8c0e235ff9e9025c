"""Safe writing: files that a reader or a crash finds old or complete, and a lock that keeps out other writers."""

import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PARTIAL_SUFFIX = ".partial"


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def unused_path(path: Path, first_number: int) -> Path:
    """`path` if nothing has that name, and otherwise the first free name that adds "-" and a number to it."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(first_number))
    return next(x for x in itertools.chain([path], numbered) if not os.path.lexists(x))


def rename(source: Path, target: Path) -> None:
    """Replaces `target`, with retries: on Windows a virus scanner or an indexer holds a new file for a moment."""
    for seconds in (0.02, 0.2, 1):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` only once it is complete and on the disk."""
    partial = partial_of(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode("ascii"))


def sync_folder(path: Path) -> None:
    """Makes a folder's renames survive a power cut. Windows and some network file systems have no such call."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


class LockHeldError(Exception):
    """Another process holds the lock. The message names that process, if its name could be read."""


@contextmanager
def locked(path: Path, holder: str) -> Iterator[str]:
    """Locks `path` in the name of `holder`. The system frees the lock of a killed process.

    Missing folders above `path` are made. Afterwards the file is removed, and so are those folders if they are empty.
    Yields "", or the reason if the file system has no locks. A network mount with `localflock` or `nolock` gives no
    such reason, and keeps out only the processes of one machine.
    """
    from filelock import FileLock, Timeout

    def write_name(descriptor: int) -> None:
        # A full disk still has room for a lock.
        with suppress(OSError):
            os.write(descriptor, holder.encode("utf-8", "replace") + b"\n")

    # The short wait outlasts a holder that is just removing the file. The soft fallback is a marker file, which would
    # outlive a kill.
    lock, failure = FileLock(path, timeout=0.1, fallback_to_soft=False, on_acquired=write_name), ""
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        lock.acquire()
    except Timeout:
        name = ""
        # Windows lets nobody read a locked file.
        with suppress(OSError):
            name = path.read_text("utf-8", "replace").partition("\n")[0]
        raise LockHeldError(name) from None
    except OSError as error:
        # An error that names a file came from making or opening it, not from locking it.
        if error.filename is not None:
            remove_empty(made)
            raise
        failure = str(error.strerror)
    try:
        yield failure
    finally:
        # The file goes while it is locked, or a second process could lock it too. On Windows, `release` removes it.
        # A forked child does not hold the lock, and must leave its parent's file.
        if lock.is_locked or failure:
            with suppress(OSError):
                path.unlink()
        # A network file system may fail to unlock, which does no harm once the file is gone.
        with suppress(OSError):
            lock.release()
        remove_empty(made)
