"""What a row means, whatever its shape: a conversation or a plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from anytune.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]
# The start and the end of some characters.
Span = tuple[int, int]


class RowError(InputError):
    """A fault of one row. Its message follows the row's origin, and has no full stop."""


class ShapeError(RowError):
    """A fault of a row's columns, which as a rule is so of the whole file."""


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None
    is_trained: bool = True


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    content: str
    reasoning: str = ""
    # What stood before and after the reasoning, where the row wrote it into the text with think tags.
    think_tags: tuple[str, str] | None = None
    calls: tuple[Call, ...] = ()
    # The speaker, or the tool whose result this is.
    name: str | None = None
    call_id: str | None = None
    # An answer inside a prompt is context. One with a weight of 0 is masked, even where all other tokens are trained.
    use: Literal["answer", "context", "masked"] = "answer"
    # Masks inside a turn that is otherwise trained: sorted, disjoint spans of `content`; the reasoning; the end token.
    untrained: tuple[Span, ...] = ()
    trains_reasoning: bool = True
    trains_ending: bool = True

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and self.use == "answer"


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    # In OpenAI's form.
    tools: tuple[Mapping[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class PlainText:
    text: str
    # Of a text file, which goes on in further rows whatever `long_text` says.
    is_document: bool = False
    ends: bool = True


@dataclass(frozen=True, slots=True)
class Tokenised:
    """A row that brings its own tokens."""

    input_ids: list[int]
    # Unshifted, as an Example's are.
    labels: list[int]


Content = Conversation | PlainText | Tokenised
