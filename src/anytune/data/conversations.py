"""The content of a row, whatever its shape: a conversation, a plain text or token ids."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from anytune.errors import InputError
from anytune.images.files import EncodedImage

Role = Literal["system", "user", "assistant", "tool"]
# A range of characters: its start and its exclusive end.
Span = tuple[int, int]

# Stands in a turn's content where an image is. Unicode sets this code point aside for a program's own use.
IMAGE_MARK = "\ufdd0"


class RowError(InputError):
    """An error in one row. The message is printed after the row's origin, and has no full stop."""


class ShapeError(RowError):
    """An error in a row's columns, which the other rows of its file usually share."""


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call in an assistant's turn."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = None
    is_trained: bool = True


@dataclass(frozen=True, slots=True)
class Turn:
    """One message of a conversation, and which of its parts are trained."""

    role: Role
    content: str
    reasoning: str = ""
    # The text before and after the reasoning, if the row wrote the reasoning between think tags in `content`.
    think_tags: tuple[str, str] | None = None
    calls: tuple[Call, ...] = ()
    # The speaker's name, or the name of the tool whose result this turn is.
    name: str | None = None
    call_id: str | None = None
    # "context" is a turn inside a prompt. "masked" is one with a weight of 0, which even `train_on: all` skips.
    use: Literal["answer", "context", "masked"] = "answer"
    # Masks inside a trained turn: sorted, disjoint spans of `content`; the reasoning; the end token.
    untrained: tuple[Span, ...] = ()
    trains_reasoning: bool = True
    trains_ending: bool = True
    # For each IMAGE_MARK in `content`, the image as the row names it: a path, an address or a data URL.
    images: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The content without its images."""
        return self.content.replace(IMAGE_MARK, "") if self.images else self.content

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and self.use == "answer"


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    # Tool definitions, in OpenAI's format.
    tools: tuple[Mapping[str, Any], ...] = ()
    # Finds an image by its name. Without it only data URLs are read, so that a request can name no file or address.
    find_image: Callable[[str], EncodedImage] | None = field(default=None, compare=False, repr=False)

    @property
    def images(self) -> list[str]:
        return [name for turn in self.turns for name in turn.images]


@dataclass(frozen=True, slots=True)
class PlainText:
    text: str
    # True for a text file, which is split into several rows whatever `long_text` says.
    is_document: bool = False
    # False for the earlier parts of a large file, which get no end token.
    ends: bool = True


@dataclass(frozen=True, slots=True)
class Tokenised:
    """A row that is already tokenised."""

    input_ids: list[int]
    # Unshifted, like `Example.labels`.
    labels: list[int]


Content = Conversation | PlainText | Tokenised
