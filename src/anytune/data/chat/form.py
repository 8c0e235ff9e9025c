"""Writes turns as the messages that one template expects."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anytune.data.chat.marks import CALL, REASONING, STEM, Part
from anytune.data.conversations import Call, Turn

Message = dict[str, Any]
Marker = Callable[[str, Part], str]

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
# They get reasoning past a template that removes it from an answer's text.
HIDDEN_TAGS = (f"{STEM}OPEN", f"{STEM}CLOSE")


def unmarked(text: str, part: Part) -> str:
    return text


@dataclass(frozen=True)
class Form:
    content_in_parts: bool = False
    arguments_as_text: bool = False
    # In a turn with calls.
    omits_empty_content: bool = False
    needs_call_ids: bool = False
    # "field", "tags" or "either". With "last", only the last turn has it, between tags that the template cannot see.
    # "last or call" is the same for a template that reads the field, but only in a turn with calls.
    reasoning: str = "field"

    def messages(self, turns: Sequence[Turn], mark: Marker) -> list[Message]:
        turns = _with_call_ids(turns) if self.needs_call_ids else turns
        return [self._message(turn, index, index == len(turns) - 1, mark) for index, turn in enumerate(turns)]

    def _message(self, turn: Turn, index: int, is_last: bool, mark: Marker) -> Message:
        message: Message = {"role": turn.role}
        content = mark(turn.content, Part(index))
        if turn.reasoning or turn.think_tags:
            reasoning = mark(turn.reasoning, Part(index, REASONING))
            if self.reasoning == "tags" or (self.reasoning == "either" and turn.think_tags):
                content = reasoning.join(turn.think_tags or THINK_TAGS) + content
            elif self.reasoning in ("field", "either") or (self.reasoning == "last or call" and turn.calls):
                message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning") * bool(reasoning), reasoning)
            elif is_last:
                content = reasoning.join(HIDDEN_TAGS) + content
        if content or not (turn.calls and self.omits_empty_content):
            message["content"] = [{"type": "text", "text": content}] if self.content_in_parts else content
        if turn.calls:
            message["tool_calls"] = [
                self._call(x, mark(x.name, Part(index, CALL, i))) for i, x in enumerate(turn.calls)
            ]
        if turn.name:
            message["name"] = turn.name
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        return message

    def _call(self, call: Call, name: str) -> Message:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        identifier = {"id": call.id} if call.id else {}
        return {**identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_call_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Of nine letters and digits, as Mistral's templates demand. Results answer the calls in order."""
    identifiers = (f"call{number:05}" for number in itertools.count(1))
    result: list[Turn] = []
    waiting: list[str | None] = []
    for turn in turns:
        if turn.calls:
            turn = replace(turn, calls=tuple(replace(x, id=x.id or next(identifiers)) for x in turn.calls))
            waiting = [call.id for call in turn.calls]
        elif turn.role == "tool" and waiting and not turn.call_id:
            turn = replace(turn, call_id=waiting.pop(0))
        result.append(turn)
    return result
