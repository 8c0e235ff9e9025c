"""The tokens of a row that stand for an image."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from anytune.images.files import EncodedImage


@dataclass(frozen=True)
class ImageSpan:
    """An image at its place in a row. No token of a span is trained, and a row is never cut inside one."""

    image: EncodedImage
    # As a viewer shows it, before the processor scales it.
    width: int
    height: int
    start: int
    # The number of tokens that the processor writes: placeholders for the tower's features, and markers among them.
    length: int
    # Each run of placeholders, as its offset from `start` and its length.
    runs: tuple[tuple[int, int], ...]
    # The placeholders' rows and columns, if the model has multimodal positions.
    grid: tuple[int, ...]
    # The number of patches that the tower reads.
    patches: int

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def placeholders(self) -> Iterator[range]:
        return (range(self.start + offset, self.start + offset + length) for offset, length in self.runs)

    @property
    def feature_count(self) -> int:
        return sum(length for _, length in self.runs)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "image": self.image.digest}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], images: Mapping[str, EncodedImage]) -> "ImageSpan":
        """`images` has the span's image under its digest."""
        tuples = {"runs": tuple(map(tuple, fields["runs"])), "grid": tuple(fields["grid"])}
        values: dict[str, Any] = {**fields, **tuples, "image": images[fields["image"]]}
        return cls(**values)


Spans = tuple[ImageSpan, ...]


@dataclass(frozen=True)
class ImageLoad:
    """How many patches a job's images give its tower."""

    # In the largest image.
    largest: int
    # The most for each token of a training row, the mean in such a row, and the sum over rows with different images.
    per_token: float = 0.0
    per_row: float = 0.0
    distinct: float = 0.0


def images_digest(spans: Sequence[ImageSpan]) -> int:
    """A 64-bit hash of the images' bytes, and 0 for none. Runs store what follows from it, so it is fixed."""
    return xxhash.xxh3_64_intdigest(" ".join(span.image.digest for span in spans).encode()) if spans else 0


def by_digest(spans: Iterable[ImageSpan]) -> dict[str, EncodedImage]:
    return {span.image.digest: span.image for span in spans}


def prefix_keys(ids: list[int], spans: Sequence[ImageSpan]) -> list[int]:
    """The tokens as a prefix tree compares them: two placeholders are equal only if their images are."""
    keys = list(ids) if spans else ids
    for span in spans:
        for run in span.placeholders:
            keys[run.start : run.stop] = [-1 - int(span.image.digest, 16)] * len(run)
    return keys


def cut_outside(spans: Iterable[ImageSpan], end: int) -> int:
    """The last place, up to `end`, at which a row with these spans may be cut."""
    return next((span.start for span in spans if span.start < end < span.end), end)


def spans_before(spans: Iterable[ImageSpan], end: int) -> Spans:
    return tuple(span for span in spans if span.end <= end)
