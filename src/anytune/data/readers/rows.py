"""What every reader yields, and what it is given."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

# A million tokens are about 4 million characters.
MOST_CHARACTERS = 32_000_000
# A tool's schema is seldom ten levels deep.
MOST_LEVELS = 100

TOO_LONG = f"the row has more than {MOST_CHARACTERS:,} characters, which is the limit. Split it into shorter rows"
TOO_DEEP = f"the row is nested more than {MOST_LEVELS} levels deep, which is the limit. Flatten it"


@dataclass(frozen=True, slots=True)
class Origin:
    # Such as "chats.jsonl, line" or "row". Many rows share it.
    place: str
    number: int

    def __str__(self) -> str:
        return f"{self.place} {self.number}"


class WrittenFloat(float):
    """Remembers its spelling, so that 1.50 stays 1.50 where it is read as text."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.written,)


@dataclass(frozen=True, slots=True)
class Row:
    origin: Origin
    # Names are as the file spells them. Values are JSON's: dict, list, str, int, float, bool and None.
    fields: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Passage:
    """A text file, or one part of a large one."""

    origin: Origin
    text: str
    is_last: bool = True


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that cannot be read, in a file that can be read on after it."""

    origin: Origin
    # The cause and the fix, as sentences that follow "<origin>: ", with no full stop at the end.
    reason: str


Item = Row | Passage | BadRow


class UnreadableRowError(Exception):
    """Carries a BadRow's reason to the code that knows its origin. It never leaves the readers."""


@dataclass(frozen=True)
class Reading:
    # Takes each thing that a reader decided or passed over, as a sentence that can follow "Note: ".
    remark: Callable[[str], None]
    # The `plain_name` of each column that might be wanted, by which a header is told from a title or from data.
    known_columns: frozenset[str] = frozenset()
    # The Python codec of text files. None has it detected.
    encoding: str | None = None


class Source(Protocol):
    """One file, or one collection of rows."""

    def digest(self) -> str:
        """Changes whenever `read` would yield or remark anything else."""

    def read(self, reading: Reading) -> Iterator[Row | Passage | BadRow]:
        """Streams. It can be called again, and raises InputError where the source as a whole cannot be read."""


def plain_name(name: str) -> str:
    """Names match in any case, and whatever stands between their words."""
    return re.sub(r"[\s_\-\ufeff]+", "_", name.casefold()).strip("_")


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, quoted, and cut short if they are many or long."""
    texts = [repr(text if len(text) <= 80 else text[:77] + "...") for text in map(str, names)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def is_turn(value: Any) -> bool:
    """A list of turns is one conversation, not a list of rows."""
    names = {name.casefold() for name in value} if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}
