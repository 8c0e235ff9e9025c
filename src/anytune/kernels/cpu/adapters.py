"""Wrappers of the C kernels for dropout and DoRA."""

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.counter_hash import least_kept
from anytune.kernels.cpu.calls import as_dense, call


def masked(x: Tensor, key: Tensor, rate: float, if_kept: float, if_dropped: float, onto: Tensor | None) -> Tensor:
    out = empty(x, x.shape) if onto is None else onto
    choice = (least_kept(rate), float(if_kept), float(if_dropped))
    call("masked", x.dtype, x.contiguous(), out, key, *x.shape, *choice, onto is not None)
    return out


def scale_columns(x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    out, bias = empty(x, x.shape), None if bias is None else as_dense(bias, x.dtype)
    call("scale_columns", x.dtype, x.contiguous(), as_dense(factors, torch.float32), bias, out, *x.shape)
    return out


def scale_columns_backward(grad: Tensor, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    x_grad, sums = empty(grad, grad.shape), grad.new_empty(grad.shape[1], dtype=torch.float32)
    inputs = (grad.contiguous(), as_dense(x, grad.dtype), as_dense(factors, torch.float32))
    call("scale_columns_backward", grad.dtype, *inputs, x_grad, sums, *grad.shape)
    return x_grad, sums
