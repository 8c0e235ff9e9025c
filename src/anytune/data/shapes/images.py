"""Finds a row's images in its columns and its messages' parts, and gives each its place in the conversation."""

import re
import reprlib
import shlex
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anytune.data.conversations import IMAGE_MARK, Conversation, RowError, ShapeError, Turn
from anytune.data.media import EMBEDDED, IMAGE_FILE, holds_anything, is_image_name
from anytune.data.readers.rows import quoted
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.values import normalise_keys, parsed
from anytune.notices import count

TAG = "<image>"
# LLaVA's data puts the tag on a line of its own, whose line break is not part of the question.
_TAG_AND_BREAK = re.compile(r"\A\s*(?:<image>\s*?\n)*<image>\s*\n|(?:\r?\n<image>)+\s*\Z|<image>")
# Without an image beside it, a tag among words, or one that is closed, is a question about markup.
_LONE_TAG = re.compile(r"\A\s*<image>\r?\n|\n<image>\s*\Z")
# The first Qwen-VL wrote an image's path in its prompt.
_INLINE = re.compile(r"<img>[^<>\n]{1,200}\.(jpe?g|png|webp)</img>", re.IGNORECASE)
_ANY_TAG = re.compile("<(image|video|audio)>")
_FILE_COLUMN = re.compile(r"(\w+_)?(file_?names?|file_?paths?)|files?|paths?")
# Where an object has its image, in the formats of `datasets`, OpenAI, Anthropic, Gemini and Bedrock. The first wins.
_INSIDE = (
    *("bytes", "data", "base64", "image", "image_url", "source", "inline_data", "inlinedata", "file_data", "filedata"),
    *("url", "path", "src", "file_uri", "fileuri"),
)
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def names_in(key: str, value: Any) -> list[str]:
    """The images in a column's value or in a message's part, each as a path, an address or a data URL."""
    if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[{", "[]", "{'", '{"')):
        value = parsed(key, value)
    if isinstance(value, Mapping):
        fields = normalise_keys(value)
        if size := next((name for name in _SIZES if fields.get(name)), ""):
            raise RowError(f"an image has a {size} of its own. Remove it, and size all images with --processor-args")
        return next((names_in(key, fields[name]) for name in _INSIDE if holds_anything(fields.get(name))), [])
    if isinstance(value, (list, tuple)):
        return [name for member in value for name in names_in(key, member)]
    if holds_anything(value) and not isinstance(value, str):
        raise RowError(f"'{key}' should name an image, but has {reprlib.repr(value)}")
    return [value.strip()] if value and value.strip() else []


def is_image_part(kind: str, part: Mapping[str, Any]) -> bool:
    """Whether a part of this type is an image. Gemini names the medium only in a MIME type."""
    inner = next((normalise_keys(x) for x in part.values() if isinstance(x, Mapping)), {})
    return is_image_name(kind) or str(inner.get("mime_type") or inner.get("mimetype")).startswith("image/")


def _first_text(value: Any) -> str:
    while isinstance(value, (list, dict)) and value:
        value = value[0] if isinstance(value, list) else value.get("bytes")
    return value if isinstance(value, str) else ""


def image_files_in(value: Any) -> list[str]:
    """The names in any column's value, if the first ends as an image's file does."""
    return names_in("", value) if IMAGE_FILE.search(_first_text(value)) else []


def may_name_images(key: str) -> bool:
    """Whether a column or a part's field of this name is searched for images."""
    return is_image_name(key) or key in _INSIDE or _FILE_COLUMN.fullmatch(key) is not None


def without_column(key: str) -> str:
    return f"If the answers do not depend on '{key}', pass --columns {shlex.quote(f'ignore={key}')}"


def image_columns(fields: Mapping[str, Any], given: Columns, known: Collection[str]) -> dict[str, list[str]]:
    """The columns that hold a row's images, with those. Other rows of its file have theirs in the `known` ones.

    A data set often has one image both embedded and by its name or its address, and then only the first counts.
    """
    # Another file may have its images under other names.
    if (values := given.named_images(fields)) or "text" in given.parts:
        return {key: names_in(key, value) for key, value in values.items()}
    keys = sorted((key for key, x in fields.items() if is_image_name(key) and holds_anything(x)), key=_number_in)
    named = {key: [] if isinstance(fields[key], (int, float)) else names_in(key, fields[key]) for key in keys}
    for key in (key for key, names in named.items() if not (names or isinstance(fields[key], str))):
        raise RowError(f"'{key}' should name an image, but has {reprlib.repr(fields[key])}. {without_column(key)}")
    others = {key: x for key, x in fields.items() if key not in named}
    embedded = {key: names_in(key, x) for key, x in others.items() if _first_text(x).startswith(EMBEDDED)}
    if embedded and any(names[0].startswith(EMBEDDED) for names in named.values() if names):
        raise ShapeError(
            f"{quoted([*named, *embedded])} all hold images. Name those that the model sees with --columns image=COLUMN"
        )
    # A file's name is text to a part that the recipe fills from it.
    used = given.used(fields)
    files = {
        key: names_in(key, x) if key in known else image_files_in(x)
        for key, x in others.items()
        if _FILE_COLUMN.fullmatch(key) and key not in used
    }
    found = {key: x for key, x in (named | files | embedded).items() if x}

    def remoteness(key: str) -> int:
        return 0 if found[key][0].startswith(EMBEDDED) else 3 if "://" in found[key][0] else 1 + (key in files)

    nearest = min(map(remoteness, found), default=0)
    chosen = {key: names for key, names in found.items() if remoteness(key) == nearest or key[-1].isdigit()}
    return {key: names for key, names in chosen.items() if not _repeats_another(key, chosen)}


def _number_in(key: str) -> int:
    return int("0" + key[len(key.rstrip(string.digits)) :][:9])


def _repeats_another(key: str, columns: Mapping[str, list[str]]) -> bool:
    """Whether a column such as `image_name` has just the end of another's path, or a copy of an earlier one's."""
    own, earlier = columns[key], list(columns)[: list(columns).index(key)]
    return not key[-1].isdigit() and any(
        (own == names and other in earlier) or (len(own) == len(names) == 1 and names[0].endswith(f"/{own[0]}"))
        for other, names in columns.items()
    )


def placed(chat: Conversation, names: Sequence[str]) -> Conversation:
    """The chat with the images of its row's columns: in empty image parts, else at tags, else before any text."""
    turns, slots = list(chat.turns), chat.images.count("")
    questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not questions and names:
        raise RowError("it has an image, and no user's turn to show it in")
    if names and not slots:
        if list(names) == chat.images:
            # Some data sets have each image both in its message and in a column.
            return chat
        if slots := sum(turns[index].content.count(TAG) for index in questions):
            turns = [_with_slots(turn) if turn.role == "user" else turn for turn in turns]
        elif chat.images:
            raise RowError("it has images both in its messages and in a column, with no place marked for the column's")
        else:
            slots, first = len(names), turns[questions[0]]
            turns[questions[0]] = _with_slots(first, opening=slots)
    if slots != len(names):
        raise RowError(
            f"its messages have {count(slots, 'place')} for an image, and it has {count(len(names), 'image')}"
        )
    unplaced = iter(names)
    filled = (replace(x, images=tuple(name or next(unplaced) for name in x.images)) if x.images else x for x in turns)
    return replace(chat, turns=tuple(filled))


def _with_slots(turn: Turn, opening: int = 0) -> Turn:
    """The turn with an empty image for each tag, or with so many at its `opening`."""
    if turn.untrained or (turn.images and TAG in turn.content):
        if opening or TAG in turn.content:
            raise RowError(
                "a turn with masks or parts has an image from a column. Give that image as a part of its own"
            )
        return turn
    content = IMAGE_MARK * opening + marked(turn.content)
    return replace(turn, content=content, images=turn.images + ("",) * (opening or turn.content.count(TAG)))


def marked(text: str) -> str:
    """The text with an image's mark in place of each tag."""
    return _TAG_AND_BREAK.sub(lambda tags: IMAGE_MARK * tags[0].count(TAG), text)


def without_lone_tags(text: str) -> str:
    """A text part that was converted from LLaVA's format may have kept its tag beside the image's own part."""
    return text if "</image>" in text else _LONE_TAG.sub("", text)


def stray_tag(prompts: Iterable[str], has_media: bool) -> str:
    """The first tag, such as `<image>`, that marks the place of media which the prompts lack; "" if none does."""
    for text in prompts:
        if found := (has_media and _ANY_TAG.search(text)) or ("</img>" in text and _INLINE.search(text)):
            return found[0]
        if TAG in text and "</image>" not in text and _LONE_TAG.search(text):
            return TAG
    return ""
