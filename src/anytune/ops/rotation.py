"""Rotary position embedding in transformers' layout: dimension i pairs with i + head_dim / 2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.self_tests import Samples
from anytune.ops.autograd import Function
from anytune.ops.dispatch import with_kernel


def _examples(make: Samples, heads: int, head_dim: int) -> Iterator[tuple[Any, ...]]:
    for inverse in (False, True):
        # A slice of wider rows, rotated in place, as in the attention block. Some models rotate part of a head.
        x = make.normal(5, heads + 2, head_dim + 16 * inverse)[:, :heads, :head_dim]
        yield x, *(make.normal(5, head_dim // 2, dtype=torch.float32) for _ in range(2)), x, inverse


@with_kernel(_examples)
def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    """Rotate [tokens, heads, head_dim] into `out`, which may be `x`.

    `cos` and `sin` are fp32 [tokens, head_dim / 2]. The inverse rotation is also the backward pass.
    """
    cos, sin, sign = cos[:, None], sin[:, None], -1 if inverse else 1
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos).addcmul_(second, sin, value=-sign), (second * cos).addcmul_(first, sin, value=sign)
    for target, half in zip(out.chunk(2, dim=-1), halves, strict=True):
        target.copy_(half)


@dataclass(frozen=True)
class Angles:
    """RoPE's angles for a batch. They rotate the first 2 * pairs values of each head, and leave the rest alone."""

    cos: Tensor  # fp32 [tokens, pairs]
    sin: Tensor

    def on(self, device: torch.device) -> "Angles":
        return Angles(self.cos.to(device), self.sin.to(device))

    def rotate_(self, heads: Tensor, inverse: bool = False) -> None:
        """Rotate [tokens, heads, dim] in place, outside autograd."""
        width = 2 * self.cos.shape[1]
        rotated = heads if width == heads.shape[2] else heads[..., :width]
        rope_rotate(rotated, self.cos, self.sin, rotated, inverse)

    def rotated(self, heads: Tensor) -> Tensor:
        """A rotated copy of `heads`, which autograd can differentiate."""
        width = 2 * self.cos.shape[1]
        rotated = Rope.apply(heads[..., :width], self.cos, self.sin)
        return rotated if width == heads.shape[2] else torch.cat([rotated, heads[..., width:]], dim=2)


class Rope(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        rope_rotate(x, cos, sin, out := x.new_empty(x.shape), False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        rope_rotate(grad, cos, sin, out := grad.new_empty(grad.shape), True)
        return out, None, None
