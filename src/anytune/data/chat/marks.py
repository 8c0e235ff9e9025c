"""Marks around each text of a chat, which show where a template puts it.

They are only ever inserted, so a marked rendering less its marks must be the real one. They are capitals and digits,
which pass through a template's JSON, quoting and trimming unchanged.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anytune.data.conversations import Call, Span, Turn

# Text that happens to hold this is set aside before rendering, as control tokens are.
STEM = "QZ7XJ"
# Where a template's own `{% generation %}` block starts and ends.
GENERATION_MARKS = {"generation": f"{STEM}G0T0Z", "endgeneration": f"{STEM}H0T0Z"}

TEXT, REASONING, CALL = "T", "R", "C"

# S and E stand around a part, G and H around a generation block, and U and V around masked characters.
_MARK = re.compile(rf"{STEM}([SEGHUV])(\d+)([TRC])(\d+)Z")

Message = dict[str, Any]

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
# They get reasoning past a template that removes it from an answer's text.
HIDDEN_TAGS = (f"{STEM}OPEN", f"{STEM}CLOSE")


class Part(NamedTuple):
    """A turn's text, its reasoning, or the name in one of its calls."""

    turn: int
    kind: str = TEXT
    number: int = 0

    def mark(self, edge: str) -> str:
        return f"{STEM}{edge}{self.turn}{self.kind}{self.number}Z"


class Placed(NamedTuple):
    start: int
    end: int
    part: Part


def marked(text: str, part: Part, untrained: Sequence[Span] = ()) -> str:
    """White space stays outside the marks, where a template can trim it."""
    if not (core := text.strip()):
        return text
    start = len(text) - len(text.lstrip())
    end = start + len(core)
    pieces, position = [text[:start], part.mark("S")], start
    for left, right in untrained:
        if (left := max(left, start)) < (right := min(right, end)):
            pieces += [text[position:left], part.mark("U"), text[left:right], part.mark("V")]
            position = right
    return "".join([*pieces, text[position:end], part.mark("E"), text[end:]])


@dataclass
class Layout:
    text: str
    # In the text's order.
    placed: list[Placed] = field(default_factory=list)
    # Of the blocks that are not empty.
    generation_starts: list[int] = field(default_factory=list)
    # The masked characters inside the turns' texts.
    untrained: list[Placed] = field(default_factory=list)

    def find(self, part: Part) -> Placed | None:
        return next((placed for placed in self.placed if placed.part == part), None)

    def after(self, part: Part) -> str:
        """What the template writes between this part and the next."""
        end = next(placed.end for placed in self.placed if placed.part == part)
        return self.text[end : next((x.start for x in self.placed if x.start >= end), len(self.text))]


def without_marks(rendering: str) -> str:
    return _MARK.sub("", rendering)


def layout_of(rendering: str) -> Layout:
    pieces = _MARK.split(rendering)
    layout, position = Layout("".join(pieces[::5])), 0
    starts: dict[Part, int] = {}
    calls, mask_start = set(), 0
    for index in range(0, len(pieces) - 1, 5):
        before, edge, turn, kind, number = pieces[index : index + 5]
        part, position = Part(int(turn), kind, int(number)), position + len(before)
        if edge == "G":
            layout.generation_starts.append(position)
        elif edge == "H":
            if layout.generation_starts[-1:] == [position]:
                layout.generation_starts.pop()
        elif edge == "U":
            mask_start = position
        elif edge == "V":
            layout.untrained.append(Placed(mask_start, position, part))
        elif edge == "S":
            starts[part] = position
        # A template may repeat a call's name, as in the header of its result.
        elif part in starts and part not in calls:
            layout.placed.append(Placed(starts.pop(part), position, part))
            if kind == CALL:
                calls.add(part)
    return layout


Marker = Callable[[str, Part], str]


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
