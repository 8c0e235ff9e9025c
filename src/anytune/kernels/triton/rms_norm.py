"""RMSNorm, one program per row."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for
from anytune.kernels.triton.rows import load_row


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
