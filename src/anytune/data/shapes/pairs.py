"""Finds the two answers of a preference pair among a row's columns, and marks which turns of each are judged."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.readers.rows import normalised
from anytune.data.shapes.masks import NUMBERS, answer, as_truth, is_mark
from anytune.data.shapes.names import CHATS, CHOSEN, PROMPTS, REJECTED, RESPONSES
from anytune.data.shapes.turns import TurnReader, is_messages
from anytune.data.shapes.values import as_text, is_blank, normalise_keys, parsed

# A column's name, and its value.
Part = tuple[str, Any]

# A message, a list of them or OpenAI's `input`, as JSON or as pandas writes it into a cell.
_IN_A_CELL = re.compile(
    r"""\s*(\[\s*)?\{\s*(?=["'](role|from|content|value|messages)["'])"""
    r"""(?=.*?["'](role|from)["']:\s*["'](system|user|human|assistant|gpt|function_call)["'])""",
    re.DOTALL,
)
_HH_CHAT = re.compile(r"\s*Human:.*\n\nAssistant: ?", re.DOTALL)
_SIDE = re.compile(f"{CHOSEN.pattern}|{REJECTED.pattern}")


@dataclass(frozen=True)
class Pair:
    """A row's two answers, and the rest of its columns."""

    # None if the row's own answer is the chosen one, as beside ms-swift's `rejected_response`.
    chosen: Part | None
    rejected: Part
    rest: dict[str, Any]


def answer_columns(rows: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """The columns that are named like a pair's answers, and that some of these rows show to be no flags."""
    cells = ((normalised(str(name)), value) for row in rows for name, value in row.items())
    return frozenset(name for name, x in cells if _SIDE.fullmatch(name) and not _may_be_flag(name, x))


def find_pair(
    fields: Mapping[str, Any],
    given: Mapping[str, Part] = {},
    used: Set[str] = frozenset(),
    answers: Set[str] = frozenset(),
    is_expected: bool = False,
) -> Pair | None:
    """The row's pair, if it has one.

    `given` are the parts that `columns` names, and `used` their columns. `answers` are the file's `answer_columns`.
    """

    def is_flag(part: Part) -> bool:
        return part[0] not in answers and part not in given.values() and _may_be_flag(*part)

    def side(use: str, pattern: re.Pattern[str]) -> Part | None:
        found = [(name, x) for name, x in fields.items() if name not in used and pattern.fullmatch(name)]
        return given.get(use) or min(found, key=is_flag, default=None)

    if "text" in given or (rejected := side("rejected", REJECTED)) is None:
        return None
    chosen = None if "response" in given else side("chosen", CHOSEN)
    has_answer = chosen is None or any(not is_blank(fields.get(name)) for name in (*RESPONSES, *CHATS))
    # Beside an answer of the row's own, a column that may be a flag is taken for one.
    if has_answer and is_flag(rejected) and (is_mark(*rejected) or not is_expected):
        return None
    if has_answer and chosen and is_flag(chosen) and not is_blank(chosen[1]):
        chosen = None
    own = {name for name, _ in filter(None, (chosen, rejected))} - used
    rest = {name: x for name, x in fields.items() if name not in own}
    if isinstance(request := _unpacked("input", rest.get("input")), Mapping) and "messages" in request:
        rest = {name: x for name, x in rest.items() if name != "input"} | normalise_keys(request)
    # Some copies of HH-RLHF cut each chat after its last "Assistant:".
    prompt = given["prompt"][1] if "prompt" in given else rest.get("prompt")
    start = prompt if isinstance(prompt, str) and _HH_CHAT.fullmatch(prompt) else ""

    def whole(name: str, value: Any) -> Part:
        goes_on = start and isinstance(value, str) and not _HH_CHAT.match(value)
        return name, start + value if goes_on else _unpacked(name, value)

    return Pair(chosen and whole(*chosen), whole(*rejected), rest)


def _may_be_flag(name: str, value: Any) -> bool:
    """Whether a cell that is named like an answer is blank, or may only flag or count something."""
    text = str(value)[:40].strip().lower() if isinstance(value, (str, int, float)) else ""
    if "_" not in name:
        return is_blank(value) or as_truth(text) is not None or re.fullmatch(r"-?[\d.]+", text) is not None
    return is_blank(value) or (text in ("true", "false", *NUMBERS) and not name.startswith(("chosen", "rejected")))


def _unpacked(name: str, value: Any) -> Any:
    """The messages that a spreadsheet's cell spells out. Any other value stays as it is."""
    if isinstance(value, str) and _IN_A_CELL.match(value):
        with suppress(RowError):
            return parsed(name, value)
    return value


def turns_of(reader: TurnReader, name: str, value: Any, unused: set[str]) -> list[Turn]:
    """The turns of one of a pair's columns: an answer, or a whole chat if the first is not the assistant's."""
    if is_blank(value):
        return [answer("")]
    if isinstance(value, Mapping):
        return reader.read(name, value.get("messages", [value]), unused)
    if isinstance(value, (list, tuple)) or (isinstance(value, str) and _HH_CHAT.match(value)):
        return reader.read(name, value, unused)
    return [answer(as_text(name, value))]


def check_copies(reader: TurnReader, pair: Pair, given: Mapping[str, Part], chat: Conversation) -> None:
    """Refuses a row whose whole chats lack a turn that another column gives as their prompt."""
    said = {turn.content for turn in chat.turns}
    columns = [(name, pair.rest.get(name)) for name in (*PROMPTS, *CHATS)] + list(given.values())
    for name, value in columns:
        turns = reader.read(name, value, set()) if is_messages(value) else []
        if any(turn.role != "assistant" and turn.content not in said for turn in turns):
            raise RowError(f"'{name}' has another prompt than the pair's own chats have. Keep one")


def judged_turns(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """The two chats, with their common start as context. Refuses them if they answer different prompts."""
    first, second = _up_to_last_answer(chosen), _up_to_last_answer(rejected)
    most = min(len(first), len(second)) - 1
    fork = next((i for i in range(most) if _plain(first[i]) != _plain(second[i])), most)
    asked = [[_plain(turn) for turn in turns[fork:] if turn.role in ("system", "user")] for turns in (first, second)]
    if asked[0] != asked[1] or {first[fork].role, second[fork].role} != {"assistant"}:
        raise RowError(
            f"the chosen and the rejected chat have different prompts, from turn {fork + 1} on. A pair's answers must "
            "answer the same prompt"
        )
    return _judged_from(chosen, first, fork), _judged_from(rejected, second, fork)


def last_answer_alone(chat: Conversation) -> Conversation:
    """The chat, with all up to its last question as context. A label judges only what follows that."""
    turns = _up_to_last_answer(chat)
    return _judged_from(chat, turns, max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0))


def _up_to_last_answer(chat: Conversation) -> Sequence[Turn]:
    if not (answers := [index for index, turn in enumerate(chat.turns) if turn.role == "assistant"]):
        raise RowError("a chat has no answer to judge")
    return chat.turns[: answers[-1] + 1]


def _plain(turn: Turn) -> Turn:
    return replace(turn, use="answer")


def _judged_from(chat: Conversation, turns: Sequence[Turn], start: int) -> Conversation:
    return replace(chat, turns=(*(replace(turn, use="context") for turn in turns[:start]), *turns[start:]))
