"""RMSNorm of [tokens, width]. Statistics are fp32, and the result is rounded once."""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.function import Function


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.rsqrt(norm.square() / x.shape[-1] + eps)


@with_kernel(lambda make, width: [(make.normal(5, width), make.normal(width), 0.1)])
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(weight).to(x.dtype)


def _backward_examples(make: Samples, width: int) -> list[tuple[Any, ...]]:
    skips = None, make.normal(5, width)
    return [(make.normal(5, width), make.normal(width), 0.1, make.normal(5, width), skip) for skip in skips]


@with_kernel(_backward_examples)
def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None) -> Tensor:
    """The gradient of `x`, plus `skip`: the gradient that came round the block on the residual path."""
    wide = x.float()
    inverse_rms = _inverse_rms(wide, eps)
    result = grad.float() * weight
    along_x = (result * wide).mean(-1, keepdim=True) * inverse_rms.square()
    result.addcmul_(wide, along_x, value=-1).mul_(inverse_rms)
    return (result if skip is None else result.add_(skip)).to(x.dtype)


def rms_norm_weight_grad(x: Tensor, eps: float, grad: Tensor) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(grad).sum(0)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm_forward(x, weight.to(x.dtype), eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_grad = rms_norm_weight_grad(x, ctx.eps, grad) if ctx.needs_input_grad[1] else None
        return rms_norm_backward(x, weight.to(x.dtype), ctx.eps, grad, None), weight_grad, None
