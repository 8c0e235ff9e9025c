"""Copies rows that could not be read again, those from Python or a pipe, so that a run's recipe can repeat it."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anytune.data.readers.rows import Item, Passage, Row, WrittenFloat
from anytune.data.readers.sources import is_pipe


def must_be_saved(data: Sequence[Any]) -> bool:
    return not isinstance(data[0], str) or any(map(is_pipe, data))


def json_lines(items: Iterable[Item], encoding: str | None = None) -> bytes:
    """`encoding` is the recipe's, in which the rows will be read back."""
    return "".join(_written(_fields(item)) + "\n" for item in items).encode(encoding or "ascii")


def _fields(item: Item) -> Mapping[str, Any] | None:
    """A row that could not be read stays one, so that the others keep their numbers."""
    return item.fields if isinstance(item, Row) else {"text": item.text} if isinstance(item, Passage) else None


def _written(value: Any) -> str:
    """As `json.dumps`, but a number keeps its spelling."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_written(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, WrittenFloat):
        return value.written if math.isfinite(value) else json.dumps(value.written)
    return json.dumps(value)
