"""Writes turns as a template's messages, with marks around each text that show where the template puts it.

Marks are only ever inserted, so a marked rendering without its marks must equal the real one. They consist of capitals
and digits, which pass unchanged through a template's JSON, quoting and trimming.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from anytune.data.conversations import IMAGE_MARK, Call, Span, Turn

# The start of every mark. A row that happens to contain it is escaped before rendering, as control tokens are.
STEM = "QZ7XJ"
# Marks for the start and the end of a template's own `{% generation %}` block.
GENERATION_MARKS = {"generation": f"{STEM}G0T0Z", "endgeneration": f"{STEM}H0T0Z"}

TEXT, REASONING, CALL = "T", "R", "C"

# S and E stand around a part, G and H around a generation block, and U and V around masked characters.
_MARK = re.compile(rf"{STEM}([SEGHUV])(\d+)([TRC])(\d+)Z")

Message = dict[str, Any]

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
# Stand-ins for the think tags, which get reasoning past a template that strips it from an answer's text.
HIDDEN_TAGS = (f"{STEM}OPEN", f"{STEM}CLOSE")
# Templates read reasoning under any of these.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Part(NamedTuple):
    """One text of a chat: a turn's content, its reasoning, or the name in one of its calls."""

    turn: int
    kind: str = TEXT
    number: int = 0

    def mark(self, edge: str) -> str:
        return f"{STEM}{edge}{self.turn}{self.kind}{self.number}Z"


class Placed(NamedTuple):
    """The range of characters at which a part lies in a rendering."""

    start: int
    end: int
    part: Part


def marked(text: str, part: Part, untrained: Sequence[Span] = ()) -> str:
    """Puts marks around a text and its untrained spans.

    White space stays outside, where a template can trim it. So do images, since a mark beside one would be a part.
    """
    spaced = text.replace(IMAGE_MARK, " ")
    if not (core := spaced.strip()):
        return text
    start = len(text) - len(spaced.lstrip())
    end = start + len(core)
    pieces, position = [text[:start], part.mark("S")], start
    for left, right in untrained:
        if (left := max(left, start)) < (right := min(right, end)):
            pieces += [text[position:left], part.mark("U"), text[left:right], part.mark("V")]
            position = right
    return "".join([*pieces, text[position:end], part.mark("E"), text[end:]])


@dataclass
class Placement:
    """A rendering without its marks, and what the marks showed."""

    text: str
    # The parts, in the order in which the text has them.
    placed: list[Placed] = field(default_factory=list)
    # Where each `{% generation %}` block starts, unless it is empty.
    generation_starts: list[int] = field(default_factory=list)
    # The masked characters inside the turns' texts.
    untrained: list[Placed] = field(default_factory=list)

    def find(self, part: Part) -> Placed | None:
        return next((placed for placed in self.placed if placed.part == part), None)

    def after(self, part: Part) -> str:
        """The text that the template writes between this part and the next."""
        end = next(placed.end for placed in self.placed if placed.part == part)
        return self.text[end : next((x.start for x in self.placed if x.start >= end), len(self.text))]


def without_marks(rendering: str) -> str:
    return _MARK.sub("", rendering)


def placement_of(rendering: str) -> Placement:
    """Takes the marks out of a marked rendering, and records where they were."""
    pieces = _MARK.split(rendering)
    placement, position = Placement("".join(pieces[::5])), 0
    starts: dict[Part, int] = {}
    calls, mask_start = set(), 0
    for index in range(0, len(pieces) - 1, 5):
        before, edge, turn, kind, number = pieces[index : index + 5]
        part, position = Part(int(turn), kind, int(number)), position + len(before)
        if edge == "G":
            placement.generation_starts.append(position)
        elif edge == "H":
            if placement.generation_starts[-1:] == [position]:
                placement.generation_starts.pop()
        elif edge == "U":
            mask_start = position
        elif edge == "V":
            placement.untrained.append(Placed(mask_start, position, part))
        elif edge == "S":
            starts[part] = position
        # A template may repeat a call's name, as in the header of its result.
        elif part in starts and part not in calls:
            placement.placed.append(Placed(starts.pop(part), position, part))
            if kind == CALL:
                calls.add(part)
    return placement


_Marker = Callable[[str, Part], str]


def unmarked(text: str, part: Part) -> str:
    """The marker that adds no marks."""
    return text


@dataclass(frozen=True)
class MessageFormat:
    """The format in which one template expects its messages."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    # Whether a message with tool calls and no text leaves out its "content" key.
    omits_empty_content: bool = False
    needs_call_ids: bool = False
    # Where reasoning goes: in its own "field", between think "tags" in the content, or "either" as the row has it.
    # "last" writes only the last turn's, between hidden tags.
    # "last or call" is like "last", for a template that also reads the field in a turn with calls.
    reasoning: str = "field"

    def messages(self, turns: Sequence[Turn], mark: _Marker) -> list[Message]:
        """The turns as messages. `mark` is `marked`, `unmarked` or a mixture, and is applied to each text."""
        turns = _with_call_ids(turns) if self.needs_call_ids else turns
        return [self._message(turn, index, index == len(turns) - 1, mark) for index, turn in enumerate(turns)]

    def _message(self, turn: Turn, index: int, is_last: bool, mark: _Marker) -> Message:
        message: Message = {"role": turn.role}
        content = mark(turn.content, Part(index))
        if turn.reasoning or turn.think_tags:
            reasoning = mark(turn.reasoning, Part(index, REASONING))
            if self.reasoning == "tags" or (self.reasoning == "either" and turn.think_tags):
                content = reasoning.join(turn.think_tags or THINK_TAGS) + content
            elif self.reasoning in ("field", "either") or (self.reasoning == "last or call" and turn.calls):
                message |= dict.fromkeys(_REASONING_KEYS if reasoning else (), reasoning)
            elif is_last:
                content = reasoning.join(HIDDEN_TAGS) + content
        if turn.images:
            texts = [{"type": "text", "text": text} if text else None for text in content.split(IMAGE_MARK)]
            message["content"] = [part for text in texts for part in ({"type": "image"}, text) if part][1:]
        elif content or not (turn.calls and self.omits_empty_content):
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
    """Gives calls ids of nine letters and digits, as Mistral's templates demand. Results take them in order."""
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
