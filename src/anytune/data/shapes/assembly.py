"""Builds a row's conversation from the columns that carry its task: prompt, context, choices, reasoning, answer."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.conversations import Call, Content, Conversation, RowError, ShapeError, Turn
from anytune.data.readers.rows import quoted
from anytune.data.shapes.choices import ANY_NUMBERING, Choices, Numbering, read_choices, take_choices
from anytune.data.shapes.masks import answer, is_mark
from anytune.data.shapes.names import CHATS, CONTEXTS, REASONINGS, RESPONSES, ROLE_KEYS
from anytune.data.shapes.parts import read_calls, read_tools, system_text, with_schema
from anytune.data.shapes.turns import CALL_KEYS, TurnReader, is_messages
from anytune.data.shapes.values import as_text, is_blank, is_copied, parsed, passage_text

# Beside a whole chat, the other names of a context are as often notes on how the chat was made.
_CONTEXTS_OF_A_CHAT = CONTEXTS[: CONTEXTS.index("article") + 1]
_KEYS_OF_SQUAD = {"text", "answer_start", "answer_end", "answer_id", "id"}

# The columns that may be part of a prompt, in the order in which they are written.
PASSAGES = ("instruction", *CONTEXTS, *CHATS, "text", "prompt", "problem", "question", "query", "input")
# These always belong in the prompt. The other `PASSAGES` may hold ids, or the whole row once more.
_CERTAIN = ("instruction", "context", "passage", "question", "input")


@dataclass(frozen=True)
class Conventions:
    """What a sample of a file shows about its columns, and one row alone cannot."""

    # The columns that are named like a context or like reasoning, and whose values bear that out.
    passages: frozenset[str] = frozenset()
    # The columns whose 0 is a class or a score, and does not mark the row as bad.
    classes: frozenset[str] = frozenset()
    # How answers number the choices. None while the sample is first read, to find that out.
    numbering: Numbering | None = ANY_NUMBERING
    # The columns that hold a pair's answers, so that even a cell of "no" or "5" there is one.
    answers: frozenset[str] = frozenset()
    # The columns that hold images, so that even a name with an unknown ending there is one.
    images: frozenset[str] = frozenset()
    # Whether images are all that some rows ask with, so that a row whose image is blank has no prompt.
    asks_by_image: bool = False


@dataclass(slots=True)
class Meaning:
    """What one row was interpreted as, and which of its columns were left over."""

    item: Content
    shape: str
    row: Mapping[str, Any]
    # The parts that the recipe's `columns` names. No other column is added to those.
    named: frozenset[str] = frozenset()
    # The columns that hold something and are not used, by the file's own names.
    others: dict[str, Any] = field(default_factory=dict)
    # The keys of messages that are not used.
    unused_keys: set[str] = field(default_factory=set)
    # Why the row must not be trained, or "" if it may.
    dropped: str = ""
    # Whether the row has a list of messages.
    is_chat: bool = False
    # Whether the messages include the answer, so that no other column gave it.
    is_whole_chat: bool = False
    # The question as the row gives it, without context or Alpaca's wording.
    question: str = ""
    # The unused columns that may say whether the row trains.
    marks: dict[str, Any] = field(default_factory=dict)
    # The row's choices, and its answer as given.
    choice: tuple[Choices, str] | None = None
    # Whether the row offers itself as a preference pair, and if it was read as one, its rejected side.
    is_pair: bool = False
    rejected: Content | None = None
    # Whether the row's label calls its answer good, if it has one.
    label: bool | None = None

    @property
    def prompt(self) -> str:
        """The text of all turns but the last."""
        return "\n".join(turn.content for turn in self.item.turns[:-1]) if isinstance(self.item, Conversation) else ""

    @property
    def answer(self) -> str:
        return self.item.turns[-1].content if isinstance(self.item, Conversation) else ""


class ReadTurns(tuple[Turn, ...]):
    """The value of a part whose column has already been read as turns."""


@dataclass
class Assembly:
    """The state of one row while its conversation is built."""

    reader: TurnReader
    # Each part's column, and its value.
    parts: dict[str, tuple[str, Any]]
    # The other columns that hold something. Each is removed once it turns out to carry the task.
    unread: dict[str, Any]
    blank: frozenset[str]
    conventions: Conventions
    # The result, whose fields are filled in on the way.
    meaning: Meaning

    def conversation(self, system: str | None, alpaca: Callable[[str, str], str]) -> Conversation:
        """`system` is for a row without a system prompt. `alpaca` joins an Alpaca row's instruction and input."""
        turns = self._turns_from_messages() if "messages" in self.parts else self._turns_from_columns(alpaca)
        name, value = self.parts.get("system", ("", None))
        own = "" if is_blank(value) else system_text(name, value)
        if all(turn.role != "system" for turn in turns):
            if (system := own or system) is not None:
                turns.insert(0, Turn("system", system))
        elif not any(turn.role == "system" and own.strip() in turn.content for turn in turns):
            raise ShapeError(
                f"'{name}' has another system prompt than the row's messages have. Remove one, or leave the column "
                "out with ignore in --columns"
            )
        tools = read_tools(*self.parts["tools"]) if "tools" in self.parts else ()
        if self.parts.get("response", ("",))[0] == "answers":
            tools = tuple(map(with_schema, tools))
        # Hermes' data has the column, and has also written it into the system prompt.
        described = turns[0].content.partition("<tools>")[2] if turns[0].role == "system" else ""
        if tools and all(tool["function"]["name"] in described for tool in tools):
            tools = ()
        return Conversation(tuple(turns), tools)

    def _read(self, name: str, messages: Any) -> list[Turn]:
        if isinstance(messages, ReadTurns):
            return list(messages)
        return self.reader.read(name, messages, self.meaning.unused_keys)

    def _is_named(self, *parts: str) -> bool:
        """Whether the recipe's `columns` names any of these parts."""
        return not self.meaning.named.isdisjoint(parts)

    def _turns_from_messages(self) -> list[Turn]:
        turns = self._read(*self.parts["messages"])
        is_open = turns[-1].role != "assistant"
        if is_open and "response" not in self.parts and (name := self._answer_beside(turns)):
            self.parts["response"] = name, self.unread.pop(name, None)
        self.meaning.is_chat = True
        self.meaning.is_whole_chat = is_whole = "response" not in self.parts
        if not (is_whole or is_open):
            raise RowError(f"the chat ends with an answer, so '{self.parts['response'][0]}' cannot be its next one")
        if not (is_whole and self._is_named("messages")):
            self._find_reasoning(REASONINGS[: 3 if is_whole else None])
        if not is_whole:
            return self._exchange(turns)
        turns = self._with_choices(self._with_passages(turns, _CONTEXTS_OF_A_CHAT))
        return turns if is_open or "reasoning" not in self.parts else [*turns[:-1], self._with_reasoning(turns[-1])]

    def _find_reasoning(self, names: tuple[str, ...]) -> None:
        """Makes the first of these columns that holds passages the row's reasoning, unless it has one."""
        found = [name for name in names if name in self.unread and name in self.conventions.passages]
        if found and "reasoning" not in self.parts:
            self.parts["reasoning"] = found[0], self.unread.pop(found[0])

    def _answer_beside(self, turns: list[Turn]) -> str:
        """The column that answers a chat's last question, or "" if there is none."""
        has_answers = any(turn.role == "assistant" for turn in turns)
        label = () if has_answers and is_mark("label", self.unread.get("label")) else ("label",)
        names = (*RESPONSES, "target", "ground_truth", *label)
        return next((x for x in names if x in self.unread), next((x for x in RESPONSES if x in self.blank), ""))

    def _turns_from_columns(self, alpaca: Callable[[str, str], str]) -> list[Turn]:
        """The turns of a row that has a prompt or an instruction, and a response."""
        if "history" not in self.parts and is_messages(self.unread.get("context")):
            self.parts["history"] = "context", self.unread.pop("context")
        history = self._history(*self.parts["history"]) if "history" in self.parts else []
        if not self._is_named("response") or not self._is_named("prompt", "instruction"):
            self._find_reasoning(REASONINGS)
        is_alpaca = "instruction" in self.parts
        name, value = self.parts["instruction" if is_alpaca else "prompt"]
        if not is_alpaca and is_messages(value):
            return history + self._exchange(self._read(name, value))
        self.meaning.question = _text("prompt", name, value)
        pieces = [self.meaning.question]
        if self.unread and not self._is_named("prompt", "instruction"):
            pieces = _prompt_pieces(name, self.meaning.question, self.unread, self.conventions.passages)
        column, given = self.parts.get("input", ("", None))
        if not is_blank(given):
            pieces.insert(1 if column == "context" else len(pieces), passage_text(column, given))
            self.meaning.question = self.meaning.question or passage_text(column, given)
        # An Alpaca row's instruction stays first.
        start = 1 if is_alpaca else 0
        pieces[start:start] = self._named_context()
        pieces += self._choice_lines("\n".join(pieces))
        text = alpaca(pieces[0], "\n\n".join(pieces[1:])) if is_alpaca else "\n\n".join(filter(None, pieces))
        return [*history, Turn("user", text, use="context"), *self._response([])]

    def _exchange(self, chat: list[Turn]) -> list[Turn]:
        """The turns of a chat that serves as the prompt, and then the answer from the column beside it."""
        return [*_as_context(self._with_choices(self._with_passages(chat, CONTEXTS))), *self._response(chat)]

    def _with_choices(self, turns: list[Turn]) -> list[Turn]:
        """Appends the row's choices to the last question."""
        last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        if lines := self._choice_lines(turns[last].content):
            turns[last] = replace(turns[last], content="\n\n".join([turns[last].content, *lines]))
        return turns

    def _named_context(self) -> list[str]:
        name, value = self.parts.get("context", ("", None))
        return [] if is_blank(value) else [passage_text(name, value)]

    def _with_passages(self, turns: list[Turn], names: tuple[str, ...]) -> list[Turn]:
        """Puts the row's context passages before the first question."""
        passages = self._named_context()
        if not self._is_named("prompt", "messages") and not self.unread.keys().isdisjoint(names):
            said = "\n".join(turn.content for turn in turns)
            passages += _take_passages(self.unread, names, said, self.conventions.passages).values()
        turns, first = list(turns), next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        self.meaning.question = "" if first is None else turns[first].content
        if passages and first is not None:
            opening, turn = "".join(f"{passage}\n\n" for passage in passages), turns[first]
            untrained = tuple((start + len(opening), end + len(opening)) for start, end in turn.untrained)
            turns[first] = replace(turn, content=opening + turn.content, untrained=untrained)
        return turns

    @property
    def _given_answer(self) -> str:
        """The value that names a choice. Beside a worked solution, that is the final answer."""
        return str(self.unread.get("answer", self.parts.get("response", ("", ""))[1])).strip()

    def _choice_lines(self, prompt: str) -> list[str]:
        """Records the row's choices, and returns their text to append, unless the prompt lists them already."""
        if "choices" in self.parts:
            choices = read_choices(*self.parts["choices"])
        else:
            is_named = self._is_named("prompt", "instruction", "messages")
            choices = None if is_named or not self.unread else take_choices(self.unread, self._given_answer)
        if choices is None:
            return []
        self.meaning.choice = choices, ""
        return [] if choices.are_in(prompt) else ["\n".join(choices.lines)]

    def _response(self, prompt: list[Turn]) -> list[Turn]:
        """The turns of the response column, which follow `prompt`."""
        name, value = self.parts["response"]
        is_message = isinstance(value, Mapping) and not value.keys().isdisjoint(ROLE_KEYS)
        calls = [call for key in CALL_KEYS if key in self.unread for call in read_calls(key, self.unread.pop(key))]
        if name == "answers" and not is_messages(value):
            value, calls = self._first_answer(value)
        elif is_message or is_messages(value) or isinstance(value, ReadTurns):
            turns = self._read(name, [value] if is_message else value)
            # A preference pair's answer is often the whole chat once more.
            turns = turns[len(prompt) :] if turns[: len(prompt)] == prompt and turns[len(prompt) :] else turns
            return [*turns[:-1], self._with_reasoning(turns[-1])]
        text = "" if is_blank(value) and not isinstance(value, str) else _text("response", name, value)
        finals = [x for x in ("answer", "final_answer") if isinstance(self.unread.get(x), (str, int, float))]
        if finals and "solution" in name and not self._is_named("response"):
            final = self._named_choice(finals[0], as_text(finals[0], self.unread.pop(finals[0])))
            text = _ending_in(text if isinstance(value, str) else "", final)
        else:
            text = self._named_choice(name, text)
        return [self._with_reasoning(replace(answer(text), calls=tuple(calls)) if calls else answer(text))]

    def _first_answer(self, value: Any) -> tuple[Any, list[Call]]:
        """Reads an `answers` column. xLAM's holds calls. SQuAD's holds several right answers, so the first trains."""
        if isinstance(value, str) and re.match(r"\s*(\[\s*[\]{\"']|\{\s*[\"'])", value):
            value = parsed("answers", value)
        if "tools" in self.parts and isinstance(value, list) and all(isinstance(x, Mapping) for x in value):
            return "", list(read_calls("answers", value))
        entries = value if isinstance(value, list) else [value]
        if more := {str(key) for x in entries if isinstance(x, Mapping) for key in x} - _KEYS_OF_SQUAD:
            raise ShapeError(
                f"'answers' has {quoted(sorted(more))}, so they may not all be right. Keep only the answer to train"
            )
        while (isinstance(value, Mapping) and "text" in value) or (isinstance(value, (list, tuple)) and value):
            value = value["text"] if isinstance(value, Mapping) else value[0]
        return value, []

    def _named_choice(self, column: str, text: str) -> str:
        """Records the answer of a multiple-choice row, and returns the text to train for it."""
        if self.meaning.choice is None:
            return text
        self.meaning.choice = self.meaning.choice[0], text.strip()
        numbering = self.conventions.numbering
        return text if numbering is None else self.meaning.choice[0].named(column, text, numbering)

    def _with_reasoning(self, turn: Turn) -> Turn:
        name, value = self.parts.get("reasoning", ("", None))
        if is_blank(value) or turn.role != "assistant":
            return turn
        reasoning = answer("", passage_text(name, value)).reasoning
        if is_copied(reasoning, turn.reasoning) or is_copied(reasoning, turn.content):
            return turn
        if turn.reasoning:
            raise RowError(f"the answer has reasoning of its own, and other reasoning in '{name}'. Keep one")
        return replace(turn, reasoning=reasoning, think_tags=None)

    def _history(self, name: str, value: Any) -> list[Turn]:
        pairs = [] if is_blank(value) else parsed(name, value)
        if is_messages(pairs):
            return _as_context(self._read(name, pairs))
        if not isinstance(pairs, (list, tuple)) or not all(isinstance(x, (list, tuple)) and len(x) == 2 for x in pairs):
            raise RowError(
                f"'{name}' should be a list of messages or of [prompt, response] pairs, but is {reprlib.repr(value)}. "
                f'If the prompt should start with it, pass --columns "context={name}"'
            )
        return [x for ask, reply in pairs for x in (Turn("user", as_text(name, ask)), answer(as_text(name, reply)))]


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [turn if turn.use == "masked" else replace(turn, use="context") for turn in turns]


def _text(part: str, name: str, value: Any) -> str:
    if isinstance(value, (Mapping, list, tuple)):
        first = "KEY" if isinstance(value, Mapping) else 0
        raise RowError(
            f"'{name}' should be text, but is {reprlib.repr(value)}. Name the part of it that is meant, as in "
            f"{part}={name}.{first}, or if all of it is, pass --columns '{part}={{{name}}}' to write it as JSON"
        )
    return as_text(name, value)


def _ending_in(solution: str, final: str) -> str:
    """A worked solution, followed by the final answer unless the solution states it."""
    if is_copied(solution, final) or not solution.strip():
        return final
    # LaTeX may be spaced in any way.
    stated = r"(?<!\w)" + r"\s*".join(map(re.escape, "".join(final.split())[:200])) + r"(?!\w)"
    return solution if is_copied(final, solution) or re.search(stated, solution) else f"{solution}\n\n{final}"


def _take_passages(unread: dict[str, Any], names: tuple[str, ...], said: str, known: frozenset[str]) -> dict[str, str]:
    """Takes out of `unread` the texts of these columns that `said` lacks.

    `known` are the columns that hold passages, as the file's sample has shown.
    """
    found: dict[str, str] = {}
    for name in (name for name in names if name in unread and (name in _CERTAIN or name in known)):
        text = passage_text(name, unread[name])
        if not any(is_copied(text, other) for other in (said, *found.values())):
            found[name] = text
            del unread[name]
    return found


def _prompt_pieces(column: str, text: str, unread: dict[str, Any], known: frozenset[str]) -> list[str]:
    """The prompt `text` of `column` in order among the other prompt columns, which are taken out of `unread`."""
    # Beside a question, a query is as often its SQL.
    names = tuple(name for name in PASSAGES if name != "query" or column == "instruction")
    pieces = _take_passages(unread, names, text, known)
    pieces[column if column in PASSAGES else "question"] = text
    return [pieces[name] for name in PASSAGES if name in pieces]
