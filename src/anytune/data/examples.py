"""A row as token ids and labels, and the units of rows that a loss needs together."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from anytune.images.files import EncodedImage
from anytune.images.spans import ImageSpan, Spans, images_digest, spans_before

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


class Task(TypedDict):
    """What a row that the model completes has beside its prompt's tokens. The model sees none of it."""

    # The prompt as the row gave it: a text, or messages.
    prompt: str | list[dict[str, Any]]
    answer: str | None
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Example:
    # Where the row comes from, for messages: a file and a line, for instance.
    origin: str
    input_ids: list[int]
    # Unshifted: a token's own id where it is trained, else IGNORED.
    labels: list[int]
    uncut: Uncut | None = None
    # What a loss needs beside the tokens, as JSON: "preferred" or "task" from the data, and what an objective adds.
    extras: Mapping[str, Any] = field(default_factory=dict)
    images: Spans = ()

    @classmethod
    def of_prompt(cls, origin: str, input_ids: list[int], images: Spans = ()) -> "Example":
        return cls(origin, input_ids, [IGNORED] * len(input_ids), images=images)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], images: Mapping[str, EncodedImage]) -> "Example":
        """`images` has those of the row by their digests, since its JSON has no more of them."""
        spans = tuple(ImageSpan.from_json(span, images) for span in fields.get("images", ()))
        return cls(fields["origin"], fields["input_ids"], fields["labels"], extras=fields["extras"], images=spans)

    def to_json(self) -> dict[str, Any]:
        fields = {"origin": self.origin, "input_ids": self.input_ids, "labels": self.labels, "extras": self.extras}
        return fields | {"images": [span.to_json() for span in self.images]}

    def prompt(self, end: int) -> "Example":
        """The row's first tokens, with their images, as a prompt. `end` lies in no image."""
        return Example.of_prompt(self.origin, self.input_ids[:end], spans_before(self.images, end))

    def continued(self, input_ids: Sequence[int], labels: Sequence[int]) -> "Example":
        """The row with more tokens of text after it, and without its extras."""
        return Example(self.origin, [*self.input_ids, *input_ids], [*self.labels, *labels], images=self.images)

    def around_images(self) -> list[list[int]]:
        """The tokens before each image, and after the last."""
        ends = [0, *(x for span in self.images for x in (span.start, span.end)), len(self)]
        return [self.input_ids[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]

    def text_ids(self) -> list[int]:
        """The tokens that belong to no image."""
        return [token for run in self.around_images() for token in run] if self.images else self.input_ids

    def __len__(self) -> int:
        return len(self.input_ids)

    def with_extras(self, **more: Any) -> "Example":
        return replace(self, extras={**self.extras, **more})

    @property
    def task(self) -> Task | None:
        """Only a prompt for the model to complete has a task. None of its tokens is trained."""
        return self.extras.get("task")

    @property
    def label_count(self) -> int:
        """The number of trained tokens. Nothing predicts the first token, so its label does not count."""
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(IGNORED)

    @property
    def digest(self) -> int:
        """A hash of the tokens, labels and images, in 63 bits. Checkpoints store it, so its definition is fixed."""
        content = np.array([self.input_ids, self.labels], "<i4").data
        return (int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) ^ images_digest(self.images)) >> 1

    @property
    def first_label(self) -> int:
        """The position of the first trained token, or the row's length if it has none."""
        return next((i for i, label in enumerate(self.labels) if i and label != IGNORED), len(self))


# Rows that a loss needs together, such as a chosen and a rejected answer. Batching and ranks never part them.
Unit = tuple[Example, ...]


@dataclass(frozen=True)
class Units(Sequence[Unit]):
    """Each run of `size` rows as a unit. A row is read only when its unit is asked for."""

    rows: Sequence[Example]
    size: int = 1

    def __len__(self) -> int:
        return len(self.rows) // self.size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        first = range(len(self))[index] * self.size
        return tuple(self.rows[first : first + self.size])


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
    return np.fromiter((example.first_label for example in examples), np.int64)


def labels_in(examples: Sequence[Example]) -> int:
    """The number of trained tokens in all the examples."""
    if isinstance(examples, CountedExamples):
        return int(examples.label_counts().sum())
    return sum(example.label_count for example in examples)
