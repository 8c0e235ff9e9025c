"""Messages that are not results, and helpers that word them.

Messages go through the standard logger "anytune", which writes to stderr: status lines at INFO, notes at WARNING.
"""

import functools
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

# Control characters other than tab and line feed; those that reorder the text after them; and lone surrogates, which
# no encoding can print.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


class _SafeStream:
    """A text stream whose writes cannot fail. `stream` is None in a process that was started without one."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if self._stream is not None:
            with suppress(OSError):
                self._stream.write(text)
                self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Each write is flushed already."""

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def stderr() -> TextIO:
    """The current stderr, for `print` and rich. A closed pipe, or a log on a full disk, must not cost a run."""
    return cast(TextIO, _SafeStream(sys.stderr))


class _StderrHandler(logging.Handler):
    """Looks up stderr for each message, since progress bars, notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno == logging.WARNING else ""
        stderr().write(f"{prefix}{record.getMessage()}\n")


class _NoteCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage())


_logger, _to_stderr = logging.getLogger("anytune"), _StderrHandler()
_logger.addHandler(_to_stderr)
_logger.setLevel(_logger.level or logging.INFO)
# A program that has configured the root logger would otherwise print each message twice.
_logger.propagate = False


def say(message: str) -> None:
    """Print a status line."""
    _logger.info(printable(message))


def notify(message: str) -> None:
    """Print a note: a fact that the user should know, and that leaves the result right."""
    _logger.warning(printable(message))


@functools.cache
def notify_once(message: str) -> None:
    """Print a note that would otherwise be repeated on every call."""
    notify(message)


@contextmanager
def collecting_notes(quiet: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives the text of each note. With `quiet`, neither notes nor status lines are printed."""

    def prints(record: logging.LogRecord) -> bool:
        return not quiet

    collector = _NoteCollector()
    _logger.addHandler(collector)
    _to_stderr.addFilter(prints)
    try:
        yield collector.notes
    finally:
        _to_stderr.removeFilter(prints)
        _logger.removeHandler(collector)


def abridged(text: str, most: int) -> str:
    """The text, or only its start and end if it is longer than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 row" and "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: int) -> str:
    """A number of bytes in GiB or MiB."""
    return f"{size / 2**30:,.2f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.0f} MiB"
