"""RMSNorm of each head times its gate, one program per token and group of heads."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.launch import launch, tile_for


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
    """Strides are of a token, whose heads are dense. In backward, `out` gets the gradient of `x`."""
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
        opened, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    else:
        opened, slope = sigmoid, sigmoid * (1 - sigmoid)
    if BACKWARD:
        grad = tl.load(grad_ptr + token * grad_stride + places, mask=inside, other=0.0).to(tl.float32) * weight
        tl.store(gate_grad_ptr + token * gate_grad_stride + places, grad * x * inverse_rms * slope, mask=inside)
        grad *= opened
        along_x = tl.sum(x * grad, axis=1)[:, None] / width * inverse_rms * inverse_rms
        result = (grad - x * along_x) * inverse_rms
    else:
        result = x * inverse_rms * weight * opened
    tl.store(out_ptr + token * out_stride + places, result, mask=inside)


def _launch(inputs: Sequence[Tensor], outs: Sequence[Tensor], weight: Tensor, eps: float, silu: bool) -> None:
    tokens, head_count, width = inputs[0].shape
    dense = [x if x[:1].is_contiguous() else x.contiguous() for x in (*inputs, *outs)]
    # Forward leaves two of the places unused.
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
    _launch((x, gate), (out,), weight, eps, silu)


def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    _launch((x, gate, grad), (x_grad, gate_grad), weight, eps, silu)
