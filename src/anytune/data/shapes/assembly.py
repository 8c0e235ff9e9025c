"""Puts a conversation together from all the columns of one row that carry its task."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.conversations import Call, Content, Conversation, RowError, ShapeError, Turn
from anytune.data.readers.rows import listed
from anytune.data.shapes.choices import ANY_NUMBERING, Choices, Numbering, read_choices, take_choices
from anytune.data.shapes.masks import answer, is_mark
from anytune.data.shapes.names import CHATS, CONTEXTS, REASONINGS, RESPONSES, ROLE_KEYS
from anytune.data.shapes.parts import read_calls, read_tools, system_text, with_schema
from anytune.data.shapes.turns import CALL_KEYS, TurnReader, is_messages
from anytune.data.shapes.values import as_text, is_blank, is_copied, parsed, passage_text

# Beside a whole chat, the other names of a context are as often notes on how the chat was made.
_CONTEXTS_OF_A_CHAT = CONTEXTS[: CONTEXTS.index("article") + 1]
_KEYS_OF_SQUAD = {"text", "answer_start", "answer_end", "answer_id", "id"}

# In the order in which they are written.
PASSAGES = ("instruction", *CONTEXTS, *CHATS, "text", "prompt", "problem", "question", "query", "input")
# Any other of them may hold ids, or the whole row once more.
_CERTAIN = ("instruction", "context", "passage", "question", "input")


@dataclass(frozen=True)
class Conventions:
    """What a sample of a file shows, and one row alone cannot."""

    # The columns that are named like a context or like reasoning, and hold such a thing.
    passages: frozenset[str] = frozenset()
    # The columns whose 0 is a class or a score, and no verdict on the row.
    classes: frozenset[str] = frozenset()
    # How answers number the choices; None while that is being found out.
    numbering: Numbering | None = ANY_NUMBERING


@dataclass(slots=True)
class Meaning:
    item: Content
    shape: str
    row: Mapping[str, Any] = field(default_factory=dict)
    # The parts that the recipe names.
    named: frozenset[str] = frozenset()
    # The columns that hold something and are not used, by the file's own names.
    others: dict[str, Any] = field(default_factory=dict)
    # The same for keys of turns.
    unused_keys: set[str] = field(default_factory=set)
    # Why the row must not train; "" if it may.
    dropped: str = ""
    is_chat: bool = False
    # Whether the chat has its own answer, so that no column gave one.
    is_whole_chat: bool = False
    # As the row gives it, without context or wording.
    question: str = ""
    marks: dict[str, Any] = field(default_factory=dict)
    # The row's choices, and its answer as given.
    choice: tuple[Choices, str] | None = None

    @property
    def prompt(self) -> str:
        """The text of all turns but the last."""
        return "\n".join(turn.content for turn in self.item.turns[:-1]) if isinstance(self.item, Conversation) else ""

    @property
    def answer(self) -> str:
        return self.item.turns[-1].content if isinstance(self.item, Conversation) else ""


@dataclass
class Assembly:
    reader: TurnReader
    # Each part's column, and its value.
    parts: dict[str, tuple[str, Any]]
    # The parts that the recipe names. Nothing is added to those.
    named: frozenset[str]
    # The other columns that hold something. Those that turn out to carry the task leave it.
    free: dict[str, Any]
    blank: frozenset[str]
    conventions: Conventions
    # Keys of turns that are not used.
    unused: set[str] = field(default_factory=set)
    # The row's choices and its answer as given.
    choice: tuple[Choices, str] | None = None
    is_whole_chat: bool = False
    # As the row gives it, without context or wording.
    question: str = ""

    def conversation(self, system: str | None, alpaca: Callable[[str, str], str]) -> Conversation:
        """`system` is for a row without one. `alpaca` joins an Alpaca row's instruction and input."""
        turns = self._of_chat() if "messages" in self.parts else self._of_columns(alpaca)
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
        listed = turns[0].content.partition("<tools>")[2] if turns[0].role == "system" else ""
        if tools and all(tool["function"]["name"] in listed for tool in tools):
            tools = ()
        return Conversation(tuple(turns), tools)

    def _of_chat(self) -> list[Turn]:
        turns = self.reader.read(*self.parts["messages"], self.unused)
        is_open = turns[-1].role != "assistant"
        if is_open and "response" not in self.parts and (name := self._answer_beside(turns)):
            self.parts["response"] = name, self.free.pop(name, None)
        self.is_whole_chat = "response" not in self.parts
        if not (self.is_whole_chat or is_open):
            raise RowError(f"the chat ends with an answer, so '{self.parts['response'][0]}' cannot be its next one")
        if not ("messages" in self.named and self.is_whole_chat):
            self._find_reasoning(REASONINGS[: 3 if self.is_whole_chat else None])
        if not self.is_whole_chat:
            return self._exchange(turns)
        turns = self._with_choices(self._with_passages(turns, _CONTEXTS_OF_A_CHAT))
        return turns if is_open or "reasoning" not in self.parts else [*turns[:-1], self._with_reasoning(turns[-1])]

    def _find_reasoning(self, names: tuple[str, ...]) -> None:
        found = [name for name in names if name in self.free and name in self.conventions.passages]
        if found and "reasoning" not in self.parts:
            self.parts["reasoning"] = found[0], self.free.pop(found[0])

    def _answer_beside(self, turns: list[Turn]) -> str:
        """The column that answers a chat's last question; "" if there is none."""
        has_answers = any(turn.role == "assistant" for turn in turns)
        label = ("label",) * (not (has_answers and is_mark("label", self.free.get("label"))))
        names = (*RESPONSES, "target", "ground_truth", *label)
        return next((x for x in names if x in self.free), next((x for x in RESPONSES if x in self.blank), ""))

    def _of_columns(self, alpaca: Callable[[str, str], str]) -> list[Turn]:
        if "history" not in self.parts and is_messages(self.free.get("context")):
            self.parts["history"] = "context", self.free.pop("context")
        history = self._history(*self.parts["history"]) if "history" in self.parts else []
        if "response" not in self.named or self.named.isdisjoint(("prompt", "instruction")):
            self._find_reasoning(REASONINGS)
        is_alpaca = "instruction" in self.parts
        name, value = self.parts["instruction" if is_alpaca else "prompt"]
        if not is_alpaca and is_messages(value):
            return history + self._exchange(self.reader.read(name, value, self.unused))
        self.question = _text("prompt", name, value)
        pieces = [self.question]
        if self.free and self.named.isdisjoint(("prompt", "instruction")):
            pieces = prompt_pieces(name, self.question, self.free, self.conventions.passages)
        column, given = self.parts.get("input", ("", None))
        if not is_blank(given):
            pieces.insert(1 if column == "context" else len(pieces), passage_text(column, given))
            self.question = self.question or passage_text(column, given)
        pieces[is_alpaca:is_alpaca] = self._named_context()
        pieces += self._choice_lines("\n".join(pieces))
        text = alpaca(pieces[0], "\n\n".join(pieces[1:])) if is_alpaca else "\n\n".join(filter(None, pieces))
        return [*history, Turn("user", text, use="context"), *self._response([])]

    def _exchange(self, chat: list[Turn]) -> list[Turn]:
        """A chat as the prompt, and the answer that stands beside it."""
        return [*_as_context(self._with_choices(self._with_passages(chat, CONTEXTS))), *self._response(chat)]

    def _with_choices(self, turns: list[Turn]) -> list[Turn]:
        """They end the last question."""
        last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        if lines := self._choice_lines(turns[last].content):
            turns[last] = replace(turns[last], content="\n\n".join([turns[last].content, *lines]))
        return turns

    def _named_context(self) -> list[str]:
        name, value = self.parts.get("context", ("", None))
        return [] if is_blank(value) else [passage_text(name, value)]

    def _with_passages(self, turns: list[Turn], names: tuple[str, ...]) -> list[Turn]:
        """They open the first question."""
        passages = self._named_context()
        if self.named.isdisjoint(("prompt", "messages")) and not self.free.keys().isdisjoint(names):
            said = "\n".join(turn.content for turn in turns)
            passages += take_passages(self.free, names, said, self.conventions.passages).values()
        turns, first = list(turns), next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        self.question = "" if first is None else turns[first].content
        if passages and first is not None:
            opening, turn = "".join(f"{passage}\n\n" for passage in passages), turns[first]
            untrained = tuple((start + len(opening), end + len(opening)) for start, end in turn.untrained)
            turns[first] = replace(turn, content=opening + turn.content, untrained=untrained)
        return turns

    @property
    def _given_answer(self) -> str:
        """Beside a worked solution, it is the final answer that names a choice."""
        return str(self.free.get("answer", self.parts.get("response", ("", ""))[1])).strip()

    def _choice_lines(self, prompt: str) -> list[str]:
        if "choices" in self.parts:
            choices = read_choices(*self.parts["choices"])
        else:
            is_named = not self.named.isdisjoint(("prompt", "instruction", "messages"))
            choices = None if is_named or not self.free else take_choices(self.free, self._given_answer)
        if choices is None:
            return []
        self.choice = choices, ""
        return [] if choices.are_in(prompt) else ["\n".join(choices.lines)]

    def _response(self, prompt: list[Turn]) -> list[Turn]:
        name, value = self.parts["response"]
        is_message = isinstance(value, Mapping) and not value.keys().isdisjoint(ROLE_KEYS)
        calls = [call for key in CALL_KEYS if key in self.free for call in read_calls(key, self.free.pop(key))]
        if name == "answers" and not is_messages(value):
            value, calls = self._first_answer(value)
        elif is_message or is_messages(value):
            turns = self.reader.read(name, [value] if is_message else value, self.unused)
            # A preference pair's answer is often the whole chat once more.
            turns = turns[len(prompt) :] if turns[: len(prompt)] == prompt and turns[len(prompt) :] else turns
            return [*turns[:-1], self._with_reasoning(turns[-1])]
        text = "" if is_blank(value) and not isinstance(value, str) else _text("response", name, value)
        finals = [x for x in ("answer", "final_answer") if isinstance(self.free.get(x), (str, int, float))]
        if finals and "solution" in name and "response" not in self.named:
            final = self._named_choice(finals[0], as_text(finals[0], self.free.pop(finals[0])))
            text = _ending_in(text if isinstance(value, str) else "", final)
        else:
            text = self._named_choice(name, text)
        return [self._with_reasoning(replace(answer(text), calls=tuple(calls)) if calls else answer(text))]

    def _first_answer(self, value: Any) -> tuple[Any, list[Call]]:
        """xLAM's `answers` are calls. SQuAD's are each right, so the first trains."""
        if isinstance(value, str) and re.match(r"\s*(\[\s*[\]{\"']|\{\s*[\"'])", value):
            value = parsed("answers", value)
        if "tools" in self.parts and isinstance(value, list) and all(isinstance(x, Mapping) for x in value):
            return "", list(read_calls("answers", value))
        entries = value if isinstance(value, list) else [value]
        if more := {str(key) for x in entries if isinstance(x, Mapping) for key in x} - _KEYS_OF_SQUAD:
            raise ShapeError(
                f"'answers' has {listed(sorted(more))}, so they may not all be right. Keep only the answer to train"
            )
        while (isinstance(value, Mapping) and "text" in value) or (isinstance(value, (list, tuple)) and value):
            value = value["text"] if isinstance(value, Mapping) else value[0]
        return value, []

    def _named_choice(self, column: str, text: str) -> str:
        if self.choice is None:
            return text
        self.choice = self.choice[0], text.strip()
        numbering = self.conventions.numbering
        return text if numbering is None else self.choice[0].named(column, text, numbering)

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
            return _as_context(self.reader.read(name, pairs, self.unused))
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
    """A worked solution, and after it the final answer unless it states that."""
    if is_copied(solution, final) or not solution.strip():
        return final
    # LaTeX may be spaced in any way.
    stated = r"(?<!\w)" + r"\s*".join(map(re.escape, "".join(final.split())[:200])) + r"(?!\w)"
    return solution if is_copied(final, solution) or re.search(stated, solution) else f"{solution}\n\n{final}"


def take_passages(free: dict[str, Any], names: tuple[str, ...], said: str, known: frozenset[str]) -> dict[str, str]:
    """The texts in these columns that `said` does not have yet. The columns that are read leave `free`.

    `known` are the columns that the file's sample has shown to hold passages.
    """
    found: dict[str, str] = {}
    for name in (name for name in names if name in free and (name in _CERTAIN or name in known)):
        text = passage_text(name, free[name])
        if not any(is_copied(text, other) for other in (said, *found.values())):
            found[name] = text
            del free[name]
    return found


def prompt_pieces(column: str, text: str, free: dict[str, Any], known: frozenset[str]) -> list[str]:
    """`text`, which `column` holds, among the other columns that belong in the prompt. Those leave `free`."""
    # Beside a question, a query is as often its SQL.
    names = tuple(name for name in PASSAGES if name != "query" or column == "instruction")
    pieces = take_passages(free, names, text, known)
    pieces[column if column in PASSAGES else "question"] = text
    return [pieces[name] for name in PASSAGES if name in pieces]
