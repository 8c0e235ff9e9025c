"""Judges the columns that a file's shape has no place for, from a sample of its rows.

`passages_among` finds those that belong in the prompt or the reasoning. `suspects` finds those that may carry the task,
for which the file is refused. The rest are metadata or copies, and are only named in a note.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anytune.data.conversations import Conversation, PlainText
from anytune.data.readers.rows import normalised, word_set
from anytune.data.shapes import names
from anytune.data.shapes.assembly import PASSAGES, Meaning
from anytune.data.shapes.masks import ROW_MARKS, VERDICTS
from anytune.data.shapes.names import ROLE_KEYS
from anytune.data.shapes.turns import ROLES, is_messages
from anytune.data.shapes.values import PARAGRAPH, SENTENCE, has_words, is_copied, looks_like_id, mostly, texts_in

# A column that is filled in a smaller share of the rows is a remark on those rows, and is not judged.
MIN_SHARE = 0.1
_SWITCH = re.compile(r"on|off|true|false|yes|no|none|low|medium|high|(en|dis)abled|[\d.]+", re.IGNORECASE)
_GRADES = word_set("score rating grade verdict judgement judgment")
# A chat that includes its answer seldom needs another column, so only these words make one suspect there.
_BESIDE_A_CHAT = {*names.CONTEXTS, *names.PROMPTS} | word_set(
    "instruction knowledge persona retrieved chunks reference references attachment attachments facts"
)
# Under these names, even two words may be the input that an instruction speaks of.
_INPUTS = word_set("sentence phrase snippet tweet review email body content")
_ANSWER_WORDS = {*names.RESPONSES, "truth", "chosen"} - {"assistant"}


@dataclass(frozen=True)
class Column:
    """One unused column in the sample."""

    name: str
    # The column's value in each row that has one, and those rows' meanings.
    values: list[Any]
    meanings: list[Meaning]

    @property
    def rows(self) -> list[tuple[Any, Meaning]]:
        return list(zip(self.values, self.meanings, strict=True))

    @property
    def distinct(self) -> int:
        return len(set(map(str, self.values)))

    @property
    def has_numbers(self) -> bool:
        return mostly(re.fullmatch(r"[-+\d.,e]+", str(value)[:40]) is not None for value in self.values)

    @property
    def is_copy(self) -> bool:
        """Whether the column repeats each row in some template's wording, or repeats the answer alone."""
        return mostly(isinstance(value, str) and self._copies(value, meaning) for value, meaning in self.rows)

    def _copies(self, value: str, meaning: Meaning) -> bool:
        """Whether one value is a copy of its row."""
        text, answer = _letters(value[:100_000]), meaning.answer.strip()
        asked, answered = (_letters(x.strip()[:200].partition("\n")[0])[:60] for x in (meaning.question, answer))
        if not (asked and asked in text):
            return bool(answer) and answer in value and len(value) <= len(answer) + 12
        is_prompt = normalised(self.name) in ("text", "prompt") and len(asked) >= 12
        return is_prompt or (answered in text and (len(asked) >= 8 or len(text) <= len(asked + answered) + 200))


def _letters(text: str) -> str:
    """The text's letters and digits in lower case, for comparing texts whatever their punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold())


def _columns(meanings: Sequence[Meaning]) -> list[Column]:
    found: dict[str, Column] = {}
    for meaning in meanings:
        for name, value in meaning.others.items():
            column = found.setdefault(name, Column(name, [], []))
            column.values.append(value)
            column.meanings.append(meaning)
    return list(found.values())


def passages_among(meanings: Sequence[Meaning]) -> frozenset[str]:
    """The columns that are named like a context or reasoning, and hold no id, switch, copy or grader's note."""
    columns = _columns(meanings)
    is_graded = any(not _GRADES.isdisjoint(names.words_of(column.name)) for column in columns)

    def is_passage(column: Column, name: str) -> bool:
        if name in names.REASONINGS[:3] and not (is_graded and column.meanings[0].is_whole_chat):
            return not all(_SWITCH.fullmatch(str(value)[:40].strip()) for value in column.values)
        if name not in PASSAGES and (is_graded or name not in names.REASONINGS):
            return False
        is_text = any(isinstance(x, (dict, list)) or has_words(x, 2) for x in column.values)
        return is_text and not mostly(map(looks_like_id, column.values)) and not column.is_copy

    return frozenset(name for column in columns if is_passage(column, name := normalised(column.name)))


def copies_among(meanings: Sequence[Meaning]) -> set[str]:
    """The unused columns that repeat their rows, by their normalised names."""
    return {normalised(column.name) for column in _columns(meanings) if column.is_copy}


def suspects(meanings: Sequence[Meaning]) -> list[Column]:
    """The unused columns that may hold part of the task. A user who names the prompt has chosen to omit them."""
    unnamed = [x for x in meanings if x.others and x.named.isdisjoint(("prompt", "instruction", "messages", "text"))]
    beside_texts = _columns([meaning for meaning in unnamed if isinstance(meaning.item, PlainText)])
    beside_chats = _columns([meaning for meaning in unnamed if isinstance(meaning.item, Conversation)])

    def is_common(column: Column) -> bool:
        return len(column.values) >= MIN_SHARE * len(meanings)

    is_alone = sum(not names.is_metadata(column.name) for column in beside_texts) == 1
    labels = [x for x in beside_texts if names.is_label(x.name) or (is_common(x) and _may_be_label(x, is_alone))]
    return labels + [column for column in beside_chats if is_common(column) and _may_carry_task(column)]


def has_roles(column: Column) -> bool:
    """Whether a column says who speaks. A label or a source may say "human" too, so the name must fit as well."""
    name = normalised(column.name)
    is_speaker = not {*ROLE_KEYS, "author", "sender", "who"}.isdisjoint(names.words_of(name))
    return name == "role" or (is_speaker and mostly(normalised(str(value)[:40]) in ROLES for value in column.values))


def _may_be_label(column: Column, is_alone: bool) -> bool:
    """Whether a column beside a plain text may be its label. `is_alone` says that all others are metadata."""
    name, rows = normalised(column.name), len(column.values)
    if has_roles(column):
        return True
    if names.is_metadata(column.name) or name in ROW_MARKS - VERDICTS or name in ("input_ids", "attention_mask"):
        return False
    if column.has_numbers:
        # A class has a small whole number. One or two rows are too few to show whether it repeats.
        is_small = all(re.fullmatch(r"-?\d\d?(\.0)?", str(x)) for x in column.values)
        return is_small and (column.distinct < rows or rows < 3)
    if mostly(map(looks_like_id, column.values)):
        return 1 < column.distinct <= rows / 2

    def is_source(value: Any, text: str) -> bool:
        """A rendered text may keep the columns that it was made from."""
        pieces = [x for x in texts_in(value) if has_words(x, 2) and is_copied(x, text)]
        return bool(pieces) and (not is_alone or 2 * len("".join(pieces)) > len(text))

    return not mostly(is_source(value, getattr(meaning.item, "text", "")) for value, meaning in column.rows)


def _may_carry_task(column: Column) -> bool:
    """Whether a column beside a conversation may be a second answer, or something that the answer depends on."""
    words, first = names.words_of(column.name), column.meanings[0]
    if normalised(column.name) in ROW_MARKS or (first.is_whole_chat and _BESIDE_A_CHAT.isdisjoint(words)):
        return False
    if is_answer(column.name) and not column.has_numbers and not first.is_whole_chat:
        is_open = "response" not in first.named and not first.choice
        return is_open and mostly(_differs(value, meaning) for value, meaning in column.rows)
    if column.is_copy:
        return False
    is_described = (names.is_metadata(column.name) or names.is_label(column.name)) and _BESIDE_A_CHAT.isdisjoint(words)

    def adds_words(value: Any, meaning: Meaning, least: int) -> bool:
        said = meaning.prompt + meaning.answer
        return any(has_words(text, least) and not is_copied(text, said) for text in texts_in(value))

    if mostly(map(is_messages, column.values)) or (words[-1:] and words[-1] in _INPUTS and not is_described):
        return mostly(adds_words(value, meaning, 2) for value, meaning in column.rows) or _tells_rows_apart(column)
    if not names.is_commentary(column.name):
        least = PARAGRAPH if is_described else SENTENCE
        if mostly((isinstance(x, str) or not is_described) and adds_words(x, row, least) for x, row in column.rows):
            return True
    return _tells_rows_apart(column)


def is_answer(name: str) -> bool:
    """Whether a column is named as an answer."""
    words = names.words_of(name)
    return not _ANSWER_WORDS.isdisjoint(words[-1:]) and words[0] != "original"


def _differs(value: Any, meaning: Meaning) -> bool:
    """Whether a second answer says something other than the answer that trains."""
    answer = _letters(meaning.answer)
    others = [_letters(text) for text in texts_in(value)]
    return bool(others) and not any(
        text in answer or (answer in text and not has_words(value, SENTENCE)) for text in others
    )


def _tells_rows_apart(column: Column) -> bool:
    """Whether most rows share their prompt with a row that has another answer, and another value here."""
    groups: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for value, meaning in column.rows:
        groups[meaning.prompt].append((meaning.answer, str(value)))
    told = [len(rows) for rows in groups.values() if all(len(set(x)) > 1 for x in zip(*rows, strict=True))]
    if 2 * sum(told) <= len(column.values):
        return False
    if mostly(has_words(value, 4) for value in column.values):
        return not names.is_commentary(column.name)
    if names.is_id(column.name) or names.is_provenance(column.name) or names.is_label(column.name):
        return False
    # A few answers to each prompt may each have their scores.
    return max(told) > 8 if column.has_numbers else not mostly(map(looks_like_id, column.values))
