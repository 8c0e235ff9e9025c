"""4-bit decode, nested scales included, straight to the output's dtype."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

_BLOCK = 64
_GROUP = 256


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
    # A larger block is decoded as SHARING of these, which have one scale.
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
