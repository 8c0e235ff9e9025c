"""Multiple choice: the choices as lines of the prompt, and an answer that names one of them."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from anytune.data.conversations import RowError, ShapeError
from anytune.data.readers.rows import plain_name
from anytune.data.shapes.values import as_text, by_plain_name, has_words, parsed

LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
# A column that holds one choice: its stem, and its letter or number.
_SINGLE = re.compile(r"((?:op|opt|option|choice|ending|sol|alternative|answer|mc_answer)_?|)([a-j]|(?<!^)\d)")
# These lists and stems hold choices only if the answer points to one. They may also be operands or other answers.
_DOUBTFUL = ("candidates", "answers", "", "answer", "answer_")
KEYS = (
    *("answer_key", "answerkey", "correct_answer", "correct_option", "correct_choice", "answer_idx", "answer_index"),
    *("correct", "correct_answer_num", "cop", "gold", "target", "label"),
)
# What a number in the answer's column may be: a choice's own text, or its place counted from 0 or from 1.
Numbering = frozenset[int | None]
ANY_NUMBERING: Numbering = frozenset({None, 0, 1})

_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[.):]")
_NUMBER = re.compile(r"-?\d{1,9}(\.0)?")


@dataclass(frozen=True)
class Choices:
    # As the prompt shows them.
    lines: list[str]
    # Empty if the row has the choices as one text.
    texts: list[str]
    # The row's own, or else letters.
    labels: list[str]
    # Where each has a column of its own, which an answer may name.
    columns: tuple[str, ...] = ()

    def numberings(self, answer: str) -> dict[int | None, int]:
        """Each numbering by which the answer is a choice, with that choice's place."""
        places = {first: int(float(answer)) - first for first in (0, 1) if _NUMBER.fullmatch(answer)}
        found: dict[int | None, int] = {x: place for x, place in places.items() if 0 <= place < len(self.texts)}
        return found | ({None: self.texts.index(answer)} if answer in self.texts else {})

    def are_in(self, prompt: str) -> bool:
        """Whether the prompt lists them already, each after its label."""
        pairs = zip(self.labels, self.texts, strict=True)
        is_listed = all(re.search(rf"\b{re.escape(x)}\W{{1,3}}{re.escape(text)}", prompt) for x, text in pairs)
        return (is_listed and bool(self.texts)) or all(line in prompt for line in self.lines)

    def named(self, column: str, given: str, numbering: Numbering) -> str:
        """The answer as it stands, unless it is a choice's place or column, which the prompt does not show."""
        answer = given.strip()
        if not self.texts or answer.upper() in map(str.upper, self.labels):
            return given
        if answer not in self.texts and plain_name(answer) in self.columns:
            return self.lines[self.columns.index(plain_name(answer))]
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
    """Those numberings that fit these answers. One that contradicts those before it is refused when it is read."""
    for choices, answer in rows:
        if answer not in choices.labels:
            numbering = numbering.intersection(choices.numberings(answer)) or numbering
    return numbering


def may_hold_choices(name: str) -> bool:
    return name in LISTS or name in _DOUBTFUL[:2] or _SINGLE.fullmatch(name) is not None


def take_choices(free: dict[str, Any], answer: str) -> Choices | None:
    """The columns that hold them leave `free`."""
    found: dict[str, dict[str, str]] = {name: {"": name} for name in (*LISTS, *_DOUBTFUL[:2]) if name in free}
    for name in sorted(free):
        if match := _SINGLE.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = name
    for stem, columns in found.items():
        if "" in columns:
            choices = read_choices(stem, free[stem])
        elif len(columns) > 1:
            # A blank cell does not move the letters of the choices after it.
            values = {end.upper(): free[name] for end, name in columns.items()}
            choices = read_choices(stem, values if "".join(values).isalpha() else list(values.values()))
            choices = choices and replace(choices, columns=tuple(columns.values()))
        else:
            continue
        if choices and (stem not in _DOUBTFUL or _is_pointed_to(choices, answer, by_text=stem.rstrip("_") != "answer")):
            for name in columns.values():
                del free[name]
            return choices
    return None


def _is_pointed_to(choices: Choices, answer: str, by_text: bool) -> bool:
    are_numbers = all(map(_NUMBER.fullmatch, choices.texts))
    fits = choices.numberings(answer).keys() - (set() if by_text else {None})
    return answer in choices.labels or (bool(fits) and not are_numbers)


def read_choices(name: str, value: Any) -> Choices | None:
    """None for a value that holds no choices, such as the options of a request."""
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
    columns = tuple(plain_name(str(key)) for key in value) if isinstance(value, Mapping) and not labels else ()
    if len(labels) != len(texts):
        labels = [ascii_uppercase[place % 26] * (place // 26 + 1) for place in range(len(texts))]
    labels = [as_text(name, label) for label in labels]
    return Choices([f"{label}. {text}" for label, text in zip(labels, texts, strict=True)], texts, labels, columns)


def _labels_and_texts(value: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(value, (list, tuple)):
        if not all(isinstance(x, Mapping) for x in value):
            return [], list(value)
        entries = [by_plain_name(x) for x in value]
        labels = [label for x in entries if (label := x.get("label", x.get("key"))) is not None]
        return labels, [x.get("text", x.get("value", x)) for x in entries]
    if not isinstance(value, Mapping):
        return [], []
    if isinstance(texts := value.get("text"), list):
        return own if isinstance(own := value.get("label"), list) else [], texts
    if all(len(str(key)) <= 2 for key in value):
        return list(value), list(value.values())
    return [], list(value.values()) * all(_SINGLE.fullmatch(plain_name(str(key))) for key in value)
