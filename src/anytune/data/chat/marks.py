"""Marks around each text of a chat, which show where a template puts it.

They are only ever inserted, so a marked rendering less its marks must be the real one. They are capitals and digits,
which pass through a template's JSON, quoting and trimming unchanged.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anytune.data.conversations import Span

# Text that happens to hold this is set aside before rendering, as control tokens are.
STEM = "QZ7XJ"
# Where a template's own `{% generation %}` block starts and ends.
GENERATION_MARKS = {"generation": f"{STEM}G0T0Z", "endgeneration": f"{STEM}H0T0Z"}

TEXT, REASONING, CALL = "T", "R", "C"

# S and E stand around a part, G and H around a generation block, and U and V around masked characters.
_MARK = re.compile(rf"{STEM}([SEGHUV])(\d+)([TRC])(\d+)Z")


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
