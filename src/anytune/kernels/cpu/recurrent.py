"""Wrappers of the C kernels for the short convolution and the gated norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.kernels.cpu.calls import as_dense, call, with_token_stride

_PLAIN, _SILU, _SILU_BACKWARD, _REVERSED = range(4)


def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, mode: int) -> None:
    result, stride = with_token_stride(out, out.dtype)
    weights = (None if each is None else as_dense(each, torch.float32) for each in (taps, bias))
    tensors = *with_token_stride(x, out.dtype), *weights, as_dense(offsets, torch.int64), result, stride
    call("short_conv", out.dtype, *tensors, *x.shape, len(taps), mode)
    if result is not out:
        out.copy_(result)


def short_conv_forward(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, silu: bool) -> None:
    _convolve(x, taps, bias, offsets, out, _SILU if silu else _PLAIN)


def short_conv_silu_backward_(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, grad: Tensor) -> None:
    _convolve(x, taps, bias, offsets, grad, _SILU_BACKWARD)


def short_conv_backward(grad: Tensor, taps: Tensor, offsets: Tensor, out: Tensor) -> None:
    _convolve(grad, taps, None, offsets, out, _REVERSED)


def _gate(name: str, inputs: Sequence[Tensor], outs: Sequence[Tensor], weight: Tensor, eps: float, silu: bool) -> None:
    dtype, shape = outs[0].dtype, outs[0].shape
    placed = [with_token_stride(x, dtype) for x in (*inputs, *outs)]
    call(name, dtype, *(x for pair in placed for x in pair), as_dense(weight, torch.float32), *shape, float(eps), silu)
    for out, (result, _) in zip(outs, placed[len(inputs) :], strict=True):
        if result is not out:
            out.copy_(result)


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, out: Tensor) -> None:
    _gate("gated_norm_forward", (x, gate), (out,), weight, eps, silu)


def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    _gate("gated_norm_backward", (x, gate, grad), (x_grad, gate_grad), weight, eps, silu)
