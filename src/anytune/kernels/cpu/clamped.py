"""Wrappers of the C kernels of gpt-oss's activation."""

from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.calls import as_dense, call


def clamped_forward(pairs: Tensor, steepness: float, limit: float) -> Tensor:
    out = empty(pairs, (len(pairs), pairs.shape[1] // 2))
    call("clamped_forward", out.dtype, pairs.contiguous(), out, out.numel(), steepness, limit)
    return out


def clamped_backward(pairs: Tensor, grad: Tensor, steepness: float, limit: float) -> Tensor:
    out, inputs = empty(pairs, pairs.shape), (pairs.contiguous(), as_dense(grad, pairs.dtype))
    call("clamped_backward", out.dtype, *inputs, out, grad.numel(), steepness, limit)
    return out
