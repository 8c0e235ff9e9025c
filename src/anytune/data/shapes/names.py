"""What the names of a row's columns say: the row's shape, which columns are metadata, and why a row has no shape.

A shape has parts, such as a prompt and a response. Each part is found under one of several usual column names.
"""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from anytune.data.conversations import ShapeError
from anytune.data.media import is_image_name
from anytune.data.readers.rows import normalised, quoted, word_set
from anytune.data.shapes import choices

# Columns that the model reads before the question.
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
# Only the first three are read beside a whole chat, where the others are as often a grader's reasoning.
REASONINGS = (
    *("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
    *("rationale", "explanation", "exp", "steps", "solution_steps", "reasoning_steps", "reasoning_trace"),
)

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
# However long their values are, these columns only speak about a row or how it was made.
_COMMENTARY = word_set("license licence copyright citation seed reason feedback critique tests cases remark remarks")
_DESCRIPTIONS = word_set(
    "lang language locale title name page line chunk chapter section book volume format ext extension perplexity "
    "note notes comment comments"
)
_LABELS = word_set(
    "label labels class classes category categories intent intents sentiment emotion polarity topic topics tag tags "
    "target rating stars grade priority type genre subject level difficulty annotations entities toxicity similarity"
)

# The columns with which a row asks, beside any images.
ASKING = {*CHATS, *PROMPTS, "instruction", "input_ids"}
_OF_AN_IMAGE = ("width", "height", "image_width", "image_height")

_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
# A part with no columns here is found by its value, or only where the recipe names it.
_CHAT_PARTS = {
    "system": _SYSTEMS,
    "tools": ("tools", "functions", "toolconfig", "tool_config"),
    **dict.fromkeys(("context", "choices", "reasoning", "response"), ()),
}
_ANSWER_PARTS = _CHAT_PARTS | {"history": ("history", "chat_history")}
_CHAT_NAMES = {"conversations": "ShareGPT", "contents": "Gemini"}

# Names by which readers recognise a header. The other names are left out, since a cell of data may well hold one.
KNOWN_COLUMNS = frozenset(
    {"input_ids", "chosen", "rejected", "context", "text", "instruction", "tools", "functions", "history", "system"}
    | {*CHATS, *PROMPTS, *RESPONSES, *REASONINGS[:3], "system_prompt"}
    | {"image", "images", "image_path", "image_url", "file_name"}
)

_MAX_NAMED = 20
_OF_AN_ANSWER = "(responses?|answer|output|completion|messages|conversation|text|reply|summary)"
_WORSE = "(rejected|reject|dispreferred|non_preferred|bad|worse|losing|loser|negative|wrong|incorrect)"
_BETTER = "(chosen|preferred|good|better|winning|winner|accepted|positive|best|correct)"
REJECTED = re.compile(f"(rejected|reject|dispreferred)|{_WORSE}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_WORSE}|k|l)")
CHOSEN = re.compile(f"(chosen|preferred|accepted)|{_BETTER}_{_OF_AN_ANSWER}|{_OF_AN_ANSWER}_({_BETTER}|j|w)")
# Names for two rival answers, and for the vote between them, as an arena collects them.
_RIVAL = re.compile(f"{_OF_AN_ANSWER}_?[a-j0-9]")
_VOTE = re.compile("winner|prefer|better|chosen|label|vote|choice")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """The words in a name, without numbers: `answerKey` gives "answer" and "key", and `sentence_1` "sentence"."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def is_id(name: str) -> bool:
    """Whether a column holds an identifier, an address, a time or a count. A data frame's index has no name."""
    words = words_of(name)
    return not name.strip() or not _IDS.isdisjoint(words[-1:]) or (len(words) > 1 and words[0] in ("n", "num", "index"))


def _is_among(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint((normalised(name), *words_of(name)[-1:]))


def is_provenance(name: str) -> bool:
    """Whether a column says where a row came from."""
    return _is_among(name, _PROVENANCE)


def is_commentary(name: str) -> bool:
    """Whether a column speaks about a row, or holds its question or answer from before a rewrite."""
    first, *rest = words_of(name) or ("",)
    return _is_among(name, _COMMENTARY) or (
        first in ("original", "seed") and "".join(rest) in ("instruction", *PROMPTS, *RESPONSES)
    )


def is_metadata(name: str) -> bool:
    return is_id(name) or is_provenance(name) or is_commentary(name) or _is_among(name, _DESCRIPTIONS)


@lru_cache(maxsize=4096)
def is_label(name: str) -> bool:
    """Whether a column is named as a label. `label_id` is, but `file_type` and `target_language` are not."""
    words = words_of(name)
    if words[:1] == ("target",) and len(words) > 1:
        words = words[1:]
    return not _LABELS.isdisjoint(words if words[-1:] != ("type",) else words[:1])


@dataclass(frozen=True)
class _Kind:
    """A shape that anytune knows, with the parts that it needs and those that it may have."""

    name: str
    # For each part, the columns that may hold it, the likeliest first.
    needs: Mapping[str, tuple[str, ...]]
    takes: Mapping[str, tuple[str, ...]]


# The first kind that fits wins. "text" is last, since published data often has each row once more under that name.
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
    """The shape of a row with these filled and blank columns, given the parts that `columns` maps, or None."""
    kinds = [kind for kind in _KINDS if mapped <= {*kind.needs, *kind.takes}]
    if "answers" in filled and not filled.isdisjoint(choices.KEYS):
        # Beside a column with the right answer, `answers` holds the choices.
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
    """Matches one kind against the `present` columns. Returns None if a part that it needs is missing."""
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
    """What reports call the shape."""
    if "prompt" in columns and "response" in columns and "choices" not in kind.needs:
        return f"{columns['prompt']}/{columns['response']}"
    return _CHAT_NAMES.get(columns.get("messages", ""), kind.name)


def image_as_prompt(
    fields: dict[str, Any], named: Collection[str], used: Collection[str]
) -> tuple[dict[str, Any], str]:
    """Gives a row whose image is all that it asks with an empty prompt, and a `response` from its one other column.

    `named` are the parts that the recipe names, from the columns `used`. Also returns the name of that column.
    """
    if {"messages", "prompt", "instruction", "text"} & set(named) or ASKING & fields.keys() - set(used):
        return fields, ""
    if {"response", "chosen"} & set(named) or any(x in RESPONSES or CHOSEN.fullmatch(x) for x in fields):
        return fields | {"prompt": ""}, ""
    others = [
        x
        for x in fields
        if x not in (*used, *_SYSTEMS) and not (is_metadata(x) or x in _OF_AN_IMAGE or is_image_name(x))
    ]
    if len(others) != 1:
        raise MisfitError(
            f"it has an image, and it is not clear which of {columns_of(fields)} is the answer about that"
        )
    value, rest = fields[others[0]], {x: fields[x] for x in fields if x != others[0]}
    if isinstance(value, list) and not (value and isinstance(value[0], Mapping)):
        raise MisfitError(f"it has an image, and '{others[0]}' is a list, where one answer about that should be")
    return rest | ({"messages": value} if isinstance(value, list) else {"prompt": "", "response": value}), others[0]


class MisfitError(ShapeError):
    """A row that cannot be trained until the user names its columns, so that advice on `--columns` applies."""

    def __init__(self, cause: str, has_pairs: bool = False) -> None:
        super().__init__(cause)
        self.has_pairs = has_pairs


def columns_of(row: Mapping[str, Any]) -> str:
    first = list(row.items())[:_MAX_NAMED]
    names = [reprlib.repr(str(name)) + (" (null)" if value is None else "") for name, value in first]
    return ", ".join(names) + (" and more" if len(row) > _MAX_NAMED else "") or "no columns"


def refuse_rivals(unread: Mapping[str, Any]) -> None:
    """Refuses two answers with a vote between them, since data sets write the vote in too many ways."""
    if len(rivals := list(filter(_RIVAL.fullmatch, unread))) == 2 and any(map(_VOTE.search, unread)):
        raise ShapeError(
            f"the rows are preference pairs ({quoted(rivals)}) with a vote between them. Put each row's better answer "
            "in a column 'chosen', and the other in 'rejected'"
        )


def lone_message(name: str, role: Any) -> str:
    """The reason for refusing a file that has one chat message in each row."""
    return (
        f"it is one message of a chat, whose '{name}' is {reprlib.repr(role)}, and it would be trained apart from the "
        "others. Gather each chat's messages into one row, as a list under 'messages'"
    )


def why_no_shape(row: Mapping[str, Any], unread: Mapping[str, Any], mapped: Collection[str]) -> str:
    """The reason for refusing a row that has no known shape."""
    if {"prompt", "instruction", "response"}.intersection(mapped):
        lack = "prompt" if "response" in mapped else "response"
        return f"columns gives no {lack}, and the row has {columns_of(row)}"
    speaker = next((name for name in (*ROLE_KEYS, "sender") if name in unread), "")
    if speaker and not unread.keys().isdisjoint(("content", "value", "message", "utterance")):
        raise ShapeError(lone_message(speaker, unread[speaker]))
    if name := next((name for name in CHATS if name in unread), ""):
        return f"'{name}' should be a list of messages, but is {reprlib.repr(unread[name])}"
    return f"its columns are {columns_of(row)}, which make no shape that anytune knows"
