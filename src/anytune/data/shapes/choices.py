"""Multiple choice: the choices as lines of the prompt, and an answer that names one of them."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from anytune.data.conversations import RowError, ShapeError
from anytune.data.shapes.names import has_words
from anytune.data.shapes.values import as_text, by_plain_name, parsed

LISTS = ("choices", "options", "answer_choices", "answer_options", "endings")
# The first of the columns that hold a choice each.
FIRSTS = ("a", "opa", *(f"{x}{y}" for x in ("option", "option_", "choice", "choice_") for y in "a01"))
KEYS = (
    *("answer_key", "answerkey", "correct_answer", "correct_option", "correct_choice", "answer_idx", "answer_index"),
    *("correct", "cop", "gold", "target", "label"),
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

    def numberings(self, answer: str) -> dict[int | None, int]:
        """Each numbering by which the answer is a choice, with that choice's place."""
        places = {first: int(float(answer)) - first for first in (0, 1) if _NUMBER.fullmatch(answer)}
        found: dict[int | None, int] = {x: place for x, place in places.items() if 0 <= place < len(self.texts)}
        return found | ({None: self.texts.index(answer)} if answer in self.texts else {})

    def are_in(self, prompt: str) -> bool:
        """Whether the prompt lists them already, each after its label."""
        pairs = zip(self.labels, self.texts, strict=True)
        is_listed = all(re.search(rf"\b{re.escape(label)}\W{{1,3}}{re.escape(text)}", prompt) for label, text in pairs)
        return (is_listed and bool(self.texts)) or all(line in prompt for line in self.lines)

    def named(self, column: str, given: str, numbering: Numbering) -> str:
        """The answer as it stands, unless it is a choice's place, which the prompt does not show."""
        answer = given.strip()
        if not (self.texts and _NUMBER.fullmatch(answer)) or answer in self.labels:
            return given
        places = {x: place for x, place in self.numberings(answer).items() if x in numbering}
        if len(set(places.values())) == 1:
            return given if None in places else self.lines[next(iter(places.values()))]
        meant = " or ".join(dict.fromkeys(reprlib.repr(self.texts[place]) for place in places.values()))
        cause = f"may mean {meant}, and the first rows do not show which" if places else "fits no choice as others do"
        raise ShapeError(
            f"'{column}' is {answer}, which {cause}. Write each answer as its choice's letter or text, or give the "
            'number of the first choice, as in --columns "first_choice=0"'
        )


def numbering_of(rows: Iterable[tuple[Choices, str]]) -> Numbering:
    """The numberings that fit these answers. One that contradicts those before it is refused when it is read."""
    numbering = ANY_NUMBERING
    for choices, answer in rows:
        if answer not in choices.labels:
            numbering = numbering.intersection(choices.numberings(answer)) or numbering
    return numbering


def take_choices(free: dict[str, Any]) -> Choices | None:
    """The columns that hold them leave `free`."""
    for name in (name for name in LISTS if name in free):
        if choices := read_choices(name, free[name]):
            del free[name]
            return choices
    for first in (name for name in FIRSTS if name in free):
        names = [name for step in range(26) if (name := first[:-1] + chr(ord(first[-1]) + step)) in free]
        if len(names) > 1 and names[1] == first[:-1] + chr(ord(first[-1]) + 1):
            return read_choices(first, [free.pop(name) for name in names])
    return None


def read_choices(name: str, value: Any) -> Choices | None:
    """None for a value that holds no choices, such as the options of a request."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            value = parsed(name, value)
    if isinstance(value, str):
        return Choices([as_text(name, value)], [], []) if has_words(value, 2) or re.search("[,;|]", value) else None
    labels, texts = _labels_and_texts(value)
    if not texts or any(isinstance(x, (Mapping, list, tuple)) for x in texts):
        return None
    texts = [as_text(name, text).strip() for text in texts]
    written = [match[1] for text in texts if (match := _LABELLED.match(text))]
    if "".join(written).upper() == ascii_uppercase[: len(texts)] and not labels:
        return Choices(texts, texts, written)
    if len(labels) != len(texts):
        labels = [ascii_uppercase[place % 26] * (place // 26 + 1) for place in range(len(texts))]
    labels = [as_text(name, label) for label in labels]
    return Choices([f"{label}. {text}" for label, text in zip(labels, texts, strict=True)], texts, labels)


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
    return (list(value), list(value.values())) if all(len(str(key)) <= 2 for key in value) else ([], [])
