"""RMSNorm over the last dimension: of whole rows, of each head, and of each head times a gate.

The result is multiplied by `weight + offset`. That sum and the statistics are fp32, whatever the weight's dtype, and
the result is rounded once.
"""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.self_tests import Samples
from anytune.ops.autograd import Function
from anytune.ops.dispatch import with_kernel


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(norm.square() / x.shape[-1] + eps)


def _example_weights(make: Samples, width: int) -> list[tuple[Tensor, float]]:
    """A frozen weight and one that trains, each with an offset."""
    return [(make.normal(width), 0.0), (make.normal(width, dtype=torch.float32), 1.0)]


@with_kernel(
    lambda make, width: [(make.normal(5, width), x, 0.1, offset) for x, offset in _example_weights(make, width)]
)
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    x32 = x.float()
    return (x32 * _inverse_rms(x32, eps)).mul_(weight.float() + offset).to(x.dtype)


def _backward_examples(make: Samples, width: int) -> list[tuple[Any, ...]]:
    skips = None, make.normal(5, width)
    return [
        (make.normal(5, width), weight, 0.1, make.normal(5, width), skip, offset)
        for skip in skips
        for weight, offset in _example_weights(make, width)
    ]


@with_kernel(_backward_examples)
def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None, offset: float = 0.0
) -> Tensor:
    """The gradient of `x`, plus `skip`: the gradient that came round the block on the residual path."""
    x32 = x.float()
    inverse_rms = _inverse_rms(x32, eps)
    result = grad.float() * (weight.float() + offset)
    along_x = (result * x32).mean(-1, keepdim=True) * inverse_rms.square()
    result.addcmul_(x32, along_x, value=-1).mul_(inverse_rms)
    return (result if skip is None else result.add_(skip)).to(x.dtype)


def _head_examples(make: Samples, heads: int, width: int) -> list[tuple[Any, ...]]:
    # Both are slices of wider rows, as in the attention block.
    return [
        (make.normal(5, heads + 2, width)[:, :heads], weight, 0.1, offset, make.normal(5, heads + 1, width)[:, 1:])
        for weight, offset in _example_weights(make, width)
    ]


@with_kernel(_head_examples)
def head_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    """Normalise each head of [tokens, heads, width] into `out`."""
    out.copy_(rms_norm_forward.plain(x, weight, eps, offset))


@with_kernel(_head_examples)
def head_norm_backward_(x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor) -> None:
    """Overwrite `grad`, the gradient of the output, with the gradient of `x`."""
    grad.copy_(rms_norm_backward.plain(x, weight, eps, grad, None, offset))


def rms_norm_weight_grad(x: Tensor, eps: float, grad: Tensor) -> Tensor:
    """The gradient of the norm's weight, in fp32."""
    return (x * _inverse_rms(x, eps)).mul_(grad).flatten(0, -2).sum(0)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.offset = eps, offset
        return rms_norm_forward(x, weight, eps, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_grad = rms_norm_weight_grad(x, ctx.eps, grad) if ctx.needs_input_grad[1] else None
        return rms_norm_backward(x, weight, ctx.eps, grad, None, ctx.offset), weight_grad, None, None


def _activated(gate: Tensor, silu: bool) -> Tensor:
    gate32 = gate.float()
    return gate32.sigmoid().mul_(gate32) if silu else gate32.sigmoid()


def _gated_examples(make: Samples, heads: int, width: int, outputs: int) -> list[tuple[Any, ...]]:
    def sliced() -> Tensor:
        return make.normal(5, heads + 2, width)[:, 1:-1]

    weight = make.normal(width, dtype=torch.float32)
    return [(sliced(), sliced(), weight, 0.1, silu, *(sliced() for _ in range(outputs))) for silu in (False, True)]


@with_kernel(lambda make, heads, width: _gated_examples(make, heads, width, 1))
def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, out: Tensor) -> None:
    """Normalise each head of [tokens, heads, width], times the SiLU or the sigmoid of `gate`, into `out`."""
    out.copy_(rms_norm_forward.plain(x.float(), weight, eps).mul_(_activated(gate, silu)))


@with_kernel(lambda make, heads, width: _gated_examples(make, heads, width, 3))
def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    """Write the gradients of `x` and `gate` into `x_grad` and `gate_grad`."""
    x32, grad32 = x.float(), grad.float()
    x_grad.copy_(rms_norm_backward.plain(x32, weight, eps, grad32 * _activated(gate, silu), None))
    activated_grad = rms_norm_forward.plain(x32, weight, eps).mul_(grad32)
    if silu:
        gate_grad.copy_(torch.ops.aten.silu_backward(activated_grad, gate.float()))
    else:
        gate_grad.copy_(torch.ops.aten.sigmoid_backward(activated_grad, _activated(gate, silu)))


def gated_norm_weight_grad(x: Tensor, gate: Tensor, eps: float, silu: bool, grad: Tensor) -> Tensor:
    """The gradient of the gated norm's weight, in fp32."""
    return rms_norm_weight_grad(x, eps, _activated(gate, silu).mul_(grad))
