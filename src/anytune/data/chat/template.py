"""A chat template, and the form in which it takes a conversation. The form is found by trying small chats."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from anytune.data.chat.form import HIDDEN_TAGS, THINK_TAGS, Form, Message, unmarked
from anytune.data.chat.jinja import Runner
from anytune.data.chat.marks import CALL, GENERATION_MARKS, REASONING, Layout, Part, layout_of, marked
from anytune.data.conversations import Call, Conversation, RowError, Turn
from anytune.errors import InputError, first_line

QUESTION, ANSWER = Turn("user", "Hello"), Turn("assistant", "Hi")
THOUGHT = replace(ANSWER, reasoning="Greet")
_TOOL = {
    "name": "look_up",
    "description": "Finds a word's meaning",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "It"}}},
}
TOOL_CHAT = Conversation(
    (
        QUESTION,
        Turn("assistant", "", calls=(Call("look_up", {"word": "sextant"}),)),
        Turn("tool", "Found", name="look_up"),
        ANSWER,
    ),
    ({"type": "function", "function": _TOOL},),
)

_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*((?:end)?generation)\s*([-+]?%\})")


def _with_mark(tag: re.Match[str]) -> str:
    """The added block keeps the tag's effect on the white space after it."""
    return f"{tag[1]} {tag[2]} %}}{GENERATION_MARKS[tag[2]]}{{% if true %}}{{% endif {tag[3]}"


class Template:
    def __init__(self, tokenizer: Any, source: str, name: str, now: datetime | None = None) -> None:
        """`name` follows "the chat template" in messages."""
        self.source, self.name, now = source, name, now or datetime.now()
        self._run, self._run_marked = (
            Runner(tokenizer, x, now) for x in (source, _GENERATION_TAG.sub(_with_mark, source))
        )
        self.form, self._tags = Form(), THINK_TAGS
        self.missing_header = ""
        self.form = self._plain_form()
        self.missing_header = self._missing_header()
        self.keeps_system = self._keeps(Conversation((Turn("system", "Be brief"), QUESTION, ANSWER)), Part(0))
        call_form = self._call_form()
        self.form, self.writes_calls = call_form or self.form, call_form is not None
        self.form = replace(self.form, reasoning=self._reasoning_form())
        # A runner's first rendering is slow, since it is checked against transformers. So it is of a small chat.
        with suppress(RowError):
            self.render(self.form.messages((QUESTION, ANSWER), unmarked))

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        as_prompt: bool = False,
        marks_generation: bool = False,
        **variables: Any,
    ) -> str:
        try:
            text = (self._run_marked if marks_generation else self._run)(messages, tools, as_prompt, **variables)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self.title}, line {error.lineno}, is not valid Jinja: {first_line(error)}.") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"{self.name} refused it: {first_line(error)}") from error
        text += self.missing_header * as_prompt
        return text.replace(HIDDEN_TAGS[0], self._tags[0]).replace(HIDDEN_TAGS[1], self._tags[1])

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def trial(self, chat: Conversation, form: Form | None = None, as_prompt: bool = False, **variables: Any) -> Layout:
        """Empty if the template refuses the chat."""
        try:
            messages = (form or self.form).messages(chat.turns, marked)
            return layout_of(self.render(messages, chat.tools, as_prompt, marks_generation=True, **variables))
        except RowError:
            return Layout("")

    def _keeps(self, chat: Conversation, part: Part, form: Form | None = None, **variables: Any) -> bool:
        return self.trial(chat, form, **variables).find(part) is not None

    def _plain_form(self) -> Form:
        """Templates of models that also see images may read only a list of parts."""
        forms = Form(), Form(content_in_parts=True)
        return next((x for x in forms if self._keeps(Conversation((QUESTION, ANSWER)), Part(1), x)), forms[0])

    def _missing_header(self) -> str:
        """What a template that has no generation prompt writes before an answer."""
        asked, answered = (self.trial(Conversation(turns)) for turns in ((QUESTION,), (QUESTION, ANSWER)))
        answer = answered.find(Part(1))
        if "add_generation_prompt" in self.source or not (answer and answered.text.startswith(asked.text)):
            return ""
        header = answered.text[len(asked.text) : answer.start]
        # A space belongs to the answer's first token.
        return header.rstrip(" ") if header.strip() else ""

    def _call_form(self) -> Form | None:
        if not re.search("tool_calls|function_call", self.source):
            return None
        for ids, omits, as_text in itertools.product((False, True), repeat=3):
            form = replace(self.form, arguments_as_text=as_text, omits_empty_content=omits, needs_call_ids=ids)
            layout = self.trial(TOOL_CHAT, form)
            # Given the wrong kind of arguments, a template may print a Python dict, or JSON inside JSON.
            is_clean = "sextant" in layout.text and not re.search(r"\{'word'|\\\"word", layout.text)
            if is_clean and layout.find(Part(1, CALL)):
                return form
        return None

    @cached_property
    def writes_tools(self) -> bool:
        return str(_TOOL["description"]) in self.trial(replace(TOOL_CHAT, turns=(QUESTION, ANSWER))).text

    @cached_property
    def reasons_only_if_enabled(self) -> bool:
        chat, form = Conversation((QUESTION, THOUGHT)), replace(self.form, reasoning="field")
        kept = [self._keeps(chat, Part(1, REASONING), form, **x) for x in ({}, {"enable_thinking": True})]
        return kept == [False, True]

    def _reasoning_form(self) -> str:
        def carries(form: str) -> bool:
            """A template that writes an empty block of its own would give the tags twice."""
            layout = self.trial(Conversation((QUESTION, THOUGHT)), replace(self.form, reasoning=form))
            closings = layout.text.rpartition(QUESTION.content)[2].count(self._tags[1].strip())
            return layout.find(Part(1, REASONING)) is not None and closings == 1

        if self._keeps(Conversation((QUESTION, THOUGHT)), Part(1, REASONING)):
            # Tags in a row stay as they are only if the template understands them, in an earlier turn too.
            earlier = Conversation((QUESTION, THOUGHT, QUESTION, ANSWER))
            kept = {
                self._keeps(earlier, Part(1, REASONING), replace(self.form, reasoning=x)) for x in ("field", "tags")
            }
            return "either" if carries("field") and carries("tags") and len(kept) == 1 else "field"
        if self.reasons_only_if_enabled:
            return "field"
        if tags := self._tags_before_a_call():
            self._tags = tags
            return "last or call" if carries("last or call") else "field"
        return next(filter(carries, ("tags", "last")), "field")

    def _tags_before_a_call(self) -> tuple[str, str] | None:
        """What the template writes around the reasoning of a turn with calls, if it writes that."""
        plain = replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:2])
        without, reasoned = (
            self.trial(plain),
            self.trial(replace(plain, turns=(QUESTION, replace(plain.turns[1], reasoning="Look")))),
        )
        if not (thought := reasoned.find(Part(1, REASONING))):
            return None
        # The two renderings differ by just that block, which starts with a whole tag.
        size = len(reasoned.text) - len(without.text)
        for start in range(max(thought.end - size, 0), thought.start):
            if reasoned.text[start] in "<[" and reasoned.text[:start] + reasoned.text[start + size :] == without.text:
                return reasoned.text[start : thought.start], reasoned.text[thought.end : start + size]
        return None
