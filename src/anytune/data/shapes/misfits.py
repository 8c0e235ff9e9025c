"""Rows that supervised training cannot take as they are, and what each of them is instead."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, Literal

from anytune.data.conversations import ShapeError
from anytune.data.readers.rows import listed, plain_name
from anytune.data.shapes.masks import ROW_MARKS, VERDICTS
from anytune.data.shapes.names import (
    CHATS,
    SENTENCE,
    has_words,
    is_copied,
    is_label,
    is_metadata,
    looks_like_id,
    texts_in,
)
from anytune.data.shapes.turns import ROLE_KEYS

_MOST_NAMED = 20
_OF_AN_ANSWER = "(response|answer|output|completion|messages|conversation|text|reply|summary)"
_WORSE = "(rejected|reject|dispreferred|non_preferred|bad|worse|losing|loser|negative|wrong|incorrect)"
_BETTER = "(chosen|preferred|good|better|winning|winner|accepted|positive|best|correct)"
REJECTED = re.compile(f"(rejected|reject|dispreferred)|{_WORSE}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_WORSE}|k|l)")
CHOSEN = re.compile(f"(chosen|preferred|accepted)|{_BETTER}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_BETTER}|j|w)")
# Two answers and a vote, as an arena collects them.
_RIVAL = re.compile(f"{_OF_AN_ANSWER}_?[ab012]")
_VOTE = re.compile("winner|prefer|better|chosen")


class MisfitError(ShapeError):
    """A row whose columns the user has to name, for which advice may be found."""

    def __init__(self, cause: str, kind: Literal["unknown", "pairs", "labelled text"] = "unknown") -> None:
        super().__init__(cause)
        self.kind = kind


def columns_of(row: Mapping[str, Any]) -> str:
    names = [reprlib.repr(str(name)) + " (null)" * (value is None) for name, value in list(row.items())[:_MOST_NAMED]]
    return ", ".join(names) + " and more" * (len(row) > _MOST_NAMED) or "no columns"


def refuse_pairs(free: Mapping[str, Any]) -> None:
    """A set that has its chosen chat once more as `messages` has made that choice for supervised training."""
    names = [name for name, x in free.items() if REJECTED.fullmatch(name) and str(x).lower() not in ("true", "false")]
    names = [name for name in names if not isinstance(free[name], (int, float))]
    if not names and len(rivals := list(filter(_RIVAL.fullmatch, free))) > 1 and any(map(_VOTE.search, free)):
        names = rivals
    if names and not ("messages" in free and free["messages"] == free.get("chosen")):
        cause = f"the rows are preference pairs ({listed(names)}), and supervised training learns one answer alone"
        raise MisfitError(cause, "pairs")


def _refuse_lone_message(free: Mapping[str, Any]) -> None:
    if name := next((name for name in free if plain_name(name) in (*ROLE_KEYS, "sender")), ""):
        raise ShapeError(
            f"it is one message of a chat, whose '{name}' is {reprlib.repr(free[name])}, and it would be trained "
            "apart from the others. Gather each chat's messages into one row, as a list under 'messages'"
        )


def refuse_labelled_text(others: Mapping[str, Any], text: str) -> None:
    """`others` are the columns beside `text`. Anything but metadata may be what the model is meant to learn."""
    _refuse_lone_message(others)
    if names := [name for name, value in others.items() if is_label(name) or _may_be_label(name, value, text)]:
        raise MisfitError(f"'text' stands beside {listed(names)}, which plain text would not learn", "labelled text")


def _may_be_label(name: str, value: Any, text: str) -> bool:
    if is_metadata(name) or looks_like_id(value) or (isinstance(value, float) and not value.is_integer()):
        return False
    if plain_name(name) in ROW_MARKS - VERDICTS or plain_name(name) in ("input_ids", "attention_mask"):
        return False
    if not isinstance(value, (str, Mapping, list, tuple)):
        return True
    # A rendered row may keep the columns that it was made from.
    texts = texts_in(value)
    is_source = has_words(value, 2) and all(is_copied(x, text) for x in texts if has_words(x, SENTENCE) or x is value)
    return not (is_source and len(text) > len(max(texts, key=len)) and plain_name(name) not in ("answer", "summary"))


def why_no_shape(row: Mapping[str, Any], free: Mapping[str, Any], mapped: Collection[str]) -> str:
    if {"prompt", "instruction", "response"}.intersection(mapped):
        lack = "prompt" if "response" in mapped else "response"
        return f"columns gives no {lack}, and the row has {columns_of(row)}"
    if not free.keys().isdisjoint(("content", "value", "message", "utterance")):
        _refuse_lone_message(free)
    if name := next((name for name in CHATS if name in free), ""):
        return f"'{name}' should be a list of messages, but is {reprlib.repr(free[name])}"
    return f"its columns are {columns_of(row)}, which make no shape that anytune knows"
