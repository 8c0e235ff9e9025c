"""RMSNorm of [tokens, width] with a frozen weight. Statistics are fp32, and the result is rounded once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anytune.ops.dispatch import with_kernel


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.rsqrt(norm.square() / x.shape[-1] + eps)


@with_kernel(lambda make: (make.normal(5, 200), make.normal(200), 0.1))
def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(weight).to(x.dtype)


@with_kernel(lambda make: (make.normal(5, 200), make.normal(200), 0.1, *make.normal(2, 5, 200)))
def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None) -> Tensor:
    """The gradient of `x`, plus `skip`: the gradient that came round the block on the residual path."""
    wide = x.float()
    inverse_rms = _inverse_rms(wide, eps)
    result = grad.float() * weight
    along_x = (result * wide).mean(-1, keepdim=True) * inverse_rms.square()
    result.addcmul_(wide, along_x, value=-1).mul_(inverse_rms)
    return (result if skip is None else result.add_(skip)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RmsNorm.apply(x, weight, eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm_forward(x, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return rms_norm_backward(x, weight, ctx.eps, grad, None), None, None
