"""A row as tokens and labels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORED = -100

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Uncut:
    """What is known of a chat whose tokens past the cut were not kept."""

    length: int
    # Of all its token ids, as `store.digest_of_tokens` gives it.
    digest: int
    has_target: bool


@dataclass(frozen=True)
class Example:
    origin: str
    input_ids: list[int]
    # Unshifted: a token's own id where it is trained, else IGNORED.
    labels: list[int]
    uncut: Uncut | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_count(self) -> int:
        """Nothing predicts the first token, so its label does not count."""
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(IGNORED)


class CountedExamples(Sequence[Example]):
    """Examples whose sizes are known without reading their tokens."""

    @abstractmethod
    def lengths(self) -> Counts: ...

    @abstractmethod
    def target_counts(self) -> Counts: ...

    @abstractmethod
    def first_targets(self) -> Counts: ...


def lengths_of(examples: Sequence[Example]) -> Counts:
    return examples.lengths() if isinstance(examples, CountedExamples) else np.fromiter(map(len, examples), np.int64)


def first_targets_of(examples: Sequence[Example]) -> Counts:
    """Where each example's first target lies."""
    if isinstance(examples, CountedExamples):
        return examples.first_targets()
    firsts = (next((i for i, label in enumerate(x.labels) if i and label != IGNORED), len(x)) for x in examples)
    return np.fromiter(firsts, np.int64)


def targets_in(examples: Sequence[Example]) -> int:
    if isinstance(examples, CountedExamples):
        return int(examples.target_counts().sum())
    return sum(example.target_count for example in examples)
