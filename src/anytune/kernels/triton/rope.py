"""Rotary position embedding, one program per token and group of heads. Backward is the inverse rotation."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for


@triton.jit
def rope_kernel(
    x_ptr: tl.tensor,
    x_token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    x_stride: tl.tensor,
    out_ptr: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_stride: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    head_count: tl.tensor,
    half: tl.tensor,
    INVERSE: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    pairs = tl.arange(0, PAIRS).to(tl.int64)[None, :]
    inside = (heads < head_count) & (pairs < half)
    cos = tl.load(cos_ptr + token * half + pairs, mask=pairs < half)
    sin = tl.load(sin_ptr + token * half + pairs, mask=pairs < half)
    if INVERSE:
        sin = -sin
    x_ptr += token * x_token_stride + heads * x_head_stride
    first = tl.load(x_ptr + pairs * x_stride, mask=inside).to(tl.float32)
    second = tl.load(x_ptr + (pairs + half) * x_stride, mask=inside).to(tl.float32)
    # In place, threads that hold copies of one element must all read it before any writes it.
    tl.debug_barrier()
    out_ptr += token * out_token_stride + heads * out_head_stride
    tl.store(out_ptr + pairs * out_stride, first * cos - second * sin, mask=inside)
    tl.store(out_ptr + (pairs + half) * out_stride, second * cos + first * sin, mask=inside)


def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    tokens, head_count, head_dim = x.shape
    pairs = triton.next_power_of_2(head_dim // 2)
    heads = max(tile_for(x, head_count * 2 * pairs) // (2 * pairs), 1)
    grid = (tokens, triton.cdiv(head_count, heads))
    inputs = (x, *x.stride(), out, *out.stride(), cos.contiguous(), sin.contiguous(), head_count, head_dim // 2)
    launch(rope_kernel, grid, heads * pairs, *inputs, INVERSE=inverse, HEADS=heads, PAIRS=pairs)
