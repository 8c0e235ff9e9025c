"""Kernels for CPUs, in C. These wrappers hand them tensors in the layout that they expect."""

import ctypes

import torch
from torch import Tensor

from anytune.kernels.cpu.build import built_kernels

NAME = "C"


def _call(name: str, dtype: torch.dtype, *args: Tensor | int | float | None) -> int:
    def convert(value: Tensor | int | float | None) -> object:
        if isinstance(value, int):
            return ctypes.c_int64(value)
        if isinstance(value, float):
            return ctypes.c_float(value)
        return ctypes.c_void_p(None if value is None else value.data_ptr())

    return getattr(built_kernels(dtype), name)(*map(convert, (torch.get_num_threads(), *args)))


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous()


def _has_dense_tokens(heads: Tensor) -> bool:
    return heads[:1].is_contiguous()


def _with_token_stride(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """[tokens, heads, dim] and its first stride: a slice of a joined projection needs no copy."""
    heads = heads.to(dtype) if _has_dense_tokens(heads) else _dense(heads, dtype)
    return heads, heads.stride(0)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _call("rms_norm_forward", x.dtype, x.contiguous(), _dense(weight, x.dtype), out, *x.shape, float(eps))
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    inputs = [None if tensor is None else _dense(tensor, x.dtype) for tensor in (x, weight, grad, skip)]
    _call("rms_norm_backward", x.dtype, *inputs, out, *x.shape, float(eps))
    return out


def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    tokens, heads, head_dim = x.shape
    result = out if _has_dense_tokens(out) else out.new_empty(out.shape)
    tensors = (*_with_token_stride(x, out.dtype), result, result.stride(0))
    angles = (_dense(cos, torch.float32), _dense(sin, torch.float32))
    _call("rope_rotate", out.dtype, *tensors, *angles, tokens, heads, head_dim // 2, -1.0 if inverse else 1.0)
    if result is not out:
        out.copy_(result)


def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _call("gated_forward", out.dtype, gate_up.contiguous(), out, *out.shape, gelu)
    return out


def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    out = gate_up.new_empty(gate_up.shape)
    _call("gated_backward", out.dtype, gate_up.contiguous(), _dense(grad, out.dtype), out, *grad.shape, gelu)
    return out


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    rows, width = logits.shape
    if rows and not 0 <= targets.min() <= targets.max() < width:
        raise IndexError(f"a target lies outside the vocabulary of {width}")
    dense, losses = logits.contiguous(), torch.empty(rows, dtype=torch.float32)
    factors = (float(scale), float(cap), float(grad_scale))
    _call("cross_entropy", dense.dtype, dense, _dense(targets, torch.int64), losses, rows, width, *factors)
    if dense is not logits:
        logits.copy_(dense)
    return losses


def nf4_decode(
    out: Tensor, packed: Tensor, codes: Tensor, scales: Tensor, scale_codes: Tensor, group_scales: Tensor, offset: float
) -> None:
    tensors = (out, packed, codes, scales, scale_codes, group_scales)
    _call("nf4_decode", out.dtype, *tensors, float(offset), out.numel())


def _attend(
    name: str, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int, scale: float, *rest: Tensor
) -> None:
    inputs = [value for heads in (q, k, v) for value in _with_token_stride(heads, q.dtype)]
    sizes = (len(bounds) - 1, q.shape[1], k.shape[1], q.shape[2], window)
    if _call(name, q.dtype, *inputs, _dense(bounds, torch.int32), *sizes, float(scale), *rest):
        raise MemoryError("no memory is left for attention's work space")


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator as [heads, tokens]."""
    out, log_totals = q.new_empty(q.shape), torch.empty(q.shape[1], q.shape[0], dtype=torch.float32)
    _attend("attention_forward", q, k, v, bounds, window, scale, out, log_totals)
    return out, log_totals


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    window: int,
    scale: float,
    out: Tensor,
    log_totals: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = q.new_empty(q.shape), q.new_empty(k.shape), q.new_empty(v.shape)
    _attend("attention_backward", q, k, v, bounds, window, scale, out, log_totals, _dense(grad, q.dtype), *grads)
    return grads
