"""Reads one value of a row as text or as JSON, and tells what kind of text it is.

A `name` parameter is the value's column or key, which error messages quote.
"""

import ast
import itertools
import json
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from anytune.data.conversations import RowError
from anytune.data.readers.rows import MAX_DEPTH, WrittenFloat, normalised

# Python's parser takes a hundred times the memory of its input.
_MAX_PYTHON_CHARACTERS = 1_000_000

_ENTRY = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++"""
_ARRAY = re.compile(rf"\[(?:\s*+(?:{_ENTRY}))++\s*\]")
_NOT_BLANK = re.compile("[^\\s\u200b\ufeff]")

_normalised = lru_cache(maxsize=4096)(normalised)

_ID = re.compile(
    r"(?=.*\d)[!-~]{3,}|\d{4}-\d\d-\d\d[ T][!-~ ]+|\w+://\S+|\S+\.[a-z]{2,5}|[A-Z][a-z]+\.? \d+"
    r"|.{1,80}\.(pdf|docx?|txt|html?|md|csv|xlsx?|pptx?)"
)
_NO_SPACES = str.maketrans("", "", " \t\r\n")
_MAX_TEXTS = 32
_WIDE = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
# The fewest words in a sentence and in a paragraph. A title or a note may be a sentence, but is seldom a paragraph.
SENTENCE, PARAGRAPH = 5, 30


def normalise_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields under their normalised names. Refuses two filled fields that have the same one."""
    plain = {_normalised(str(name)): value for name, value in fields.items()}
    if len(plain) == len(fields):
        return plain
    # A table of rows that spell a name in two ways has both columns, and fills one.
    spelled: dict[str, Any] = {}
    for name, value in fields.items():
        if not is_blank(value):
            if (other := spelled.setdefault(key := _normalised(str(name)), name)) != name:
                raise RowError(f"'{other}' and '{name}' are one name to anytune. Rename one")
            plain[key] = value
    return plain


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return _NOT_BLANK.search(value) is None
    return value is None or (isinstance(value, (list, tuple, dict)) and not value)


def as_text(name: str, value: Any) -> str:
    """A string, a number or a boolean as text."""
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
    """Like `as_text`, but a list or an object is written as JSON."""
    if not isinstance(value, (Mapping, list, tuple)):
        return as_text(name, value)
    return json.dumps(checked_json(name, value), ensure_ascii=False)


def checked_text(name: str, text: str) -> str:
    """Refuses a text with a lone surrogate, which no tokenizer takes."""
    try:
        text.isascii() or text.encode("utf-8")
    except UnicodeEncodeError as error:
        raise RowError(f"'{name}' holds half of a character, {text[error.start]!r}. Remove or complete it") from error
    return text


def checked_json(name: str, value: Any, level: int = 0) -> Any:
    """A copy of the value that is made of JSON's types alone."""
    if level > MAX_DEPTH:
        raise RowError(f"'{name}' is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {as_text(name, key): checked_json(name, x, level + 1) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [checked_json(name, x, level + 1) for x in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int) else as_text(name, value)


def parsed(name: str, value: Any) -> Any:
    """Parses a text as JSON, or as the Python literal that pandas writes into a cell. Other values pass unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=WrittenFloat, strict=False)
    except RecursionError as error:
        raise RowError(f"'{name}' is nested more than {MAX_DEPTH} levels deep") from error
    except ValueError as error:
        fault = error
    try:
        if len(value) <= _MAX_PYTHON_CHARACTERS:
            with warnings.catch_warnings(action="ignore"):
                # NumPy puts no commas between the entries of an array, and Python would join texts without them.
                if _ARRAY.fullmatch(value := value.strip()):
                    return [ast.literal_eval(entry) for entry in re.findall(_ENTRY, value)]
                return ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        pass
    raise RowError(f"'{name}' should be JSON, but is {reprlib.repr(value)} ({fault})")


def mostly(facts: Iterable[object]) -> bool:
    """Whether more than half of the facts are true."""
    truths = list(map(bool, facts))
    return 2 * sum(truths) > len(truths)


def looks_like_id(value: Any) -> bool:
    """Whether a value is like `q17`, a date, a URL, a file's name or a measurement. A class number is not."""
    return isinstance(value, (int, float, str)) and _ID.fullmatch(str(value)[:2000]) is not None


def texts_in(value: Any) -> list[str]:
    """The first few strings in a value, however deeply they are nested."""

    def every(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, (Mapping, list, tuple)):
            for entry in value.values() if isinstance(value, Mapping) else value:
                yield from every(entry)

    return list(itertools.islice(every(value), _MAX_TEXTS))


def has_words(value: Any, least: int) -> bool:
    """Whether any text in the value has at least `least` words. In CJK or Thai, two characters count as one."""
    starts = (text[: 100 * least] for text in texts_in(value))
    return any(len(text.split()) + len(_WIDE.findall(text)) // 2 >= least for text in starts)


def is_copied(text: str, into: str) -> bool:
    """Whether `into` already has the text, ignoring white space. A few characters may be there by chance."""
    text, into = text.translate(_NO_SPACES), into.translate(_NO_SPACES)
    return text == into or (len(text) >= 12 and text in into)


def passage_text(name: str, value: Any) -> str:
    """A context column as text: a list of passages joined by blank lines, or anything else nested as JSON."""
    is_passages = name != "input" and isinstance(value, (list, tuple)) and all(isinstance(x, str) for x in value)
    return "\n\n".join(as_text(name, x) for x in value) if is_passages else as_json_text(name, value)
