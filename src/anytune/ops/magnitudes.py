"""DoRA's scaling of an output's columns by g = magnitude / norm. As in PEFT, the norm is a constant to backward.

With z the adapted output without its bias, y = g * z + b. As in PEFT, dropout then reaches the base weight too:
with d = (dropout(x) - x) W', y = g * (z + d) - d + b.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.dora import inverse_norms
from anytune.ops.dropout import masked
from anytune.ops.fp16_scale import GradScale
from anytune.ops.matmul import multiply, transposed
from anytune.ops.plain_projection import Projection
from anytune.ops.weights import Matrices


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


@dataclass(frozen=True)
class _Place:
    """A projection among the joined ones."""

    projection: Projection
    index: int
    columns: slice

    def matrix(self, matrices: Matrices) -> Any:
        first = matrices[0]
        return first[self.columns] if len(matrices) == 1 and isinstance(first, Tensor) else matrices[self.index]


@dataclass(frozen=True)
class Change(_Place):
    """What one adapter's dropout changes in the base weight's output: d."""

    key: Tensor
    rate: float

    def of(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """dropout(x) - x."""
        return masked(x, self.key, self.rate, self.rate / (1 - self.rate), -1.0, onto)

    def output(self, x: Tensor, matrices: Matrices) -> Tensor:
        weight, change = self.projection.weight, self.of(x)
        d = multiply(empty(x, (len(x), weight.shape[0])), change, transposed(self.matrix(matrices)))
        if self.projection.rows is not None and isinstance(weight, Tensor):
            self.projection.rows.correct_output(d, change, weight)
        return d

    def add_input_grad(self, x_grad: Tensor, d_grad: Tensor, matrices: Matrices) -> None:
        change_grad = multiply(empty(x_grad, x_grad.shape), d_grad, self.matrix(matrices))
        if self.projection.rows is not None and isinstance(weight := self.projection.weight, Tensor):
            self.projection.rows.correct_input_grad(change_grad, d_grad, weight)
        self.of(change_grad, x_grad)


class Magnitudes:
    """Of one call of joined projections. The columns of those without a magnitude keep a factor of 1."""

    def __init__(self, placed: Sequence[tuple[Projection, slice]], dtype: torch.dtype) -> None:
        places = [_Place(projection, index, columns) for index, (projection, columns) in enumerate(placed)]
        self._adapted = [(place, x) for place in places if (x := place.projection.adapter) is not None]
        self._scaled = [(place, x, x.magnitude) for place, x in self._adapted if x.magnitude is not None]
        self._dtype, self.parameters = dtype, [magnitude for *_, magnitude in self._scaled]
        # The first forward makes them and the factors, for all tiles and chunks.
        self._inverses: list[Tensor] = []

    @classmethod
    def of(cls, placed: Sequence[tuple[Projection, slice]], dtype: torch.dtype) -> Self | None:
        has_any = any(x.adapter is not None and x.adapter.magnitude is not None for x, _ in placed)
        return cls(placed, dtype) if has_any else None

    def _find_factors(self, z: Tensor, matrices: Matrices) -> None:
        self._factors = z.new_ones(z.shape[1], dtype=torch.float32)
        for place, adapter, magnitude in self._scaled:
            own = place.projection
            inverse = inverse_norms(own.weight, place.matrix(matrices), adapter, own.rows, own.buffers, self._dtype)
            self._factors[place.columns] = magnitude.detach() * inverse
            self._inverses.append(inverse)

    def _changes(self, keys: Sequence[Tensor | None]) -> list[Change]:
        """If any adapter has dropout, each has its own entry in `keys`."""
        return [
            Change(place.projection, place.index, place.columns, key, adapter.dropout)
            for (place, adapter), key in zip(self._adapted, keys, strict=False)
            if key is not None and adapter.magnitude is not None
        ]

    def forward(
        self, x: Tensor, z: Tensor, bias: Tensor | None, matrices: Matrices, keys: Sequence[Tensor | None]
    ) -> Tensor:
        """`z` becomes z + d, which backward needs."""
        if not self._inverses:
            self._find_factors(z, matrices)
        ds = [(change.columns, change.output(x, matrices)) for change in self._changes(keys)]
        for columns, d in ds:
            z[:, columns].add_(d)
        y = scale_columns(z, self._factors, bias)
        for columns, d in ds:
            y[:, columns].sub_(d)
        return y

    def backward(
        self, grad: Tensor, z: Tensor, keys: Sequence[Tensor | None], scale: GradScale
    ) -> tuple[Tensor, list[Tensor], list[tuple[Change, Tensor]]]:
        """The gradients of `z`, of each magnitude, and of each d."""
        z_grad, sums = scale_columns_backward(grad, z, self._factors)
        sums = scale.restore(sums, torch.float32)
        grads = [
            sums[place.columns] * inverse for (place, *_), inverse in zip(self._scaled, self._inverses, strict=True)
        ]
        changes = self._changes(keys)
        d_grads = [scale_columns(grad[:, x.columns], self._factors[x.columns] - 1, None) for x in changes]
        return z_grad, grads, list(zip(changes, d_grads, strict=True))
