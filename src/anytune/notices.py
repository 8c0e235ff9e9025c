"""Messages that are not results, and helpers that word them.

Messages go to stderr. A program changes that through the standard logger "anytune", on which status lines are INFO and
notes are WARNING. No other logging setting applies, so that a program which quiets its libraries loses no note.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

# Control characters other than tab and line feed; those that reorder the text after them; and lone surrogates, which
# no encoding can print.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The list and the `quiet` of each `collecting_notes` that is open.
_collectors: list[tuple[list[str], bool]] = []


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


def _emit(text: str, is_note: bool) -> None:
    import logging  # Imported late, so that a command with nothing to say starts sooner.

    logger, level = logging.getLogger("anytune"), logging.WARNING if is_note else logging.INFO
    record = logger.makeRecord(logger.name, level, __file__, 0, text, (), None)
    # `logger.log` would also obey the root's level, `logging.disable` and `dictConfig`'s disabling of existing loggers.
    if level < logger.level or any(quiet for _, quiet in _collectors) or not logger.filter(record):
        return
    if logger.handlers:
        logger.callHandlers(record)
    else:
        stderr().write(f"Note: {text}\n" if is_note else f"{text}\n")


def say(message: str) -> None:
    """Print a status line."""
    _emit(printable(message), is_note=False)


def notify(message: str) -> None:
    """Print a note: a fact that the user should know, and that leaves the result right."""
    text = printable(message)
    for notes, _ in _collectors:
        notes.append(text)
    _emit(text, is_note=True)


@functools.cache
def notify_once(message: str) -> None:
    """Print a note that would otherwise be repeated on every call."""
    notify(message)


@contextmanager
def collecting_notes(quiet: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives the text of each note. With `quiet`, neither notes nor status lines are printed."""
    notes: list[str] = []
    _collectors.append((notes, quiet))
    try:
        yield notes
    finally:
        _collectors.pop()


def abridged(text: str, most: int) -> str:
    """The text, or only its start and end if it is longer than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 row" and "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: int) -> str:
    """A number of bytes in GiB or MiB."""
    return f"{size / 2**30:,.2f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.0f} MiB"
