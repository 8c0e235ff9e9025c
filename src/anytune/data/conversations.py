"""Turns each row, whatever its shape, into a conversation or a plain text."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anytune.data.rows import Row
from anytune.errors import InputError, did_you_mean

Message = dict[str, str]

_SHAPES = (("messages",), ("prompt", "completion"), ("text",))
_ROLES = ("system", "user", "assistant")
# Leaving these out would train on something other than what the row says.
_UNSUPPORTED_IN_ROW = ("tools", "functions", "image", "images")
_UNSUPPORTED_IN_TURN = ("tool_calls", "function_call", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Conversation:
    origin: str
    messages: list[Message]
    # Turns before this one are context only, as in a prompt that is itself a chat.
    first_trained: int = 0


@dataclass(frozen=True)
class PlainText:
    origin: str
    text: str


def _shape(row: Row) -> tuple[str, ...]:
    for columns in _SHAPES:
        if all(row.fields.get(column) is not None for column in columns):
            return columns
    found = ", ".join(f"'{key}'{' (null)' if value is None else ''}" for key, value in row.fields.items())
    raise InputError(
        f"{row.origin}: a row needs 'messages', or 'prompt' and 'completion', or 'text'. "
        f"This one has {found or 'no fields'}."
    )


def unused_columns(row: Row) -> set[str]:
    used = _shape(row)
    return {str(key) for key, value in row.fields.items() if key not in used and value is not None}


def interpret(row: Row, system: str | None) -> Conversation | PlainText:
    _refuse_unsupported(row.origin, row.fields, _UNSUPPORTED_IN_ROW)
    shape = _shape(row)
    if shape == ("text",):
        return PlainText(row.origin, checked_text(row.origin, "text", row.fields["text"]))
    if shape == ("messages",):
        context, rest = [], _messages(row, "messages")
    else:
        context, rest = _turns(row, "prompt", "user"), _turns(row, "completion", "assistant")
    if system is not None and all(message["role"] != "system" for message in context + rest):
        context.insert(0, {"role": "system", "content": system})
    return Conversation(row.origin, context + rest, len(context))


def _refuse_unsupported(origin: str, fields: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if fields.get(key):
            raise InputError(f"{origin}: anytune cannot train on '{key}'. Remove it, or write it into the text.")


def checked_text(origin: str, field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{origin}: '{field}' should be a string, but is {reprlib.repr(value)}.")
    try:
        value.encode("utf-8")
    except UnicodeEncodeError as error:
        raise InputError(
            f"{origin}: '{field}' holds half of a character, {value[error.start]!r}. Remove or complete it."
        ) from error
    return value


def _turns(row: Row, field: str, role: str) -> list[Message]:
    if isinstance(row.fields[field], list):
        return _messages(row, field)
    return [{"role": role, "content": checked_text(row.origin, field, row.fields[field])}]


def _messages(row: Row, field: str) -> list[Message]:
    turns = row.fields[field]
    if not isinstance(turns, (list, tuple)) or not turns or not all(isinstance(x, Mapping) for x in turns):
        raise InputError(
            f"{row.origin}: '{field}' should be a list of objects with 'role' and 'content', "
            f"but is {reprlib.repr(turns)}."
        )
    messages = []
    for number, turn in enumerate(turns, start=1):
        origin, role = f"{row.origin}, turn {number}", turn.get("role")
        _refuse_unsupported(origin, turn, _UNSUPPORTED_IN_TURN)
        if turn.get("weight") not in (None, 1):
            raise InputError(f"{origin}: anytune cannot weight turns. Remove 'weight', and see --train-on last.")
        if role not in _ROLES:
            raise InputError(
                f"{origin}: 'role' is {reprlib.repr(role)}, but should be system, user or assistant."
                f"{did_you_mean(str(role).lower(), _ROLES)}"
            )
        messages.append({"role": role, "content": checked_text(origin, "content", turn.get("content"))})
    return messages
