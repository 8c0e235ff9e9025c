"""What a row means, whatever its shape: a conversation or a plain text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from anytune.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]
# The start and the end of some characters.
Span = tuple[int, int]

TEXT_ALONE = "anytune trains on text alone"
# The name of a field that holds one, or says where it is. `image_id` and `video_title` do neither.
_NAME = re.compile(
    r"((input|output|decoded)_)?(image|img|picture|photo|screenshot|audio|video)s?"
    r"(_?(url|uri|link|src|path|file|name|data|bytes|base64|b64|\d+)s?){0,2}|pixel_values"
)
_KEYS_OF_A_PART = {"type", "text", "source", "data", "mimeType", "mime_type", "url", "path", "detail", "index"}
_PLACEHOLDER = re.compile(r"<(image|video|audio)>")
# As LLaVA's data has it. A question about markup has the tag among words, or closes it.
_LONE_PLACEHOLDER = re.compile(r"\A\s*<image>\r?\n|\n<image>\s*\Z")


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


def is_media_name(name: str) -> bool:
    """`name` is a plain one."""
    return _NAME.fullmatch(name) is not None


def media_field(fields: Mapping[str, Any]) -> str:
    """The name of the first that holds some; "" if none does."""
    return next((key for key, value in fields.items() if is_media_name(key) and _holds_anything(value)), "")


def _holds_anything(value: Any) -> bool:
    """A table gives its rows without an image the column too, in the form that the others have."""
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(_holds_anything, value.values() if isinstance(value, Mapping) else value))
    return value is not None and value is not False and value not in ("", "[]")


def is_media_part(value: Any) -> bool:
    """Tells a part of a message from data that only mentions one, as a search result does."""
    if not (isinstance(value, Mapping) and is_media_name(str(value.get("type")))):
        return False
    return all(key in _KEYS_OF_A_PART or is_media_name(key) or x is None for key, x in value.items())


def placeholder_in(prompts: Iterable[str], has_media: bool) -> str:
    """The tag that marks where one belongs; "" if there is none."""
    for text in prompts:
        if has_media and (found := _PLACEHOLDER.search(text)):
            return found[0]
        if "<image>" in text and "</image>" not in text and _LONE_PLACEHOLDER.search(text):
            return "<image>"
    return ""
