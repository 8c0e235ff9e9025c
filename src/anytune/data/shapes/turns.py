"""Reads a list of messages as turns, in the formats of OpenAI, ShareGPT, Anthropic, Gemini, Bedrock and ms-swift."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from anytune.data.conversations import Role, RowError, Turn
from anytune.data.media import NO_AUDIO_OR_VIDEO, is_image_name, media_field
from anytune.data.readers.rows import normalised
from anytune.data.shapes.images import TAG, image_files_in, marked, names_in
from anytune.data.shapes.masks import (
    TURN_MARKS,
    answer,
    asks_to_train,
    is_trained,
    masked_answer,
    split_by_detail,
    untrained_spans,
)
from anytune.data.shapes.names import CONTEXTS, PROMPTS, REASONINGS, RESPONSES, ROLE_KEYS
from anytune.data.shapes.parts import Parts, first_of, optional_text, read_calls, read_parts, result_text
from anytune.data.shapes.values import as_text, is_blank, normalise_keys, parsed, passage_text
from anytune.errors import did_you_mean
from anytune.notices import count

# The limit on a chat's turns. An agent's trace has some hundreds.
MAX_TURNS = 10_000

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard", "function_call", "tool_call"),
        "assistant",
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
CALL_KEYS = ("tool_calls", "function_call")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
_REASONING = REASONINGS[:5]
_ATTACHMENTS = ("attachment", "attachments")
_CONTEXTS = (*CONTEXTS, *_ATTACHMENTS)
_WRAPPED_RESULT = re.compile("<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)
_MESSAGES_IN_A_CELL = re.compile(
    r"""\[\s*\{\s*(?=["'](?:role|content)["'])(?=.*?["']role["']:\s*["'](?:system|user|assistant)["'])""", re.DOTALL
)
# HH-RLHF writes a chat as one text, with a speaker's name before each turn.
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def is_chat(value: Any) -> bool:
    """Whether a value in a column that is named as a chat holds messages, and not a plain text."""
    return not isinstance(value, str) or value.lstrip().startswith(("[", "Human:"))


def is_messages(value: Any) -> bool:
    """Whether a value in any other column is a list of messages."""
    if isinstance(value, str):
        return _MESSAGES_IN_A_CELL.match(value) is not None
    is_list = isinstance(value, (list, tuple)) and bool(value) and all(isinstance(x, Mapping) for x in value)
    return is_list and any(str(key).strip().lower() in (*ROLE_KEYS, "human", "assistant") for key in value[0])


class TurnReader:
    def __init__(self, role_key: str | None = None, content_key: str | None = None, trains_all: bool = False) -> None:
        """The keys are those that `columns` names, if any. `trains_all` is `train_on: all`."""
        self._trains_all = trains_all
        self._role_keys = (normalised(role_key),) if role_key else ROLE_KEYS
        self._content_keys = (normalised(content_key),) if content_key else _CONTENT_KEYS
        self._known = {*self._role_keys, *self._content_keys, *_REASONING, *CALL_KEYS, *TURN_MARKS}
        self._known |= {"name", "tool_call_id"}

    def read(self, name: str, value: Any, unused: set[str]) -> list[Turn]:
        """Reads the messages in column `name`. Keys that training does not use are added to `unused`."""
        messages = self._messages(name, value)
        if len(messages) > MAX_TURNS:
            raise RowError(f"'{name}' has {len(messages):,} turns, and the limit is {MAX_TURNS:,}")
        turns: list[Turn] = []
        # The parts of the last turn, if it is an answer that a call may yet join.
        last = None
        for number, message in enumerate(messages, start=1):
            try:
                for fields in self._one_speaker_each(normalise_keys(message)):
                    last = self._add(turns, fields, last)
                    if others := {key for key in fields.keys() - self._known if not _holds_images(key, fields[key])}:
                        others -= set(_CONTEXTS if turns[-1].role == "user" else ())
                        unused.update(f"{name}.{key}" for key in others if not is_blank(fields[key]))
            except RowError as error:
                raise RowError(f"in turn {number}, {error}") from error
        return turns

    def _messages(self, name: str, value: Any) -> list[Mapping[str, Any]]:
        if isinstance(value, str) and _SPEAKER.match(value):
            said = _SPEAKER.split(value)[1:]
            keys = self._role_keys[0], self._content_keys[0]
            return [dict(zip(keys, pair, strict=True)) for pair in zip(said[::2], said[1::2], strict=True)]
        messages = parsed(name, value) if is_chat(value) else value
        if not isinstance(messages, (list, tuple)) or not messages or not all(isinstance(x, Mapping) for x in messages):
            raise RowError(
                f"'{name}' should be a list of objects with 'role' and 'content', but is {reprlib.repr(messages)}"
            )
        return list(messages)

    def _one_speaker_each(self, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields a message for each speaker. ms-swift and XTuner put a question and its answer in one."""
        role, content = self._role_keys[0], self._content_keys[0]
        if fields.keys().isdisjoint(self._role_keys):
            asks = [name for name in ("instruction", "human", *PROMPTS) if name in fields]
            if asks and (replies := next((name for name in RESPONSES if name in fields), "")):
                if not is_blank(system := fields.pop("system", None)):
                    yield {role: "system", content: system}
                asked = [as_text(name, value) for name in asks if not is_blank(value := fields.pop(name))]
                contexts = {name: fields.pop(name) for name in _CONTEXTS if name in fields}
                yield {role: "user", content: "\n\n".join(asked), **contexts}
                fields = {role: "assistant", content: fields.pop(replies), **fields}
        yield fields

    def _add(self, turns: list[Turn], fields: Mapping[str, Any], last: Parts | None) -> Parts | None:
        """Adds a message to `turns`. Returns its parts if it is an answer, and gets those of the last one as `last`."""
        spoken_by = self._speaker(fields)
        if "candidates" in fields:
            raise RowError("it has candidates, so the rows are preference pairs. Give the better one as its content")
        role, is_plain = ROLES[spoken_by], len(fields) == 2 and not fields.keys().isdisjoint(self._content_keys)
        is_call = spoken_by.endswith("_call")
        if is_plain and role != "tool" and not is_call and isinstance(x := first_of(fields, self._content_keys), str):
            # The commonest turns have only a role and a text, and need none of the checks below.
            text = as_text(self._content_keys[0], x)
            turns.append(answer(text) if role == "assistant" else Turn(role, text))
            return Parts([(text, True)]) if role == "assistant" else None
        parts, trains = self._parts(spoken_by, fields), is_plain or is_trained(fields)
        if not is_plain:
            _add_details(parts, role, fields, trains)
        if role != "assistant":
            if parts.calls or parts.thoughts:
                raise RowError(f"a {role} turn has {'a call' if parts.calls else 'reasoning'}, as only an answer can")
            if not (is_plain or self._trains_all) and asks_to_train(fields):
                raise RowError(f"a {role} turn is marked to be trained. Pass --train-on all, or remove the mark")
            turn = Turn(role, parts.text, use="answer" if trains else "masked", images=tuple(parts.images))
            turn = replace(turn, untrained=masks) if trains and (masks := untrained_spans(parts.texts)) else turn
        elif is_call and last is not None and not (parts.text or parts.thoughts):
            # ShareGPT gives a call a message of its own, where templates expect it in the assistant's turn.
            last.calls += parts.calls
            turns[-1] = replace(masked_answer(last.texts, last.thoughts, last.calls), name=turns[-1].name)
            return last
        else:
            turn = masked_answer(parts.texts, parts.thoughts, parts.calls)
        if not is_plain:
            name, call_id = optional_text(fields.get("name")), optional_text(fields.get("tool_call_id"))
            turn = replace(turn, name=name, call_id=call_id)
        if role == "assistant" and parts.results:
            raise RowError("an answer has a tool's result, which belongs in the turn after it")
        turns += parts.results
        results = _WRAPPED_RESULT.split(turn.content) if role == "tool" else []
        if results[1:] and not "".join(results[::2]).strip():
            # The template writes these tags itself.
            turns += [replace(turn, content=result.strip()) for result in results[1::2]]
        elif spoken_by == "observation" and not turn.name and turns and len(turns[-1].calls) == 1:
            turns.append(replace(turn, name=turns[-1].calls[0].name))
        elif parts.texts or not parts.results:
            turns.append(turn)
        return parts if role == "assistant" else None

    def _parts(self, spoken_by: str, fields: Mapping[str, Any]) -> Parts:
        role, key, content = ROLES[spoken_by], self._content_keys[0], first_of(fields, self._content_keys)
        if spoken_by.endswith("_call"):
            if not (isinstance(content, str) and content.lstrip().startswith("<think>")):
                return Parts(calls=list(read_calls(spoken_by, content)))
            calls = answer(content).content
            return Parts([(content.removesuffix(calls), True)], calls=list(read_calls(spoken_by, calls or content)))
        if role == "tool" and "parts" not in fields:
            return Parts([(result_text(key, content), True)])
        may_lack = role == "system" or not fields.keys().isdisjoint((*self._content_keys, *CALL_KEYS, *_REASONING))
        if content is None and role != "user" and may_lack:
            return Parts([("", True)])
        return read_parts(key, content, is_question=role == "user")

    def _speaker(self, fields: Mapping[str, Any]) -> str:
        """The message's role as its format spells it: a key of `ROLES`."""
        # Gemini lets a question go without a role.
        if (given := "user" if fields.keys() == {"parts"} else first_of(fields, self._role_keys)) is None:
            raise RowError(
                f"there is no '{self._role_keys[0]}', only {reprlib.repr(list(fields))}. "
                "Name the keys of a turn with --columns role=KEY,content=KEY"
            )
        if isinstance(given, str) and (speaker := given if given in ROLES else normalised(given)) in ROLES:
            return speaker
        raise RowError(
            f"the role is {reprlib.repr(given)}, but should be system, user, assistant or tool."
            f"{did_you_mean(str(given)[:40].lower(), ROLES)}".removesuffix(".")
        )


def _holds_images(key: str, value: Any) -> bool:
    return is_image_name(key) or (key in (*_ATTACHMENTS, "file", "files") and bool(image_files_in(value)))


def _add_details(parts: Parts, role: Role, fields: Mapping[str, Any], trains: bool) -> None:
    """Adds to `parts` what a message has beside its role and content: images, calls, reasoning, contexts and masks."""
    images = {key: names_in(key, x) for key, x in fields.items() if role == "user" and _holds_images(key, x)}
    if key := media_field({key: x for key, x in fields.items() if key not in images}):
        raise RowError(
            f"it has '{key}', "
            + ("which only a user's turn can have" if is_image_name(key) else f"and {NO_AUDIO_OR_VIDEO}")
        )
    parts.texts = split_by_detail(parts.texts, fields)
    parts.calls += [call for name in CALL_KEYS if name in fields for call in read_calls(name, fields[name])]
    if name := next((name for name in _REASONING if not is_blank(fields.get(name))), ""):
        reasoning = read_parts(name, fields[name])
        parts.thoughts = reasoning.texts + reasoning.thoughts
    if role == "user":
        contexts = [passage_text(x, fields[x]) for x in _CONTEXTS if not (x in images or is_blank(fields.get(x)))]
        parts.texts[:0] = [(f"{text}\n\n", True) for text in contexts if text not in parts.text]
    if names := [name for found in images.values() for name in found]:
        if not (tags := parts.text.count(TAG)):
            parts.add_images(names, 0)
        elif tags == len(names) and not parts.images:
            parts.texts, parts.images = [(marked(text), flag) for text, flag in parts.texts], names
        else:
            raise RowError(f"it has {count(tags, 'place')} for an image, and {count(len(names), 'image')}")
    if not trains:
        parts.texts = [(text, False) for text, _ in parts.texts]
        parts.thoughts = [(text, False) for text, _ in parts.thoughts]
        parts.calls = [replace(call, is_trained=False) for call in parts.calls]
