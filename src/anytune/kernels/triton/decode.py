"""Decodes NF4, int8 and FP8 weights straight to the output's dtype. FP8 bytes are looked up, so any GPU will do."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

_BLOCK = 64
_GROUP = 256
# One tile size for every width, so that the kernel that passed its self-test is the one that runs.
_TILE = 1024


@triton.jit
def nf4_decode_kernel(
    out_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scale_codes_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    offset: tl.tensor,
    size: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    NESTED: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    present = blocks * BLOCK < size
    # A stored block larger than BLOCK is decoded as SHARING smaller blocks with one scale.
    stored = blocks // SHARING
    if NESTED:
        scale_index = tl.load(scales_ptr + stored, mask=present, other=0).to(tl.int32)
        group_scale = tl.load(group_scales_ptr + stored // GROUP, mask=present, other=0.0)
        scale = tl.load(scale_codes_ptr + scale_index) * group_scale + offset
    else:
        scale = tl.load(scales_ptr + stored, mask=present, other=0.0)

    byte_index = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(packed_ptr + byte_index, mask=2 * byte_index < size, other=0).to(tl.int32)
    values = tl.interleave(tl.load(codes_ptr + (packed >> 4)), tl.load(codes_ptr + (packed & 15)))
    index = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out_ptr + index, values * scale, mask=index < size)


def nf4_decode(
    out: Tensor,
    packed: Tensor,
    codes: Tensor,
    scales: Tensor,
    scale_codes: Tensor,
    group_scales: Tensor | None,
    offset: float,
    block: int,
) -> None:
    size, width, tile = out.numel(), min(block, _BLOCK), tile_for(out, _BLOCK * _GROUP)
    inputs = (out, packed, codes, scales, scale_codes, scales if group_scales is None else group_scales)
    sizes = {"BLOCKS": tile // width, "BLOCK": width, "GROUP": _GROUP, "SHARING": block // width}
    grid = (triton.cdiv(size, tile),)
    launch(nf4_decode_kernel, grid, tile, *inputs, float(offset), size, **sizes, NESTED=group_scales is not None)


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
