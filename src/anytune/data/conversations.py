"""What a row means, whatever its shape: a conversation or a plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from anytune.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]


class RowError(InputError):
    """A fault of one row. Its message follows the row's origin, and has no full stop."""


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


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
    # Of a text file, which goes on in further rows where a row of `text` would be cut.
    is_document: bool = False
    ends: bool = True
