"""Finds out whether the training rows' answers are the labels of a classifier, and keeps those labels."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Example
from anytune.data.store import StoredExamples
from anytune.notices import count, notify

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Bounds:
    classes: int
    # Of a label, with the token that ends it.
    tokens: int
    # The share of rows whose answer no other row has. By Good and Turing, as many new rows will need a new answer.
    lone: float
    rows_of_a_class: int
    # More numbers than on a scale of 0 to 10 are quantities, and a new question may need another.
    numbers: int


# When `classify` has asked for a classifier, and when it has not.
_ASKED, _UNASKED = _Bounds(2000, 64, 0.5, 1, 2000), _Bounds(256, 20, 0.02, 5, 11)


@dataclass(frozen=True)
class Classes:
    # Each label's tokens, as they were trained.
    labels: dict[str, Tokens]
    # What the labels' log-probabilities are divided by. None if no held-out rows have calibrated it.
    temperature: float | None = None

    @cached_property
    def openings(self) -> list[Tokens]:
        """Each label up to the token that sets it apart from all others. The rest of it decides nothing."""
        starts = Counter(x[:size] for x in self.labels.values() for size in range(1, len(x) + 1))
        return [next((x[:size] for size in range(1, len(x)) if starts[x[:size]] == 1), x) for x in self.labels.values()]

    @property
    def longest_opening(self) -> int:
        return max(map(len, self.openings))


def find_classes(
    examples: StoredExamples, encoder: Encoder, is_asked: bool, earlier: Classes | None = None
) -> Classes | None:
    """The labels, if the examples' answers are short and form a small closed set.

    Rows that go on with the labels of an `earlier` classifier keep all of those, however few rows they are.
    """
    bounds = _ASKED if is_asked else _UNASKED
    # An answer that was cut is no label, and a row that is repeated says nothing new.
    rows = examples.where(examples.column("full_length") == examples.column("length"))
    rows = StoredExamples(rows.store, rows.records[np.unique(rows.column("digest"), return_index=True)[1]])
    most = _ASKED if earlier else bounds
    are_short = rows and rows.label_counts().max() <= most.tokens and rows.first_labels().min() > 1
    answers = rows.answers(most.classes) if are_short and encoder.has_template else None
    labels: dict[str, Tokens] = {}
    sizes: Counter[str] = Counter()
    # A label that is spelled in several ways, such as with a space after it, keeps its commonest tokens.
    for tokens, size in sorted((answers or {}).items(), key=lambda pair: (-pair[1], len(pair[0]))):
        turn = encoder.replies.turn(encoder.replies.decoded(tokens))
        labels.setdefault(label := "" if turn.reasoning else turn.content, tokens)
        sizes[label] += size
    is_closed = (
        2 <= len(labels) <= len(rows) / bounds.rows_of_a_class
        and list(sizes.values()).count(1) <= bounds.lone * len(rows)
        and sum(bool(re.fullmatch(r"[\W\d]*\d[\W\d]*", label)) for label in labels) <= bounds.numbers
    )
    known = sum(sizes[label] for label in earlier.labels) if earlier else 0
    if earlier and known and (is_closed or 2 * known >= len(rows)):
        labels, is_closed = earlier.labels | labels, True
    return Classes(dict(sorted(labels.items()))) if is_closed and "" not in labels else None


def note_classes(classes: Classes | None, is_asked: bool) -> None:
    if classes is None:
        if is_asked:
            notify("the answers are no small set of short labels, so eval and predict will generate them.")
        return
    notify(f"the answers are {count(len(classes.labels), 'label')}, among which eval and predict will choose.")
    spellings: dict[str, str] = {}
    for label in classes.labels:
        plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")
        if (first := spellings.setdefault(plain, label)) != label:
            notify(f"labels {first!r} and {label!r} are two classes. If they are one, spell them alike.")


def prompt_and_label(example: Example, encoder: Encoder) -> tuple[Example, str]:
    """An example before its last answer, and that answer."""
    end = max(index for index, label in enumerate(example.labels) if label != IGNORED) + 1
    start = next((index + 1 for index in reversed(range(end)) if example.labels[index] == IGNORED), 1)
    return example.prompt(start), encoder.replies.turn(encoder.replies.decoded(example.input_ids[start:end])).content
