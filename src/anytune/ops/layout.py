"""Flat batches: tokens laid end to end, with a layout that says which earlier tokens each may see."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows laid end to end. A token sees the earlier tokens of its own row."""

    # Lengths stay on the host, so that no op waits for the device to learn a size.
    lengths: tuple[int, ...]
    bounds: Tensor  # int32 [rows + 1]
    positions: Tensor  # int64 [tokens], from 0 in each row

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Layout":
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        positions = torch.cat([torch.arange(length) for length in lengths])
        return cls(tuple(lengths), bounds.to(device), positions.to(device))

    def to(self, device: torch.device) -> "Layout":
        return Layout(self.lengths, self.bounds.to(device), self.positions.to(device))

    @property
    def tokens(self) -> int:
        return len(self.positions)

    @property
    def longest(self) -> int:
        return max(self.lengths)


@dataclass(frozen=True)
class FlatBatch:
    input_ids: Tensor  # [tokens]
    layout: Layout
    # The tokens whose successor is trained, and those successors.
    target_positions: Tensor  # [targets]
    targets: Tensor  # [targets]
