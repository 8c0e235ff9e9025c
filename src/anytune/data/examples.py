"""A row as token ids and labels, and the units of rows that a loss needs together."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The label of a token that is not trained.
IGNORED = -100

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Uncut:
    """What is known of a whole chat when its tokens past max_length were not kept."""

    length: int
    # The hash of all its token ids, from `digest_of_tokens`.
    digest: int
    has_labels: bool


@dataclass(frozen=True)
class Example:
    # Where the row comes from, for messages: a file and a line, for instance.
    origin: str
    input_ids: list[int]
    # Unshifted: a token's own id where it is trained, else IGNORED.
    labels: list[int]
    uncut: Uncut | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def label_count(self) -> int:
        """The number of trained tokens. Nothing predicts the first token, so its label does not count."""
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(IGNORED)


# Rows that a loss needs together, such as a chosen and a rejected answer. Batching and ranks never part them.
Unit = tuple[Example, ...]


@dataclass(frozen=True)
class OneRowUnits(Sequence[Unit]):
    """Each row as a unit of its own. A row is read only when its unit is asked for."""

    rows: Sequence[Example]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return [(row,) for row in self.rows[index]] if isinstance(index, slice) else (self.rows[index],)


class CountedExamples(Sequence[Example]):
    """Examples whose sizes are known without reading their tokens."""

    @abstractmethod
    def lengths(self) -> Counts: ...

    @abstractmethod
    def label_counts(self) -> Counts: ...

    @abstractmethod
    def first_labels(self) -> Counts: ...


def lengths_of(examples: Sequence[Example]) -> Counts:
    return examples.lengths() if isinstance(examples, CountedExamples) else np.fromiter(map(len, examples), np.int64)


def first_labels_of(examples: Sequence[Example]) -> Counts:
    """The position of each example's first trained token."""
    if isinstance(examples, CountedExamples):
        return examples.first_labels()
    firsts = (next((i for i, label in enumerate(x.labels) if i and label != IGNORED), len(x)) for x in examples)
    return np.fromiter(firsts, np.int64)


def labels_in(examples: Sequence[Example]) -> int:
    """The number of trained tokens in all the examples."""
    if isinstance(examples, CountedExamples):
        return int(examples.label_counts().sum())
    return sum(example.label_count for example in examples)
