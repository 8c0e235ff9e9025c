"""Dropout, and DoRA's scaling of columns. Tiles have one size, so one compilation serves most widths."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels import counter_hash
from anytune.kernels.triton.common import is_kept
from anytune.kernels.triton.launch import launch, tile_for

_TILE = 1024
# A program of DoRA's backward sums over this many rows.
_ROWS = 32


@triton.jit
def masked_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    key_ptr: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    if_kept: tl.tensor,
    if_dropped: tl.tensor,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    factors = tl.where(is_kept(row, columns, key_ptr, threshold), if_kept, if_dropped)
    at, present = row.to(tl.int64) * width + columns, columns < width
    values = tl.load(x_ptr + at, mask=present).to(tl.float32) * factors
    if ACCUMULATE:
        values += tl.load(out_ptr + at, mask=present).to(tl.float32)
    tl.store(out_ptr + at, values, mask=present)


@triton.jit
def scale_columns_kernel(
    x_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    HAS_BIAS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, present = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x_ptr + at, mask=present).to(tl.float32) * tl.load(factors_ptr + columns, mask=present)
    if HAS_BIAS:
        values += tl.load(bias_ptr + columns, mask=present).to(tl.float32)
    tl.store(out_ptr + at, values, mask=present)


@triton.jit
def scale_columns_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    strip = tl.program_id(0).to(tl.int64)
    row, columns = strip * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, present = row * width + columns[None, :], (row < rows) & (columns[None, :] < width)
    grad = tl.load(grad_ptr + at, mask=present, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + at, mask=present, other=0.0).to(tl.float32)
    factors = tl.load(factors_ptr + columns, mask=columns < width, other=0.0)
    tl.store(x_grad_ptr + at, grad * factors[None, :], mask=present)
    tl.store(sums_ptr + strip * width + columns, tl.sum(grad * x, axis=0), mask=columns < width)


def masked(x: Tensor, key: Tensor, rate: float, if_kept: float, if_dropped: float, onto: Tensor | None) -> Tensor:
    (rows, width), tile = x.shape, tile_for(x, _TILE)
    out = x.new_empty(x.shape) if onto is None else onto
    inputs = (x.contiguous(), out, key, width, counter_hash.drop_threshold(rate), float(if_kept), float(if_dropped))
    launch(masked_kernel, (rows, triton.cdiv(width, tile)), tile, *inputs, ACCUMULATE=onto is not None, TILE=tile)
    return out


def scale_columns(x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    (rows, width), tile, out = x.shape, tile_for(x, _TILE), x.new_empty(x.shape)
    inputs = (x.contiguous(), factors.contiguous(), factors if bias is None else bias.contiguous(), out, width)
    launch(scale_columns_kernel, (rows, triton.cdiv(width, tile)), tile, *inputs, HAS_BIAS=bias is not None, TILE=tile)
    return out


def scale_columns_backward(grad: Tensor, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Each strip of rows gets sums of its own, since atomic additions would give other bits on each run."""
    (rows, width), tile = grad.shape, tile_for(grad, 64 * _ROWS)
    grid = (triton.cdiv(rows, _ROWS), triton.cdiv(width, tile // _ROWS))
    x_grad, sums = grad.new_empty(grad.shape), grad.new_empty((grid[0], width), dtype=torch.float32)
    inputs = (grad.contiguous(), x.contiguous(), factors.contiguous(), x_grad, sums, rows, width)
    launch(scale_columns_backward_kernel, grid, tile, *inputs, ROWS=_ROWS, COLUMNS=tile // _ROWS)
    return x_grad, sums.sum(0)
