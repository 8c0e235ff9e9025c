"""Runs a chat template, and learns its habits by rendering small probe chats.

`Template` finds the format in which the template takes messages, and `find_endings` the tokens that end a turn.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

from anytune.data.chat.marks import (
    CALL,
    GENERATION_MARKS,
    HIDDEN_TAGS,
    REASONING,
    THINK_TAGS,
    Message,
    MessageFormat,
    Part,
    Placement,
    marked,
    placement_of,
    unmarked,
)
from anytune.data.conversations import IMAGE_MARK, Call, Conversation, RowError, Turn
from anytune.errors import InputError, first_line
from anytune.model_types import Tokenizer

# The probe chats are made of these.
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

_Render = Callable[[list[Message], list[Any] | None, bool], str]

# A tag that looks like a control token. A tokenizer that lacks a template's tokens spells them out.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


def _with_mark(tag: re.Match[str]) -> str:
    """Adds a mark after a generation tag. The empty block keeps the tag's effect on the white space after it."""
    return f"{tag[1]} {tag[2]} %}}{GENERATION_MARKS[tag[2]]}{{% if true %}}{{% endif {tag[3]}"


class Template:
    """A template's source, the message format that it takes, and what it can write."""

    def __init__(self, tokenizer: Tokenizer, source: str, name: str, now: datetime | None = None) -> None:
        """`name` is what messages call the template, such as "the model's chat template"."""
        self.source, self.name, now = source, name, now or datetime.now()
        self._run = _Renderer(tokenizer, source, now)
        self._run_marked = _Renderer(tokenizer, _GENERATION_TAG.sub(_with_mark, source), now)
        self.form, self._tags = MessageFormat(), THINK_TAGS
        self.missing_header = ""
        self.form = self._plain_form()
        self.missing_header = self._missing_header()
        self.keeps_system = self._keeps(Conversation((Turn("system", "Be brief"), QUESTION, ANSWER)), Part(0))
        call_form = self._call_form()
        self.form, self.writes_calls = call_form or self.form, call_form is not None
        self.form = replace(self.form, reasoning=self._reasoning_form())
        # A renderer's first call is slow, since it is checked against transformers. So give it a small chat.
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
        """Renders the messages. `as_prompt` adds the generation prompt, and a refusal raises RowError."""
        try:
            text = (self._run_marked if marks_generation else self._run)(messages, tools, as_prompt, **variables)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self.title}, line {error.lineno}, is not valid Jinja: {first_line(error)}.") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"{self.name} refused it: {first_line(error)}") from error
        text += self.missing_header if as_prompt else ""
        return text.replace(HIDDEN_TAGS[0], self._tags[0]).replace(HIDDEN_TAGS[1], self._tags[1])

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def probe(
        self, chat: Conversation, form: MessageFormat | None = None, as_prompt: bool = False, **variables: Any
    ) -> Placement:
        """Renders a small chat with marks. The result is empty if the template refuses the chat."""
        try:
            messages = (form or self.form).messages(chat.turns, marked)
            return placement_of(self.render(messages, chat.tools, as_prompt, marks_generation=True, **variables))
        except RowError:
            return Placement("")

    def _keeps(self, chat: Conversation, part: Part, form: MessageFormat | None = None, **variables: Any) -> bool:
        """Whether the template writes this part of the chat."""
        return self.probe(chat, form, **variables).find(part) is not None

    def _plain_form(self) -> MessageFormat:
        """Finds whether content is a string or a list of parts, which multimodal models' templates may need."""
        forms = MessageFormat(), MessageFormat(content_in_parts=True)
        return next((x for x in forms if self._keeps(Conversation((QUESTION, ANSWER)), Part(1), x)), forms[0])

    def _missing_header(self) -> str:
        """The text before an answer, to serve as the generation prompt of a template that has none."""
        asked, answered = (self.probe(Conversation(turns)) for turns in ((QUESTION,), (QUESTION, ANSWER)))
        answer = answered.find(Part(1))
        if "add_generation_prompt" in self.source or not (answer and answered.text.startswith(asked.text)):
            return ""
        header = answered.text[len(asked.text) : answer.start]
        # A space belongs to the answer's first token.
        return header.rstrip(" ") if header.strip() else ""

    def _call_form(self) -> MessageFormat | None:
        """The message format in which the template writes tool calls cleanly, or None if it writes none."""
        if not re.search("tool_calls|function_call", self.source):
            return None
        for ids, omits, as_text in itertools.product((False, True), repeat=3):
            form = replace(self.form, arguments_as_text=as_text, omits_empty_content=omits, needs_call_ids=ids)
            placement = self.probe(TOOL_CHAT, form)
            # Given the wrong kind of arguments, a template may print a Python dict, or JSON inside JSON.
            is_clean = "sextant" in placement.text and not re.search(r"\{'word'|\\\"word", placement.text)
            if is_clean and placement.find(Part(1, CALL)):
                return form
        return None

    @cached_property
    def writes_tools(self) -> bool:
        """Whether the template writes the tools' definitions."""
        return str(_TOOL["description"]) in self.probe(replace(TOOL_CHAT, turns=(QUESTION, ANSWER))).text

    def writes_images(self, token: str) -> bool:
        """Whether the template writes `token` for an image part, and a text part as nothing but its text."""
        question = replace(QUESTION, content=IMAGE_MARK + QUESTION.content, images=("",))
        placement = self.probe(Conversation((question, ANSWER)))
        return (
            placement.text.count(token) == 1 and placement.find(Part(0)) is not None and "'type'" not in placement.text
        )

    @cached_property
    def reasons_only_if_enabled(self) -> bool:
        """Whether the template writes reasoning only with `enable_thinking`."""
        chat, form = Conversation((QUESTION, THOUGHT)), replace(self.form, reasoning="field")
        kept = [self._keeps(chat, Part(1, REASONING), form, **x) for x in ({}, {"enable_thinking": True})]
        return kept == [False, True]

    def _reasoning_form(self) -> str:
        """Finds how the template takes reasoning: the value of `MessageFormat.reasoning`."""

        def carries(form: str) -> bool:
            """Whether the reasoning is written with one closing tag. A template's own empty block adds a second."""
            placement = self.probe(Conversation((QUESTION, THOUGHT)), replace(self.form, reasoning=form))
            closings = placement.text.rpartition(QUESTION.content)[2].count(self._tags[1].strip())
            return placement.find(Part(1, REASONING)) is not None and closings == 1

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
        """The text around the reasoning of a turn with calls, or None if the template drops that."""
        plain = replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:2])
        without = self.probe(plain)
        reasoned = self.probe(replace(plain, turns=(QUESTION, replace(plain.turns[1], reasoning="Look"))))
        if not (thought := reasoned.find(Part(1, REASONING))):
            return None
        # The two renderings differ by just that block, which starts with a whole tag.
        size = len(reasoned.text) - len(without.text)
        for start in range(max(thought.end - size, 0), thought.start):
            if reasoned.text[start] in "<[" and reasoned.text[:start] + reasoned.text[start + size :] == without.text:
                return reasoned.text[start : thought.start], reasoned.text[thought.end : start + size]
        return None


class _Renderer:
    """Renders a template as `apply_chat_template` does, but faster.

    That method copies and checks its input on every call, which takes longer than most templates do. So the template
    that transformers compiled is run directly, once a first call has shown that both ways give the same text.
    """

    def __init__(self, tokenizer: Tokenizer, source: str, now: datetime) -> None:
        """`now` is the date that every row gets, even if midnight passes."""
        self._tokenizer, self._source, self._now = tokenizer, source, now
        self._direct: _Render | None = None
        self._is_tried = False

    def __call__(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]], as_prompt: bool, **variables: Any
    ) -> str:
        given = list(tools) or None
        if self._direct is not None and messages and not variables:
            return self._direct(messages, given, as_prompt)
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=given,
            chat_template=self._source,
            add_generation_prompt=as_prompt,
            tokenize=False,
            **variables,
        )
        if not (self._is_tried or variables):
            # transformers wrote today's date, and a resumed run's rows keep an earlier one.
            self._is_tried, today = True, self._compiled(datetime.now())
            if today and today(messages, given, as_prompt) == text and (direct := self._compiled(self._now)):
                self._direct = direct
                return direct(messages, given, as_prompt)
        return text

    def _compiled(self, now: datetime) -> _Render | None:
        from anytune.internals import compile_chat_template

        is_standard = type(self._tokenizer).apply_chat_template.__module__ == "transformers.tokenization_utils_base"
        if not is_standard or (compiled := compile_chat_template(self._source)) is None:
            return None
        template = _with_early_exits(compiled, self._source)
        constants = {**template.globals, **self._tokenizer.special_tokens_map, "documents": None}
        constants["strftime_now"] = now.strftime

        def render(messages: list[Message], tools: list[Any] | None, as_prompt: bool) -> str:
            variables = {**constants, "messages": messages, "tools": tools, "add_generation_prompt": as_prompt}
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))

        return render


@lru_cache
def _with_early_exits(template: jinja2.Template, source: str) -> jinja2.Template:
    """The same template, whose loops end as soon as a flag has turned their body off.

    Gemma 4's looks for each turn's neighbour in a loop that idles through the rest of the chat, in quadratic time.
    """
    tree, is_changed = template.environment.parse(source), False
    for loop in list(tree.find_all(nodes.For)):
        if loop.else_ or len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If):
            continue
        flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
            continue
        is_fixed = isinstance(loop.target, nodes.Name) and flag.node.name not in ("loop", loop.target.name)
        # Only the body could change the flag, so after one idle pass all the others are idle too.
        idle = branch.else_ if branch.body and not branch.elif_ else branch.body
        if is_fixed and not idle:
            idle.append(nodes.Break(lineno=branch.lineno))
            is_changed = True
    return template.environment.from_string(tree) if is_changed else template


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts. With no texts, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(set(texts) - {""}, key=lambda x: (-len(x), x)))) or "(?!)")


@dataclass(frozen=True)
class Endings:
    """What a template writes to end an answer: before a user's turn, at the chat's end, and after a tool call."""

    # Each is "" where the template writes none.
    before_user: str
    at_end: str
    after_call: str
    # Where generation should stop: a token, or text where the tokenizer has no such token.
    stops: tuple[str, ...]

    @property
    def added(self) -> str:
        """The stop to add after a last answer that the template leaves open, or "" if there is no stop."""
        usual = (x for x in self.stops if x in self.before_user + self.at_end)
        return next(usual, self.stops[-1] if self.stops else "")


class _Markers:
    """Finds control tokens, and tags that look like them, in the text that a template writes."""

    def __init__(self, tokens: Iterable[str], eos: str | None) -> None:
        self.tokens, self.eos = any_of(tokens), eos or ""
        self.pattern = re.compile(f"{self.tokens.pattern}|{_TAG}")

    def leading(self, text: str) -> list[re.Match[str]]:
        """The markers with which the text starts, ignoring white space."""
        found: list[re.Match[str]] = []
        for match in self.pattern.finditer(text):
            if text[found[-1].end() if found else 0 : match.start()].strip():
                break
            found.append(match)
        return found

    def last(self, text: str) -> str:
        return ["", *self.pattern.findall(text)][-1]

    def of_answer(self, before_user: str, at_end: str) -> tuple[str, str]:
        """An answer's ending before a user's turn and at the chat's end, from the text after it in each case."""
        middle, final = self.leading(before_user), self.leading(at_end)
        pairs = zip(final, middle, strict=False)
        common = [x for x, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)]
        # Some templates close the text and then the turn. Others go straight on to the next turn's header.
        if len(common) > 1 and not at_end[common[-1].end() :].replace(self.eos, "").strip():
            closing = next((x for x in common if x[0] == self.eos), common[-1])
            return (at_end[common[0].start() : closing.end()],) * 2
        # After words of the template's own, only a real token counts.
        late = self.tokens.search(at_end)
        ending = final[0][0] if final else late[0] if late else ""
        if middle:
            return middle[0][0], ending
        return ending if ending in before_user else "", ending


def find_endings(template: Template, tokens: Iterable[str], eos: str | None) -> Endings:
    """Finds what ends an assistant's turn, from the text that the template writes after one."""
    markers = _Markers(tokens, eos)

    def after(part: Part, chat: Conversation) -> str:
        placement = template.probe(chat)
        return placement.after(part) if placement.find(part) else ""

    pair = Conversation((QUESTION, ANSWER))
    before_user, at_end = markers.of_answer(after(Part(1), Conversation(pair.turns * 2)), after(Part(1), pair))

    after_call = ""
    before_result = after(Part(1, CALL), TOOL_CHAT) if template.writes_calls else ""
    if before_result and not any_of([before_user, at_end]).search(before_result):
        alone = after(Part(1, CALL), replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:2]))
        # Where an answer ends only with the next turn's header, so does a call.
        following = markers.leading(before_result.removeprefix(alone)) if before_result.startswith(alone) else []
        after_call = following[0][0] if following and not at_end else markers.last(alone)

    # The token that ends an earlier answer may also end the reasoning inside one.
    inside = after(Part(1, REASONING), Conversation((QUESTION, THOUGHT)))
    earlier = markers.last(before_user)
    stops = [markers.last(at_end), after_call, "" if earlier in inside else earlier, markers.eos]
    return Endings(before_user, at_end, after_call, tuple(dict.fromkeys(filter(None, stops))))
