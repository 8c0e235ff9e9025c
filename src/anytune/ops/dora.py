"""The norms of the rows of W + scale * B A, which DoRA divides by.

They come from thin products, never from the adapted weight: |W|^2 + 2 scale <W A', B> + scale^2 <B A A', B>.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.ops.adapters import Adapter
from anytune.ops.matmul import multiply, transposed
from anytune.ops.replaced_rows import ReplacedRows
from anytune.ops.weights import DecodeBuffers, Weight

# Values of a weight that are widened at a time.
_PIECE = 1 << 22


class LoopBuffers(DecodeBuffers):
    """Also remembers norms, for a loop that says when trained weights may have changed."""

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
    """1 / `row_norms`, given the weight also as the `matrix` that a matmul in `dtype` takes.

    A row of zeros has no direction. It stays zero, where PEFT would make the whole loss NaN.
    """
    frozen, trained = (buffers.of_frozen, buffers.of_trained) if isinstance(buffers, LoopBuffers) else ({}, {})
    stored = weight if isinstance(weight, Tensor) else weight.packed
    place = _place(stored), dtype

    def compute() -> Tensor:
        squares = _remembered(trained if stored.requires_grad else frozen, place, lambda: _squares(_dense(matrix)))
        squares = _with_update(squares, matrix, adapter, dtype)
        if rows is not None:
            squares[rows.ids] = row_norms(rows.values, replace(adapter, b=adapter.b[rows.ids])).square()
        return squares.rsqrt().masked_fill_(squares == 0, 0)

    return _remembered(trained, (place, _place(adapter.a), _place(adapter.b), adapter.scale), compute)


def _place(tensor: Tensor) -> Hashable:
    """A key that holds its storage, which no other tensor can then take over."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _remembered(memory: dict[Hashable, Tensor], key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
    if key not in memory:
        memory[key] = compute()
    return memory[key]


def _dense(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    return weight.decode_into(torch.empty(weight.shape, dtype=torch.float32, device=weight.device))


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(_PIECE // matrix.shape[1], 1))


def _squares(matrix: Tensor) -> Tensor:
    # Only a CPU widens through a copy.
    pieces = _pieces(matrix) if matrix.is_cpu else [matrix]
    return torch.cat([torch.linalg.vector_norm(piece, dim=1, dtype=torch.float32) for piece in pieces]).square_()


def _with_update(squares: Tensor, matrix: Any, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    """Only W A' is computed in `dtype`. Its term is the small one, so its rounding hardly shows."""
    a, b = adapter.a.to(squares), adapter.b.to(squares)

    def along_a(part: Any) -> Tensor:
        return multiply(a.new_empty((len(a), part.shape[0]), dtype=dtype), a.to(dtype), transposed(part))

    needs_cast = isinstance(matrix, Tensor) and matrix.dtype != dtype
    crossed = (torch.cat([along_a(x) for x in _pieces(matrix)], 1) if needs_cast else along_a(matrix)).float()
    gram = multiply(a.new_empty(len(a), len(a)), a, a.T)
    multiply(crossed, gram, b.T, crossed, adapter.scale / 2)
    return torch.add(squares, crossed.mul_(b.T).sum(0), alpha=2 * adapter.scale).clamp_(min=0)
