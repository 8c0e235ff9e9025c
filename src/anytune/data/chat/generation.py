"""A chat template at generation time: the prompt that asks for an answer, and how to read the completion."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from anytune.data.chat.calls import CallFormat, learn_call_format
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.marks import REASONING, Part, unmarked
from anytune.data.chat.named import literal
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT, TOOL_CHAT, any_of
from anytune.data.conversations import Call, Conversation, RowError, Turn
from anytune.errors import InputError
from anytune.model_types import Tokenizer

# Jinja that goes before and after a template's source. Runs store it, and `_EARLIER` finds it there.
_BEFORE = (
    "{{% set trained_headers = {} %}}"
    "{{% set has_header = add_generation_prompt and messages[-1].role in trained_headers %}}"
    "{{% set add_generation_prompt = add_generation_prompt and not has_header %}}{{{{ '' }}}}"
)
_AFTER = "{{ trained_headers[messages[-1].role] if has_header else '' }}"
_EARLIER = re.compile(r"\{% set trained_headers = .*? and not has_header %\}\{\{ '' \}\}")


def with_trained_prompt(labeller: Labeller, with_reasoning: bool) -> str:
    """The template's source, changed so that its generation prompt is the one that trained answers follow.

    Some templates open a block of reasoning in the prompt, but write an answer that has no reasoning without the block;
    others do the reverse. The model would then be prompted in a way that it never saw. Whole chats render unchanged.
    """
    template, answer, headers = labeller.template, THOUGHT if with_reasoning else ANSWER, {}
    for asked in (Conversation((QUESTION,)), Conversation(TOOL_CHAT.turns[:-1])):
        with suppress(RowError):
            before = template.render(template.form.messages(asked.turns, unmarked))
            trained = labeller.label(replace(asked, turns=(*asked.turns, answer)), "last", set())[-1]
            if (prompt := trained.text[: trained.spans[0][0]]).startswith(before):
                # A space belongs to the answer's first token.
                headers[asked.turns[-1].role] = prompt.removeprefix(before).rstrip(" ")
    if "user" not in headers:
        raise InputError(
            f"{template.title} starts an answer differently from its generation prompt, so the model would be asked "
            "in a way that it was not trained on. Correct the template, or pass --chat-template chatml."
        )
    # Jinja drops a line break at a template's very end.
    source = _EARLIER.sub("", template.source.removesuffix(_AFTER), count=1).removesuffix("\n")
    return _BEFORE.format(literal(headers)) + source + _AFTER


def was_made_from(stored: str, source: str) -> bool:
    """Whether a run's stored template is this source after `with_trained_prompt` changed it."""
    return stored.endswith(source.removesuffix("\n") + _AFTER)


class ReplyParser:
    """Finds where a completion ends, and parses it into a turn."""

    def __init__(self, tokenizer: Tokenizer, labeller: Labeller, control: Mapping[str, int]) -> None:
        self.tokenizer, template, endings = tokenizer, labeller.template, labeller.endings
        self.stop_ids = {control[stop] for stop in endings.stops if stop in control}
        # Endings that the tokenizer has to spell out.
        self.stop_texts = [stop for stop in endings.stops if stop not in control]
        self._endings = any_of([*endings.stops, endings.before_user, endings.at_end])
        self._hidden, self._template = any_of(labeller.structure), template

        prompt = template.probe(Conversation((QUESTION,)), as_prompt=True).text
        plain, reasoned = (template.probe(Conversation((QUESTION, turn))) for turn in (ANSWER, THOUGHT))
        # The text that the template, and so the model too, writes before an answer and around reasoning.
        self._lead = self._opening = self._closing = ""
        if (answer := plain.find(Part(1))) and plain.text.startswith(prompt):
            self._lead = plain.text[len(prompt) : answer.start].strip()
        if thought := reasoned.find(Part(1, REASONING)):
            self._closing = reasoned.after(thought.part).strip()
            if reasoned.text.startswith(prompt):
                self._opening = reasoned.text[len(prompt) : thought.start].strip()
        # Some generation prompts open the block of reasoning themselves.
        has_no_opening = bool(thought) and reasoned.text.startswith(prompt) and not self._opening
        self._starts_reasoning = has_no_opening or prompt.rstrip().endswith("<think>")

    def decoded(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def shown(self, completion: str) -> str:
        """The completion without the tokens that frame turns. Think and tool-call tags stay."""
        return self._hidden.sub("", any_of(self.stop_texts).split(completion, maxsplit=1)[0])

    def turn(self, completion: str) -> Turn:
        """The completion as an assistant's turn, with its reasoning apart from its text."""
        closing = self._closing if self._closing and self._closing in completion else "</think>"
        thought, _, text = completion.rpartition(closing)
        thought = thought.strip().removeprefix(self._opening).removeprefix("<think>")
        text = self._endings.split(text.strip().removeprefix(self._lead), maxsplit=1)[0]
        return Turn("assistant", self.shown(text).strip(), self.shown(thought).strip())

    @cached_property
    def call_format(self) -> CallFormat | None:
        return learn_call_format(self._template)

    def turn_so_far(self, completion: str, is_whole: bool, tools: Sequence[Mapping[str, Any]] = ()) -> Turn:
        """What is certain of a turn while it is being written, so that each later result only adds to this one.

        Calls of these tools come once the completion is whole. A call that cannot be read stays text.
        """

        def before(markers: Sequence[str], text: str) -> str:
            return text if is_whole else text[: before_any_start(text, markers)]

        def without(markers: Sequence[str], text: str) -> str:
            """The text without the marker that it starts with; "" while it may yet turn out to start with one."""
            if not before(markers, text := text.lstrip()):
                return ""
            return next((text.removeprefix(x) for x in markers if x and text.startswith(x)), text)

        openings, thought, text = (self._opening or "<think>", "<think>"), "", completion.lstrip()
        if self._starts_reasoning or text.startswith(openings):
            closing = self._closing.removesuffix(self._lead).strip() or "</think>"
            thought, is_closed, text = without(openings, text).partition(closing)
            thought = thought if is_closed else before([closing], thought)
        elif not before(openings, text):
            text = ""
        text, calls = without([self._lead], text), list[Call]()
        if tools and self.call_format:
            text, calls = self.call_format.split(text, is_whole, tools)
        return Turn("assistant", self.shown(text).strip(), self.shown(thought).strip(), calls=tuple(calls))


def before_any_start(text: str, markers: Sequence[str]) -> int:
    """The length of the text without its longest ending that one of the markers starts with."""
    places = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    return next((place for place in places if any(x.startswith(text[place:]) for x in markers)), len(text))
