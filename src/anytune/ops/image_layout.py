"""Where a flat batch's images lie: the tokens that their features replace, and their multimodal positions."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anytune.hardware.device import send
from anytune.images.spans import ImageSpan, Spans


class Block(NamedTuple):
    """A run of an image's placeholders, of which a segment computes some."""

    segment: int
    span: ImageSpan
    # The whole run and the computed part of it, as positions in the row.
    run: range
    computed: range
    # The computed part's first token in the flat batch, and its first feature among the image's.
    first_token: int
    first_feature: int


@dataclass(frozen=True, eq=False)
class ImageLayout:
    # For each segment: all the images of its row, and the positions in that row which it computes.
    spans: Sequence[Spans]
    segments: Sequence[range]
    device: torch.device

    @classmethod
    def of(
        cls, spans: Sequence[Spans], starts: Sequence[int], lengths: Sequence[int], device: torch.device
    ) -> "ImageLayout | None":
        """None if no row has an image."""
        segments = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        return cls(spans, segments, device) if any(spans) else None

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return list(self._blocks())

    def _blocks(self) -> Iterator[Block]:
        firsts = itertools.accumulate(map(len, self.segments), initial=0)
        for index, (spans, segment, first) in enumerate(zip(self.spans, self.segments, firsts, strict=False)):
            for span in (x for x in spans if x.end > segment.start):
                before = 0
                for run in span.placeholders:
                    if part := range(max(run.start, segment.start), min(run.stop, segment.stop)):
                        token, feature = first + part.start - segment.start, before + part.start - run.start
                        yield Block(index, span, run, part, token, feature)
                    before += len(run)

    @functools.cached_property
    def places(self) -> Tensor:
        """The flat batch's placeholders, block after block."""
        parts = [torch.arange(x.first_token, x.first_token + len(x.computed), device="cpu") for x in self.blocks]
        return send(torch.cat(parts), self.device)

    @functools.cached_property
    def axes(self) -> Tensor | None:
        """Each token's position in time, height and width, [3, tokens]. None unless the images have grids."""
        if not any(span.grid for spans in self.spans for span in spans):
            return None
        return send(torch.from_numpy(np.hstack(list(map(positions_on_axes, self.spans, self.segments)))), self.device)


def positions_on_axes(spans: Spans, tokens: range) -> NDArray[np.int64]:
    """Qwen's multimodal positions of some of a row's tokens, [3, tokens].

    An image's tokens count its rows and its columns from where it starts, and the text goes on after the larger count.
    """
    places = np.arange(tokens.start, tokens.stop, dtype=np.int64)
    axes = np.tile(places, (3, 1))
    for span in spans:
        (run,), width = span.placeholders, span.grid[1]
        index = (places - run.start).clip(0)
        within = np.stack([np.zeros_like(index), index // width, index % width]) - index
        axes += np.where(index < len(run), within, max(span.grid) - len(run))
    return axes
