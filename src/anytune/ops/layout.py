"""Flat batches: tokens laid end to end, with a layout that says which earlier tokens each may see."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.device import send
from anytune.images.spans import Spans
from anytune.kernels.visits import Visibility
from anytune.ops.image_layout import ImageLayout


@dataclass(frozen=True, eq=False)
class Layout:
    """Segments laid end to end, one for each row. A token sees the earlier tokens of its own row.

    A row may start with tokens of the row before it, and its segment then holds only the rest. What the first row
    shares is in a prefix KV cache: those keys and values come first, before the segments' own.
    """

    # Lengths stay on the host, so that no op waits for the device to learn a size.
    lengths: tuple[int, ...]
    bounds: Tensor  # int32 [rows + 1]
    positions: Tensor  # int64 [tokens], from 0 in each row
    # How many tokens each row shares. Empty if none does.
    shared: tuple[int, ...] = ()
    # Each row's last position plus one, where a caller chose the positions.
    reaches: tuple[int, ...] = ()
    images: ImageLayout | None = None

    @classmethod
    def of(
        cls, lengths: Sequence[int], device: torch.device, shared: Sequence[int] = (), images: Sequence[Spans] = ()
    ) -> "Layout":
        """`images` has those of each segment's whole row."""
        starts = shared or [0] * len(lengths)
        positions = torch.cat([torch.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])
        shared, placed = tuple(shared) if any(shared) else (), ImageLayout.of(images, starts, lengths, device)
        return cls(tuple(lengths), _bounds(lengths), positions, shared, images=placed).to(device)

    def to(self, device: torch.device) -> "Layout":
        return replace(self, bounds=send(self.bounds, device), positions=send(self.positions, device))

    @property
    def tokens(self) -> int:
        return len(self.positions)

    @property
    def cached(self) -> int:
        """How many keys come from a prefix KV cache."""
        return self.shared[0] if self.shared else 0

    @functools.cached_property
    def row_lengths(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.lengths, self.shared, strict=True))) if self.shared else self.lengths

    @property
    def longest(self) -> int:
        return max(self.row_lengths)

    @functools.cached_property
    def spans(self) -> list[list[range]]:
        """For each row, the ranges of keys that it sees, in order. The last range is the row's own segment."""
        rows, end = [[range(self.cached)]], self.cached
        for length, wanted in zip(self.lengths, self.shared or itertools.repeat(0), strict=False):
            starts = itertools.accumulate(map(len, rows[-1]), initial=0)
            prefix = [span[: wanted - start] for span, start in zip(rows[-1], starts, strict=False) if start < wanted]
            rows.append([*prefix, range(end, end + length)])
            end += length
        return rows[1:]

    @functools.cached_property
    def tables(self) -> "Tables":
        return Tables(self.spans, self.positions.device, bool(self.shared))

    @functools.cached_property
    def key_index(self) -> Tensor:
        """The indices that gather the keys of whole rows, end to end."""
        spans = itertools.chain.from_iterable(self.spans)
        return send(torch.cat([torch.arange(span.start, span.stop) for span in spans]), self.bounds.device)

    @functools.cached_property
    def key_bounds(self) -> Tensor:
        """Like `bounds`, for the keys that `key_index` gathers."""
        return send(_bounds(self.row_lengths), self.bounds.device) if self.shared else self.bounds


class Tables:
    """What our GPU kernel for attention knows of a layout. Each table is made when it is first asked for."""

    def __init__(self, spans: list[list[range]], device: torch.device, is_shared: bool) -> None:
        self._spans, self._device, self.is_shared = spans, device, is_shared
        self._visibilities: dict[int | None, Visibility] = {}
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def get(self, window: int | None, method: str, *sizes: int) -> Tensor:
        """The result of a method of `Visibility`, on the device."""
        if (key := (window, method, *sizes)) not in self._made:
            if window not in self._visibilities:
                self._visibilities[window] = Visibility.of(self._spans, window)
            table = getattr(self._visibilities[window], method)(*sizes)
            self._made[key] = send(torch.from_numpy(table), self._device)
        return self._made[key]


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@dataclass(frozen=True)
class FlatBatch:
    """The tensors of one micro-batch."""

    input_ids: Tensor  # [tokens]
    layout: Layout
    # The positions that predict a trained token, and those tokens. A position where rows fork may come twice.
    label_positions: Tensor  # [labels]
    labels: Tensor  # [labels]
    # How many rows share each label; None if no label is shared.
    label_counts: Tensor | None = None  # fp32 [labels]


def rounded_size(size: int) -> int:
    """The next of a few sizes: multiples of 16, and eight for each doubling. It is at most an eighth larger."""
    return size + -size % max(1 << size.bit_length() >> 4, 16)


def even_slices(tokens: int, most: int) -> list[slice]:
    """The fewest slices of nearly equal size that hold at most `most` tokens each. There is always at least one."""
    count = max(-(-tokens // most), 1)
    return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]
