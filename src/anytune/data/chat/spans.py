"""Where an assistant's turn lies in a rendering: from the end of the generation prompt to the token that ends it."""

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
    layout_of,
    marked,
    unmarked,
    without_marks,
)
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT, TOOL_CHAT, Endings, Template, any_of
from anytune.data.conversations import Conversation, RowError, Span, Turn

# By whether the answer has reasoning.
OTHER_PROMPT = {
    has: f"an answer {which} reasoning does not start as the chat template's generation prompt does; a run's own "
    "template asks in the way that most of its answers start"
    for has, which in ((False, "without"), (True, "with"))
}

# An answer's header is rendered after only this many earlier turns, so that labelling is linear in a chat's turns.
_RECENT_TURNS, _MOST_BLANK_TURNS = 8, 100
_EMPTY_REASONING = re.compile(r"\s*(?:<think>\s*)?</think>\s*|")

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


class Finder:
    """What the renderings of one template have in common."""

    def __init__(self, template: Template, endings: Endings) -> None:
        self.template, self.endings = template, endings
        self.answer_ending = any_of([endings.before_user, endings.at_end or endings.added])
        self.call_ending = any_of([endings.before_user, endings.at_end or endings.added, endings.after_call])
        # Some templates count a turn's header as generated.
        starts = template.trial(Conversation((QUESTION, ANSWER))).generation_starts
        asked = template.trial(Conversation((QUESTION,))).text
        self.trusts_generation_marks = bool(starts) and starts[0] > len(asked)

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.template)


class Rendering:
    """A chat's text, and the place of each turn in it. It has an end token after a last turn that is an answer."""

    def __init__(self, finder: Finder, chat: Conversation) -> None:
        self._finder, self._template, self._chat = finder, finder.template, chat
        self.remarks: set[str] = set()
        # A template may act on how a user's text starts or ends, which marks would hide.
        if not (self._lay_out(marks_all=True) or self._lay_out(marks_all=False)):
            is_masked = any(turn.untrained for turn in chat.turns)
            raise unplaceable(self._template.name) if is_masked else self._unfindable("the answers")
        self._own: defaultdict[int, list[int]] = defaultdict(list)
        for index, placed in enumerate(self._placed):
            self._own[placed.part.turn].append(index)
        if chat.turns and chat.turns[-1].role == "assistant":
            self._add_ending(len(chat.turns) - 1)

    def _lay_out(self, marks_all: bool) -> bool:
        template, (turns, tools) = self._template, (self._chat.turns, self._chat.tools)

        def mark(text: str, part: Part) -> str:
            turn = turns[part.turn]
            if marks_all or turn.role == "assistant" or turn.use == "masked" or turn.untrained:
                return marked(text, part, turn.untrained if part.kind == TEXT else ())
            return text

        self.text = template.render(template.form.messages(turns, unmarked), tools)
        self._messages, self._marks_all = template.form.messages(turns, mark), marks_all
        layout = layout_of(template.render(self._messages, tools, marks_generation=True))
        self._placed, self._generation_starts = layout.placed, layout.generation_starts
        self._untrained: defaultdict[int, list[Span]] = defaultdict(list)
        for start, end, part in layout.untrained:
            self._untrained[part.turn].append((start, end))
        return layout.text == self.text

    def _add_ending(self, turn: int) -> None:
        """Some templates end an answer only with the next turn's header, as GLM's do, and some never."""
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
        """The parts of the chat that are not in the text."""
        written = {placed.part for placed in self._placed}
        for index, turn in enumerate(self._chat.turns):
            if turn.role == "assistant" or self._marks_all:
                parts = [Part(index)] * bool(turn.content.strip())
                parts += [Part(index, REASONING)] * bool(turn.reasoning.strip())
                parts += [Part(index, CALL, number) for number in range(len(turn.calls))]
                yield from (part for part in parts if part not in written)

    def earliest_start(self, turn: int) -> int:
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
        """Where the first part from this position on starts, or else the text's end."""
        index = bisect.bisect_left(self._placed, position, key=lambda placed: placed.start)
        return self._placed[index].start if index < len(self._placed) else len(self.text)

    def has_ending(self, turn: int) -> bool:
        ends = [self._placed[index].end for index in self._own[turn]] or [self._start(turn, None)]
        return any(self._ending(turn, end) for end in reversed(ends))

    def _ending(self, turn: int, position: int) -> re.Match[str] | None:
        pattern = self._finder.call_ending if self._chat.turns[turn].calls else self._finder.answer_ending
        return pattern.search(self.text, position, self._next_start(position))

    def stretches(self, turn: int) -> list[Stretch]:
        """Of an answer. More than one where the template puts a tool's result inside the turn."""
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
        """What the model writes in an answer; in any other turn, the text and the token that ends it."""
        if self._chat.turns[turn].role == "assistant":
            return [(stretch.start, stretch.end) for stretch in self.stretches(turn)]
        content = self._chat.turns[turn].content
        lead, trail = content[: len(content) - len(content.lstrip())], content[len(content.rstrip()) :]
        spans = []
        for start, end, _ in (self._placed[index] for index in self._own[turn]):
            start -= len(lead) * self.text.endswith(lead, 0, start)
            end += len(trail) * self.text.startswith(trail, end)
            ending = self._finder.answer_ending.match(self.text, end)
            spans.append((start, ending.end() if ending else end))
        return spans

    def holes(self, index: int) -> list[Span]:
        """The characters that the masks inside a turn cover."""
        turn = self._chat.turns[index]
        if not has_masks(turn):
            return []
        holes = list(self._untrained[index])
        if turn.role == "assistant":
            return holes + [x for own in self.stretches(index) for x in self._finder.markup.holes(self.text, turn, own)]
        if not turn.trains_ending:
            holes += [
                (self._placed[x].end, end) for x, (_, end) in zip(self._own[index], self.spans(index), strict=True)
            ]
        return holes

    @cached_property
    def _questions(self) -> list[int]:
        return [index for index, turn in enumerate(self._chat.turns) if turn.role == "user"]

    def _messages_before(self, turn: int, before: Placed | None) -> list[Message]:
        """The recent ones, back to the last that has any text, after the system prompt and their question."""
        turns, start = self._chat.turns, min(turn - _RECENT_TURNS, before.part.turn if before else 0)
        recent = turns[max(turn - _MOST_BLANK_TURNS - 1, 0) : turn] if turn - start > _MOST_BLANK_TURNS + 1 else ()
        if recent and not any(x.content.strip() or x.calls for x in recent):
            raise RowError(f"over {_MOST_BLANK_TURNS} turns in a row are blank, which is the limit. Remove them")
        while start > 0 and turns[start].role == "tool":
            start -= 1
        asked = bisect.bisect_right(self._questions, start)
        if start <= _RECENT_TURNS or turn == len(turns) - 1:
            return self._messages[:turn]
        earlier = [0] * (turns[0].role == "system") + [x for x in self._questions[asked - 1 : asked] if x < start]
        return [self._messages[index] for index in earlier] + self._messages[start:turn]

    def _header(self, turn: int, before: Placed | None) -> str | None:
        """What follows `before` in the prompt for this turn; None if there is no such prompt."""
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
        before = self._before(turn)
        after, header = self.earliest_start(turn), self._header(turn, before) if turn else None
        generated = self._generation_start(after, turn)
        if header is not None and self.text.startswith(header, after):
            return max(min(after + len(header), first.start if first else len(self.text)), generated or 0)
        if header is not None and turn == len(self._chat.turns) - 1:
            self.remarks.add(OTHER_PROMPT[bool(self._chat.turns[turn].reasoning.strip())])
        if generated is not None and self._finder.trusts_generation_marks:
            return generated
        for word in WORD.findall(header or ""):
            if not self.text.startswith(word, after):
                break
            after += len(word)
        if first is not None and first.part.kind != CALL:
            content = self._chat.turns[turn].content if first.part.kind == TEXT else ""
            space = content[: len(content) - len(content.lstrip())]
            return first.start - len(space) * self.text.endswith(space, after, first.start)
        if header is None:
            raise self._unfindable(f"turn {turn + 1}")
        return _EMPTY_REASONING.match(self.text, after).end()  # type: ignore[union-attr]

    def _generation_start(self, after: int, turn: int) -> int | None:
        """Where the template itself says that the turn's generated text starts."""
        index, own = bisect.bisect_left(self._generation_starts, after), self._own[turn]
        if own and self._marks_all and index < len(self._generation_starts):
            # A turn with no text before this one has a block too, so only a block next to the first part is its own.
            is_next = turn and self._own[turn - 1] and self._generation_starts[index] <= self._placed[own[-1]].start
            return self._generation_starts[index] if is_next else None
        return None
