"""Decodes NF4, int8 and FP8 weights straight to the output's dtype. FP8 bytes are looked up, so any GPU will do."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

_GROUP = tl.constexpr(256)
# One tile size for every width, so that the kernel that passed its self-test is the one that runs.
_TILE = 1024
# A tile of NF4 lies within one group of scales. Each thread decodes four runs, which keeps enough loads in flight.
_NF4_TILE, _RUNS_PER_THREAD = 4096, 4


@triton.jit
def _nf4_tile(
    out_ptr: tl.tensor, weight: tl.tuple, tile: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr, NESTED: tl.constexpr
) -> None:
    """A row of each tensor here is a run of 8 values, which one thread loads as 4 bytes and stores as 16."""
    size, packed_ptr, codes_ptr, scales_ptr, scale_codes_ptr, group_scales_ptr, offset = weight
    first, runs = tile * TILE, tl.arange(0, TILE // 8)[:, None]
    count = tl.minimum(size - first, TILE).to(tl.int32)
    scales = tl.load(scales_ptr + first // BLOCK + runs // (BLOCK // 8), mask=runs * 8 < count, other=0)
    if NESTED:
        group_scale = tl.load(group_scales_ptr + first // (BLOCK * _GROUP))
        scales = tl.load(scale_codes_ptr + scales.to(tl.int32)) * group_scale + offset
    byte_index = runs * 4 + tl.arange(0, 4)[None, :]
    # Written so, the compiler sees that the mask cuts no run of a weight whose size is a multiple of 16.
    is_byte = byte_index < count - count // 2
    packed = tl.load(packed_ptr + tile * (TILE // 2) + byte_index, mask=is_byte, other=0).to(tl.int32)
    values = tl.interleave(tl.load(codes_ptr + (packed >> 4)), tl.load(codes_ptr + (packed & 15)))
    index = runs * 8 + tl.arange(0, 8)[None, :]
    tl.store(out_ptr + first + index, values * scales, mask=index < count)


@triton.jit
def nf4_decode_kernel(
    out_ptr: tl.tensor, weights: tl.tuple, TILE: tl.constexpr, BLOCK: tl.constexpr, NESTED: tl.constexpr
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    for index in tl.static_range(len(weights)):
        size = tl.cast(weights[index][0], tl.int64)
        if (tile >= 0) & (tile * TILE < size):
            _nf4_tile(out_ptr, weights[index], tile, TILE, BLOCK, NESTED)
        out_ptr, tile = out_ptr + size, tile - tl.cdiv(size, TILE)


def nf4_decode(out: Tensor, parts: Sequence[tuple[Any, ...]]) -> None:
    weights = tuple(
        (size, packed, codes, scales, scale_codes, scales if groups is None else groups, float(offset))
        for size, packed, codes, scales, scale_codes, groups, offset, _ in parts
    )
    *_, groups, _, block = parts[0]
    grid, sizes = (sum(-(-part[0] // _NF4_TILE) for part in parts),), {"TILE": _NF4_TILE, "BLOCK": block}
    launch(nf4_decode_kernel, grid, _NF4_TILE // _RUNS_PER_THREAD, out, weights, **sizes, NESTED=groups is not None)


@triton.jit
def int8_decode_kernel(
    out_ptr: tl.tensor, packed_ptr: tl.tensor, scales_ptr: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(packed_ptr + row * width + columns, mask=columns < width, other=0).to(tl.float32)
    tl.store(out_ptr + row * width + columns, values * tl.load(scales_ptr + row), mask=columns < width)


def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    (rows, width), tile = out.shape, tile_for(out, _TILE)
    launch(int8_decode_kernel, (rows, triton.cdiv(width, tile)), tile, out, packed, scales, width, TILE=tile)


@triton.jit
def fp8_decode_kernel(
    out_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    run: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    codes = tl.load(packed_ptr + row * width + columns, mask=inside, other=0).to(tl.int32)
    scales = tl.load(scales_ptr + row * ((width + run - 1) // run) + columns // run, mask=inside, other=0.0)
    tl.store(out_ptr + row * width + columns, tl.load(levels_ptr + codes) * scales, mask=inside)


def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    (rows, width), tile = out.shape, tile_for(out, _TILE)
    launch(
        fp8_decode_kernel, (rows, triton.cdiv(width, tile)), tile, out, packed, levels, scales, run, width, TILE=tile
    )
