"""What one row was read as, and what its file's rows have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anytune.data.conversations import Content, Conversation
from anytune.data.shapes.choices import ANY_NUMBERING, Choices, Numbering


@dataclass(frozen=True)
class Conventions:
    """What a sample of a file shows, and one row alone cannot."""

    # The columns that are named like a context or like reasoning, and hold such a thing.
    passages: frozenset[str] = frozenset()
    # The columns whose 0 is a class or a score, and no verdict on the row.
    classes: frozenset[str] = frozenset()
    # How answers number the choices; None while that is being found out.
    numbering: Numbering | None = ANY_NUMBERING


@dataclass(slots=True)
class Meaning:
    item: Content
    shape: str
    row: Mapping[str, Any] = field(default_factory=dict)
    # The parts that the recipe names.
    named: frozenset[str] = frozenset()
    # The columns that hold something and are not used, by the file's own names.
    others: dict[str, Any] = field(default_factory=dict)
    # The same for keys of turns.
    unused_keys: set[str] = field(default_factory=set)
    # Why the row must not train; "" if it may.
    dropped: str = ""
    is_chat: bool = False
    # Whether the chat has its own answer, so that no column gave one.
    is_whole_chat: bool = False
    # As the row gives it, without context or wording.
    question: str = ""
    marks: dict[str, Any] = field(default_factory=dict)
    # The row's choices, and its answer as given.
    choice: tuple[Choices, str] | None = None

    @property
    def prompt(self) -> str:
        """The text of all turns but the last."""
        return "\n".join(turn.content for turn in self.item.turns[:-1]) if isinstance(self.item, Conversation) else ""

    @property
    def answer(self) -> str:
        return self.item.turns[-1].content if isinstance(self.item, Conversation) else ""
