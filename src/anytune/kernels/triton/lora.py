"""LoRA's thin matmuls for all adapters that share an input, straight from their fp32 matrices.

A thin matrix is [width, rank]: a B, or the transpose of an A. `starts` and `widths` give the columns of the wide tensor
that each belongs to, and `low` has a rank's worth of columns for each. Dropout's masks are made in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels import counter_hash
from anytune.kernels.triton.common import is_kept
from anytune.kernels.triton.launch import Tiling, launch_tiled

# Up to this many tokens, tiles are short to keep the device busy, and a gradient is summed by one program.
_FEW_TOKENS = 2048
# About how many programs the gradients of more tokens are cut into.
_GRAD_PROGRAMS = 1024
_SHRINK = {True: Tiling(32, 128, 128, 3), False: Tiling(64, 128, 128, 3)}
_EXPAND = Tiling(64, 128, 128, 1)
_GRADS = Tiling(64, 128, 128, 3)
# Triton would compile again whenever one of these is 1 or a multiple of 16.
_COUNTS = ["tokens", "threshold"]


@triton.jit
def _pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    picked = values[0]
    for other in tl.static_range(1, len(values)):
        picked = tl.where(index == other, values[other], picked)
    return picked


@triton.jit
def _thin_tile(
    columns: tl.tensor, width: tl.tensor, RANK: tl.constexpr, PADDED: tl.constexpr, IS_B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of some rows of a thin matrix, [columns, PADDED], and which of them exist."""
    columns, ranks = columns[:, None], tl.arange(0, PADDED)[None, :]
    offsets = columns * RANK + ranks if IS_B else ranks * width + columns
    return offsets, (columns >= 0) & (columns < width) & (ranks < RANK)


@triton.jit
def _low_tile(
    rows: tl.tensor, tokens: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of one adapter's part of some rows of `low`, [rows, PADDED], and which of them exist."""
    rows, ranks = rows[:, None], tl.arange(0, PADDED)[None, :]
    return (rows.to(tl.int64) * COUNT + index) * RANK + ranks, (rows < tokens) & (ranks < RANK)


@triton.jit
def _wide_tile(
    rows: tl.tensor, tokens: tl.tensor, columns: tl.tensor, width: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = rows[:, None], columns[None, :]
    return rows.to(tl.int64) * stride + columns, (rows < tokens) & (columns < width)


@triton.jit
def _dropped(
    values: tl.tensor, rows: tl.tensor, columns: tl.tensor, key_ptr: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    return tl.where(is_kept(rows[:, None], columns[None, :], key_ptr, threshold), values, tl.zeros_like(values))


@triton.jit(do_not_specialize=_COUNTS)
def lora_shrink_kernel(
    wide_ptr: tl.tensor,
    stride: tl.tensor,
    thin_ptrs: tl.tuple,
    starts: tl.tuple,
    widths: tl.tuple,
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    threshold: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_B: tl.constexpr,
    DROPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Neighbouring programs read the same rows, which then come from the cache.
    COUNT: tl.constexpr = len(starts)
    index, rows = tl.program_id(0) % COUNT, tl.program_id(0) // COUNT * ROWS + tl.arange(0, ROWS)
    thin_ptr, width = _pick(thin_ptrs, index), _pick(widths, index)
    wide_ptr += _pick(starts, index)
    total = tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        at, inside = _wide_tile(rows, tokens, columns, width, stride)
        wide = tl.load(wide_ptr + at, mask=inside, other=0.0)
        if DROPS:
            wide = _dropped(wide, rows, columns, keys_ptr + 2 * index, threshold)
        thin_at, in_thin = _thin_tile(columns, width, RANK, PADDED, IS_B)
        total = tl.dot(wide, tl.load(thin_ptr + thin_at, mask=in_thin, other=0.0).to(wide.dtype), total)
    low_at, in_low = _low_tile(rows, tokens, index, COUNT, RANK, PADDED)
    tl.store(out_ptr + low_at, total * scale, mask=in_low)


@triton.jit(do_not_specialize=_COUNTS)
def lora_expand_kernel(
    out_ptr: tl.tensor,
    out_width: tl.tensor,
    low_ptr: tl.tensor,
    thin_ptrs: tl.tuple,
    starts: tl.tuple,
    widths: tl.tuple,
    onto_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    threshold: tl.tensor,
    tokens: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_B: tl.constexpr,
    DROPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(out_width, COLUMNS)
    rows, first = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS), tl.program_id(0) % tiles * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in tl.static_range(len(starts)):
        if (first + COLUMNS > starts[index]) & (first < starts[index] + widths[index]):
            low_at, in_low = _low_tile(rows, tokens, index, len(starts), RANK, PADDED)
            thin_at, in_thin = _thin_tile(columns - starts[index], widths[index], RANK, PADDED, IS_B)
            low = tl.load(low_ptr + low_at, mask=in_low, other=0.0)
            thin = tl.trans(tl.load(thin_ptrs[index] + thin_at, mask=in_thin, other=0.0).to(low.dtype))
            if DROPS:
                total += _dropped(tl.dot(low, thin), rows, columns, keys_ptr + 2 * index, threshold)
            else:
                total = tl.dot(low, thin, total)
    at, inside = _wide_tile(rows, tokens, columns, out_width, out_width)
    if skip_ptr is not None:
        total += tl.load(skip_ptr + at, mask=inside).to(tl.float32)
    if onto_ptr is not None:
        total += tl.load(onto_ptr + at, mask=inside).to(tl.float32)
        # In place, threads that hold copies of one element must all read it before any writes it.
        tl.debug_barrier()
    tl.store(out_ptr + at, total, mask=inside)


@triton.jit
def _thin_grad(
    out_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    low_ptr: tl.tensor,
    index: tl.tensor,
    keys_ptr: tl.tensor,
    threshold: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    IS_B: tl.constexpr,
    DROPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums one tile of a thin matrix's gradient over this program's share of the tokens."""
    columns, total = first + tl.arange(0, COLUMNS), tl.zeros([COLUMNS, PADDED], tl.float32)
    for start in range(tl.program_id(1) * ROWS, tokens, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)
        at, inside = _wide_tile(rows, tokens, columns, width, stride)
        wide = tl.load(wide_ptr + at, mask=inside, other=0.0)
        if DROPS:
            wide = _dropped(wide, rows, columns, keys_ptr + 2 * index, threshold)
        low_at, in_low = _low_tile(rows, tokens, index, COUNT, RANK, PADDED)
        total = tl.dot(tl.trans(wide), tl.load(low_ptr + low_at, mask=in_low, other=0.0), total)
    thin_at, in_thin = _thin_tile(columns, width, RANK, PADDED, IS_B)
    tl.store(out_ptr + thin_at, total, mask=in_thin)


@triton.jit(do_not_specialize=_COUNTS)
def lora_grads_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    x_width: tl.tensor,
    low_grad_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_stride: tl.tensor,
    starts: tl.tuple,
    widths: tl.tuple,
    low_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    offsets: tl.tuple,
    keys_ptr: tl.tensor,
    threshold: tl.tensor,
    tokens: tl.tensor,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    DROPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each adapter's tiles are those of A and then those of B, as its gradients lie from its offset on."""
    COUNT: tl.constexpr = len(starts)
    index, first = tl.program_id(0) % COUNT, tl.program_id(0) // COUNT * COLUMNS
    out_ptr += tl.program_id(1).to(tl.int64) * size + _pick(offsets, index)
    b_first, width = first - tl.cdiv(x_width, COLUMNS) * COLUMNS, _pick(widths, index)
    if b_first < 0:
        of_a = out_ptr, x_ptr, x_stride, x_width, first, low_grad_ptr
        _thin_grad(*of_a, index, keys_ptr, threshold, tokens, COUNT, RANK, PADDED, False, DROPS, ROWS, COLUMNS)
    elif b_first < width:
        of_b = out_ptr + RANK * x_width, grad_ptr + _pick(starts, index), grad_stride, width, b_first, low_ptr
        _thin_grad(*of_b, index, keys_ptr, threshold, tokens, COUNT, RANK, PADDED, True, False, ROWS, COLUMNS)


def _constants(rank: int, keys: Tensor | None) -> dict[str, Any]:
    return {"RANK": rank, "PADDED": max(1 << (rank - 1).bit_length(), 16), "DROPS": keys is not None}


def _dropout(keys: Tensor | None, rate: float, stand_in: Tensor) -> tuple[Tensor, int]:
    return stand_in if keys is None else keys, counter_hash.drop_threshold(rate)


def _placed(thin: Sequence[Tensor], starts: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    return tuple(thin), tuple(starts), tuple(matrix.shape[0] for matrix in thin)


def _with_dense_rows(wide: Tensor) -> Tensor:
    return wide if wide.stride(1) == 1 else wide.contiguous()


def lora_shrink(
    wide: Tensor, thin: Sequence[Tensor], starts: Sequence[int], keys: Tensor | None, rate: float, scale: float
) -> Tensor:
    wide, tokens, rank = _with_dense_rows(wide), wide.shape[0], thin[0].shape[1]
    low, constants = wide.new_empty((tokens, len(thin) * rank)), _constants(rank, keys)
    tiling = _SHRINK[tokens <= _FEW_TOKENS]
    # A larger rank takes fewer columns at a time, so that the tiles fit the smallest shared memory.
    constants |= {
        "IS_B": thin[0].stride(1) == 1,
        "ROWS": tiling.own,
        "COLUMNS": tiling.visited * 16 // constants["PADDED"],
    }
    inputs = wide, wide.stride(0), *_placed(thin, starts), low, *_dropout(keys, rate, low), tokens, float(scale)
    launch_tiled(lora_shrink_kernel, (-(-tokens // tiling.own) * len(thin),), tiling, *inputs, **constants)
    return low


def lora_expand(
    out: Tensor,
    low: Tensor,
    thin: Sequence[Tensor],
    starts: Sequence[int],
    keys: Tensor | None,
    rate: float,
    onto: Tensor | None,
    skip: Tensor | None,
) -> None:
    (tokens, width), tiling, constants = out.shape, _EXPAND, _constants(thin[0].shape[1], keys)
    constants |= {"IS_B": thin[0].stride(1) == 1, "ROWS": tiling.own, "COLUMNS": tiling.visited}
    addends = onto, None if skip is None else skip.contiguous()
    inputs = out, width, low, *_placed(thin, starts), *addends, *_dropout(keys, rate, low), tokens
    grid = (-(-tokens // tiling.own) * -(-width // tiling.visited),)
    launch_tiled(lora_expand_kernel, grid, tiling, *inputs, **constants)


def lora_grads(
    x: Tensor,
    low_grad: Tensor,
    grad: Tensor,
    low: Tensor,
    starts: Sequence[int],
    widths: Sequence[int],
    keys: Tensor | None,
    rate: float,
) -> Tensor:
    """Each share of the tokens gets sums of its own, since atomic additions would give other bits on each run."""
    x, grad, (tokens, inner), tiling = _with_dense_rows(x), _with_dense_rows(grad), x.shape, _GRADS
    rank, count = low.shape[1] // len(widths), len(widths)
    offsets = tuple(rank * (inner * index + sum(widths[:index])) for index in range(count))
    size, tiles = rank * (inner * count + sum(widths)), -(-inner // tiling.own) + -(-max(widths) // tiling.own)
    shares = max(min(_GRAD_PROGRAMS // (tiles * count), tokens // 512), 1) if tokens > _FEW_TOKENS else 1
    sums = x.new_empty((shares, size), dtype=torch.float32)
    inputs = x, x.stride(0), inner, low_grad, grad, grad.stride(0), tuple(starts), tuple(widths), low
    rest = sums, size, offsets, *_dropout(keys, rate, low), tokens
    constants = _constants(rank, keys)
    constants |= {"ROWS": tiling.visited // (1 + (rank > 32)), "COLUMNS": tiling.own}
    launch_tiled(lora_grads_kernel, (tiles * count, shares), tiling, *inputs, *rest, **constants)
    return sums[0] if shares == 1 else sums.sum(0)
