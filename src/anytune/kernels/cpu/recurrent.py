"""Wrappers of the C kernels of recurrent layers: the short convolution, the gated norm and the gated delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.library import as_dense, launch, with_token_stride

_PLAIN, _SILU, _SILU_BACKWARD, _REVERSED = range(4)
# The numbers of key heads and value heads, and then their widths.
Sizes = tuple[int, int, int, int]


def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, mode: int) -> None:
    result, stride = with_token_stride(out, out.dtype)
    weights = (None if each is None else as_dense(each, torch.float32) for each in (taps, bias))
    tensors = *with_token_stride(x, out.dtype), *weights, as_dense(offsets, torch.int64), result, stride
    launch("short_conv", out.dtype, *tensors, *x.shape, len(taps), mode)
    if result is not out:
        out.copy_(result)


def short_conv_forward(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, silu: bool) -> None:
    _convolve(x, taps, bias, offsets, out, _SILU if silu else _PLAIN)


def short_conv_silu_backward_(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, grad: Tensor) -> None:
    _convolve(x, taps, bias, offsets, grad, _SILU_BACKWARD)


def short_conv_backward(grad: Tensor, taps: Tensor, offsets: Tensor, out: Tensor) -> None:
    _convolve(grad, taps, None, offsets, out, _REVERSED)


def _run_gated_norm(
    name: str, tensors: Sequence[Tensor], written: Sequence[int], weight: Tensor, eps: float, silu: bool
) -> None:
    """Call a kernel on `tensors`, in the order of its job. It writes those at the indices `written`."""
    dtype, shape = tensors[2].dtype, tensors[2].shape
    placed = [with_token_stride(x, dtype) for x in tensors]
    fields = (x for pair in placed + [(None, 0)] * (5 - len(placed)) for x in pair)
    launch(name, dtype, as_dense(weight, torch.float32), *shape, silu, float(eps), *fields)
    for index in written:
        if placed[index][0] is not tensors[index]:
            tensors[index].copy_(placed[index][0])


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, out: Tensor) -> None:
    _run_gated_norm("gated_norm_forward", (x, gate, out), (2,), weight, eps, silu)


def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    _run_gated_norm("gated_norm_backward", (x, gate, x_grad, grad, gate_grad), (2, 4), weight, eps, silu)


def work_floats(longest: int, key_dim: int, value_dim: int, backward: bool) -> int:
    """The delta rule's work space for each thread, in floats, as `lay_out` in delta_rule.c divides it."""
    keys, values = key_dim + -key_dim % 32, value_dim + -value_dim % 32
    floats = 32 * max(keys, values) + (longest + 3) * ((2 + 2 * backward) * keys + (3 + backward) * values + 7)
    return floats + -floats % 16


def _run_delta_rule(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    out: Tensor,
    grads: tuple[Tensor, ...],
    bounds: Tensor,
    longest: int,
    sizes: Sizes,
    eps: float,
) -> None:
    rows, floats = len(bounds) - 1, work_floats(longest, sizes[2], sizes[3], bool(grads))
    work = empty(g, (min(torch.get_num_threads(), rows * sizes[0]), floats), torch.float32)
    tensors = qkv.contiguous(), as_dense(g, torch.float32), as_dense(beta, torch.float32), out, *(grads or [None] * 3)
    launch("delta_rule", qkv.dtype, *tensors, as_dense(bounds, torch.int32), rows, *sizes, float(eps), work, floats)


def delta_rule_forward(
    qkv: Tensor, g: Tensor, beta: Tensor, bounds: Tensor, longest: int, sizes: Sizes, eps: float
) -> Tensor:
    _run_delta_rule(qkv, g, beta, out := empty(qkv, (len(qkv), sizes[1], sizes[3])), (), bounds, longest, sizes, eps)
    return out


def delta_rule_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, grad: Tensor, bounds: Tensor, longest: int, sizes: Sizes, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grads = empty(qkv, qkv.shape), empty(g, g.shape, torch.float32), empty(g, g.shape, torch.float32)
    _run_delta_rule(qkv, g, beta, as_dense(grad, qkv.dtype), grads, bounds, longest, sizes, eps)
    return grads
