"""SwiGLU, GeGLU and gpt-oss's clamped SwiGLU over joined gate and up projections, one program per tile of a row."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.common import load_row
from anytune.kernels.triton.launch import launch, tile_for

# The clamped kernels have one tile size, so that the kernel that passed its self-test is the one that runs.
_TILE = 1024


@triton.jit
def _load_gate_and_up(
    row_ptr: tl.tensor, columns: tl.tensor, stride: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return load_row(row_ptr, columns, stride, width), load_row(row_ptr, columns + width, stride, 2 * width)


@triton.jit
def _gate_sigmoid(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU and tanh GELU are both x * sigmoid(u(x)). This gives sigmoid(u), and x times u's slope."""
    if GELU:
        bend = 0.0713548163 * gate * gate
        inner, scaled_slope = gate * (1.59576912 + bend), gate * (1.59576912 + 3 * bend)
    else:
        inner, scaled_slope = gate, gate
    return tl.sigmoid(inner), scaled_slope


@triton.jit
def swiglu_geglu_forward_kernel(
    gate_up_ptr: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate, up = _load_gate_and_up(gate_up_ptr + row * row_stride, columns, stride, width)
    sigmoid, _ = _gate_sigmoid(gate, GELU)
    tl.store(out_ptr + row * width + columns, gate * sigmoid * up, mask=columns < width)


@triton.jit
def swiglu_geglu_backward_kernel(
    gate_up_ptr: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    grad_ptr: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_stride: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate, up = _load_gate_and_up(gate_up_ptr + row * row_stride, columns, stride, width)
    grad = load_row(grad_ptr + row * grad_row_stride, columns, grad_stride, width)
    sigmoid, scaled_slope = _gate_sigmoid(gate, GELU)
    out_ptr += row * 2 * width
    tl.store(out_ptr + columns, grad * up * sigmoid * (1 + scaled_slope * (1 - sigmoid)), mask=columns < width)
    tl.store(out_ptr + width + columns, grad * gate * sigmoid, mask=columns < width)


def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, tile = gate_up.new_empty(rows, width), tile_for(gate_up, width)
    grid = (rows, triton.cdiv(width, tile))
    launch(swiglu_geglu_forward_kernel, grid, tile, gate_up, *gate_up.stride(), out, width, GELU=gelu, TILE=tile)
    return out


def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    rows, width = grad.shape
    out, tile = gate_up.new_empty(gate_up.shape), tile_for(gate_up, width)
    inputs = (gate_up, *gate_up.stride(), grad, *grad.stride())
    grid = (rows, triton.cdiv(width, tile))
    launch(swiglu_geglu_backward_kernel, grid, tile, *inputs, out, width, GELU=gelu, TILE=tile)
    return out


@triton.jit
def _pairs_of(width: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's gate and up pairs lie, and which are inside the row. Loading both keeps reads dense."""
    columns = tl.program_id(1) * 2 * TILE + tl.arange(0, 2 * TILE)
    return tl.program_id(0).to(tl.int64) * 2 * width + columns, columns < 2 * width


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Clamp with `tl.where`, so that NaN stays NaN. A minimum would hide it."""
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
    sigmoid = tl.sigmoid(steepness * gate)
    passed = tl.load(grad_ptr + columns, mask=columns < width, other=0.0).to(tl.float32) * sigmoid
    gate_grad = tl.where(raw_gate > limit, 0.0, passed * (up + 1) * (1 + steepness * gate * (1 - sigmoid)))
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
