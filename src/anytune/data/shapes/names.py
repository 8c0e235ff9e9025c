"""What a column's name and value say about it: whether it is metadata, a label, or text that may carry the task."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from anytune.data.conversations import ShapeError
from anytune.data.readers.rows import listed, plain_name
from anytune.data.shapes import choices

# What the model reads before the question.
CONTEXTS = (
    *("context", "contexts", "ctxs", "passage", "passages", "paragraph", "paragraphs", "document", "documents", "docs"),
    *("article", "story", "background", "evidence", "schema", "table", "retrieved_context", "retrieved_contexts"),
)
CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
ROLE_KEYS = ("role", "from", "speaker")
PROMPTS = ("prompt", "question", "query", "problem", "input", "message", "user", "text_input", "input_text")
RESPONSES = (
    *("completion", "response", "worked_solution", "solution", "answer", "output", "assistant", "answers"),
    "output_text",
)
# The first three are also read beside a whole chat, where the others are as often a grader's.
REASONINGS = (
    *("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
    *("rationale", "explanation", "exp", "steps", "solution_steps", "reasoning_steps", "reasoning_trace"),
)

_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
# A part with no columns here is found by its value, or only where the recipe names it.
_CHAT_PARTS = {
    "system": _SYSTEMS,
    "tools": ("tools", "functions", "toolconfig", "tool_config"),
    **dict.fromkeys(("context", "choices", "reasoning", "response"), ()),
}
_ANSWER_PARTS = _CHAT_PARTS | {"history": ("history", "chat_history")}
_CHAT_NAMES = {"conversations": "ShareGPT", "contents": "Gemini"}

# A cell of a file without a header may well hold one of the others.
KNOWN_COLUMNS = frozenset(
    {"input_ids", "chosen", "rejected", "context", "text", "instruction", "tools", "functions", "history", "system"}
    | {*CHATS, *PROMPTS, *RESPONSES, *REASONINGS[:3], "system_prompt"}
)

_MOST_NAMED = 20
_OF_AN_ANSWER = "(responses?|answer|output|completion|messages|conversation|text|reply|summary)"
_WORSE = "(rejected|reject|dispreferred|non_preferred|bad|worse|losing|loser|negative|wrong|incorrect)"
_BETTER = "(chosen|preferred|good|better|winning|winner|accepted|positive|best|correct)"
REJECTED = re.compile(f"(rejected|reject|dispreferred)|{_WORSE}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_WORSE}|k|l)")
CHOSEN = re.compile(f"(chosen|preferred|accepted)|{_BETTER}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_BETTER}|j|w)")
# Two answers and a vote, as an arena collects them.
_RIVAL = re.compile(f"{_OF_AN_ANSWER}_?[a-j0-9]")
_VOTE = re.compile("winner|prefer|better|chosen|label|vote|choice")


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# A name is judged by its last word, so `context_id` is an id and `source_text` is not a source.
_IDS = word_set(
    "id ids idx index uid uuid guid hash sha md5 key no number unnamed url urls uri link path file filename version "
    "date time timestamp at created updated year month day length len count size tokens words chars seconds ms "
    "row wordcount"
)
_PROVENANCE = word_set(
    "meta metadata info attributes source sources origin dataset subset split dump author authors publisher site "
    "domain repo model teacher generator annotator reviewer user temperature int_score language_score language_script"
)
# However long these are, they speak about a row, or about how it was made.
_COMMENTARY = word_set("license licence copyright citation seed reason feedback critique tests cases remark remarks")
_DESCRIPTIONS = word_set(
    "lang language locale title name page line chunk chapter section book volume format ext extension perplexity "
    "note notes comment comments"
)
_LABELS = word_set(
    "label labels class classes category categories intent intents sentiment emotion polarity topic topics tag tags "
    "target rating stars grade priority type genre subject level difficulty annotations entities toxicity similarity"
)


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Of `answerKey` and `sentence_1` alike, without numbers."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def is_id(name: str) -> bool:
    """An identifier, an address, a time or a count. A data frame's index has no name."""
    words = words_of(name)
    return not name.strip() or not _IDS.isdisjoint(words[-1:]) or (len(words) > 1 and words[0] in ("n", "num", "index"))


def _is_among(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint((plain_name(name), *words_of(name)[-1:]))


def is_provenance(name: str) -> bool:
    return _is_among(name, _PROVENANCE)


def is_commentary(name: str) -> bool:
    """A question or an answer as it was before it was rewritten counts too."""
    first, *rest = words_of(name) or ("",)
    return _is_among(name, _COMMENTARY) or (
        first in ("original", "seed") and "".join(rest) in ("instruction", *PROMPTS, *RESPONSES)
    )


def is_metadata(name: str) -> bool:
    return is_id(name) or is_provenance(name) or is_commentary(name) or _is_among(name, _DESCRIPTIONS)


def is_label(name: str) -> bool:
    """`label_id` and `category_name` are labels too, but `file_type` and `target_language` are not."""
    words = words_of(name)
    if words[:1] == ("target",) and len(words) > 1:
        words = words[1:]
    return not _LABELS.isdisjoint(words if words[-1:] != ("type",) else words[:1])


@dataclass(frozen=True)
class _Kind:
    name: str
    # For each part, the columns that may hold it, the likeliest first.
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]]


# In order, since published data often has a column of the same rows as `text` too.
_KINDS = (
    _Kind("messages", {"messages": CHATS}, _CHAT_PARTS),
    _Kind(
        "Alpaca",
        {"instruction": ("instruction",), "response": ("output", *RESPONSES)},
        {"input": ("input", "context"), **_ANSWER_PARTS},
    ),
    _Kind("prompt/completion", {"prompt": PROMPTS, "response": RESPONSES}, _ANSWER_PARTS),
    _Kind(
        "multiple choice",
        {"prompt": (*PROMPTS, "instruction"), "choices": ("choices",), "response": choices.KEYS},
        _ANSWER_PARTS,
    ),
    _Kind("text", {"text": ("text",)}, {}),
)


@dataclass(frozen=True)
class Shape:
    name: str
    # The column of each part that the recipe does not map.
    columns: Mapping[str, str]


@lru_cache(maxsize=1024)
def detect(filled: frozenset[str], blank: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    """For a row with these columns, and with these parts mapped by the recipe."""
    kinds = [kind for kind in _KINDS if mapped <= {*kind.needs, *kind.takes}]
    if "answers" in filled and not filled.isdisjoint(choices.KEYS):
        # Beside the right one, the answers are choices.
        filled = filled - {"answers"} | {"choices"}
    elif any(map(choices.may_hold_choices, filled)):
        filled |= {"choices"}
    # One blank cell must not give a row another shape or answer than its neighbours have. But a table that mixes
    # shapes leaves all of the other shapes' cells blank.
    for kind in kinds:
        for present in (filled | blank, filled):
            shape = _shape(kind, present, filled, mapped)
            if shape and (mapped & kind.needs.keys() or filled & set(shape.columns.values())):
                return shape
    return next(filter(None, (_shape(kind, blank | filled, filled, mapped) for kind in kinds)), None)


def _shape(kind: _Kind, present: frozenset[str], filled: frozenset[str], mapped: frozenset[str]) -> Shape | None:
    needed = {part: _first(names, present) for part, names in kind.needs.items() if part not in mapped}
    if None in needed.values():
        return None
    if not (mapped & kind.needs.keys() or filled.intersection(needed.values())):
        return Shape(kind.name, {part: str(column) for part, column in needed.items()})
    # Beside a prompt and an answer that the user named, a column called 'history' or 'tools' may mean anything.
    takes = {"system", "input"} if "response" in mapped and "response" in kind.needs and not needed else set(kind.takes)
    optional = {part: _first(names, filled) for part, names in kind.takes.items() if part in takes - mapped}
    # Choices may fill several columns, so their own reader finds them.
    found = {part: column for part, column in [*optional.items(), *needed.items()] if column and part != "choices"}
    return Shape(_name(kind, found), found)


def _first(names: tuple[str, ...], present: frozenset[str]) -> str | None:
    return next((name for name in names if name in present), None)


def _name(kind: _Kind, columns: Mapping[str, str]) -> str:
    if "prompt" in columns and "response" in columns and "choices" not in kind.needs:
        return f"{columns['prompt']}/{columns['response']}"
    return _CHAT_NAMES.get(columns.get("messages", ""), kind.name)


class MisfitError(ShapeError):
    """A row whose columns the user has to name, for which advice may be found."""

    def __init__(self, cause: str, has_pairs: bool = False) -> None:
        super().__init__(cause)
        self.has_pairs = has_pairs


def columns_of(row: Mapping[str, Any]) -> str:
    names = [reprlib.repr(str(name)) + " (null)" * (value is None) for name, value in list(row.items())[:_MOST_NAMED]]
    return ", ".join(names) + " and more" * (len(row) > _MOST_NAMED) or "no columns"


def refuse_pairs(free: Mapping[str, Any]) -> None:
    """A set that has its chosen chat once more as `messages` has made that choice for supervised training."""
    names = [name for name, x in free.items() if REJECTED.fullmatch(name) and str(x).lower() not in ("true", "false")]
    names = [name for name in names if not isinstance(free[name], (int, float))]
    if not names and len(rivals := list(filter(_RIVAL.fullmatch, free))) == 2 and any(map(_VOTE.search, free)):
        names = rivals
    if names and not ("messages" in free and free["messages"] == free.get("chosen")):
        cause = f"the rows are preference pairs ({listed(names)}), and supervised training learns one answer alone"
        raise MisfitError(cause, has_pairs=True)


def lone_message(name: str, role: Any) -> str:
    return (
        f"it is one message of a chat, whose '{name}' is {reprlib.repr(role)}, and it would be trained apart from the "
        "others. Gather each chat's messages into one row, as a list under 'messages'"
    )


def why_no_shape(row: Mapping[str, Any], free: Mapping[str, Any], mapped: Collection[str]) -> str:
    if {"prompt", "instruction", "response"}.intersection(mapped):
        lack = "prompt" if "response" in mapped else "response"
        return f"columns gives no {lack}, and the row has {columns_of(row)}"
    if not free.keys().isdisjoint(("content", "value", "message", "utterance")):
        for name in (name for name in (*ROLE_KEYS, "sender") if name in free):
            raise ShapeError(lone_message(name, free[name]))
    if name := next((name for name in CHATS if name in free), ""):
        return f"'{name}' should be a list of messages, but is {reprlib.repr(free[name])}"
    return f"its columns are {columns_of(row)}, which make no shape that anytune knows"
