"""FP8 decode, straight to the output's dtype. Bytes are looked up, so the GPU needs no FP8 of its own."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

# One size for every width, so that what the trial compiled is what runs.
_TILE = 1024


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
