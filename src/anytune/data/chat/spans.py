"""Where an assistant's turn lies in a rendering: from the end of the generation prompt to the token that ends it."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator

from anytune.data.chat.control import Span
from anytune.data.chat.endings import Endings, any_of
from anytune.data.chat.form import Marker, unmarked
from anytune.data.chat.marks import CALL, REASONING, TEXT, Part, Placed, layout_of, marked, without_marks
from anytune.data.chat.template import ANSWER, QUESTION, Template
from anytune.data.conversations import Conversation, RowError

NO_ENDING = "the chat template puts no end token after an answer, so none is learned there"
OTHER_PROMPT = (
    "the chat template starts the last answer otherwise than its generation prompt does, so the model will be asked "
    "in a way that it was not trained on; a variable in template_args, such as enable_thinking, may settle that"
)

_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)
_EMPTY_REASONING = re.compile(r"\s*(?:<think>\s*)?</think>\s*|")


class Finder:
    """What the renderings of one template have in common."""

    def __init__(self, template: Template, endings: Endings) -> None:
        self.template = template
        self.answer_ending = any_of([endings.before_user, endings.at_end])
        self.call_ending = any_of([endings.before_user, endings.at_end, endings.after_call])
        # Some templates count a turn's header as generated.
        starts = template.trial(Conversation((QUESTION, ANSWER))).generation_starts
        asked = template.trial(Conversation((QUESTION,))).text
        self.trusts_generation_marks = bool(starts) and starts[0] > len(asked)


class Rendering:
    def __init__(self, finder: Finder, chat: Conversation) -> None:
        self._finder, self._template, self._chat = finder, finder.template, chat
        self.remarks: set[str] = set()

        def answers_marked(text: str, part: Part) -> str:
            return marked(text, part) if chat.turns[part.turn].role == "assistant" else text

        # A template may act on how a user's text starts or ends, which marks would hide.
        if not (self._lay_out(marked) or self._lay_out(answers_marked)):
            raise self._unfindable("the answers")
        self._own: defaultdict[int, list[int]] = defaultdict(list)
        for index, placed in enumerate(self._placed):
            self._own[placed.part.turn].append(index)

    def _lay_out(self, mark: Marker) -> bool:
        template, (turns, tools) = self._template, (self._chat.turns, self._chat.tools)
        self.text = template.render(template.form.messages(turns, unmarked), tools)
        self._messages, self._marks_all = template.form.messages(turns, mark), mark is marked
        layout = layout_of(template.render(self._messages, tools, marks_generation=True))
        self._placed, self._generation_starts = layout.placed, layout.generation_starts
        return layout.text == self.text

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
        return next((placed for placed in reversed(self._placed) if placed.part.turn < turn), None)

    def spans(self, turn: int) -> list[Span]:
        """More than one where the template puts a tool's result inside the turn."""
        own = self._own[turn]
        if len({self._placed[index].part for index in own}) < len(own):
            raise self._unfindable(f"turn {turn + 1}")
        start = self._start(turn, self._placed[own[0]] if own else None)
        if not own:
            limit = next((placed.start for placed in self._placed if placed.start >= start), len(self.text))
            return [(start, self._end(turn, start, limit, after_call=False))]
        spans = []
        for index, following in zip(own, [*own[1:], None], strict=True):
            if following != index + 1:
                last = self._placed[index]
                limit = self._placed[index + 1].start if index + 1 < len(self._placed) else len(self.text)
                spans.append((start, self._end(turn, last.end, limit, last.part.kind == CALL)))
                start = self._placed[following or 0].start
        return spans

    def _header(self, turn: int, before: Placed | None) -> str | None:
        """What follows `before` in the prompt for this turn; None if there is no such prompt."""
        try:
            prompt = self._template.render(self._messages[:turn], self._chat.tools, as_prompt=True)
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
        if turn and turn == len(self._chat.turns) - 1:
            self.remarks.add(OTHER_PROMPT)
        if generated is not None and self._finder.trusts_generation_marks:
            return generated
        for word in _WORD.findall(header or ""):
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

    def _end(self, turn: int, position: int, limit: int, after_call: bool) -> int:
        pattern = self._finder.call_ending if after_call else self._finder.answer_ending
        if ending := pattern.search(self.text, position, limit):
            return ending.end()
        if after_call and limit < len(self.text):
            raise self._unfindable(f"the end of turn {turn + 1}")
        self.remarks.add(NO_ENDING)
        return len(self.text.rstrip()) if after_call else position
