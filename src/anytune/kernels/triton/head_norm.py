"""RMSNorm of each head of queries or keys, one program per token and group of heads."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for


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


def _launch(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor, **constants: Any) -> None:
    tokens, head_count, width = x.shape
    columns = triton.next_power_of_2(width)
    heads = max(tile_for(x, head_count * columns) // columns, 1)
    inputs = (x, *x.stride(), out, *out.stride(), weight.contiguous(), head_count, width, eps, offset)
    grid = (tokens, triton.cdiv(head_count, heads))
    launch(head_norm_kernel, grid, heads * columns, *inputs, HEADS=heads, COLUMNS=columns, **constants)


def head_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch(x, weight, eps, offset, out, BACKWARD=False)


def head_norm_backward_(x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor) -> None:
    _launch(x, weight, eps, offset, grad, BACKWARD=True)
