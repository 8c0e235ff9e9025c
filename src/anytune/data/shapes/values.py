"""Reads one value of a row as text, or as the JSON that a cell holds."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from anytune.data.conversations import RowError
from anytune.data.readers.rows import MOST_LEVELS, WrittenFloat, plain_name

# Python's parser takes a hundred times the memory of its input.
_MOST_PYTHON_CHARACTERS = 1_000_000

_ENTRY = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
_ARRAY = re.compile(rf"\[(?:\s*+(?:{_ENTRY}))++\s*\]")
_NOT_BLANK = re.compile("[^\\s\u200b\ufeff]")

_plain = lru_cache(maxsize=4096)(plain_name)


def by_plain_name(fields: Mapping[Any, Any]) -> dict[str, Any]:
    plain = {_plain(str(name)): value for name, value in fields.items()}
    if len(plain) == len(fields):
        return plain
    # A table of rows that spell a name in two ways has both columns, and fills one.
    spelled: dict[str, Any] = {}
    for name, value in fields.items():
        if not is_blank(value):
            if (other := spelled.setdefault(key := _plain(str(name)), name)) != name:
                raise RowError(f"'{other}' and '{name}' are one name to anytune. Rename one")
            plain[key] = value
    return plain


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return _NOT_BLANK.search(value) is None
    return value is None or (isinstance(value, (list, tuple, dict)) and not value)


def as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return checked_text(name, value)
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, (bool, int, float)):
        return json.dumps(value)
    if value is None:
        raise RowError(f"'{name}' has no value")
    raise RowError(f"'{name}' should be text, but is {reprlib.repr(value)}")


def as_json_text(name: str, value: Any) -> str:
    """As `as_text`, but a list or an object is written as JSON."""
    if not isinstance(value, (Mapping, list, tuple)):
        return as_text(name, value)
    return json.dumps(checked_json(name, value), ensure_ascii=False)


def checked_text(name: str, text: str) -> str:
    try:
        text.isascii() or text.encode("utf-8")
    except UnicodeEncodeError as error:
        raise RowError(f"'{name}' holds half of a character, {text[error.start]!r}. Remove or complete it") from error
    return text


def checked_json(name: str, value: Any, level: int = 0) -> Any:
    """A copy made of JSON's types alone."""
    if level > MOST_LEVELS:
        raise RowError(f"'{name}' is nested more than {MOST_LEVELS} levels deep")
    if isinstance(value, Mapping):
        return {as_text(name, key): checked_json(name, x, level + 1) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [checked_json(name, x, level + 1) for x in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int) else as_text(name, value)


def parsed(name: str, value: Any) -> Any:
    """Text is read as JSON, or as the Python form that pandas writes into a cell. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=WrittenFloat, strict=False)
    except RecursionError as error:
        raise RowError(f"'{name}' is nested more than {MOST_LEVELS} levels deep") from error
    except ValueError as error:
        fault = error
    try:
        if len(value) <= _MOST_PYTHON_CHARACTERS:
            with warnings.catch_warnings(action="ignore"):
                # NumPy puts no commas between the entries of an array, and Python would join texts without them.
                if _ARRAY.fullmatch(value := value.strip()):
                    return [ast.literal_eval(entry) for entry in re.findall(_ENTRY, value)]
                return ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        pass
    raise RowError(f"'{name}' should be JSON, but is {reprlib.repr(value)} ({fault})")
