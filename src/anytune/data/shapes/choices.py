"""Reads multiple-choice rows: the choices become lines of the prompt, and the answer names one of them."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from anytune.data.conversations import RowError, ShapeError
from anytune.data.readers.rows import normalised
from anytune.data.shapes.values import as_text, has_words, normalise_keys, parsed

# Columns that hold all the choices.
LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
# The name of a column that holds one choice: its stem, and its letter or number.
_SINGLE = re.compile(r"((?:op|opt|option|choice|ending|sol|alternative|answer|mc_answer)_?|)([a-j]|(?<!^)\d)")
# These lists and stems hold choices only if the answer points to one. They may also be operands or other answers.
_DOUBTFUL = ("candidates", "answers", "", "answer", "answer_")
# Columns that say which choice is right.
KEYS = (
    *("answer_key", "answerkey", "correct_answer", "correct_option", "correct_choice", "answer_idx", "answer_index"),
    *("correct", "correct_answer_num", "cop", "gold", "target", "label"),
)
# What a number in the answer's column may be: a choice's own text (None), or its index from 0 or from 1.
Numbering = frozenset[int | None]
ANY_NUMBERING: Numbering = frozenset({None, 0, 1})

_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[.):]")
_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")


@dataclass(frozen=True)
class Choices:
    # The choices as the prompt shows them.
    lines: list[str]
    # Empty if the row has the choices as one text.
    texts: list[str]
    # The row's own labels, or else letters.
    labels: list[str]
    # The choices' columns, if each has its own. An answer may name one.
    columns: tuple[str, ...] = ()

    def numberings(self, answer: str) -> dict[int | None, int]:
        """Each numbering under which the answer is a choice, with that choice's index."""
        places = {first: int(float(answer)) - first for first in (0, 1) if _NUMBER.fullmatch(answer)}
        found: dict[int | None, int] = {x: place for x, place in places.items() if 0 <= place < len(self.texts)}
        return found | ({None: self.texts.index(answer)} if answer in self.texts else {})

    def are_in(self, prompt: str) -> bool:
        """Whether the prompt already lists the choices, each after its label."""
        pairs = zip(self.labels, self.texts, strict=True)
        is_listed = all(re.search(rf"\b{re.escape(x)}\W{{1,3}}{re.escape(text)}", prompt) for x, text in pairs)
        return (is_listed and bool(self.texts)) or all(line in prompt for line in self.lines)

    def named(self, column: str, given: str, numbering: Numbering) -> str:
        """The answer to train. An index or a column's name, which the prompt does not show, becomes its choice."""
        answer = given.strip()
        if not self.texts or answer.upper() in map(str.upper, self.labels):
            return given
        if answer not in self.texts and normalised(answer) in self.columns:
            return self.lines[self.columns.index(normalised(answer))]
        if re.fullmatch("[A-Z]", answer) and answer not in self.texts:
            raise RowError(f"'{column}' is {answer}, but the choices end at {self.labels[-1]}")
        if not _NUMBER.fullmatch(answer):
            return given
        places = {x: place for x, place in self.numberings(answer).items() if x in numbering}
        if len(set(places.values())) == 1:
            return given if None in places else self.lines[next(iter(places.values()))]
        if not places:
            raise RowError(f"'{column}' is {answer}, which fits no choice as the other rows' answers do")
        meant = " or ".join(dict.fromkeys(reprlib.repr(self.texts[place]) for place in places.values()))
        raise ShapeError(
            f"'{column}' is {answer}, which may mean {meant}, and the first rows do not show which. Give the number of "
            'the first choice, as in --columns "first_choice=0", or write each answer as its choice\'s letter'
        )


def numbering_of(rows: Iterable[tuple[Choices, str]], numbering: Numbering) -> Numbering:
    """Narrows `numbering` to fit these answers. An answer that fits none is refused later, when its row is read."""
    for choices, answer in rows:
        if answer not in choices.labels:
            numbering = numbering.intersection(choices.numberings(answer)) or numbering
    return numbering


def may_hold_choices(name: str) -> bool:
    return name in LISTS or name in _DOUBTFUL[:2] or _SINGLE.fullmatch(name) is not None


def take_choices(unread: dict[str, Any], answer: str) -> Choices | None:
    """Finds the choices among the `unread` columns, and removes their columns from it."""
    found: dict[str, dict[str, str]] = {name: {"": name} for name in (*LISTS, *_DOUBTFUL[:2]) if name in unread}
    for name in sorted(unread):
        if match := _SINGLE.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = name
    for stem, columns in found.items():
        if "" in columns:
            choices = read_choices(stem, unread[stem])
        elif len(columns) > 1:
            # A blank cell does not move the letters of the choices after it.
            values = {end.upper(): unread[name] for end, name in columns.items()}
            choices = read_choices(stem, values if "".join(values).isalpha() else list(values.values()))
            choices = choices and replace(choices, columns=tuple(columns.values()))
        else:
            continue
        if choices and (stem not in _DOUBTFUL or _is_pointed_to(choices, answer, by_text=stem.rstrip("_") != "answer")):
            for name in columns.values():
                del unread[name]
            return choices
    return None


def _is_pointed_to(choices: Choices, answer: str, by_text: bool) -> bool:
    """Whether the answer names one of the choices by its label, its index or, with `by_text`, its text."""
    are_numbers = all(map(_NUMBER.fullmatch, choices.texts))
    fits = choices.numberings(answer).keys() - (set() if by_text else {None})
    return answer in choices.labels or (bool(fits) and not are_numbers)


def read_choices(name: str, value: Any) -> Choices | None:
    """Reads choices from a list, a mapping or a text. Returns None for other values, such as a request's options."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            value = parsed(name, value)
    elif isinstance(value, str) and "|" in value:
        value = value.split("|")
    if isinstance(value, str):
        is_list = (has_words(value, 2) or re.search("[,;]", value)) and not re.match(r"\w\w+=", value)
        return Choices([as_text(name, value)], [], []) if is_list else None
    labels, texts = _labels_and_texts(value)
    if not texts or any(isinstance(x, (Mapping, list, tuple)) for x in texts):
        return None
    texts = [as_text(name, text).strip() for text in texts]
    written = [match[1] for text in texts if (match := _LABELLED.match(text))]
    if "".join(written).upper() == ascii_uppercase[: len(texts)] and len(texts) > 1:
        return Choices(texts, texts, written)
    columns = tuple(normalised(str(key)) for key in value) if isinstance(value, Mapping) and not labels else ()
    if len(labels) != len(texts):
        labels = [ascii_uppercase[place % 26] * (place // 26 + 1) for place in range(len(texts))]
    labels = [as_text(name, label) for label in labels]
    return Choices([f"{label}. {text}" for label, text in zip(labels, texts, strict=True)], texts, labels, columns)


def _labels_and_texts(value: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(value, (list, tuple)):
        if not all(isinstance(x, Mapping) for x in value):
            return [], list(value)
        entries = [normalise_keys(x) for x in value]
        labels = [label for x in entries if (label := x.get("label", x.get("key"))) is not None]
        return labels, [x.get("text", x.get("value", x)) for x in entries]
    if not isinstance(value, Mapping):
        return [], []
    if isinstance(texts := value.get("text"), list):
        return own if isinstance(own := value.get("label"), list) else [], texts
    if all(len(str(key)) <= 2 for key in value):
        return list(value), list(value.values())
    are_choices = all(_SINGLE.fullmatch(normalised(str(key))) for key in value)
    return [], list(value.values()) if are_choices else []
