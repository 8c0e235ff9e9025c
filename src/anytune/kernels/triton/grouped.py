"""Grouped matmuls for a mixture of experts, whose rows are sorted by expert. `ends` says where each expert's rows end.

The host never reads `ends`. One program makes each sum, in a fixed order, so the bits are the same on each run.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import Tiling, device_of, launch_tiled

# The shortest side of `tl.dot` on every device. An adapter's rank is walked in such steps.
_STEP = tl.constexpr(16)
# Tiles of rows that run side by side, so that they share a weight's tiles in the cache.
_BAND = tl.constexpr(8)


@triton.jit
def _rows_of(ends_ptr: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0), tl.load(ends_ptr + expert)


@triton.jit
def _add_product(
    total: tl.tensor,
    a_ptr: tl.tensor,
    a_stride: tl.tensor,
    is_row: tl.tensor,
    b_ptr: tl.tensor,
    b_depth_stride: tl.tensor,
    b_column_stride: tl.tensor,
    is_column: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`total + a @ b`. The pointers are those of each tile's first value, so offsets within a tile fit in int32."""
    steps = tl.arange(0, DEPTH)
    a_places = tl.arange(0, total.shape[0])[:, None] * a_stride + steps[None, :]
    b_places = steps[:, None] * b_depth_stride + tl.arange(0, total.shape[1])[None, :] * b_column_stride
    for done in range(0, depth, DEPTH):
        a = tl.load(a_ptr + a_places, mask=is_row & (steps[None, :] < depth - done), other=0.0)
        b = tl.load(b_ptr + b_places, mask=is_column & (steps[:, None] < depth - done), other=0.0)
        total = tl.dot(a, b, total)
        a_ptr += DEPTH
        b_ptr += DEPTH * b_depth_stride
    return total


@triton.jit(do_not_specialize=["count", "slots", "has_bias"])
def grouped_matmul_kernel(
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    bias_ptr: tl.tensor,
    has_bias: tl.tensor,
    a_ptr: tl.tensor,
    depth: tl.tensor,
    b_ptr: tl.tensor,
    b_stride: tl.tensor,
    b_depth_stride: tl.tensor,
    b_column_stride: tl.tensor,
    low_ptr: tl.tensor,
    rank: tl.tensor,
    up_ptr: tl.tensor,
    up_stride: tl.tensor,
    up_depth_stride: tl.tensor,
    up_column_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each tile of rows has a slot. An expert's slots start at `start // ROWS + expert`, which leaves it enough."""
    in_band = _BAND * tl.cdiv(width, COLUMNS)
    band, place = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum(slots - band, _BAND)
    slot, left = band + place % height, place // height * COLUMNS
    others = tl.arange(0, EXPERTS)
    is_before = tl.load(ends_ptr + others, mask=others < count, other=0) // ROWS + others < slot
    expert = tl.sum((is_before & (others < count - 1)).to(tl.int32))
    start, end = _rows_of(ends_ptr, expert)
    top = start + (slot - start // ROWS - expert) * ROWS
    if top >= end:
        return

    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = rows < end - top, columns < width - left
    expert, top, left = expert.to(tl.int64), top.to(tl.int64), left.to(tl.int64)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    low_ptr, up_ptr = low_ptr + top * rank, up_ptr + expert * up_stride + left * up_column_stride
    total = _add_product(
        total, low_ptr, rank, is_row, up_ptr, up_depth_stride, up_column_stride, is_column, rank, _STEP
    )
    a_ptr, b_ptr = a_ptr + top * depth, b_ptr + expert * b_stride + left * b_column_stride
    total = _add_product(total, a_ptr, depth, is_row, b_ptr, b_depth_stride, b_column_stride, is_column, depth, DEPTH)
    if has_bias != 0:
        total += tl.load(bias_ptr + expert * width + left + columns, mask=is_column, other=0.0).to(tl.float32)
    out_ptr += top * width + left
    tl.store(out_ptr + (rows * width + columns), total.to(out_ptr.dtype.element_ty), mask=is_row & is_column)


@triton.jit
def grouped_outer_kernel(
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    low_ptr: tl.tensor,
    rank: tl.tensor,
    b_ptr: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    start, end = _rows_of(ends_ptr, expert)
    ranks = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, steps = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    low_ptr, b_ptr = low_ptr + start.to(tl.int64) * rank, b_ptr + start.to(tl.int64) * width
    low_places, b_places = ranks + steps[None, :] * rank, steps[:, None] * width + columns
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for top in range(start, end, DEPTH):
        low = tl.load(low_ptr + low_places, mask=(ranks < rank) & (steps[None, :] < end - top), other=0.0)
        b = tl.load(b_ptr + b_places, mask=(columns < width) & (steps[:, None] < end - top), other=0.0)
        total = tl.dot(low, b, total)
        low_ptr += DEPTH * rank
        b_ptr += DEPTH * width
    out_ptr += expert.to(tl.int64) * rank * width
    tl.store(out_ptr + (ranks * width + columns), total, mask=(ranks < rank) & (columns < width))


class _Tiles(NamedTuple):
    """Each program makes `rows` by `columns` sums, and adds `depth` terms to them at a time."""

    rows: int
    columns: int
    depth: int
    threads: int
    stages: int

    def launch(self, kernel: object, grid: tuple[int, ...], *args: object, **constants: int) -> None:
        tiling = Tiling(self.rows, self.depth, self.threads, self.stages)
        launch_tiled(kernel, grid, tiling, *args, **constants, ROWS=self.rows, COLUMNS=self.columns, DEPTH=self.depth)


def _tiles_for(out: Tensor) -> _Tiles:
    if out.shape[1] <= 64:
        return _Tiles(64, 16, 128, 128, 3)
    return _Tiles(128, 128, 64, 256, 3) if device_of(out).has_warp_groups else _Tiles(128, 128, 32, 256, 3)


def grouped_matmul(
    out: Tensor, a: Tensor, ends: Tensor, b: Tensor, bias: Tensor | None, update: tuple[Tensor, Tensor] | None
) -> None:
    """Fill contiguous `out` with `a @ b + bias + low @ up`. `b` and `up` are [experts, in, out], at any strides."""
    (rows, width), count, tiles = out.shape, len(ends), _tiles_for(out)
    slots = rows // tiles.rows + count
    inputs = [out, ends, count, slots, width, out if bias is None else bias.contiguous(), int(bias is not None)]
    inputs += (product := [a.contiguous(), a.shape[1], b, *b.stride()])
    if update is None:
        inputs += [product[0], 0, *product[2:]]
    else:
        inputs += [update[0].contiguous(), update[0].shape[1], update[1], *update[1].stride()]
    grid = (slots * -(-width // tiles.columns),)
    tiles.launch(grouped_matmul_kernel, grid, *inputs, EXPERTS=max(1 << (count - 1).bit_length(), 256))


def grouped_outer(out: Tensor, low: Tensor, b: Tensor, ends: Tensor) -> None:
    """Fill contiguous `out` [experts, rank, width] with `low.T @ b` over each expert's rows."""
    (count, rank, width), tiles = out.shape, _Tiles(16, 128, 64, 128, 3)
    grid = -(-rank // tiles.rows), -(-width // tiles.columns), count
    tiles.launch(grouped_outer_kernel, grid, out, ends, low.contiguous(), rank, b.contiguous(), width)
