"""A list of messages, as OpenAI or ShareGPT writes it."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anytune.data.conversations import Role, RowError, Turn
from anytune.data.media import TEXT_ALONE, is_media_part, media_field
from anytune.data.readers.rows import plain_name
from anytune.data.shapes.tools import read_calls
from anytune.data.shapes.values import as_json_text, as_text, by_plain_name, is_blank, parsed
from anytune.errors import did_you_mean

# An agent's trace has some hundreds.
MOST_TURNS = 10_000

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALLS = ("tool_calls", "function_call")
_WRAPPED_RESULT = re.compile("<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)
_WEIGHTS = ("weight", "train", "loss")


def answer(content: str, reasoning: str = "") -> Turn:
    """An assistant's turn, whose reasoning may also stand in its text. A prompt may have opened the tag for it."""
    before, closing, after = content.partition("</think>")
    thought = before.lstrip().removeprefix("<think>").strip()
    if not closing and before.lstrip().startswith("<think>"):
        raise RowError("an answer opens <think> and never closes it, so it seems to have been cut short")
    if not closing or "<think>" in thought:
        if "</think>" in reasoning or "<think>" in reasoning:
            reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
        return Turn("assistant", content, reasoning)
    if reasoning.strip():
        raise RowError("an answer has reasoning both in a field and between think tags. Keep one")
    end = len(before.rstrip())
    opening, text = before[: end - len(thought)], after.lstrip()
    return Turn("assistant", text, thought, (opening, content[end : len(content) - len(text)]))


class TurnReader:
    def __init__(self, role_key: str | None = None, content_key: str | None = None) -> None:
        self._role_keys = (plain_name(role_key),) if role_key else ("role", "from", "speaker")
        self._content_keys = (plain_name(content_key),) if content_key else ("content", "value", "text")
        self._known = {*self._role_keys, *self._content_keys, *_REASONING, *_CALLS, *_WEIGHTS, "name", "tool_call_id"}

    def read(self, name: str, value: Any, unused: set[str]) -> list[Turn]:
        """`unused` gains the keys that turns have and training does not use."""
        if isinstance(value, str) and not value.lstrip().startswith("["):
            raise RowError(
                f"'{name}' should be a list of messages, but is {reprlib.repr(value)}. To train on it as it is, "
                f'pass --columns "text={name}"'
            )
        messages = parsed(name, value)
        if not isinstance(messages, (list, tuple)) or not messages or not all(isinstance(x, Mapping) for x in messages):
            raise RowError(
                f"'{name}' should be a list of objects with 'role' and 'content', but is {reprlib.repr(messages)}"
            )
        if len(messages) > MOST_TURNS:
            raise RowError(f"'{name}' has {len(messages):,} turns, and the limit is {MOST_TURNS:,}")
        turns: list[Turn] = []
        for number, message in enumerate(messages, start=1):
            try:
                self._add(turns, fields := by_plain_name(message))
            except RowError as error:
                raise RowError(f"in turn {number}, {error}") from error
            if others := fields.keys() - self._known:
                unused.update(f"{name}.{key}" for key in others if not is_blank(fields[key]))
        return turns

    def _add(self, turns: list[Turn], fields: Mapping[str, Any]) -> None:
        spoken_by, content = self._speaker(fields), _first(fields, self._content_keys)
        role = _ROLES[spoken_by]
        if spoken_by.endswith("_call"):
            turn = (
                answer(content)
                if isinstance(content, str) and content.lstrip().startswith("<think>")
                else Turn(role, "")
            )
            turn = replace(turn, content="", calls=read_calls(spoken_by, turn.content or content))
        else:
            turn = _turn(role, content, fields, self._content_keys[0])
        if len(fields) > 2:
            turn = _with_details(turn, fields)
        if (
            role == "tool"
            and (results := _WRAPPED_RESULT.split(turn.content))[1:]
            and not "".join(results[::2]).strip()
        ):
            # The template writes these tags itself.
            turns += [replace(turn, content=result.strip()) for result in results[1::2]]
        elif (
            spoken_by.endswith("_call")
            and not turn.reasoning
            and turns
            and (turns[-1].role, turns[-1].use) == (role, turn.use)
        ):
            # ShareGPT gives a call a message of its own, where templates expect it in the assistant's turn.
            turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
        elif spoken_by == "observation" and not turn.name and turns and len(turns[-1].calls) == 1:
            turns.append(replace(turn, name=turns[-1].calls[0].name))
        else:
            turns.append(turn)

    def _speaker(self, fields: Mapping[str, Any]) -> str:
        if (given := _first(fields, self._role_keys)) is None:
            raise RowError(
                f"there is no '{self._role_keys[0]}', only {reprlib.repr(list(fields))}. "
                "Name the keys of a turn with --columns role=KEY,content=KEY"
            )
        if isinstance(given, str) and (speaker := given if given in _ROLES else plain_name(given)) in _ROLES:
            return speaker
        raise RowError(
            f"the role is {reprlib.repr(given)}, but should be system, user, assistant or tool."
            f"{did_you_mean(str(given)[:40].lower(), _ROLES)}".removesuffix(".")
        )


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _turn(role: Role, content: Any, fields: Mapping[str, Any], key: str) -> Turn:
    if role == "tool" and not _has_parts(content):
        return Turn(role, "" if content is None else as_json_text(key, content))
    if role != "assistant":
        return Turn(role, "" if content is None and role == "system" else _text_and_reasoning(key, content)[0])
    calls = tuple(call for name in _CALLS if name in fields for call in read_calls(name, fields[name]))
    reasoning = next((as_text(name, fields[name]) for name in _REASONING if not is_blank(fields.get(name))), "")
    text, thought = ("", "") if content is None and (calls or reasoning) else _text_and_reasoning(key, content)
    turn = answer(text, reasoning or thought)
    return replace(turn, calls=calls) if calls else turn


def _has_parts(content: Any) -> bool:
    """Any other result of a tool is data."""
    if not (isinstance(content, list) and content):
        return False
    is_text = all(isinstance(x, dict) and x.keys() == {"type", "text"} for x in content)
    return is_text or any(map(is_media_part, content))


def _text_and_reasoning(key: str, content: Any) -> tuple[str, str]:
    if not isinstance(content, (list, tuple)):
        return as_text(key, content), ""
    texts, thoughts = [], []
    for part in content:
        fields = by_plain_name(part) if isinstance(part, Mapping) else {"text": part}
        kind = media_field(fields) or as_text("type", fields.get("type") or "text").lower()
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text("text", fields.get("text")))
        elif kind in _REASONING:
            thoughts.append(as_text(kind, _first(fields, (kind, "text"))))
        else:
            raise RowError(f"a part of '{key}' is of type {reprlib.repr(kind)}, and {TEXT_ALONE}")
    return "".join(texts), "".join(thoughts)


def _with_details(turn: Turn, fields: Mapping[str, Any]) -> Turn:
    refuse_media(fields)
    if turn.role != "assistant" and (own := [key for key in (*_CALLS, *_REASONING) if not is_blank(fields.get(key))]):
        raise RowError(f"a {turn.role} turn has '{own[0]}', which only an assistant's can")
    name, call_id = (None if is_blank(fields.get(x)) else as_text(x, fields[x]) for x in ("name", "tool_call_id"))
    weight = "1" if is_blank(given := _first(fields, _WEIGHTS)) else as_text("weight", given).strip().lower()
    if weight not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise RowError(f"the weight is {reprlib.repr(given)}, but should be 1 to train the turn or 0 not to")
    is_masked = turn.role == "assistant" and weight in ("0", "0.0", "false")
    return replace(turn, name=name, call_id=call_id, use="masked" if is_masked else "answer")


def refuse_media(fields: Mapping[str, Any], advice: str = "") -> None:
    if key := media_field(fields):
        raise RowError(f"it has '{key}', and {TEXT_ALONE}{advice}")
