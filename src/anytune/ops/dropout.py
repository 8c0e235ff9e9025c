"""Dropout masks, kept as booleans. On a CPU, torch would convert them through temporaries outside the arena."""

import torch
from torch import Tensor

from anytune.hardware.arena import empty


def draw_mask(x: Tensor, rate: float) -> Tensor:
    """True where a value is kept."""
    kept = empty(x, x.shape, torch.bool)
    return kept.copy_(empty(x, x.shape, torch.int32).bernoulli_(1 - rate)) if x.is_cpu else kept.bernoulli_(1 - rate)


def masked(x: Tensor, kept: Tensor | None) -> Tensor:
    if kept is None:
        return x
    return empty(x, x.shape).copy_(kept).mul_(x) if x.is_cpu else x * kept


def add_masked(total: Tensor, x: Tensor, kept: Tensor) -> None:
    total.addcmul_(x, empty(x, x.shape).copy_(kept) if x.is_cpu else kept)
