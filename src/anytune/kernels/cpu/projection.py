"""The C kernel for joined projections with frozen weights and plain LoRA. `project` writes the structs of its source.

As in `products.py`, nothing here checks a shape, and no size is 0.
"""

import operator
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.products import (
    BLOCK_DEPTH,
    WIDEST_PANEL,
    Stored,
    address,
    call,
    int16_table,
    stored_matrix,
    table_size,
)

STORED, NORMED, GATED, GATED_GRAD = range(4)
# The floats that hold one slice of a quantised row.
_ROW_CELLS = BLOCK_DEPTH // 2 + 16
# The widest tile of ranks of any CPU, and the most floats by which a row of sums is padded.
_LANES, _SUMS_PADDING = 16, 144
# The fewest tokens that are worth a thread.
_LEAST_TOKENS = 12
_JOB, _MEMBER = struct.Struct("8q2f 8q2f 10q"), struct.Struct("8qfq 7qf0q")
# The prepacked weights that are in use, so that runs on one base share them.
_copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class Activation(NamedTuple):
    """How the kernel makes the rows of an activation, as `deferred.h` describes. The tensors' rows are dense."""

    kind: int
    values: Tensor
    width: int
    other: Tensor | None = None
    gelu: bool = False
    is_packed: bool = False
    eps: float = 0.0
    offset: float = 0.0


def _fields(x: Activation | None, width: int = 0) -> tuple[Any, ...]:
    if x is None:
        return STORED, 0, 0, 0, 0, width, 0, 0, 0.0, 0.0
    kind, values, width, other, *settings = x
    other_stride = 0 if other is None else other.stride(0)
    return kind, values.data_ptr(), address(other), values.stride(0), other_stride, width, *settings


_NO_GRAD = _fields(None)


class Members(NamedTuple):
    """The structs of joined projections for one direction. They point into tensors that the caller keeps alive."""

    structs: bytes
    widths: Sequence[int]
    depth: int
    int16: bool
    # The floats of work space for the packed adapters, and for each share's sums of their gradients.
    packed: int
    sums: int


def members_of(
    weights: Sequence[Stored],
    adapters: Sequence[Any],
    int16: bool,
    is_backward: bool = False,
    adapter_grads: Sequence[Tensor] = (),
    own_table: Tensor | None = None,
) -> Members:
    """Each weight has an adapter or None. Backward fills `adapter_grads`, the gradient of each A and B in turn."""
    widths, depth = [weight.shape[0] for weight in weights], weights[0].shape[1]
    structs, grads, packed, sums = b"", iter(adapter_grads), 0, 0
    for weight, width, adapter in zip(weights, widths, adapters, strict=True):
        table, of_adapter = own_table, (0, 0, 0, 0, 0, 0.0)
        if int16 and is_backward:
            table = int16_table(weight, False, width, (depth,))
        elif int16 and not structs:
            table = int16_table(weight, True, depth, widths)
        if adapter is not None:
            a_grad, b_grad = (next(grads).data_ptr(), next(grads).data_ptr()) if is_backward else (0, 0)
            rank = adapter.a.shape[0]
            of_adapter = adapter.a.data_ptr(), adapter.b.data_ptr(), a_grad, b_grad, rank, adapter.scale
            packed += (rank + -rank % _LANES) * ((width if is_backward else depth) + 1)
            sums += rank * (width + depth + 2 * _SUMS_PADDING) if is_backward else 0
        structs += _MEMBER.pack(*stored_matrix(weight, not is_backward), width, address(table), *of_adapter)
    return Members(structs, widths, depth, int16, packed, sums)


def project(
    out: Tensor | None,
    members: Members,
    x: Activation | None,
    low: Tensor | None,
    onto: Tensor | None = None,
    grad: Activation | None = None,
    low_grad: Tensor | None = None,
) -> None:
    """Forward fills `low`, which is `x` times each A, and `out`, which is the projections side by side plus `onto`.

    With `grad` it is backward, which fills `low_grad`, the adapters' gradients, and `out` with the gradient of `x`.
    An `out` of None is left out. All results are contiguous.
    """
    read = grad or x
    assert read is not None
    structs, widths, depth, int16, packed, sums = members
    tokens, ranks, row = read.values.shape[0], 0 if low is None else low.shape[1], 0
    if out is not None and (read.kind != STORED or (int16 and ranks)):
        row = sum(-(-k // BLOCK_DEPTH) for k in (widths if grad else (depth,))) * _ROW_CELLS if int16 else read.width
    # With as many tokens as ranks in each share, all the shares' sums are about as large as `x` and `grad` at most.
    shares = min(torch.get_num_threads(), -(-tokens // max(ranks if grad else 0, _LEAST_TOKENS)))
    operand = tokens * row + -tokens * row % _LANES
    work = empty(read.values, (operand + packed + shares * sums,))
    start = work.data_ptr()
    tensors = address(out), address(low), address(low_grad), address(onto), row and start, start + 4 * operand
    sizes = _stride_of(onto), tokens, ranks, shares
    call("project", _JOB.pack(*_fields(x, depth), *_fields(grad), *tensors, *sizes) + structs, len(widths))


def project_few(out: Tensor, members: Members, x: Activation, onto: Tensor | None) -> None:
    """Forward for a few tokens, in fp32. Each weight's rows are dense."""
    sizes = _stride_of(onto), out.shape[0], 0, 0
    job = _JOB.pack(*_fields(x), *_NO_GRAD, out.data_ptr(), 0, 0, address(onto), 0, 0, *sizes)
    call("project_few", job + members.structs, len(members.widths))


class Prepacked:
    """Forward in int16, from copies of the weights and adapters that the first call packs. Those must not change."""

    def __init__(self, weights: Sequence[Stored], adapters: Sequence[Any]) -> None:
        widths, depth = [weight.shape[0] for weight in weights], weights[0].shape[1]
        like, slices = torch.empty(0, dtype=torch.float32, device="cpu"), -(-depth // BLOCK_DEPTH)
        columns = [width + -width % WIDEST_PANEL for width in widths]
        key = tuple((stored_matrix(weight, True), *weight.shape) for weight in weights)
        if (copy := _copies.get(key)) is None:
            panels = (slices + (depth + -depth % 32) // 2) * sum(columns)
            copy = _copies[key] = empty(like, ((table := table_size(depth, widths)) + _LANES + panels,))
            copy[:table] = 0
        ranks = [0 if adapter is None else adapter.a.shape[0] for adapter in adapters]
        self._copy, self._members = copy, members_of(weights, adapters, False, own_table=copy)
        self._adapters = empty(like, (self._members.packed + _LANES + sum(map(operator.mul, ranks, columns)),))
        self._row, self._ranks, self._kernel = slices * _ROW_CELLS, sum(ranks), "prepack_and_project"

    def __call__(self, out: Tensor, x: Activation, onto: Tensor | None) -> None:
        work = out.new_empty((tokens := out.shape[0]) * (self._row + self._ranks))
        operand, shares = work.data_ptr(), min(torch.get_num_threads(), -(-tokens // _LEAST_TOKENS))
        tensors = out.data_ptr(), operand + 4 * tokens * self._row, 0, address(onto), operand, self._adapters.data_ptr()
        job = _JOB.pack(*_fields(x), *_NO_GRAD, *tensors, _stride_of(onto), tokens, self._ranks, shares)
        call(self._kernel, job + self._members.structs, len(self._members.widths))
        self._kernel = "project_prepacked"


def _stride_of(onto: Tensor | None) -> int:
    return onto.stride(0) if onto is not None and onto.ndim == 2 else 0
