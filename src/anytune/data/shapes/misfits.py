"""Rows that supervised training cannot take as they are, and what each of them is instead."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from anytune.data.conversations import ShapeError
from anytune.data.readers.rows import listed
from anytune.data.shapes.names import (
    CHATS,
)
from anytune.data.shapes.turns import ROLE_KEYS

_MOST_NAMED = 20
_OF_AN_ANSWER = "(responses?|answer|output|completion|messages|conversation|text|reply|summary)"
_WORSE = "(rejected|reject|dispreferred|non_preferred|bad|worse|losing|loser|negative|wrong|incorrect)"
_BETTER = "(chosen|preferred|good|better|winning|winner|accepted|positive|best|correct)"
REJECTED = re.compile(f"(rejected|reject|dispreferred)|{_WORSE}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_WORSE}|k|l)")
CHOSEN = re.compile(f"(chosen|preferred|accepted)|{_BETTER}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_BETTER}|j|w)")
# Two answers and a vote, as an arena collects them.
_RIVAL = re.compile(f"{_OF_AN_ANSWER}_?[a-j0-9]")
_VOTE = re.compile("winner|prefer|better|chosen|label|vote|choice")


class MisfitError(ShapeError):
    """A row whose columns the user has to name, for which advice may be found."""

    def __init__(self, cause: str, has_pairs: bool = False) -> None:
        super().__init__(cause)
        self.has_pairs = has_pairs


def columns_of(row: Mapping[str, Any]) -> str:
    names = [reprlib.repr(str(name)) + " (null)" * (value is None) for name, value in list(row.items())[:_MOST_NAMED]]
    return ", ".join(names) + " and more" * (len(row) > _MOST_NAMED) or "no columns"


def refuse_pairs(free: Mapping[str, Any]) -> None:
    """A set that has its chosen chat once more as `messages` has made that choice for supervised training."""
    names = [name for name, x in free.items() if REJECTED.fullmatch(name) and str(x).lower() not in ("true", "false")]
    names = [name for name in names if not isinstance(free[name], (int, float))]
    if not names and len(rivals := list(filter(_RIVAL.fullmatch, free))) == 2 and any(map(_VOTE.search, free)):
        names = rivals
    if names and not ("messages" in free and free["messages"] == free.get("chosen")):
        cause = f"the rows are preference pairs ({listed(names)}), and supervised training learns one answer alone"
        raise MisfitError(cause, has_pairs=True)


def lone_message(name: str, role: Any) -> str:
    return (
        f"it is one message of a chat, whose '{name}' is {reprlib.repr(role)}, and it would be trained apart from the "
        "others. Gather each chat's messages into one row, as a list under 'messages'"
    )


def why_no_shape(row: Mapping[str, Any], free: Mapping[str, Any], mapped: Collection[str]) -> str:
    if {"prompt", "instruction", "response"}.intersection(mapped):
        lack = "prompt" if "response" in mapped else "response"
        return f"columns gives no {lack}, and the row has {columns_of(row)}"
    if not free.keys().isdisjoint(("content", "value", "message", "utterance")):
        for name in (name for name in (*ROLE_KEYS, "sender") if name in free):
            raise ShapeError(lone_message(name, free[name]))
    if name := next((name for name in CHATS if name in free), ""):
        return f"'{name}' should be a list of messages, but is {reprlib.repr(free[name])}"
    return f"its columns are {columns_of(row)}, which make no shape that anytune knows"
