"""DoRA's scaling of an output's columns by magnitude / norm. As in PEFT, the norm is a constant to backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.fp16_scale import GradScale


def _forward_examples(make: Samples) -> list[tuple[Any, ...]]:
    factors = make.normal(1100, dtype=torch.float32)
    return [(make.normal(5, 1100), factors, bias) for bias in (None, make.normal(1100))]


@with_kernel(_forward_examples, sized=False)
def scale_columns(x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    """`x * factors + bias`. The factors are fp32: they lie near 1, where 16 bits would lose what they have learned."""
    return (x * factors if bias is None else torch.addcmul(bias, x, factors)).to(x.dtype)


def _backward_examples(make: Samples) -> list[tuple[Any, ...]]:
    return [(make.normal(37, 1100), make.normal(37, 1100), make.normal(1100, dtype=torch.float32))]


@with_kernel(_backward_examples, sized=False)
def scale_columns_backward(grad: Tensor, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and in fp32 that of the factors."""
    wide = grad.float()
    return (wide * factors).to(grad.dtype), (wide * x).sum(0)


class Magnitudes:
    """The factors of one call of joined projections."""

    def __init__(self, placed: Sequence[tuple[Tensor, Tensor, slice]], width: int) -> None:
        """Each magnitude comes with its inverse norms and its columns. Other columns keep a factor of 1."""
        self._placed = placed
        self.factors = placed[0][1].new_ones(width)
        for magnitude, inverse, columns in placed:
            self.factors[columns] = magnitude.detach() * inverse

    def backward(self, grad: Tensor, unscaled: Tensor, scale: GradScale) -> tuple[Tensor, list[Tensor]]:
        """The gradient of the output before its scaling, and of each magnitude."""
        inner, sums = scale_columns_backward(grad, unscaled, self.factors)
        sums = scale.restore(sums, torch.float32)
        return inner, [(sums[columns] * inverse).to(x.dtype) for x, inverse, columns in self._placed]
