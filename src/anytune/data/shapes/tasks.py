"""Reads a row as a task for the model to complete: its prompt, and apart from that all that a reward may need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.examples import Task
from anytune.data.shapes.asking import UNCLEAR_PROMPT, without_answer
from anytune.data.shapes.assembly import Meaning
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.names import PROMPTS, RESPONSES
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


def task_of(
    row: Mapping[str, Any], asked: Meaning, taught: Meaning | None, named: Columns, tools: Sequence[Mapping[str, Any]]
) -> tuple[Conversation, Task] | None:
    """The row's prompt and its task, or None if the prompt is blank.

    `asked` is the row as read for its prompt, and `taught` as read for supervised training, if it has an answer.
    """
    if not isinstance(asked.item, Conversation):
        raise RowError(UNCLEAR_PROMPT)
    if not isinstance(chat := without_answer(asked.item), Conversation):
        return None
    if any(turn.use == "context" for turn in asked.item.turns[len(chat.turns) :]):
        raise RowError("its prompt ends with the start of an answer, which anytune does not continue. Remove that turn")
    if tools:
        # Calls that the row shows after its question are for the model to make.
        end = max((index + 1 for index, turn in enumerate(chat.turns) if turn.role == "user"), default=None)
        chat = replace(chat, turns=chat.turns[:end], tools=tuple(tools))
    fields = named.without_ignored(normalise_keys(row))
    columns = named.used(fields) if "prompt" in named.parts else PROMPTS
    is_chat = asked.is_chat or bool(tools) or any(is_messages(fields.get(name)) for name in columns)
    prompt = [message_of(turn) for turn in chat.turns] if is_chat else chat.turns[-1].content
    return chat, Task(prompt=prompt, answer=_answer(fields, taught, named), columns=row)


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
    return {"role": turn.role, "content": turn.content} | {key: x for key, x in optional.items() if x}
