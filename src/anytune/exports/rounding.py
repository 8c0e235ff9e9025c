"""Rounds trained weights to 16 bits without losing what they have learned.

Most of an update is smaller than half of bf16's step, so the nearest value would be the base's again. Each weight
therefore goes up or down by chance, in proportion to how near it is, which keeps the update on average.
"""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from anytune.models.loading.stored import Blockwise

_EXPONENT_BITS = 0x7F800000
# So few that adding a draw to a count of fp16's steps is exact in fp32.
_DRAWS = 2048


def draws_for(name: str, start: int, shape: torch.Size) -> Tensor:
    """In (0, 1), and the same for the same rows of a weight, so that an export can be repeated and checked."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}:{start}".encode()))
    return torch.randint(_DRAWS, shape, generator=generator, dtype=torch.float32).add_(0.5).div_(_DRAWS)


def by_chance(values: Tensor, dtype: torch.dtype, draws: Tensor) -> Tensor:
    """fp32 values, each moved to one of its two neighbours in `dtype`. A larger value never gives a smaller one."""
    limits = torch.finfo(dtype)
    powers = (values.contiguous().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    steps = powers.mul_(limits.eps).clamp_(min=max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
    return (values / steps).add_(draws).floor_().mul_(steps)


def rounded_by_chance(name: str, weight: Blockwise, dtype: torch.dtype) -> Blockwise:
    """It stays in fp32, and a cast to `dtype` is then exact."""

    def blocks() -> Iterator[Tensor]:
        return (by_chance(x.float(), dtype, draws_for(name, start, x.shape)) for start, x in weight.numbered())

    return Blockwise(weight.shape, torch.float32, blocks) if dtype.itemsize == 2 else weight
