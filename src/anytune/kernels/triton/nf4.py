"""NF4 decode, nested scales included, straight to the output's dtype."""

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
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    present = blocks * BLOCK < size
    scale_index = tl.load(scales_ptr + blocks, mask=present, other=0).to(tl.int32)
    group_scale = tl.load(group_scales_ptr + blocks // GROUP, mask=present, other=0.0)
    scale = tl.load(scale_codes_ptr + scale_index) * group_scale + offset

    byte_index = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(packed_ptr + byte_index, mask=2 * byte_index < size, other=0).to(tl.int32)
    values = tl.interleave(tl.load(codes_ptr + (packed >> 4)), tl.load(codes_ptr + (packed & 15)))
    index = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out_ptr + index, values * scale, mask=index < size)


def nf4_decode(
    out: Tensor, packed: Tensor, codes: Tensor, scales: Tensor, scale_codes: Tensor, group_scales: Tensor, offset: float
) -> None:
    size = out.numel()
    inputs = (out, packed, codes, scales, scale_codes, group_scales, float(offset), size)
    tile = tile_for(out, _BLOCK * _GROUP)
    launch(
        nf4_decode_kernel, (triton.cdiv(size, tile),), tile, *inputs, BLOCKS=tile // _BLOCK, BLOCK=_BLOCK, GROUP=_GROUP
    )
