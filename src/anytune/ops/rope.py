"""Rotary position embedding in transformers' layout: dimension i pairs with i + head_dim / 2."""

from typing import Any

import torch
from torch import Tensor

from anytune.ops.dispatch import Samples, with_kernel


def _example(make: Samples) -> tuple[Any, ...]:
    # A slice of wider rows, rotated in place, as the attention half does it.
    x = make.normal(5, 7, 48)[:, :5]
    return x, *make.normal(2, 5, 24, dtype=torch.float32), x, False


@with_kernel(_example)
def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    """Rotate [tokens, heads, head_dim] into `out`, which may be `x`.

    `cos` and `sin` are fp32 [tokens, head_dim / 2]. The inverse rotation is also the backward pass.
    """
    cos, sin, sign = cos[:, None], sin[:, None], -1 if inverse else 1
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos).addcmul_(second, sin, value=-sign), (second * cos).addcmul_(first, sin, value=sign)
    for target, half in zip(out.chunk(2, dim=-1), halves, strict=True):
        target.copy_(half)
