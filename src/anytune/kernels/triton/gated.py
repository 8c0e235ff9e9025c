"""SwiGLU and GeGLU over joined gate and up projections, one program per tile of a row."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for
from anytune.kernels.triton.rows import load_row


@triton.jit
def _load_gate_and_up(
    row_ptr: tl.tensor, columns: tl.tensor, stride: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return load_row(row_ptr, columns, stride, width), load_row(row_ptr, columns + width, stride, 2 * width)


@triton.jit
def _opening(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU and tanh GELU are both x * sigmoid(u(x)). This gives sigmoid(u), and x times u's slope."""
    if GELU:
        bend = 0.0713548163 * gate * gate
        inner, reach = gate * (1.59576912 + bend), gate * (1.59576912 + 3 * bend)
    else:
        inner, reach = gate, gate
    return tl.sigmoid(inner), reach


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
    sigmoid, _ = _opening(gate, GELU)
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
    sigmoid, reach = _opening(gate, GELU)
    out_ptr += row * 2 * width
    tl.store(out_ptr + columns, grad * up * sigmoid * (1 + reach * (1 - sigmoid)), mask=columns < width)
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
