"""RMSNorm of whole rows, one program per row; and of heads, plain or gated, one per token and group of heads."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.common import load_row
from anytune.kernels.triton.launch import launch, tile_for


@triton.jit
def rms_norm_forward_kernel(
    x_ptr: tl.tensor,
    x_row_stride: tl.tensor,
    x_stride: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_row_stride
    squares = tl.zeros([TILE], tl.float32)
    for start in range(0, width, TILE):
        x = load_row(x_ptr, start + tl.arange(0, TILE), x_stride, width)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        x = load_row(x_ptr, columns, x_stride, width)
        weight = load_row(weight_ptr, columns, 1, width) + offset
        tl.store(out_ptr + row * width + columns, x * inverse_rms * weight, mask=columns < width)


@triton.jit
def rms_norm_backward_kernel(
    x_ptr: tl.tensor,
    x_row_stride: tl.tensor,
    x_stride: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_stride: tl.tensor,
    skip_ptr: tl.tensor,
    skip_row_stride: tl.tensor,
    skip_stride: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HAS_SKIP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_row_stride
    grad_ptr += row * grad_row_stride
    squares = tl.zeros([TILE], tl.float32)
    products = tl.zeros([TILE], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        x = load_row(x_ptr, columns, x_stride, width)
        grad = load_row(grad_ptr, columns, grad_stride, width) * (load_row(weight_ptr, columns, 1, width) + offset)
        squares += x * x
        products += x * grad
    inverse_rms = tl.rsqrt(tl.sum(squares) / width + eps)
    along_x = tl.sum(products) / width * inverse_rms * inverse_rms
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        x = load_row(x_ptr, columns, x_stride, width)
        grad = load_row(grad_ptr, columns, grad_stride, width) * (load_row(weight_ptr, columns, 1, width) + offset)
        result = (grad - x * along_x) * inverse_rms
        if HAS_SKIP:
            result += load_row(skip_ptr + row * skip_row_stride, columns, skip_stride, width)
        tl.store(out_ptr + row * width + columns, result, mask=columns < width)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    rows, width = x.shape
    out, tile = x.new_empty(x.shape), tile_for(x, width)
    inputs = (x, *x.stride(), weight.contiguous(), out, width, eps, offset)
    launch(rms_norm_forward_kernel, (rows,), tile, *inputs, TILE=tile)
    return out


def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None, offset: float = 0.0
) -> Tensor:
    rows, width = x.shape
    out, tile = x.new_empty(x.shape), tile_for(x, width)
    added = grad if skip is None else skip
    inputs = (x, *x.stride(), weight.contiguous(), grad, *grad.stride(), added, *added.stride(), out, width)
    launch(rms_norm_backward_kernel, (rows,), tile, *inputs, eps, offset, HAS_SKIP=skip is not None, TILE=tile)
    return out


@triton.jit
def head_norm_kernel(
    x_ptr: tl.tensor,
    x_token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    x_stride: tl.tensor,
    out_ptr: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_stride: tl.tensor,
    weight_ptr: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BACKWARD: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In backward, `out` holds the output's gradient, and gets the input's."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    inside = (heads < head_count) & (columns < width)
    x_ptr += token * x_token_stride + heads * x_head_stride + columns * x_stride
    out_ptr += token * out_token_stride + heads * out_head_stride + columns * out_stride
    x = tl.load(x_ptr, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < width, other=0.0).to(tl.float32) + offset
    inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1) / width + eps)[:, None]
    if BACKWARD:
        grad = tl.load(out_ptr, mask=inside, other=0.0).to(tl.float32) * weight
        along_x = tl.sum(x * grad, axis=1)[:, None] / width * inverse_rms * inverse_rms
        result = (grad - x * along_x) * inverse_rms
        # Threads that hold copies of one element must all read it before any writes it.
        tl.debug_barrier()
    else:
        result = x * inverse_rms * weight
    tl.store(out_ptr, result, mask=inside)


def _launch_head_norm(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor, **constants: Any) -> None:
    tokens, head_count, width = x.shape
    columns = triton.next_power_of_2(width)
    heads = max(tile_for(x, head_count * columns) // columns, 1)
    inputs = (x, *x.stride(), out, *out.stride(), weight.contiguous(), head_count, width, eps, offset)
    grid = (tokens, triton.cdiv(head_count, heads))
    launch(head_norm_kernel, grid, heads * columns, *inputs, HEADS=heads, COLUMNS=columns, **constants)


def head_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch_head_norm(x, weight, eps, offset, out, BACKWARD=False)


def head_norm_backward_(x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor) -> None:
    _launch_head_norm(x, weight, eps, offset, grad, BACKWARD=True)


@triton.jit
def gated_norm_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    gate_ptr: tl.tensor,
    gate_stride: tl.tensor,
    grad_ptr: tl.tensor,
    grad_stride: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    gate_grad_ptr: tl.tensor,
    gate_grad_stride: tl.tensor,
    weight_ptr: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BACKWARD: tl.constexpr,
    SILU: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Strides are between tokens, whose heads are dense. In backward, `out` gets the gradient of `x`."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    inside, places = (heads < head_count) & (columns < width), heads * width + columns
    x = tl.load(x_ptr + token * x_stride + places, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * gate_stride + places, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < width, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1) / width + eps)[:, None]
    sigmoid = tl.sigmoid(gate)
    if SILU:
        activated, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    else:
        activated, slope = sigmoid, sigmoid * (1 - sigmoid)
    if BACKWARD:
        grad = tl.load(grad_ptr + token * grad_stride + places, mask=inside, other=0.0).to(tl.float32) * weight
        tl.store(gate_grad_ptr + token * gate_grad_stride + places, grad * x * inverse_rms * slope, mask=inside)
        grad *= activated
        along_x = tl.sum(x * grad, axis=1)[:, None] / width * inverse_rms * inverse_rms
        result = (grad - x * along_x) * inverse_rms
    else:
        result = x * inverse_rms * weight * activated
    tl.store(out_ptr + token * out_stride + places, result, mask=inside)


def _launch_gated_norm(
    inputs: Sequence[Tensor], outs: Sequence[Tensor], weight: Tensor, eps: float, silu: bool
) -> None:
    tokens, head_count, width = inputs[0].shape
    dense = [x if x[:1].is_contiguous() else x.contiguous() for x in (*inputs, *outs)]
    # Forward does not use the kernel's two gradient arguments, so the output stands in for them.
    tensors = dense if len(outs) == 2 else [dense[0], dense[1], *[dense[2]] * 3]
    columns = triton.next_power_of_2(width)
    heads = max(min(tile_for(inputs[0], head_count * columns), 1024) // columns, 1)
    arguments = *(each for x in tensors for each in (x, x.stride(0))), weight.contiguous(), head_count, width, eps
    constants = {"BACKWARD": len(outs) == 2, "SILU": silu, "HEADS": heads, "COLUMNS": columns}
    launch(gated_norm_kernel, (tokens, triton.cdiv(head_count, heads)), heads * columns, *arguments, **constants)
    for out, result in zip(outs, dense[len(inputs) :], strict=True):
        if result is not out:
            out.copy_(result)


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, out: Tensor) -> None:
    _launch_gated_norm((x, gate), (out,), weight, eps, silu)


def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    _launch_gated_norm((x, gate, grad), (x_grad, gate_grad), weight, eps, silu)
