"""Reads a row as a task for the model to complete: its prompt, and apart from that all that a reward may need."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.examples import Task
from anytune.data.media import without_embedded
from anytune.data.readers.rows import normalised
from anytune.data.shapes.advice import may_be_answer
from anytune.data.shapes.asking import UNCLEAR_PROMPT, PromptReader, without_answer
from anytune.data.shapes.assembly import Meaning
from anytune.data.shapes.choices import KEYS, may_hold_choices, take_choices
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.interpreter import Interpreter
from anytune.data.shapes.leftovers import suspects
from anytune.data.shapes.masks import VERDICTS, why_not_trained
from anytune.data.shapes.names import CONTEXTS, PROMPTS, RESPONSES
from anytune.data.shapes.turns import is_messages
from anytune.data.shapes.values import as_json_text, is_blank, normalise_keys

# A final answer wins over a worked one. The last of these is verl's.
_FINAL = [Columns({"response": x}) for x in ("final_answer", "answer", "ground_truth", "reward_model.ground_truth")]
_OTHER = [Columns({"response": x}) for x in (*RESPONSES, "target", "expected", "label")]


def has_answer(meaning: Meaning) -> bool:
    """Whether supervised training would find something to learn at the end of the row."""
    if not isinstance(meaning.item, Conversation):
        return True
    last = meaning.item.turns[-1]
    return last.role == "assistant" and bool(last.calls or not is_blank(last.content))


class TaskReader:
    """Reads the rows of one file."""

    def __init__(
        self,
        interpreter: Interpreter,
        sample: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        remark: Callable[[str], None],
    ) -> None:
        self._interpreter, self._tools = interpreter, tuple(tools)
        answers = {name for x in (*_FINAL, *_OTHER) for name in x.names}
        self._prompts = PromptReader.of(interpreter, sample, remark, answers=answers)

    def read(self, row: Mapping[str, Any], taught: Meaning | None) -> tuple[Conversation, Task] | str:
        """The row's prompt and its task, or why it is dropped. `taught` is the row as SFT reads it, with an answer."""
        named = self._interpreter.named
        fields = named.without_ignored(normalise_keys(row))
        if all(map(is_blank, fields.values())):
            return "its prompt is blank"
        asked = self._asked(row, fields, answer := _answer(fields, taught, named))
        # A verdict judges an answer, and without one it may be the answer itself.
        marks = {name: x for name, x in asked.marks.items() if name not in VERDICTS}
        if reason := taught.dropped if taught else why_not_trained(marks, self._interpreter.conventions.classes):
            return reason
        if not isinstance(asked.item, Conversation):
            raise RowError(UNCLEAR_PROMPT)
        if not isinstance(chat := without_answer(asked.item), Conversation):
            return "its prompt is blank"
        if any(turn.use == "context" for turn in asked.item.turns[len(chat.turns) :]):
            raise RowError("its prompt ends with the start of an answer, which anytune does not continue. Remove it")
        if self._tools:
            # Calls that the row shows after its question are for the model to make.
            end = max((index + 1 for index, turn in enumerate(chat.turns) if turn.role == "user"), default=None)
            chat = replace(chat, turns=chat.turns[:end], tools=self._tools)
        prompt = list(map(message_of, chat.turns)) if asked.is_chat or self._tools else chat.turns[-1].text
        return chat, Task(prompt=prompt, answer=answer, columns=without_embedded(row) if chat.images else row)

    def left_out(self, rows: Sequence[Mapping[str, Any]]) -> tuple[set[str], list[str]]:
        """The columns that the prompts of these rows leave out, and those among them that may be part of the task."""
        meanings = []
        for row in rows:
            with suppress(RowError):
                meanings.append(self._asked(row, self._interpreter.named.without_ignored(normalise_keys(row)), None))
        others = [item for meaning in meanings for item in meaning.others.items()]
        answers = {name for name, value in others if _may_hold_answer(name, value)}
        return {name for name, _ in others}, sorted(answers.union(column.name for column in suspects(meanings)))

    def _asked(self, row: Mapping[str, Any], fields: Mapping[str, Any], answer: str | None) -> Meaning:
        named = self._interpreter.named
        used = named.used(fields)
        has_messages = any(is_messages(fields.get(name)) for name in (used if "prompt" in named.parts else PROMPTS))
        hidden = _for_rewards(fields, answer, has_messages) & fields.keys() - used
        apart = {name: x for name, x in row.items() if normalised(str(name)) in hidden}
        asked = self._prompts.meaning({name: x for name, x in row.items() if name not in apart})
        others = asked.others | {str(name): x for name, x in apart.items() if not is_blank(x)}
        return replace(asked, others=others, is_chat=asked.is_chat or has_messages)


def _may_hold_answer(name: str, value: Any) -> bool:
    is_read_as_one = _answer(normalise_keys({name: value}), None, Columns({})) is not None
    return is_read_as_one or (isinstance(value, str) and may_be_answer(name))


def _for_rewards(fields: Mapping[str, Any], answer: str | None, has_messages: bool) -> set[str]:
    """The columns that might pass for a part of the prompt, and are not."""
    choices = set(filter(may_hold_choices, fields))
    if has_messages:
        # As in TRL, a prompt that is given as messages is whole.
        return choices | set(CONTEXTS)
    # `answers` lists right ones, unless another column says which is right. Operands may be named a and b.
    unread = {name: fields[name] for name in choices if name != "answers" or not fields.keys().isdisjoint(KEYS)}
    key = next((str(fields[name]) for name in ("answer", *KEYS) if name in fields), answer or "")
    offered = set(unread)
    take_choices(unread, key.strip())
    return choices - (offered - unread.keys())


def _answer(fields: Mapping[str, Any], taught: Meaning | None, named: Columns) -> str | None:
    def first_of(candidates: Sequence[Columns]) -> str | None:
        values = (x.fill(fields)["response"] for x in candidates if not x.missing(fields))
        return next((as_json_text("answer", x) for x in values if not (is_blank(x) or is_messages(x))), None)

    final = first_of([named] if "response" in named.parts else _FINAL)
    if taught and taught.answer and (taught.choice or final is None):
        return taught.answer
    return final if "response" in named.parts else final or first_of(_OTHER)


def message_of(turn: Turn) -> dict[str, Any]:
    """A turn as TRL gives it to a reward function."""
    calls = [{"type": "function", "function": {"name": x.name, "arguments": dict(x.arguments)}} for x in turn.calls]
    optional = {"name": turn.name, "reasoning_content": turn.reasoning, "tool_calls": calls}
    return {"role": turn.role, "content": turn.text} | {key: x for key, x in optional.items() if x}
