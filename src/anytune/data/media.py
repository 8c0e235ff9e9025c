"""Tells which fields and values of a row are images, audio or video.

A row whose media the model cannot be shown is refused, since its answer is about that media.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

NO_AUDIO_OR_VIDEO = "anytune trains on text and images alone"
EMBEDDED = "data:image/"
IMAGE_FILE = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|jp2|p[pgb]m|hei[cf])\s*\Z", re.IGNORECASE)

_NAME = r"((input|output|decoded)_)?({})s?(_?(url|uri|link|src|path|file|name|data|bytes|base64|b64|\d+)s?){{0,2}}"
# Names of fields that hold media or point to it. `image_id` and `video_title` do neither.
_IMAGE_NAME = re.compile(_NAME.format("image|img|picture|photo|screenshot"))
_OTHER_NAME = re.compile(_NAME.format("audio|video") + "|pixel_values")
_PART_KEYS = {"type", "text", "source", "data", "mimeType", "mime_type", "url", "path", "detail", "index"}


@lru_cache(maxsize=4096)
def is_image_name(name: str) -> bool:
    """Whether a normalised field name, such as `image_url`, says that the field holds images or points to them."""
    return _IMAGE_NAME.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def is_media_name(name: str) -> bool:
    return is_image_name(name) or _OTHER_NAME.fullmatch(name) is not None


def media_field(fields: Mapping[str, Any]) -> str:
    """The name of the first field that holds media, or "" if none does."""
    return next((key for key, value in fields.items() if is_media_name(key) and holds_anything(value)), "")


def holds_anything(value: Any) -> bool:
    """In a table with an image column, rows without an image have empty values of the same structure."""
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(holds_anything, value.values() if isinstance(value, Mapping) else value))
    return value is not None and value is not False and value not in ("", "[]")


def is_media_part(value: Any) -> bool:
    """Whether a value is a media part of a message, and not data that mentions media, such as a search result."""
    if not (isinstance(value, Mapping) and is_media_name(str(value.get("type")))):
        return False
    return all(key in _PART_KEYS or is_media_name(key) or x is None for key, x in value.items())


def without_embedded(value: Any) -> Any:
    """A JSON value with None in place of each image that it holds as a data URL."""
    if isinstance(value, Mapping):
        return {key: without_embedded(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(without_embedded, value))
    return None if isinstance(value, str) and value.startswith(EMBEDDED) else value
