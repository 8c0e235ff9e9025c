"""The short causal convolution, one program per token and tile of columns."""

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for


@triton.jit
def short_conv_kernel(
    x_ptr: tl.tensor,
    x_token_stride: tl.tensor,
    x_stride: tl.tensor,
    out_ptr: tl.tensor,
    out_token_stride: tl.tensor,
    out_stride: tl.tensor,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    width: tl.tensor,
    MODE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    inside = columns < width
    total = tl.zeros([COLUMNS], tl.float32)
    if HAS_BIAS:
        total += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    for lag in tl.static_range(TAPS):
        if MODE == "reversed":
            source = token + lag
            offset = tl.load(offsets_ptr + source, mask=source < tl.num_programs(0), other=-1)
        else:
            source = token - lag
            offset = tl.load(offsets_ptr + token)
        # Triton 3.9's interpreter gives a broadcast comparison the wrong type, so this is not `inside & ...`.
        in_row = columns < tl.where(offset >= lag, width, 0)
        x = tl.load(x_ptr + source * x_token_stride + columns * x_stride, mask=in_row, other=0.0)
        tap = tl.load(taps_ptr + (TAPS - 1 - lag) * width + columns, mask=inside, other=0.0)
        total += x.to(tl.float32) * tap.to(tl.float32)
    out_ptr += token * out_token_stride + columns * out_stride
    if MODE == "silu":
        total *= tl.sigmoid(total)
    if MODE == "silu backward":
        sigmoid = tl.sigmoid(total)
        total = tl.load(out_ptr, mask=inside, other=0.0).to(tl.float32) * sigmoid * (1 + total * (1 - sigmoid))
        # Threads that hold copies of one element must all read it before any writes it.
        tl.debug_barrier()
    tl.store(out_ptr, total, mask=inside)


def _launch(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, mode: str) -> None:
    tokens, width = x.shape
    columns, taps = min(tile_for(x, width), 1024), taps.contiguous()
    weights = taps, taps if bias is None else bias.contiguous()
    inputs = x, *x.stride(), out, *out.stride(), *weights, offsets.contiguous(), width
    constants = {"MODE": mode, "HAS_BIAS": bias is not None, "TAPS": len(taps), "COLUMNS": columns}
    launch(short_conv_kernel, (tokens, triton.cdiv(width, columns)), columns, *inputs, **constants)


def short_conv_forward(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, silu: bool) -> None:
    _launch(x, taps, bias, offsets, out, "silu" if silu else "plain")


def short_conv_silu_backward_(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, grad: Tensor) -> None:
    _launch(x, taps, bias, offsets, grad, "silu backward")


def short_conv_backward(grad: Tensor, taps: Tensor, offsets: Tensor, out: Tensor) -> None:
    _launch(grad, taps, None, offsets, out, "reversed")
