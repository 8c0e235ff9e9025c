"""gpt-oss's activation, one program per tile of a row. Pairs are loaded together, so that reads are dense."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for

# One size for every width, so that what the trial compiled is what runs.
_TILE = 1024


@triton.jit
def _pairs_of(width: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's pairs lie, and which of them are inside the row."""
    columns = tl.program_id(1) * 2 * TILE + tl.arange(0, 2 * TILE)
    return tl.program_id(0).to(tl.int64) * 2 * width + columns, columns < 2 * width


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """NaN stays NaN, which a minimum would hide."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def clamped_forward_kernel(
    pairs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    steepness: tl.tensor,
    limit: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    places, inside = _pairs_of(width, TILE)
    gate, up = tl.split(tl.load(pairs_ptr + places, mask=inside, other=0.0).to(tl.float32).reshape(TILE, 2))
    gate, up = _clamped(gate, up, limit)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    out_ptr += tl.program_id(0).to(tl.int64) * width
    tl.store(out_ptr + columns, gate * tl.sigmoid(steepness * gate) * (up + 1), mask=columns < width)


@triton.jit
def clamped_backward_kernel(
    pairs_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    steepness: tl.tensor,
    limit: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    places, inside = _pairs_of(width, TILE)
    raw_gate, raw_up = tl.split(tl.load(pairs_ptr + places, mask=inside, other=0.0).to(tl.float32).reshape(TILE, 2))
    gate, up = _clamped(raw_gate, raw_up, limit)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    grad_ptr += tl.program_id(0).to(tl.int64) * width
    opening = tl.sigmoid(steepness * gate)
    passed = tl.load(grad_ptr + columns, mask=columns < width, other=0.0).to(tl.float32) * opening
    gate_grad = tl.where(raw_gate > limit, 0.0, passed * (up + 1) * (1 + steepness * gate * (1 - opening)))
    up_grad = tl.where(tl.abs(raw_up) > limit, 0.0, passed * gate)
    tl.store(out_ptr + places, tl.join(gate_grad, up_grad).reshape(2 * TILE), mask=inside)


def clamped_forward(pairs: Tensor, steepness: float, limit: float) -> Tensor:
    rows, width = pairs.shape[0], pairs.shape[1] // 2
    out, tile = pairs.new_empty(rows, width), tile_for(pairs, _TILE)
    grid = (rows, triton.cdiv(width, tile))
    launch(clamped_forward_kernel, grid, tile, pairs.contiguous(), out, width, steepness, limit, TILE=tile)
    return out


def clamped_backward(pairs: Tensor, grad: Tensor, steepness: float, limit: float) -> Tensor:
    (rows, width), inputs = grad.shape, (pairs.contiguous(), grad.contiguous())
    out, tile = pairs.new_empty(pairs.shape), tile_for(pairs, _TILE)
    grid = (rows, triton.cdiv(width, tile))
    launch(clamped_backward_kernel, grid, tile, *inputs, out, width, steepness, limit, TILE=tile)
    return out
