"""Brings rows from any reader into one form.

`plain_row` turns Python and numpy values into JSON's types, and images into data URLs.
`with_class_names` replaces the numbers in `datasets`'
ClassLabel columns by their names. `by_question` flattens SQuAD's nested layout.
"""

import datetime
import decimal
import enum
import json
import math
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

from anytune.data.media import NO_AUDIO_OR_VIDEO, is_image_name, is_media_name
from anytune.data.readers.rows import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Item,
    Origin,
    Row,
    UnreadableRowError,
    WrittenFloat,
    normalised,
    quoted,
)
from anytune.images.files import MAX_BYTES, ImageError, as_file, data_url

# What a list or dict counts towards the limit, so that a row which repeats one list many times is refused soon.
_CONTAINER_CHARACTERS = 64

# Each field's class names, or those of the fields inside it. Lists around a field make no difference.
Classes: TypeAlias = Mapping[str, "tuple[str, ...] | Classes"]

_UNLABELLED = -1
# How the usual kinds of image start.
_IMAGE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftypavif", re.DOTALL
)

_SQUAD_LEVELS = ("data", "paragraphs", "qas")


def plain_row(origin: Origin, fields: Any, *, drops_nulls: bool = False) -> Row | BadRow:
    """A row of JSON's types from a mapping of Python values.

    `drops_nulls` is for tables, whose one schema gives every nested object the keys of all the others, as nulls.
    """
    if not isinstance(fields, Mapping):
        return BadRow(origin, f"found a {type(fields).__name__}. Each row must be a dict")
    try:
        return Row(origin, _Converter().mapping(fields, 1, drops_nulls))
    except UnreadableRowError as error:
        return BadRow(origin, str(error))


class _Converter:
    """Converts one row, and counts its size against the limit."""

    def __init__(self) -> None:
        self._characters_left = MAX_ROW_CHARACTERS
        self._image_bytes_left = MAX_BYTES
        self._column: object = None

    def mapping(self, fields: Mapping[Any, Any], level: int, drops_nulls: bool) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, value in fields.items():
            if level == 1:
                self._column = key
            name = str(key)
            if name in converted:
                raise UnreadableRowError(f"{quoted([name])} is given twice. Keep one")
            self._spend(len(name))
            plain = self._value(value, level + 1, drops_nulls)
            if plain is not None or not drops_nulls or level == 1:
                converted[name] = plain
        return converted

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise UnreadableRowError(TOO_LONG)

    def _value(self, value: Any, level: int, drops_nulls: bool) -> Any:
        if type(value) is str:
            self._spend(len(value))
            return value
        if value is None or type(value) in (bool, int, WrittenFloat):
            return value
        if not isinstance(value, (Mapping, list, tuple)) and not getattr(value, "ndim", 0):
            return self._scalar(value, level)
        if level > MAX_DEPTH:
            raise UnreadableRowError(f"{TOO_DEEP}, and check that it does not hold itself")
        self._spend(_CONTAINER_CHARACTERS + 2 * len(value))
        if isinstance(value, Mapping):
            return self.mapping(value, level, drops_nulls)
        if not isinstance(value, (list, tuple)):
            if not hasattr(value, "tolist"):
                raise self._refusal(f"a {type(value).__name__}")
            # Objects come in arrays where a data frame was made from an Arrow table.
            value, drops_nulls = value.tolist(), True
        return [self._value(member, level + 1, drops_nulls) for member in value]

    def _scalar(self, value: Any, level: int) -> Any:
        kind = type(value).__name__
        if kind in ("NAType", "NaTType") or (kind in ("datetime64", "timedelta64") and str(value) == "NaT"):
            return None
        if isinstance(value, enum.Enum):
            return self._value(value.value, level, drops_nulls=False)
        if isinstance(value, decimal.Decimal):
            return None if value.is_nan() else WrittenFloat(str(value))
        if isinstance(value, float) or kind in ("float16", "float32", "longdouble"):
            # A float32 prints as 0.1, but as a Python float it is 0.10000000149.
            return None if math.isnan(value) else WrittenFloat(str(value))
        if isinstance(value, int):
            return int(value)
        if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            try:
                return self._image(as_file(cast(Any, value)))
            except (ImageError, OSError, ValueError) as error:
                raise UnreadableRowError(f"in {quoted([self._column])}, {error}") from error
        if isinstance(value, (bytes, bytearray)):
            if _IMAGE_START.match(value):
                return self._image(bytes(value))
            try:
                value = value.decode()
            except UnicodeDecodeError as error:
                if is_image_name(normalised(str(self._column))):
                    return self._image(bytes(value))
                raise self._refusal("binary data") from error
        as_text = (str, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, os.PathLike)
        if isinstance(value, as_text) or kind in ("datetime64", "timedelta64"):
            return self._value(str(value), level, drops_nulls=False)
        if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
            return self._value(value.item(), level, drops_nulls=False)
        raise self._refusal(f"a {kind}")

    def _image(self, content: bytes) -> str:
        self._image_bytes_left -= len(content)
        if self._image_bytes_left < 0:
            raise UnreadableRowError(f"the row has over {MAX_BYTES >> 20} MiB of images, which is the limit")
        return data_url(content)

    def _refusal(self, what: str) -> UnreadableRowError:
        if is_media_name(name := normalised(str(self._column))) and not is_image_name(name):
            return UnreadableRowError(f"{quoted([self._column])} holds {what}, and {NO_AUDIO_OR_VIDEO}")
        return UnreadableRowError(
            f"{quoted([self._column])} holds {what}, not text, a number, a list or a dict. Convert or remove it"
        )


def classes_in_schema(schema: Any) -> Classes:
    """The class names that `datasets` wrote into an Arrow schema's metadata."""
    try:
        return classes_in_features(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def classes_in_features(features: Any) -> Classes:
    """The class names in the result of `Features.to_dict`."""
    if not isinstance(features, dict):
        return {}
    return {name: found for name, feature in features.items() if (found := _of_feature(feature))}


def _of_feature(feature: Any) -> "tuple[str, ...] | Classes":
    if isinstance(feature, list):
        return _of_feature(feature[0]) if feature else {}
    if not isinstance(feature, dict) or not isinstance(feature.get("_type"), str):
        return classes_in_features(feature)
    if feature["_type"] == "ClassLabel":
        return tuple(map(str, feature.get("names") or ()))
    return _of_feature(feature.get("feature"))


def classes_in_card(fields: Any) -> Classes:
    """The class names in the `features` of a data set's card."""
    named = [field for field in fields if isinstance(field, dict)] if isinstance(fields, list) else []
    return {str(field.get("name")): found for field in named if (found := _of_card_type(field))}


def _of_card_type(kind: Any) -> "tuple[str, ...] | Classes":
    if not isinstance(kind, dict):
        return classes_in_card(kind)
    if isinstance(kind.get("class_label"), dict):
        names = kind["class_label"].get("names")
        if isinstance(names, dict):
            by_number = {str(number): name for number, name in names.items()}
            names = [by_number.get(str(number), number) for number in range(len(names))]
        return tuple(map(str, names)) if isinstance(names, list) else ()
    inner = next((kind[key] for key in ("dtype", "list", "large_list", "sequence", "struct") if key in kind), None)
    return _of_card_type(inner)


def with_class_names(item: Item, classes: Classes, *, numbers_are_text: bool = False) -> Item:
    """Replaces class numbers by their names. `numbers_are_text` is for the cells of a CSV file or a sheet."""
    if not classes or not isinstance(item, Row):
        return item
    try:
        return Row(item.origin, _with_names(item.fields, classes, "", numbers_are_text))
    except UnreadableRowError as error:
        return BadRow(item.origin, str(error))


def _with_names(value: Any, classes: "tuple[str, ...] | Classes", column: str, numbers_are_text: bool) -> Any:
    if isinstance(value, list):
        return [_with_names(member, classes, column, numbers_are_text) for member in value]
    if not isinstance(classes, tuple):
        if not isinstance(value, Mapping):
            return value
        return {
            name: _with_names(member, classes[name], name, numbers_are_text) if name in classes else member
            for name, member in value.items()
        }
    if numbers_are_text and isinstance(value, str) and len(value) < 10 and value.removeprefix("-").isdecimal():
        # A cell may also spell the name itself, and a name may be a number.
        value = value if value in classes and int(value) >= len(classes) else int(value)
    if isinstance(value, float) and value.is_integer():
        # A data frame writes a column of numbers that has a gap as floats.
        value = int(value)
    if type(value) is not int:
        return value
    if not _UNLABELLED <= value < len(classes):
        raise UnreadableRowError(
            f"{quoted([column])} is class {value}, but only classes 0 to {len(classes) - 1} have names: "
            f"{quoted(classes)}. Fix the row, or the data set's features"
        )
    return None if value == _UNLABELLED else classes[value]


def by_question(items: Iterable[Item]) -> Iterator[Item]:
    """Flattens SQuAD's articles and paragraphs into a row for each question. Other items pass unchanged."""
    for item in items:
        if isinstance(item, Row) and not item.fields.keys().isdisjoint(_SQUAD_LEVELS) and _holds_questions(item.fields):
            place = f"{item.origin}, question"
            for number, fields in enumerate(_questions(item.fields), start=1):
                yield Row(Origin(place, number), fields)
        else:
            yield item


def _members(fields: Mapping[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    """The name of the next level down in SQuAD's layout, and its objects. The name is "" if there is none."""
    for level in _SQUAD_LEVELS:
        members = fields.get(level)
        if isinstance(members, list) and all(isinstance(member, dict) for member in members):
            return level, members
    return "", []


def _holds_questions(fields: Mapping[str, Any]) -> bool:
    level, members = _members(fields)
    if level == "qas":
        return "context" in fields and all("question" in member for member in members)
    return any(map(_holds_questions, members)) or (level == "paragraphs" and not members and len(fields) <= 2)


def _questions(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    level, members = _members(fields)
    own = {name: value for name, value in fields.items() if name not in (level, "version")}
    if not level:
        # These are the wrong answers that make an unanswerable question hard.
        own.pop("plausible_answers", None)
        yield own
    for member in members:
        for question in _questions(member):
            yield own | question
