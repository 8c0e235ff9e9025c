"""From one JSON value to a row."""

import json
import re
from typing import Any

from anytune.data.readers.decoding import DAMAGED, is_damaged
from anytune.data.readers.rows import (
    MOST_LEVELS,
    TOO_DEEP,
    BadRow,
    Origin,
    Row,
    UnreadableRowError,
    WrittenFloat,
    listed,
)

# Whitespace, and the byte-order marks that `cat` leaves and the end-of-file mark that `copy` does.
BLANK = " \t\r\n\ufeff\x1a"

_CONTAINERS = frozenset({dict, list})
_KINDS = {list: "array", str: "string", bool: "boolean", type(None): "null"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise UnreadableRowError(f"{listed([key])} is given twice. Keep one")
            seen.add(key)
    return fields


def _constant(written: str) -> WrittenFloat | None:
    # Python writes a data frame's missing value as NaN.
    return None if written == "NaN" else WrittenFloat(written)


# Not strict: a tab or form feed typed into a string can mean nothing else.
DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=WrittenFloat, parse_constant=_constant, strict=False
)
# Finds a value's shape and its end, whatever is wrong with its keys and numbers.
SKIMMER = json.JSONDecoder(parse_int=str, strict=False)
DECODING_ERRORS = (ValueError, RecursionError, UnreadableRowError)


def row_from(value: Any, written: str, origin: Origin) -> Row | BadRow:
    if is_damaged(written):
        return BadRow(origin, DAMAGED)
    if type(value) is not dict:
        kind = _KINDS.get(type(value), "number")
        example = '{"messages": [...]}' if kind == "array" else '{"text": "..."}'
        return BadRow(origin, f"found a JSON {kind}. Each row must be one JSON object, such as {example}")
    if len(written) > 2 * MOST_LEVELS and _is_too_deep(value, MOST_LEVELS):
        return BadRow(origin, TOO_DEEP)
    return Row(origin, value)


def _is_too_deep(container: Any, levels_left: int) -> bool:
    if not levels_left:
        return True
    # This runs for every row, and any() is slower.
    for member in container.values() if type(container) is dict else container:
        if type(member) in _CONTAINERS and _is_too_deep(member, levels_left - 1):
            return True
    return False


def reason_for(error: Exception, column: int | None = None) -> str:
    """One of DECODING_ERRORS in a user's words."""
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')}, column {column or error.pos + 1}"
        if error.doc[error.pos : error.pos + 1] in ("'", "\u201c", "\u201d"):
            return f'not valid JSON ({cause}). Use straight double quotes, as in {{"text": "..."}}'
        if re.search(r",\s*[\]}]", error.doc[max(error.pos - 20, 0) : error.pos + 2]):
            return f"not valid JSON ({cause}). Remove the comma before the closing bracket"
        if error.doc.startswith(("//", "/*", "#"), error.pos):
            return f"not valid JSON ({cause}). JSON has no comments, so remove this one"
        return f"not valid JSON ({cause}). Each row must be one JSON object; check its quotes, commas and brackets"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, UnreadableRowError):
        return str(error)
    return "a number has thousands of digits. Put it in quotes"


def is_turn(value: Any) -> bool:
    """A list of turns is one conversation, not a list of rows."""
    names = {name.casefold() for name in value} if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}
