"""What the user should know and is not a result. It goes to stderr."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

# Control characters other than tab and line feed; those that reorder the text after them; and lone surrogates, which
# no encoding can print.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Each with whether it takes stderr's place.
_listeners: list[tuple[Callable[[str], None], bool]] = []


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


class _Forgiving:
    """A text stream whose writes cannot fail. It is None in a process that was started without one."""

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
    """For `print` and rich's `Console`. A closed pipe or terminal, or a log on a full disk, must not cost a run."""
    return cast(TextIO, _Forgiving(sys.stderr))


def say(message: str) -> None:
    if any(silences for _, silences in _listeners):
        return
    stderr().write(f"{printable(message)}\n")


def notify(message: str) -> None:
    for listener, _ in _listeners:
        listener(message)
    say(f"Note: {message}")


@contextmanager
def overhearing(listener: Callable[[str], None], silences: bool = False) -> Iterator[None]:
    """It hears every notice."""
    _listeners.append((listener, silences))
    try:
        yield
    finally:
        _listeners.pop()


@functools.cache
def notify_once(message: str) -> None:
    """For a fact that would otherwise be told on every call."""
    notify(message)


def abridged(text: str, most: int) -> str:
    """Its start and its end, if it is longer than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.0f} MiB"
