"""Which characters of an answer a mask covers. A template's markup is masked with the piece that it opens or closes."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from anytune.data.chat.endings import any_of
from anytune.data.chat.marks import CALL, REASONING, TEXT, Part, Placed
from anytune.data.chat.template import QUESTION, THOUGHT, TOOL_CHAT, Template
from anytune.data.conversations import Conversation, RowError, Span, Turn

# A tag, a word, or any other character.
WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


class Stretch(NamedTuple):
    """An unbroken run of characters that the model writes in one turn."""

    start: int
    # Where its end token starts and ends. The two are equal if it has none.
    ending: int
    end: int
    parts: list[Placed]


def has_masks(turn: Turn) -> bool:
    trained = turn.trains_reasoning and turn.trains_ending and all(call.is_trained for call in turn.calls)
    return bool(turn.untrained) or not trained


def without_masks(turn: Turn) -> Turn:
    calls = tuple(replace(call, is_trained=True) for call in turn.calls)
    return replace(turn, untrained=(), trains_reasoning=True, trains_ending=True, calls=calls)


def trains_text(turn: Turn) -> bool:
    """Whether any of the turn's content is trained, white space apart."""
    return any(turn.content[start:end].strip() for start, end in subtract([(0, len(turn.content))], turn.untrained))


def subtract(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """What is left of sorted, disjoint spans. Holes may overlap."""
    left, waiting = [], sorted(holes, reverse=True)
    for start, end in spans:
        while waiting and waiting[-1][0] < end:
            left.append((start, waiting[-1][0]))
            if (start := max(start, waiting[-1][1])) > end:
                break
            waiting.pop()
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def shared_words(first: str, second: str) -> int:
    """The length of the whole tags and words with which both texts start."""
    pairs = zip(WORD.findall(first), WORD.findall(second), strict=False)
    shared = "".join(word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    # A tag that holds a space is no single word.
    return len(shared.rstrip("</"))


class Markup:
    """What a template writes between the pieces of one answer."""

    def __init__(self, template: Template) -> None:
        self._name = template.name
        reasoned = template.trial(Conversation((QUESTION, THOUGHT)))
        self._after_reasoning = reasoned.after(Part(1, REASONING)) if reasoned.find(Part(1, REASONING)) else ""
        self._next_call = any_of([])
        twice = template.trial(Conversation((QUESTION, Turn("assistant", "", calls=TOOL_CHAT.turns[1].calls * 2))))
        if twice.find(Part(1, CALL)) and twice.find(Part(1, CALL, 1)):
            # Both gaps start with the call's arguments and what closes it. Ids and counters differ in their digits.
            between, after = (re.sub(r"\d+", "0", twice.after(Part(1, CALL, number))) for number in (0, 1))
            opening = between[shared_words(between, after) :]
            self._next_call = re.compile(re.escape(opening).replace("0", r"\d+") + r"\Z")

    def holes(self, text: str, turn: Turn, stretch: Stretch) -> Iterator[Span]:
        """The masked characters, apart from those inside the turn's content, which marks place."""
        if not turn.trains_ending:
            yield stretch.ending if stretch.parts else stretch.start, stretch.end
        start = stretch.start
        for placed, following in itertools.zip_longest(stretch.parts, stretch.parts[1:]):
            end = self._border(text, turn, placed, following) if following else stretch.ending
            if placed.part.kind == TEXT:
                if turn.untrained and turn.untrained[0][0] == 0:
                    yield start, placed.start
                if turn.untrained and turn.untrained[-1][1] >= len(turn.content):
                    yield placed.end, end
            elif not _is_trained(turn, placed.part):
                yield start, end
            start = end

    def _border(self, text: str, turn: Turn, placed: Placed, following: Placed) -> int:
        """Where one piece's markup ends and the next one's starts."""
        if placed.part.kind == TEXT:
            return placed.end
        if following.part.kind != CALL or _is_trained(turn, placed.part) == _is_trained(turn, following.part):
            return following.start
        gap = text[placed.end : following.start]
        if placed.part.kind == REASONING:
            closing = (turn.think_tags[1] if turn.think_tags else self._after_reasoning).strip()
            space = len(gap) - len(gap.lstrip())
            if length := shared_words(gap[space:], closing) or shared_words(gap[space:], self._after_reasoning.strip()):
                return placed.end + space + length
        elif opening := self._next_call.search(gap):
            return placed.end + opening.start()
        raise unplaceable(self._name, placed.part.turn)


def _is_trained(turn: Turn, part: Part) -> bool:
    return turn.calls[part.number].is_trained if part.kind == CALL else turn.trains_reasoning


def unplaceable(template: str, turn: int | None = None) -> RowError:
    which = "a turn" if turn is None else f"turn {turn + 1}"
    return RowError(
        f"{template} writes {which} in such a way that its masked part cannot be told from the rest. "
        "Mask the whole turn, or pass --chat-template chatml"
    )
