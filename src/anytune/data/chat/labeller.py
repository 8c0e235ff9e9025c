"""Renders a conversation with a template, and decides which of its characters are trained."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from anytune.data.chat.control import Escaped, Escaper, LabelledText, structure_tokens, without_placeholders
from anytune.data.chat.marks import CALL, REASONING, TEXT, unmarked
from anytune.data.chat.spans import Rendering, SpanFinder, subtract, trains_text
from anytune.data.chat.template import Template, find_endings
from anytune.data.conversations import IMAGE_MARK, Conversation, RowError, Span, Turn
from anytune.data.readers.rows import MAX_ROW_CHARACTERS
from anytune.model_types import Tokenizer

# Each answer costs a rendering of its header. With more answers than this, it pays to find the row's cut first.
_MANY_ANSWERS = 16
_TOOLS_ADVICE = "Pass --chat-template chatml, or another template that knows tools"
_ENDING = "ending"
# The remark for each kind of part that a template may drop from an earlier answer.
_OWN_ROW = {
    REASONING: "the chat template drops earlier reasoning, so each answer that has some is a row of its own",
    TEXT: "the chat template drops the text beside earlier tool calls, so each such answer is a row of its own",
    _ENDING: "the chat template does not end earlier answers, so each is a row of its own, with an end token",
}
# For each turn, the kinds of part that a rendering leaves out.
_Lost = dict[int, set[str]]


class Labeller:
    """Labels conversations for one template. `tokens` are the tokenizer's control tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        name: str,
        tokens: list[str],
        now: datetime | None = None,
        image_tokens: Sequence[str] = (),
    ) -> None:
        """`image_tokens` are for chats with images, in whose texts they stay text. The template writes the first."""
        self._image_tokens = image_tokens
        self.template = Template(tokenizer, source, name, now)
        self.endings = find_endings(self.template, tokens, tokenizer.eos_token)
        self.structure = structure_tokens(self.template, self.endings, tokenizer, tokens)
        self._escaper = Escaper(tokens, {*self.structure, *image_tokens}, self.endings)
        self._finder = SpanFinder(self.template, self.endings)

    def prompt(self, chat: Conversation, remarks: set[str]) -> LabelledText:
        """Renders the chat with the generation prompt after it, and with nothing trained."""
        escaped = self._prepared(chat, remarks)
        messages = self.template.form.messages(escaped.chat.turns, unmarked)
        self._check_images(text := self.template.render(messages, escaped.chat.tools, as_prompt=True), escaped.chat)
        return escaped.restore(text, [], [])

    def _check_images(self, text: str, chat: Conversation) -> None:
        if not self._image_tokens:
            return
        if any(turn.content.count(IMAGE_MARK) != len(turn.images) for turn in chat.turns if turn.images):
            raise RowError("a turn with an image has the character U+FDD0, which is not meant for texts. Remove it")
        if (written := text.count(self._image_tokens[0])) != len(chat.images):
            raise RowError(f"{self.template.name} writes {written:,} of its {len(chat.images):,} images")

    def label(
        self,
        chat: Conversation,
        train_on: str,
        remarks: set[str],
        cut_of: Callable[[str], int] = len,
        trains_blank: bool = False,
    ) -> list[LabelledText]:
        """Renders the chat, with the spans that `train_on` trains.

        There is one rendering, unless the template drops a part of earlier answers, such as their reasoning. Each such
        answer is then trained in a rendering that ends with it, as the model will see it when it generates it.

        Notes for the user are added to `remarks`. `cut_of` gives the character at which a text will be cut.
        """
        chat = chat if train_on == "all" else _without_last_question(chat, remarks)
        escaped = self._prepared(_with_one_answer(chat) if train_on == "last" else chat, remarks, trains_blank)
        chat = escaped.chat
        rendering, lost = self._render(chat)
        uses = ("answer", "context") if train_on == "all" else ("answer",)
        pending = [index for index, turn in enumerate(chat.turns) if turn.role == "assistant" and turn.use in uses]
        if len(pending) > _MANY_ANSWERS:
            # Leaving out the escaped texts can only make the cut seem later than it is, which is safe.
            bare = without_placeholders(rendering.text)
            cut = cut_of(bare) + len(rendering.text) - len(bare)
            pending = [x for x in pending if x in (pending[0], pending[-1]) or rendering.earliest_start(x) < cut]

        results: list[LabelledText] = []
        lacking = _lacking(rendering, lost, pending)
        if train_on == "all":
            masked = (x for x, turn in enumerate(chat.turns) if turn.use == "masked" or x in lacking)
            holes = [span for turn in masked for span in rendering.spans(turn)]
            holes += [span for turn in range(len(chat.turns)) for span in rendering.holes(turn)]
            results.append(_labelled(escaped, rendering.text, [(0, len(rendering.text))], holes))
            if pending[-1:] == [len(chat.turns) - 1]:
                # Placing the last answer shows whether it follows the generation prompt.
                with suppress(RowError):
                    rendering.spans(pending[-1])
                remarks.update(rendering.remarks)
        elif complete := [turn for turn in pending if turn not in lacking]:
            results.append(_answers(escaped, rendering, complete, remarks))
        if lacking:
            # The answers to one question may share a rendering.
            asked = itertools.accumulate(turn.role == "user" for turn in chat.turns)
            lasts = {count: index for index, count in enumerate(asked) if index in lacking}
            self._check_size(sum(map(rendering.earliest_start, lasts.values())))
            remarks.update(_OWN_ROW[kind] for kinds in lacking.values() for kind in kinds)
            results += self._own_rows(escaped, list(lacking), remarks)
        return results[::-1]

    def _own_rows(self, escaped: Escaped, pending: list[int], remarks: set[str]) -> Iterator[LabelledText]:
        """Yields renderings in which these answers are complete, from the last answer to the first."""
        characters = 0
        while pending:
            rendering, lost = self._render_up_to(escaped.chat, pending[-1])
            self._check_size(characters := characters + len(rendering.text))
            lacking = _lacking(rendering, lost, pending[:-1])
            yield _answers(escaped, rendering, [turn for turn in pending if turn not in lacking], remarks)
            pending = list(lacking)

    def _check_size(self, characters: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            raise RowError(
                f"{self.template.name} drops a part of earlier answers, so each needs a row of its own, and those rows "
                f"have over {MAX_ROW_CHARACTERS:,} characters, which is the limit. Split the chat, or pass "
                "--max-length or --train-on last"
            )

    def _render_up_to(self, chat: Conversation, index: int) -> tuple[Rendering, _Lost]:
        """Renders the chat so that it ends with this answer, complete.

        Some templates end a call only as they start its results, so those are kept if that helps.
        """
        turn, name = chat.turns[index], self.template.name
        results = len(list(itertools.takewhile(lambda x: x.role == "tool", chat.turns[index + 1 :])))
        for end in dict.fromkeys((index + 1 + results, index + 1)):
            rendering, lost = self._render(replace(chat, turns=chat.turns[:end]))
            if not (lacks := _lacking(rendering, lost, [index]).get(index, set())):
                break
        if REASONING in lacks and turn.trains_reasoning:
            advice = "Remove it, or use another --chat-template"
            advice = "Pass --template-args enable_thinking=true" if self.template.reasons_only_if_enabled else advice
            raise RowError(f"{name} leaves out an answer's reasoning. {advice}")
        if TEXT in lacks and trains_text(turn):
            raise RowError(
                f"{name} leaves out the text that comes with a tool call, in turn {index + 1}. Remove or mask that "
                "text, or pass --chat-template chatml, which writes both"
            )
        if _ENDING in lacks:
            raise RowError(
                f"neither {name} nor the tokenizer has a token that ends an answer. Pass --chat-template chatml"
            )
        return rendering, lost

    def _prepared(self, chat: Conversation, remarks: set[str], trains_blank: bool = True) -> Escaped:
        """Refuses a chat that the template cannot write, adapts one that it can, and escapes it."""
        template, turns = self.template, chat.turns
        if not template.writes_calls and any(turn.calls for turn in turns):
            raise RowError(f"{template.name} cannot write tool calls. {_TOOLS_ADVICE}")
        if chat.tools and not template.writes_tools:
            if not template.writes_calls:
                raise RowError(f"{template.name} leaves out the row's tools. {_TOOLS_ADVICE}")
            told = "\n".join(turn.content for turn in turns if turn.role in ("system", "user"))
            if any(str(tool.get("function", tool).get("name")) not in told for tool in chat.tools):
                raise RowError(
                    f"{template.name} writes tool calls, but leaves out the row's tools, so the model would call what "
                    f"it was never told of. {_TOOLS_ADVICE}, or describe them in the system prompt"
                )
            remarks.add("the chat template leaves out the tools' definitions, and the prompt's own text names them")
        if not template.keeps_system and [turn.role for turn in turns[:2]] == ["system", "user"]:
            chat = replace(chat, turns=(_joined(*turns[:2]), *turns[2:]))
            remarks.add("the chat template has no place for a system prompt, so it starts the first user turn")
        if template.form.reasoning == "tags" and any(turn.reasoning and not turn.think_tags for turn in turns):
            remarks.add("the chat template has no place for reasoning, so it starts the answer, between think tags")
        if template.missing_header:
            remarks.add("the chat template has no generation prompt, so the header of an answer serves as one")
        if any(turn.think_tags and "<think>" not in turn.think_tags[0] for turn in turns):
            remarks.add("an answer has </think> without <think>, and what comes before it is read as reasoning")
        turns = tuple(self._without_typed_ending(turn, remarks, trains_blank) for turn in chat.turns)
        escaped = Escaped(self._escaper, Conversation(turns, chat.tools))
        remarks.update(f"the control token {token} is typed in a turn, and stays text" for token in escaped.typed)
        remarks.update(f"{token} in an answer or a system prompt is read as that token" for token in escaped.kept)
        return escaped

    def _without_typed_ending(self, turn: Turn, remarks: set[str], trains_blank: bool) -> Turn:
        """Strips end tokens from an answer. Data made for other trainers often has one, and the template adds it."""
        stops = self.endings.stops
        if turn.role != "assistant" or not (text := turn.content.rstrip()).endswith(stops):
            return turn
        remarks.add("an answer already ends with the end token, which is written once")
        end = len(text)
        while stop := next((x for x in stops if text.endswith(x, 0, end)), ""):
            end -= len(stop)
        text = text[:end].rstrip()
        untrained = tuple((start, min(end, len(text))) for start, end in turn.untrained if start < len(text))
        turn = replace(turn, content=text, untrained=untrained)
        if text or turn.calls or turn.reasoning.strip() or trains_blank:
            return turn
        remarks.add("an answer holds nothing but the end token, so it is blank and is not trained")
        return replace(turn, use="masked")

    def _render(self, chat: Conversation) -> tuple[Rendering, _Lost]:
        """Renders the chat. A template may drop reasoning, or text beside a call; any other loss is refused."""
        rendering = Rendering(self._finder, chat)
        self._check_images(rendering.text, chat)
        lost: _Lost = {}
        for part in rendering.left_out():
            turn = chat.turns[part.turn]
            if part.kind == REASONING or (part.kind == TEXT and turn.calls):
                lost.setdefault(part.turn, set()).add(part.kind)
            else:
                what = "a tool call" if part.kind == CALL else f"the text of a {turn.role} turn"
                raise RowError(f"{self.template.name} leaves out {what}. Change the row, or pass --chat-template")
        return rendering, lost


def _lacking(rendering: Rendering, lost: _Lost, answers: Iterable[int]) -> _Lost:
    """The answers that are incomplete in a rendering, each with the kinds of part that it lacks."""
    lacks = ((x, lost.get(x, set()) | (set() if rendering.has_ending(x) else {_ENDING})) for x in answers)
    return {turn: kinds for turn, kinds in lacks if kinds}


def _answers(escaped: Escaped, rendering: Rendering, turns: list[int], remarks: set[str]) -> LabelledText:
    """The rendering with these turns trained."""
    spans = sorted(span for turn in turns for span in rendering.spans(turn))
    remarks.update(rendering.remarks)
    return _labelled(escaped, rendering.text, spans, [span for turn in turns for span in rendering.holes(turn)])


def _labelled(escaped: Escaped, text: str, spans: list[Span], holes: list[Span]) -> LabelledText:
    """Takes the masked spans out of the trained ones. White space at a mask's edge may share a trained token."""
    cores = [
        (end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip()))
        for start, end in holes
        if text[start:end].strip()
    ]
    return escaped.restore(text, subtract(spans, holes) if holes else spans, cores)


def _joined(system: Turn, question: Turn) -> Turn:
    """Joins a system prompt and the first question into one user turn, with the masks of both."""
    joined = "\n\n".join(turn.content for turn in (system, question) if turn.content)
    if system.use == question.use == "masked":
        return replace(question, content=joined)
    untrained = tuple(
        (shift + start, shift + end)
        for turn, shift in ((system, 0), (question, len(joined) - len(question.content)))
        for start, end in ([(0, len(turn.content))] if turn.use == "masked" else turn.untrained)
    )
    trains_ending = question.trains_ending and question.use != "masked"
    return replace(question, content=joined, use="context", untrained=untrained, trains_ending=trains_ending)


def _with_one_answer(chat: Conversation) -> Conversation:
    """Turns all answers but the last into context, for `train_on: last`."""
    last = max((index for index, turn in enumerate(chat.turns) if turn.is_answer), default=0)
    earlier = (replace(turn, use="context") if turn.is_answer else turn for turn in chat.turns[:last])
    return replace(chat, turns=(*earlier, *chat.turns[last:]))


def _without_last_question(chat: Conversation, remarks: set[str]) -> Conversation:
    """Drops unanswered user turns at the end. They train nothing, and would make the last answer an earlier one."""
    end = len(chat.turns)
    while end > 1 and chat.turns[end - 1].role == "user":
        end -= 1
    if end == len(chat.turns) or not any(turn.is_answer for turn in chat.turns):
        return chat
    remarks.add("a user turn after the last answer is left out, since nothing after it is trained")
    return replace(chat, turns=chat.turns[:end])
