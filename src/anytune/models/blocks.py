"""Tensors that are read or made a block of rows at a time, since one fp32 copy of an embedding can take gigabytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK_VALUES = 1 << 21

Reader = Callable[[], Tensor]


def block_rows(shape: Sequence[int]) -> int:
    """It depends on a row's size alone, so the blocks of two tensors line up."""
    return max(1, _BLOCK_VALUES // max(1, math.prod(shape[1:])))


def split(tensor: Tensor) -> Iterator[Tensor]:
    yield from torch.atleast_1d(tensor).split(block_rows(tensor.shape))


@dataclass(frozen=True)
class Blockwise:
    """A reader that need not hold its whole tensor."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: Callable[[], Iterator[Tensor]]

    @classmethod
    def of(cls, read: Reader) -> "Blockwise":
        if isinstance(read, Blockwise):
            return read
        tensor = read()
        return cls(tensor.shape, tensor.dtype, lambda: split(tensor))

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def numbered(self) -> Iterator[tuple[int, Tensor]]:
        """Each block after the number of its first row."""
        return ((index * block_rows(self.shape), block) for index, block in enumerate(self.blocks()))

    def __call__(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        for rows, block in zip(split(whole), self.blocks(), strict=True):
            rows.copy_(block)
        return whole
