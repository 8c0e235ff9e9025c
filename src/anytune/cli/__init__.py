"""The `anytune` command: its entry point, and its stdout and stderr.

Results go to stdout; progress and notes go to stderr. No write to either stream raises `OSError`, whoever makes it,
even as Python exits.
"""

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anytune.errors import AnytuneError, InputError
from anytune.hardware.host import collector_paused
from anytune.notices import notify, say

# The results of these commands are files or replies, and what they print only sums those up.
_COMMANDS_THAT_WRITE_FILES = {"train", "demo", "export", "report", "predict", "serve"}
# The errors of a pipe whose reader has left. Windows reports EINVAL.
_NO_READER = (errno.EPIPE, errno.EINVAL, errno.ECONNRESET)


def main() -> None:
    with _guarded_streams(prints_result=_COMMANDS_THAT_WRITE_FILES.isdisjoint(sys.argv[1:2])):
        with collector_paused():
            from anytune.cli.commands import app
        # Python's last collection would otherwise walk every object of every imported package, just to exit.
        atexit.register(gc.freeze)
        try:
            app(prog_name="anytune")
        except AnytuneError as error:
            say(f"Error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)


class _ResultLost(BaseException):
    """Ends a command whose only result is what it prints, once stdout has failed."""


class _SafeOutput(io.RawIOBase):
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


def _guard(name: str, descriptor: int) -> _SafeOutput | None:
    """Make `sys.stdout` or `sys.stderr` unable to fail. Does nothing if the program that called `main` replaced it."""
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
    output = _SafeOutput(getattr(stream.buffer, "raw", stream.buffer))
    by_line = stream.line_buffering or stream.write_through
    # A console or pipe with a narrow code page must not crash on a model's answer.
    text = io.TextIOWrapper(io.BufferedWriter(output), stream.encoding, "backslashreplace", line_buffering=by_line)
    setattr(sys, name, text)
    return output


@contextmanager
def _guarded_streams(prints_result: bool) -> Iterator[None]:
    """Guard both streams. If stdout fails, a command that prints its result ends; any other goes on and succeeds."""
    output = _guard("stdout", 1)
    _guard("stderr", 2)
    if output is None:
        yield
        return
    output.ends_command, stdout = prints_result, sys.stdout
    try:
        with suppress(_ResultLost):
            yield
    finally:
        output.ends_command = False
        stdout.flush()
        if (failure := output.failure) and failure.errno not in _NO_READER:
            if prints_result:
                say(f"Error: the result could not be written to stdout: {failure.strerror}.")
                sys.exit(1)
            notify(f"stdout could not be written ({failure.strerror}). No file depends on it.")
