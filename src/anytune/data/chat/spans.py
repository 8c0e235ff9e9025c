"""Finds each assistant turn in a rendered chat, from the end of its generation prompt to the token that ends it.

The chat is rendered twice, with and without marks around its texts. The marks are trusted only if both renderings
agree. A hole is a span that a mask keeps from training, and it includes the markup that opens or closes the masked
piece.
"""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from anytune.data.chat.marks import (
    CALL,
    REASONING,
    TEXT,
    Message,
    Part,
    Placed,
    marked,
    placement_of,
    unmarked,
    without_marks,
)
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT, TOOL_CHAT, Endings, Template, any_of
from anytune.data.conversations import IMAGE_MARK, Conversation, RowError, Span, Turn

# The remark for an answer that does not follow the generation prompt, by whether the answer has reasoning.
OTHER_PROMPT = {
    has: f"an answer {which} reasoning does not start as the chat template's generation prompt does; a run's own "
    "template asks in the way that most of its answers start"
    for has, which in ((False, "without"), (True, "with"))
}

# An answer's header is rendered after only this many earlier turns, so that labelling is linear in a chat's turns.
_RECENT_TURNS, _MAX_BLANK_TURNS = 8, 100
_EMPTY_REASONING = re.compile(r"\s*(?:<think>\s*)?</think>\s*|")

# A tag, a word, or any other character.
_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


class Stretch(NamedTuple):
    """An unbroken run of characters that the model generates in one turn."""

    start: int
    # Where the end token starts and ends. The two are equal if there is no end token.
    ending: int
    end: int
    parts: list[Placed]


def _has_masks(turn: Turn) -> bool:
    trained = turn.trains_reasoning and turn.trains_ending and all(call.is_trained for call in turn.calls)
    return bool(turn.untrained) or not trained


def without_masks(turn: Turn) -> Turn:
    calls = tuple(replace(call, is_trained=True) for call in turn.calls)
    return replace(turn, untrained=(), trains_reasoning=True, trains_ending=True, calls=calls)


def trains_text(turn: Turn) -> bool:
    """Whether any of the turn's content is trained, ignoring white space."""
    return any(turn.content[start:end].strip() for start, end in subtract([(0, len(turn.content))], turn.untrained))


def subtract(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """The parts of sorted, disjoint spans that no hole covers. Holes may overlap."""
    left, waiting = [], sorted(holes, reverse=True)
    for start, end in spans:
        while waiting and waiting[-1][0] < end:
            left.append((start, waiting[-1][0]))
            if (start := max(start, waiting[-1][1])) > end:
                break
            waiting.pop()
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def _shared_words(first: str, second: str) -> int:
    """The length of the whole tags and words with which both texts start."""
    pairs = zip(_WORD.findall(first), _WORD.findall(second), strict=False)
    shared = "".join(word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    # A tag that holds a space is no single word.
    return len(shared.rstrip("</"))


class Markup:
    """The text that a template writes between the pieces of one answer: its reasoning, content and calls."""

    def __init__(self, template: Template) -> None:
        self._name = template.name
        reasoned = template.probe(Conversation((QUESTION, THOUGHT)))
        self._after_reasoning = reasoned.after(Part(1, REASONING)) if reasoned.find(Part(1, REASONING)) else ""
        self._next_call = any_of([])
        twice = template.probe(Conversation((QUESTION, Turn("assistant", "", calls=TOOL_CHAT.turns[1].calls * 2))))
        if twice.find(Part(1, CALL)) and twice.find(Part(1, CALL, 1)):
            # Both gaps start with the call's arguments and what closes it. Ids and counters differ in their digits.
            between, after = (re.sub(r"\d+", "0", twice.after(Part(1, CALL, number))) for number in (0, 1))
            opening = between[_shared_words(between, after) :]
            self._next_call = re.compile(re.escape(opening).replace("0", r"\d+") + r"\Z")

    def holes(self, text: str, turn: Turn, stretch: Stretch) -> Iterator[Span]:
        """Yields a stretch's masked spans, except those inside the turn's content, which marks locate."""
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
        """The character at which one piece's markup ends and the next piece's starts."""
        if placed.part.kind == TEXT:
            return placed.end
        if following.part.kind != CALL or _is_trained(turn, placed.part) == _is_trained(turn, following.part):
            return following.start
        gap = text[placed.end : following.start]
        if placed.part.kind == REASONING:
            closing = (turn.think_tags[1] if turn.think_tags else self._after_reasoning).strip()
            rest = gap.lstrip()
            if length := _shared_words(rest, closing) or _shared_words(rest, self._after_reasoning.strip()):
                return placed.end + len(gap) - len(rest) + length
        elif opening := self._next_call.search(gap):
            return placed.end + opening.start()
        raise _unplaceable(self._name, placed.part.turn)


def _is_trained(turn: Turn, part: Part) -> bool:
    return turn.calls[part.number].is_trained if part.kind == CALL else turn.trains_reasoning


def _unplaceable(template: str, turn: int | None = None) -> RowError:
    which = "a turn" if turn is None else f"turn {turn + 1}"
    return RowError(
        f"{template} writes {which} in such a way that its masked part cannot be told from the rest. "
        "Mask the whole turn, or pass --chat-template chatml"
    )


class SpanFinder:
    """A template and its endings, with what all its renderings need to find answers."""

    def __init__(self, template: Template, endings: Endings) -> None:
        self.template, self.endings = template, endings
        self.answer_ending = any_of([endings.before_user, endings.at_end or endings.added])
        self.call_ending = any_of([endings.before_user, endings.at_end or endings.added, endings.after_call])
        # Some templates count a turn's header as generated.
        starts = template.probe(Conversation((QUESTION, ANSWER))).generation_starts
        asked = template.probe(Conversation((QUESTION,))).text
        self.trusts_generation_marks = bool(starts) and starts[0] > len(asked)

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.template)


class Rendering:
    """A chat's text, and the place of each turn in it. A last answer always gets an end token."""

    def __init__(self, finder: SpanFinder, chat: Conversation) -> None:
        self._finder, self._template, self._chat = finder, finder.template, chat
        self.remarks: set[str] = set()
        # A template may act on how a user's text starts or ends, which marks would hide.
        if not (self._lay_out(marks_all=True) or self._lay_out(marks_all=False)):
            is_masked = any(turn.untrained for turn in chat.turns)
            raise _unplaceable(self._template.name) if is_masked else self._unfindable("the answers")
        # For each turn, the indices of its parts in `_placed`.
        self._own: defaultdict[int, list[int]] = defaultdict(list)
        for index, placed in enumerate(self._placed):
            self._own[placed.part.turn].append(index)
        if chat.turns and chat.turns[-1].role == "assistant":
            self._add_ending(len(chat.turns) - 1)

    def _lay_out(self, marks_all: bool) -> bool:
        """Renders the chat with and without marks, and returns whether both give the same text."""
        template, (turns, tools) = self._template, (self._chat.turns, self._chat.tools)

        def mark(text: str, part: Part) -> str:
            turn = turns[part.turn]
            if marks_all or turn.role == "assistant" or turn.use == "masked" or turn.untrained:
                return marked(text, part, turn.untrained if part.kind == TEXT else ())
            return text

        self.text = template.render(template.form.messages(turns, unmarked), tools)
        self._messages, self._marks_all = template.form.messages(turns, mark), marks_all
        placement = placement_of(template.render(self._messages, tools, marks_generation=True))
        self._placed, self._generation_starts = placement.placed, placement.generation_starts
        self._untrained: defaultdict[int, list[Span]] = defaultdict(list)
        for start, end, part in placement.untrained:
            self._untrained[part.turn].append((start, end))
        return placement.text == self.text

    def _add_ending(self, turn: int) -> None:
        """Ends the last answer. Some templates do that only in the next turn's header, as GLM's do, or never."""
        if self.has_ending(turn):
            return
        own, endings = self._own[turn], self._finder.endings
        if self._chat.turns[turn].calls:
            self.text = self.text.rstrip() + (endings.after_call or endings.added)
            return
        end = self._placed[own[-1]].end if own else self._start(turn, None)
        if self._next_start(end) == len(self.text):
            # Any words that follow the answer open the next turn.
            self.text = (self.text[:end] if self.text[end:].strip() else self.text) + endings.added

    def _unfindable(self, what: str) -> RowError:
        return RowError(
            f"{self._template.name} does not write {what} in one findable place, so no labels can be made. "
            "Use another --chat-template, or rows of 'text'"
        )

    def left_out(self) -> Iterator[Part]:
        """Yields the parts of the chat that the template did not write."""
        written = {placed.part for placed in self._placed}
        for index, turn in enumerate(self._chat.turns):
            if turn.role == "assistant" or self._marks_all:
                texts = (TEXT, turn.content.replace(IMAGE_MARK, "")), (REASONING, turn.reasoning)
                parts = [Part(index, kind) for kind, text in texts if text.strip()]
                parts += [Part(index, CALL, number) for number in range(len(turn.calls))]
                yield from (part for part in parts if part not in written)

    def earliest_start(self, turn: int) -> int:
        """The end of the last text before the turn."""
        before = self._before(turn)
        return 0 if before is None else before.end

    def _before(self, turn: int) -> Placed | None:
        """The last part that comes before the turn."""
        if self._own[turn]:
            return self._placed[self._own[turn][0] - 1] if self._own[turn][0] else None
        index = self._last_of_earlier_turns[turn]
        return self._placed[index] if index >= 0 else None

    @cached_property
    def _last_of_earlier_turns(self) -> list[int]:
        lasts = (max(self._own[turn], default=-1) for turn in range(len(self._chat.turns)))
        return list(itertools.accumulate(lasts, max, initial=-1))

    def _next_start(self, position: int) -> int:
        """Where the first part at or after this position starts, or else the end of the text."""
        index = bisect.bisect_left(self._placed, position, key=lambda placed: placed.start)
        return self._placed[index].start if index < len(self._placed) else len(self.text)

    def has_ending(self, turn: int) -> bool:
        ends = [self._placed[index].end for index in self._own[turn]] or [self._start(turn, None)]
        return any(self._ending(turn, end) for end in reversed(ends))

    def _ending(self, turn: int, position: int) -> re.Match[str] | None:
        pattern = self._finder.call_ending if self._chat.turns[turn].calls else self._finder.answer_ending
        return pattern.search(self.text, position, self._next_start(position))

    def stretches(self, turn: int) -> list[Stretch]:
        """An answer's stretches. There are several if the template puts a tool's result inside the turn."""
        own = self._own[turn]
        if len({self._placed[index].part for index in own}) < len(own):
            raise self._unfindable(f"turn {turn + 1}")
        neighbours = itertools.groupby(enumerate(own), key=lambda pair: pair[1] - pair[0])
        stretches: list[Stretch] = []
        for parts in [[self._placed[index] for _, index in run] for _, run in neighbours] or [[]]:
            start = parts[0].start if stretches else self._start(turn, parts[0] if parts else None)
            end = parts[-1].end if parts else start
            ending = self._ending(turn, end)
            if parts and parts[-1].part.kind == CALL and not ending:
                # A call's arguments follow its name, and reach as far as the next text at most.
                end = self._next_start(end)
            stretches.append(Stretch(start, *(ending.span() if ending else (end, end)), parts))
        return stretches

    def spans(self, turn: int) -> list[Span]:
        """The spans that the model generates in an answer. For any other turn, its text and its end token."""
        if self._chat.turns[turn].role == "assistant":
            return [(stretch.start, stretch.end) for stretch in self.stretches(turn)]
        content = self._chat.turns[turn].content
        lead, trail = content[: len(content) - len(content.lstrip())], content[len(content.rstrip()) :]
        spans = []
        for start, end, _ in (self._placed[index] for index in self._own[turn]):
            start -= len(lead) if self.text.endswith(lead, 0, start) else 0
            end += len(trail) if self.text.startswith(trail, end) else 0
            ending = self._finder.answer_ending.match(self.text, end)
            spans.append((start, ending.end() if ending else end))
        return spans

    def holes(self, index: int) -> list[Span]:
        """The spans that the masks inside a turn cover."""
        turn = self._chat.turns[index]
        if not _has_masks(turn):
            return []
        holes = list(self._untrained[index])
        if turn.role == "assistant":
            return holes + [x for own in self.stretches(index) for x in self._finder.markup.holes(self.text, turn, own)]
        if not turn.trains_ending:
            pairs = zip(self._own[index], self.spans(index), strict=True)
            holes += [(self._placed[x].end, end) for x, (_, end) in pairs]
        return holes

    @cached_property
    def _questions(self) -> list[int]:
        return [index for index, turn in enumerate(self._chat.turns) if turn.role == "user"]

    def _messages_before(self, turn: int, before: Placed | None) -> list[Message]:
        """The messages from which to render a turn's header: the system prompt, a question and recent turns."""
        turns, start = self._chat.turns, min(turn - _RECENT_TURNS, before.part.turn if before else 0)
        recent = turns[max(turn - _MAX_BLANK_TURNS - 1, 0) : turn] if turn - start > _MAX_BLANK_TURNS + 1 else ()
        if recent and not any(x.content.strip() or x.calls for x in recent):
            raise RowError(f"over {_MAX_BLANK_TURNS} turns in a row are blank, which is the limit. Remove them")
        while start > 0 and turns[start].role == "tool":
            start -= 1
        if start <= _RECENT_TURNS or turn == len(turns) - 1:
            return self._messages[:turn]
        asked = bisect.bisect_right(self._questions, start)
        earlier = [0] if turns[0].role == "system" else []
        earlier += [x for x in self._questions[asked - 1 : asked] if x < start]
        return [self._messages[index] for index in earlier] + self._messages[start:turn]

    def _header(self, turn: int, before: Placed | None) -> str | None:
        """The text after `before` in the generation prompt for this turn, or None if that cannot be rendered."""
        messages = self._messages_before(turn, before)
        try:
            prompt = self._template.render(messages, self._chat.tools, as_prompt=True)
        except RowError:
            return None
        if before is not None:
            _, found, prompt = prompt.rpartition(before.part.mark("E"))
            return without_marks(prompt) if found else None
        return without_marks(prompt)

    def _start(self, turn: int, first: Placed | None) -> int:
        """Where an answer starts: after its generation prompt, or else after as much of that as the text has."""
        before = self._before(turn)
        after, header = self.earliest_start(turn), self._header(turn, before) if turn else None
        generated = self._generation_start(after, turn)
        if header is not None and self.text.startswith(header, after):
            return max(min(after + len(header), first.start if first else len(self.text)), generated or 0)
        if header is not None and turn == len(self._chat.turns) - 1:
            self.remarks.add(OTHER_PROMPT[bool(self._chat.turns[turn].reasoning.strip())])
        if generated is not None and self._finder.trusts_generation_marks:
            return generated
        for word in _WORD.findall(header or ""):
            if not self.text.startswith(word, after):
                break
            after += len(word)
        if first is not None and first.part.kind != CALL:
            content = self._chat.turns[turn].content if first.part.kind == TEXT else ""
            space = content[: len(content) - len(content.lstrip())]
            return first.start - len(space) if self.text.endswith(space, after, first.start) else first.start
        if header is None:
            raise self._unfindable(f"turn {turn + 1}")
        return _EMPTY_REASONING.match(self.text, after).end()  # type: ignore[union-attr]

    def _generation_start(self, after: int, turn: int) -> int | None:
        """Where the template's own `{% generation %}` block for this turn starts, if it has one."""
        index, own = bisect.bisect_left(self._generation_starts, after), self._own[turn]
        if own and self._marks_all and index < len(self._generation_starts):
            # A turn with no text before this one has a block too, so only a block next to the first part is its own.
            is_next = turn and self._own[turn - 1] and self._generation_starts[index] <= self._placed[own[-1]].start
            return self._generation_starts[index] if is_next else None
        return None
