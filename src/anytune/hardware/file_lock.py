"""A lock that the operating system holds for a process, and so frees however that process ends.

Lock libraries fall back to a marker file where a file system has no locks, and such a file outlives a kill.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HELD = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)
# Windows lets nobody read a locked byte, so the lock lies past the holder's name.
_NAME_BYTES = 1024


class LockHeldError(Exception):
    """Its text names the holder, if that could be read."""


@contextmanager
def locked(path: Path, holder: str) -> Iterator[str]:
    """Yields why the file system could not lock the file, or "". The file is removed afterwards."""
    descriptor, failure = _acquire(path)
    try:
        # A full disk still has room for a lock.
        with suppress(OSError):
            os.write(descriptor, holder.encode("utf-8", "replace") + b"\n")
        yield failure
    finally:
        # Windows removes no open file. Elsewhere it must go while it is held, or a second process could lock it too.
        if sys.platform == "win32":
            os.close(descriptor)
        with suppress(OSError):
            path.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _acquire(path: Path) -> tuple[int, str]:
    while True:
        descriptor = os.open(
            path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0), 0o666
        )
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno not in _HELD:
                return descriptor, str(error.strerror)
            with os.fdopen(descriptor, "rb", buffering=0) as file:
                raise LockHeldError(file.read(_NAME_BYTES).partition(b"\n")[0].decode("utf-8", "replace")) from None
        # The holder before may have removed the file since it was opened.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor, ""
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, _NAME_BYTES, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        finally:
            os.lseek(descriptor, 0, os.SEEK_SET)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
