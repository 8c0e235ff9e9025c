"""From Python's values, and numpy's, to JSON's."""

import datetime
import decimal
import enum
import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

from anytune.data.media import TEXT_ALONE, is_media_name
from anytune.data.readers.rows import (
    MOST_CHARACTERS,
    MOST_LEVELS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Origin,
    Row,
    UnreadableRowError,
    WrittenFloat,
    listed,
    plain_name,
)

# What a list or dict counts towards the limit, so that a row made of one list used over and over is refused soon.
_CONTAINER_CHARACTERS = 64


def plain_row(origin: Origin, fields: Any, *, drops_nulls: bool = False) -> Row | BadRow:
    """`drops_nulls` is for tables, whose one schema gives every nested object the keys of all the others."""
    if not isinstance(fields, Mapping):
        return BadRow(origin, f"found a {type(fields).__name__}. Each row must be a dict")
    try:
        return Row(origin, _Converter().mapping(fields, 1, drops_nulls))
    except UnreadableRowError as error:
        return BadRow(origin, str(error))


class _Converter:
    def __init__(self) -> None:
        self._free_memory = MOST_CHARACTERS
        self._column: object = None

    def mapping(self, fields: Mapping[Any, Any], level: int, drops_nulls: bool) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, value in fields.items():
            if level == 1:
                self._column = key
            name = str(key)
            if name in converted:
                raise UnreadableRowError(f"{listed([name])} is given twice. Keep one")
            self._spend(len(name))
            plain = self._value(value, level + 1, drops_nulls)
            if plain is not None or not drops_nulls or level == 1:
                converted[name] = plain
        return converted

    def _spend(self, characters: int) -> None:
        self._free_memory -= characters
        if self._free_memory < 0:
            raise UnreadableRowError(TOO_LONG)

    def _value(self, value: Any, level: int, drops_nulls: bool) -> Any:
        if type(value) is str:
            self._spend(len(value))
            return value
        if value is None or type(value) in (bool, int, WrittenFloat):
            return value
        if not isinstance(value, (Mapping, list, tuple)) and not getattr(value, "ndim", 0):
            return self._scalar(value, level)
        if level > MOST_LEVELS:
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
            # A float32 prints as 0.1, but widens to 0.10000000149.
            return None if math.isnan(value) else WrittenFloat(str(value))
        if isinstance(value, int):
            return int(value)
        if isinstance(value, (bytes, bytearray)):
            try:
                value = value.decode()
            except UnicodeDecodeError as error:
                raise self._refusal("binary data") from error
        as_text = (str, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, os.PathLike)
        if isinstance(value, as_text) or kind in ("datetime64", "timedelta64"):
            return self._value(str(value), level, drops_nulls=False)
        if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
            return self._value(value.item(), level, drops_nulls=False)
        raise self._refusal(f"a {kind}")

    def _refusal(self, what: str) -> UnreadableRowError:
        if is_media_name(plain_name(str(self._column))):
            return UnreadableRowError(f"{listed([self._column])} holds {what}, and {TEXT_ALONE}")
        return UnreadableRowError(
            f"{listed([self._column])} holds {what}, not text, a number, a list or a dict. Convert or remove it"
        )
