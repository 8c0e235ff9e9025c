"""Renders a conversation, and says which of its characters are trained."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from anytune.data.chat.control import Escaped, Escaper, Span, structure_tokens, without_placeholders
from anytune.data.chat.endings import find_endings
from anytune.data.chat.form import unmarked
from anytune.data.chat.marks import CALL, REASONING, TEXT
from anytune.data.chat.spans import Finder, Rendering
from anytune.data.chat.template import Template
from anytune.data.conversations import Conversation, RowError, Turn

# Each answer costs a rendering of its prompt. Beyond this many, it pays to find out first where the row is cut.
_MANY_ANSWERS = 16
_TOOLS_ADVICE = "Pass --chat-template chatml, or another template that knows tools"


@dataclass(frozen=True, slots=True)
class Labelled:
    text: str
    # The characters to train on.
    spans: list[Span]
    # Control tokens that stay text.
    typed: list[Span] = field(default_factory=list)


class Labeller:
    def __init__(self, tokenizer: Any, source: str, name: str, tokens: list[str], now: datetime | None = None) -> None:
        self.template = Template(tokenizer, source, name, now)
        self.endings = find_endings(self.template, tokens, tokenizer.eos_token)
        self.structure = structure_tokens(self.template, self.endings, tokenizer, tokens)
        self._escaper, self._finder = Escaper(tokens, self.structure, self.endings), Finder(self.template, self.endings)

    def prompt(self, chat: Conversation, remarks: set[str]) -> Labelled:
        escaped = self._prepared(chat, remarks)
        messages = self.template.form.messages(escaped.chat.turns, unmarked)
        return Labelled(*escaped.restore(self.template.render(messages, escaped.chat.tools, as_prompt=True), []))

    def label(
        self, chat: Conversation, train_on: str, remarks: set[str], cut_of: Callable[[str], int] = len
    ) -> list[Labelled]:
        """One rendering, unless the template drops the reasoning of earlier answers. Each of those is then trained
        in a rendering that ends with it, as the model will see it when it writes it.

        `remarks` gains what the user should know. `cut_of` gives the character at which a text will be cut.
        """
        escaped = self._prepared(chat if train_on == "all" else _without_last_question(chat, remarks), remarks)
        chat = escaped.chat
        rendering, lost = self._render(chat, remarks)
        if train_on == "all":
            remarks.update(["the chat template leaves out some reasoning"] * bool(lost))
            masked = [x for i, turn in enumerate(chat.turns) if turn.use == "masked" for x in rendering.spans(i)]
            edges = [0, *(edge for span in sorted(masked) for edge in span), len(rendering.text)]
            return [Labelled(*escaped.restore(rendering.text, list(zip(edges[::2], edges[1::2], strict=True))))]

        waiting = [index for index, turn in enumerate(chat.turns) if turn.is_answer]
        waiting = waiting[-1:] if train_on == "last" else waiting
        if len(waiting) > _MANY_ANSWERS:
            # Leaving out what the placeholders stand for can only put the cut too late.
            bare = without_placeholders(rendering.text)
            cut = cut_of(bare) + len(rendering.text) - len(bare)
            waiting = [x for x in waiting if x in (waiting[0], waiting[-1]) or rendering.earliest_start(x) < cut]
        if any(not (chat.turns[x].content.strip() or chat.turns[x].calls) for x in waiting):
            remarks.add("an answer is empty, which teaches the model to say nothing")
        results: list[Labelled] = []
        while True:
            if spans := [span for turn in waiting if turn not in lost for span in rendering.spans(turn)]:
                results.insert(0, Labelled(*escaped.restore(rendering.text, spans)))
            remarks.update(rendering.remarks)
            if not (waiting := [turn for turn in waiting if turn in lost]):
                return results
            rendering, lost = self._render_up_to(chat, waiting[-1], remarks)
            remarks.add("the chat template drops earlier reasoning, so each answer that has some is a row of its own")

    def _render_up_to(self, chat: Conversation, turn: int, remarks: set[str]) -> tuple[Rendering, set[int]]:
        """With the turn's reasoning. Some templates end a call only as they start its results, so those are kept."""
        results = len(list(itertools.takewhile(lambda x: x.role == "tool", chat.turns[turn + 1 :])))
        for end in dict.fromkeys((turn + 1 + results, turn + 1)):
            rendering, lost = self._render(replace(chat, turns=chat.turns[:end]), remarks)
            if turn not in lost:
                return rendering, lost
        enabled = self.template.reasons_only_if_enabled
        advice = "Pass --template-args enable_thinking=true" if enabled else "Remove it, or use another --chat-template"
        raise RowError(f"{self.template.name} leaves out an answer's reasoning. {advice}")

    def _prepared(self, chat: Conversation, remarks: set[str]) -> Escaped:
        template, turns = self.template, chat.turns
        if not template.writes_calls and any(turn.calls for turn in turns):
            raise RowError(f"{template.name} cannot write tool calls. {_TOOLS_ADVICE}")
        if chat.tools and not template.writes_tools:
            if not template.writes_calls:
                raise RowError(f"{template.name} leaves out the row's tools. {_TOOLS_ADVICE}")
            remarks.add("the chat template writes calls, but leaves out the tools' definitions")
        if not template.keeps_system and [turn.role for turn in turns[:2]] == ["system", "user"]:
            joined = "\n\n".join(turn.content for turn in turns[:2] if turn.content)
            chat = replace(chat, turns=(replace(turns[1], content=joined), *turns[2:]))
            remarks.add("the chat template has no place for a system prompt, so it starts the first user turn")
        if template.form.reasoning == "tags" and any(turn.reasoning and not turn.think_tags for turn in turns):
            remarks.add("the chat template has no place for reasoning, so it starts the answer, between think tags")
        if template.missing_header:
            remarks.add("the chat template has no generation prompt, so the header of an answer serves as one")
        if any(turn.think_tags and "<think>" not in turn.think_tags[0] for turn in turns):
            remarks.add("an answer has </think> without <think>, and what comes before it is read as reasoning")
        escaped = self._escaper.escape(self._without_typed_endings(chat, remarks))
        remarks.update(f"the control token {token} is typed in a turn, and stays text" for token in escaped.typed)
        remarks.update(f"{token} in an answer or a system prompt is read as that token" for token in escaped.kept)
        return escaped

    def _without_typed_endings(self, chat: Conversation, remarks: set[str]) -> Conversation:
        """Data that was made for other trainers often has the end token written out, and the template adds it."""

        def without(turn: Turn) -> Turn:
            text = turn.content.rstrip()
            if turn.role != "assistant" or not text.endswith(self.endings.stops):
                return turn
            remarks.add("an answer already ends with the end token, which is written once")
            ending = next(stop for stop in self.endings.stops if text.endswith(stop))
            return replace(turn, content=text.removesuffix(ending).rstrip())

        return Conversation(tuple(map(without, chat.turns)), chat.tools)

    def _render(self, chat: Conversation, remarks: set[str]) -> tuple[Rendering, set[int]]:
        """Also the turns whose reasoning it drops. To drop anything else would train what the row does not say."""
        rendering, lost = Rendering(self._finder, chat), set()
        for part in rendering.left_out():
            turn = chat.turns[part.turn]
            if part.kind == REASONING:
                lost.add(part.turn)
            elif part.kind == TEXT and turn.calls:
                remarks.add("the chat template leaves out text that comes with a tool call")
            else:
                what = "a tool call" if part.kind == CALL else f"the text of a {turn.role} turn"
                raise RowError(f"{self.template.name} leaves out {what}. Change the row, or pass --chat-template")
        return rendering, lost


def _without_last_question(chat: Conversation, remarks: set[str]) -> Conversation:
    """It has no target, and with it a template would write the last answer as an earlier one."""
    end = len(chat.turns)
    while end > 1 and chat.turns[end - 1].role == "user":
        end -= 1
    if end == len(chat.turns) or not any(turn.is_answer for turn in chat.turns):
        return chat
    remarks.add("a user turn after the last answer is left out")
    return replace(chat, turns=chat.turns[:end])
