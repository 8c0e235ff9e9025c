"""Finds the shape of a row from the names of its columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

_RESPONSES = ("completion", "response", "answer", "output", "solution", "assistant")
_CHAT_PARTS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
_REASONING = {"reasoning": ("reasoning_content", "reasoning", "thinking")}


@dataclass(frozen=True)
class _Kind:
    name: str
    # For each part, the columns that may hold it, the likeliest first.
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]]


# In order, since published data often has a column of the same rows as `text` too.
_KINDS = (
    _Kind("messages", {"messages": ("messages", "conversations", "conversation", "chat", "dialog")}, _CHAT_PARTS),
    _Kind(
        "Alpaca",
        {"instruction": ("instruction",), "response": ("output", *_RESPONSES)},
        {"input": ("input", "context"), "history": ("history",), **_CHAT_PARTS, **_REASONING},
    ),
    _Kind(
        "prompt/completion",
        {"prompt": ("prompt", "question", "query", "problem", "input", "user"), "response": _RESPONSES},
        {"history": ("history",), **_CHAT_PARTS, **_REASONING},
    ),
    _Kind("text", {"text": ("text",)}, {}),
)

KNOWN_COLUMNS = frozenset(name for kind in _KINDS for names in {**kind.needs, **kind.takes}.values() for name in names)


@dataclass(frozen=True)
class Shape:
    name: str
    # The column of each part that the recipe does not map.
    columns: Mapping[str, str]


@lru_cache(maxsize=1024)
def detect(filled: frozenset[str], blank: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    """For a row with these columns, and with these parts mapped by the recipe."""
    kinds = [kind for kind in _KINDS if mapped <= {*kind.needs, *kind.takes}]
    # One blank cell must not give a row another shape or answer than its neighbours have. But a table that mixes
    # shapes leaves all of the other shapes' cells blank.
    for kind in kinds:
        for present in (filled | blank, filled):
            if (shape := _shape(kind, present, filled, mapped)) and (mapped or filled & set(shape.columns.values())):
                return shape
    return next(filter(None, (_shape(kind, blank | filled, filled, mapped) for kind in kinds)), None)


def _shape(kind: _Kind, present: frozenset[str], filled: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    needed = {part: _first(names, present) for part, names in kind.needs.items() if part not in mapped}
    if None in needed.values():
        return None
    if not (mapped or filled.intersection(needed.values())):
        return Shape(kind.name, {part: str(column) for part, column in needed.items()})
    # Beside a prompt and an answer that the user named, a column called 'history' or 'tools' may mean anything.
    takes = {"system", "input"} if "response" in mapped and not needed else set(kind.takes)
    optional = {part: _first(names, filled) for part, names in kind.takes.items() if part in takes - mapped}
    found = {part: column for part, column in (needed | optional).items() if column}
    return Shape(_name(kind, found), found)


def _first(names: tuple[str, ...], present: frozenset[str]) -> str | None:
    return next((name for name in names if name in present), None)


def _name(kind: _Kind, columns: Mapping[str, str]) -> str:
    if columns.get("messages") == "conversations":
        return "ShareGPT"
    if "prompt" in columns and "response" in columns:
        return f"{columns['prompt']}/{columns['response']}"
    return kind.name
