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
    # A table that mixes shapes leaves the other shapes' cells blank. Only if no shape is whole is a part just empty.
    for present in (filled, filled | blank):
        for kind in _KINDS:
            parts = {**kind.needs, **kind.takes}
            if not mapped <= parts.keys():
                continue
            found = {
                part: column
                for part, names in parts.items()
                if part not in mapped and (column := _first(names, filled) or _first(names, present))
            }
            if kind.needs.keys() <= found.keys() | mapped:
                return Shape(_name(kind, found), found)
    return None


def _first(names: tuple[str, ...], present: frozenset[str]) -> str | None:
    return next((name for name in names if name in present), None)


def _name(kind: _Kind, columns: Mapping[str, str]) -> str:
    if columns.get("messages") == "conversations":
        return "ShareGPT"
    if "prompt" in columns and "response" in columns:
        return f"{columns['prompt']}/{columns['response']}"
    return kind.name
