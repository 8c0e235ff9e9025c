"""DoRA, which scales each column of a LoRA layer's output by g = magnitude / norm.

The norms are those of the rows of W + scale * B A. They come from thin products, never from that sum itself:

    norm^2 = |W|^2 + 2 scale <W A.T, B> + scale^2 <B A A.T, B>

With z the adapted output without its bias, y = g * z + b. As in PEFT, the norm is a constant to backward, and dropout
reaches the base weight too: with d = (dropout(x) - x) W.T, y = g * (z + d) - d + b.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.hardware.self_tests import Samples
from anytune.ops.adapters import Adapter, Projection, ReplacedRows, masked
from anytune.ops.autograd import GradScale
from anytune.ops.dispatch import with_kernel
from anytune.ops.matmul import DecodeBuffers, Matrices, Weight, multiply, transposed

# Values of a weight that are upcast at a time.
_PIECE = 1 << 22


class LoopBuffers(DecodeBuffers):
    """Decode buffers that also cache DoRA's norms. The training loop clears `of_trained` when weights change."""

    def __init__(self) -> None:
        super().__init__()
        self.of_frozen: dict[Hashable, Tensor] = {}
        self.of_trained: dict[Hashable, Tensor] = {}


@torch.no_grad()
def row_norms(weight: Weight, adapter: Adapter | None) -> Tensor:
    """The fp32 length of each row of `weight` [out, in], with the adapter's update if there is one."""
    matrix = _dense(weight)
    squares = _squares(matrix)
    return (squares if adapter is None else _with_update(squares, matrix, adapter, torch.float32)).sqrt()


@torch.no_grad()
def inverse_norms(
    weight: Weight,
    matrix: Weight,
    adapter: Adapter,
    rows: ReplacedRows | None,
    buffers: DecodeBuffers | None,
    dtype: torch.dtype,
) -> Tensor:
    """1 / `row_norms`. `matrix` is the same weight in the form that a matmul in `dtype` takes.

    A row of zeros has no direction. It stays zero, where PEFT would make the whole loss NaN.
    """
    frozen, trained = (buffers.of_frozen, buffers.of_trained) if isinstance(buffers, LoopBuffers) else ({}, {})
    stored = weight if isinstance(weight, Tensor) else weight.packed
    key = _cache_key(stored), dtype

    def compute() -> Tensor:
        squares = _cached(trained if stored.requires_grad else frozen, key, lambda: _squares(_dense(matrix)))
        squares = _with_update(squares, matrix, adapter, dtype)
        if rows is not None:
            squares[rows.ids] = row_norms(rows.values, replace(adapter, b=adapter.b[rows.ids])).square()
        return squares.rsqrt().masked_fill_(squares == 0, 0)

    return _cached(trained, (key, _cache_key(adapter.a), _cache_key(adapter.b), adapter.scale), compute)


def _cache_key(tensor: Tensor) -> Hashable:
    """Identifies a tensor's memory. The key keeps the storage alive, so no other tensor can take its address."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _cached(cache: dict[Hashable, Tensor], key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
    if key not in cache:
        cache[key] = compute()
    return cache[key]


def _dense(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    return weight.decode_into(torch.empty(weight.shape, dtype=torch.float32, device=weight.device))


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(_PIECE // matrix.shape[1], 1))


def _squares(matrix: Tensor) -> Tensor:
    # Only a CPU makes an fp32 copy in order to upcast.
    pieces = _pieces(matrix) if matrix.is_cpu else [matrix]
    return torch.cat([torch.linalg.vector_norm(piece, dim=1, dtype=torch.float32) for piece in pieces]).square_()


def _with_update(squares: Tensor, matrix: Any, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    """Turn the squared norms of W's rows into those of the adapted weight's.

    Only W A.T is computed in `dtype`. Its term is the small one, so its rounding hardly shows.
    """
    a, b = adapter.a.to(squares), adapter.b.to(squares)

    def along_a(part: Any) -> Tensor:
        return multiply(a.new_empty((len(a), part.shape[0]), dtype=dtype), a.to(dtype), transposed(part))

    needs_cast = isinstance(matrix, Tensor) and matrix.dtype != dtype
    crossed = (torch.cat([along_a(x) for x in _pieces(matrix)], 1) if needs_cast else along_a(matrix)).float()
    gram = multiply(a.new_empty(len(a), len(a)), a, a.T)
    multiply(crossed, gram, b.T, crossed, adapter.scale / 2)
    return torch.add(squares, crossed.mul_(b.T).sum(0), alpha=2 * adapter.scale).clamp_(min=0)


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
    grad32 = grad.float()
    return (grad32 * factors).to(grad.dtype), (grad32 * x).sum(0)


@dataclass(frozen=True)
class _Member:
    """One of the joined projections, with its index among them and its columns of their output."""

    projection: Projection
    index: int
    columns: slice

    def matrix(self, matrices: Matrices) -> Any:
        first = matrices[0]
        return first[self.columns] if len(matrices) == 1 and isinstance(first, Tensor) else matrices[self.index]


@dataclass(frozen=True)
class DropoutChange(_Member):
    """The term d: what one adapter's dropout changes in the output of the base weight."""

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
    """DoRA's scaling for one call of joined projections. Those without a magnitude keep a factor of 1."""

    def __init__(self, placed: Sequence[tuple[Projection, slice]], dtype: torch.dtype) -> None:
        places = [_Member(projection, index, columns) for index, (projection, columns) in enumerate(placed)]
        self._adapted = [(place, x) for place in places if (x := place.projection.adapter) is not None]
        self._scaled = [(place, x, x.magnitude) for place, x in self._adapted if x.magnitude is not None]
        self._dtype, self.parameters = dtype, [magnitude for *_, magnitude in self._scaled]
        # The first forward finds the inverse norms and the factors, and later tiles and chunks reuse them.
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

    def _changes(self, keys: Sequence[Tensor | None]) -> list[DropoutChange]:
        """The term d of each DoRA adapter with dropout. If any adapter has dropout, each has an entry in `keys`."""
        return [
            DropoutChange(place.projection, place.index, place.columns, key, adapter.dropout)
            for (place, adapter), key in zip(self._adapted, keys, strict=False)
            if key is not None and adapter.magnitude is not None
        ]

    def forward(
        self, x: Tensor, z: Tensor, bias: Tensor | None, matrices: Matrices, keys: Sequence[Tensor | None]
    ) -> Tensor:
        """The output y. `z` is changed in place to z + d, which backward needs."""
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
    ) -> tuple[Tensor, list[Tensor], list[tuple[DropoutChange, Tensor]]]:
        """The gradients of `z`, of each magnitude, and of each d."""
        z_grad, sums = scale_columns_backward(grad, z, self._factors)
        sums = scale.restore(sums, torch.float32)
        grads = [
            sums[place.columns] * inverse for (place, *_), inverse in zip(self._scaled, self._inverses, strict=True)
        ]
        changes = self._changes(keys)
        d_grads = [scale_columns(grad[:, x.columns], self._factors[x.columns] - 1, None) for x in changes]
        return z_grad, grads, list(zip(changes, d_grads, strict=True))
