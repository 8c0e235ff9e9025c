"""The types that all readers share: the items that they yield, the options that they take, and their limits."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

# A million tokens are about 4 million characters. Tokenising takes about 230 bytes of memory for each character.
MAX_ROW_CHARACTERS = 32_000_000
# A tool's schema is seldom ten levels deep.
MAX_DEPTH = 100

TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split it into shorter rows"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a row comes from, for messages."""

    # Such as "chats.jsonl, line" or "row". Many rows share it.
    place: str
    number: int

    def __str__(self) -> str:
        return f"{self.place} {self.number}"


class WrittenFloat(float):
    """A float that remembers its spelling, so that 1.50 stays 1.50 when it is read as text."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.written,)


class ShownValue(str):
    """The text that a workbook shows for a number, a date or a truth value, which remembers that value."""

    value: Any
    number_format: str


@dataclass(frozen=True, slots=True)
class Row:
    origin: Origin
    # Names are as the file spells them. Values are JSON's: dict, list, str, int, float, bool and None.
    fields: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ArrowRow(Row):
    """A row that remembers its values in their own types, so that a Parquet file can get them back."""

    # A record batch of this one row, and the class names that its numbers stand for.
    stored: Any
    classes: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Passage:
    """A text file, or one part of a large text file."""

    origin: Origin
    text: str
    is_last: bool = True


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that cannot be read. The rest of its file still can."""

    origin: Origin
    # The cause and the fix, as sentences that follow "<origin>: ", with no full stop at the end.
    reason: str


Item = Row | Passage | BadRow


class UnreadableRowError(Exception):
    """Carries a BadRow's reason up to the code that knows the row's origin. It never leaves the readers."""


@dataclass(frozen=True)
class ReadOptions:
    """What every reader is given."""

    # Is called with each thing that a reader decided or skipped, as a sentence that can follow "Note: ".
    remark: Callable[[str], None] = lambda remark: None
    # The normalised names of the columns that might be wanted. They tell a header from a title or from data.
    known_columns: frozenset[str] = frozenset()
    # The Python codec of text files, or None to detect it.
    encoding: str | None = None
    # Whether a table keeps what training has no use for: an unnamed index, blank rows between others, Arrow's types.
    keeps_all: bool = False


class Source(Protocol):
    """One file, or one collection of rows from Python."""

    def digest(self) -> str:
        """A hash that changes whenever `read` would yield or remark anything else."""

    def read(self, options: ReadOptions) -> Iterator[Item]:
        """Streams the rows, and can be called again. Raises InputError if the source as a whole cannot be read."""


def normalised(name: str) -> str:
    """A column's name in lower case with underscores between its words, which is how names are compared."""
    return re.sub(r"[\s_\-\ufeff]+", "_", name.casefold()).strip("_")


def quoted(names: Iterable[object], limit: int = 8) -> str:
    """Quotes and joins names for a message, and shortens them if they are many or long."""
    texts = [repr(text if len(text) <= 80 else text[:77] + "...") for text in map(str, names)]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def is_turn(value: Any) -> bool:
    """Whether a value is a chat message. A list of messages is one conversation, and not a list of rows."""
    names = {name.casefold() for name in value} if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())
