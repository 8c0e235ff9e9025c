"""The command's stdout and stderr. No write to them raises OSError, whoever makes it, even as Python exits."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anytune.notices import notify, say

# Windows reports a closed pipe as EINVAL.
_NO_READER = (errno.EPIPE, errno.EINVAL, errno.ECONNRESET)


class _ResultLost(BaseException):
    """Ends a command that has nothing to give but what it prints."""


class _Outlet(io.RawIOBase):
    """Lies between Python's buffers and a file descriptor, and drops what the descriptor does not take."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.name = raw, raw.name
        self.failure: OSError | None = None
        self.ends_command = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def write(self, data: Any) -> int:
        try:
            # Text after a gap would pass for a whole result, so nothing follows a failure.
            if self.failure is None:
                if (written := self._raw.write(data)) is None:
                    raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
                return int(written)
        except OSError as error:
            self.failure = error
            if self.ends_command:
                raise _ResultLost from error
        return len(data)


def _guard(name: str, descriptor: int) -> _Outlet | None:
    """None if the stream is not the process's own, as when a program calls `main`."""
    stream = getattr(sys, name)
    if stream is not getattr(sys, f"__{name}__"):
        return None
    if stream is None:
        # Otherwise the next file to be opened would get this descriptor, and with it what C libraries print.
        with suppress(OSError):
            while (free := os.open(os.devnull, os.O_RDWR)) <= descriptor:
                os.set_inheritable(free, True)
            os.close(free)
        stream = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
        setattr(sys, f"__{name}__", stream)
    outlet = _Outlet(getattr(stream.buffer, "raw", stream.buffer))
    # A console or pipe with a narrow code page must not crash on a model's answer.
    by_line = stream.line_buffering or stream.write_through
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(outlet), stream.encoding, "backslashreplace", None, by_line))
    return outlet


@contextmanager
def guarded_streams(prints_result: bool) -> Iterator[None]:
    """Without `prints_result`, the command's result is files, so it goes on and succeeds without stdout."""
    outlet = _guard("stdout", 1)
    _guard("stderr", 2)
    if outlet is None:
        yield
        return
    outlet.ends_command, stdout = prints_result, sys.stdout
    try:
        with suppress(_ResultLost):
            yield
    finally:
        outlet.ends_command = False
        stdout.flush()
        if (failure := outlet.failure) and failure.errno not in _NO_READER:
            if prints_result:
                say(f"Error: the result could not be written to stdout: {failure.strerror}.")
                sys.exit(1)
            notify(f"stdout could not be written ({failure.strerror}). No file depends on it.")
