"""A chat template, and the form in which it takes a conversation. The form is found by trying small chats."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jinja2

from anytune.data.chat.marks import CALL, GENERATION, REASONING, STEM, Layout, Part, layout_of, marked
from anytune.data.conversations import Call, Conversation, RowError, Turn
from anytune.errors import InputError, first_line

Message = dict[str, Any]
Marker = Callable[[str, Part], str]

THINK_TAGS = ("<think>\n", "\n</think>\n\n")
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

# Gets the closing tag past a template that removes all up to it.
_HIDDEN_CLOSING = f"{STEM}THINK"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*generation)\s*([-+]?%\})")


def unmarked(text: str, part: Part) -> str:
    return text


@dataclass(frozen=True)
class Form:
    content_in_parts: bool = False
    arguments_as_text: bool = False
    # In a turn with calls.
    omits_empty_content: bool = False
    needs_call_ids: bool = False
    # "field", "tags" or "either". With "last", only the last turn has it, in tags that the template cannot see.
    reasoning: str = "field"

    def messages(self, turns: Sequence[Turn], mark: Marker) -> list[Message]:
        turns = _with_call_ids(turns) if self.needs_call_ids else turns
        return [self._message(turn, index, index == len(turns) - 1, mark) for index, turn in enumerate(turns)]

    def _message(self, turn: Turn, index: int, is_last: bool, mark: Marker) -> Message:
        message: Message = {"role": turn.role}
        content = mark(turn.content, Part(index))
        if turn.reasoning or turn.think_tags:
            reasoning = mark(turn.reasoning, Part(index, REASONING))
            if self.reasoning == "tags" or (self.reasoning == "either" and turn.think_tags):
                content = reasoning.join(turn.think_tags or THINK_TAGS) + content
            elif self.reasoning != "last":
                message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning") * bool(reasoning), reasoning)
            elif is_last:
                content = reasoning.join(THINK_TAGS).replace("</think>", _HIDDEN_CLOSING) + content
        if content or not (turn.calls and self.omits_empty_content):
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
    """Of nine letters and digits, as Mistral's templates demand. Results answer the calls in order."""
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


class Template:
    def __init__(self, tokenizer: Any, source: str, name: str) -> None:
        """`name` follows "the chat template" in messages."""
        self.source, self.name, self._tokenizer = source, name, tokenizer
        # The added block keeps the tag's effect on the white space after it.
        self._marked_source = _GENERATION_TAG.sub(rf"\1 %}}{GENERATION}{{% if true %}}{{% endif \2", source)
        self.form = Form()
        self.form = self._plain_form()
        self.keeps_system = self._keeps(Conversation((Turn("system", "Be brief"), QUESTION, ANSWER)), Part(0))
        call_form = self._call_form()
        self.form, self.writes_calls = call_form or self.form, call_form is not None
        self.form = replace(self.form, reasoning=self._reasoning_form())

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        as_prompt: bool = False,
        marks_generation: bool = False,
        **variables: Any,
    ) -> str:
        source = self._marked_source if marks_generation else self.source
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=source,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self.title}, line {error.lineno}, is not valid Jinja: {first_line(error)}.") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"{self.name} refused it: {first_line(error)}") from error
        return text.replace(_HIDDEN_CLOSING, "</think>")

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
        chat, part = Conversation((QUESTION, THOUGHT)), Part(1, REASONING)
        trials = {x: self.trial(chat, replace(self.form, reasoning=x)) for x in ("field", "tags", "last")}
        plain = self.trial(Conversation((QUESTION, ANSWER))).text

        def closes_once(form: str) -> bool:
            """A template that writes an empty block of its own would give the tags twice."""
            answered = trials[form].text.rpartition(QUESTION.content)[2]
            return trials[form].find(part) is not None and answered.count("</think>") == 1

        if trials["field"].find(part):
            return "either" if closes_once("field") and closes_once("tags") else "field"
        with_call = replace(TOOL_CHAT, turns=(QUESTION, replace(TOOL_CHAT.turns[1], reasoning="Look")))
        if not plain or self.reasons_only_if_enabled or self._keeps(with_call, part):
            return "field"
        return next((form for form in ("tags", "last") if closes_once(form)), "field")
