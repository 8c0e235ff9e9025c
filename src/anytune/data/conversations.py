"""The content of a row, whatever its shape: a conversation, a plain text or token ids.

Also finds images, audio and video in a row. Such a row is refused, because its answer is about something that the model
is not shown.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from anytune.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]
# A range of characters: its start and its exclusive end.
Span = tuple[int, int]

TEXT_ALONE = "anytune trains on text alone"
# Names of fields that hold media or point to it. `image_id` and `video_title` do neither.
_MEDIA_NAME = re.compile(
    r"((input|output|decoded)_)?(image|img|picture|photo|screenshot|audio|video)s?"
    r"(_?(url|uri|link|src|path|file|name|data|bytes|base64|b64|\d+)s?){0,2}|pixel_values"
)
_PART_KEYS = {"type", "text", "source", "data", "mimeType", "mime_type", "url", "path", "detail", "index"}
_PLACEHOLDER = re.compile(r"<(image|video|audio)>")
# LLaVA's data puts the tag on a line of its own. A question about markup has it among words, or closes it.
_LONE_PLACEHOLDER = re.compile(r"\A\s*<image>\r?\n|\n<image>\s*\Z")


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

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and self.use == "answer"


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    # Tool definitions, in OpenAI's format.
    tools: tuple[Mapping[str, Any], ...] = ()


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


@lru_cache(maxsize=4096)
def is_media_name(name: str) -> bool:
    """Whether a normalised field name, such as `image_url`, says that the field holds media or points to it."""
    return _MEDIA_NAME.fullmatch(name) is not None


def media_field(fields: Mapping[str, Any]) -> str:
    """The name of the first field that holds media, or "" if none does."""
    return next((key for key, value in fields.items() if is_media_name(key) and _holds_anything(value)), "")


def _holds_anything(value: Any) -> bool:
    """In a table with an image column, rows without an image have empty values of the same structure."""
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(_holds_anything, value.values() if isinstance(value, Mapping) else value))
    return value is not None and value is not False and value not in ("", "[]")


def is_media_part(value: Any) -> bool:
    """Whether a value is a media part of a message, and not data that mentions media, such as a search result."""
    if not (isinstance(value, Mapping) and is_media_name(str(value.get("type")))):
        return False
    return all(key in _PART_KEYS or is_media_name(key) or x is None for key, x in value.items())


def placeholder_in(prompts: Iterable[str], has_media: bool) -> str:
    """The first tag, such as `<image>`, that marks the place of media in these prompts, or "" if none does."""
    for text in prompts:
        if has_media and (found := _PLACEHOLDER.search(text)):
            return found[0]
        if "<image>" in text and "</image>" not in text and _LONE_PLACEHOLDER.search(text):
            return "<image>"
    return ""
