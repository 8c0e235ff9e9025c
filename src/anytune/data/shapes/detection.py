"""Finds the shape of a row from the names of its columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from anytune.data.shapes import choices
from anytune.data.shapes.names import CHATS, PROMPTS, REASONINGS, RESPONSES

_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
# A part with no columns here is found by its value, or only where the recipe names it.
_CHAT_PARTS = {
    "system": _SYSTEMS,
    "tools": ("tools", "functions", "toolconfig", "tool_config"),
    **dict.fromkeys(("context", "choices", "reasoning", "response"), ()),
}
_ANSWER_PARTS = _CHAT_PARTS | {"history": ("history", "chat_history")}


@dataclass(frozen=True)
class _Kind:
    name: str
    # For each part, the columns that may hold it, the likeliest first.
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]]


# In order, since published data often has a column of the same rows as `text` too.
_KINDS = (
    _Kind("messages", {"messages": CHATS}, _CHAT_PARTS),
    _Kind(
        "Alpaca",
        {"instruction": ("instruction",), "response": ("output", *RESPONSES)},
        {"input": ("input", "context"), **_ANSWER_PARTS},
    ),
    _Kind("prompt/completion", {"prompt": PROMPTS, "response": RESPONSES}, _ANSWER_PARTS),
    _Kind(
        "multiple choice",
        {"prompt": (*PROMPTS, "instruction"), "choices": ("choices",), "response": choices.KEYS},
        _ANSWER_PARTS,
    ),
    _Kind("text", {"text": ("text",)}, {}),
)
_CHAT_NAMES = {"conversations": "ShareGPT", "contents": "Gemini"}

# A cell of a file without a header may well hold one of the others.
KNOWN_COLUMNS = frozenset(
    {"input_ids", "chosen", "rejected", "context", "text", "instruction", "tools", "functions", "history", "system"}
    | {*CHATS, *PROMPTS, *RESPONSES, *REASONINGS[:3], "system_prompt"}
)


@dataclass(frozen=True)
class Shape:
    name: str
    # The column of each part that the recipe does not map.
    columns: Mapping[str, str]


@lru_cache(maxsize=1024)
def detect(filled: frozenset[str], blank: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    """For a row with these columns, and with these parts mapped by the recipe."""
    kinds = [kind for kind in _KINDS if mapped <= {*kind.needs, *kind.takes}]
    if "answers" in filled and not filled.isdisjoint(choices.KEYS):
        # Beside the right one, the answers are choices.
        filled = filled - {"answers"} | {"choices"}
    elif any(map(choices.may_hold_choices, filled)):
        filled |= {"choices"}
    # One blank cell must not give a row another shape or answer than its neighbours have. But a table that mixes
    # shapes leaves all of the other shapes' cells blank.
    for kind in kinds:
        for present in (filled | blank, filled):
            shape = _shape(kind, present, filled, mapped)
            if shape and (mapped & kind.needs.keys() or filled & set(shape.columns.values())):
                return shape
    return next(filter(None, (_shape(kind, blank | filled, filled, mapped) for kind in kinds)), None)


def _shape(kind: _Kind, present: frozenset[str], filled: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    needed = {part: _first(names, present) for part, names in kind.needs.items() if part not in mapped}
    if None in needed.values():
        return None
    if not (mapped & kind.needs.keys() or filled.intersection(needed.values())):
        return Shape(kind.name, {part: str(column) for part, column in needed.items()})
    # Beside a prompt and an answer that the user named, a column called 'history' or 'tools' may mean anything.
    takes = {"system", "input"} if "response" in mapped and "response" in kind.needs and not needed else set(kind.takes)
    optional = {part: _first(names, filled) for part, names in kind.takes.items() if part in takes - mapped}
    # Choices may fill several columns, so their own reader finds them.
    found = {part: column for part, column in [*optional.items(), *needed.items()] if column and part != "choices"}
    return Shape(_name(kind, found), found)


def _first(names: tuple[str, ...], present: frozenset[str]) -> str | None:
    return next((name for name in names if name in present), None)


def _name(kind: _Kind, columns: Mapping[str, str]) -> str:
    if "prompt" in columns and "response" in columns and "choices" not in kind.needs:
        return f"{columns['prompt']}/{columns['response']}"
    return _CHAT_NAMES.get(columns.get("messages", ""), kind.name)
