"""int8 decode, straight to the output's dtype."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

# One size for every width, so that what the trial compiled is what runs.
_TILE = 1024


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
