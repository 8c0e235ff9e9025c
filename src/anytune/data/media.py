"""Recognises images, audio and video in a row, whose answers are about something that the model is not shown."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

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
