"""What the user should know and is not a result. It goes to stderr."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Control characters other than tab and line feed; those that reorder the text after them; and lone surrogates, which
# no encoding can print.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Each with whether it takes stderr's place.
_listeners: list[tuple[Callable[[str], None], bool]] = []


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


def say(message: str) -> None:
    if any(silences for _, silences in _listeners):
        return
    # A terminal that has closed, or a log on a full disk, must not cost a run its checkpoint.
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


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
