"""Wrappers of the C kernels that work a row at a time."""

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.calls import as_dense, call, has_dense_tokens, with_token_stride


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty(x, x.shape)
    call("rms_norm_forward", x.dtype, x.contiguous(), as_dense(weight, x.dtype), out, *x.shape, float(eps))
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None) -> Tensor:
    out = empty(x, x.shape)
    inputs = [None if tensor is None else as_dense(tensor, x.dtype) for tensor in (x, weight, grad, skip)]
    call("rms_norm_backward", x.dtype, *inputs, out, *x.shape, float(eps))
    return out


def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    tokens, heads, head_dim = x.shape
    result = out if has_dense_tokens(out) else out.new_empty(out.shape)
    tensors = (*with_token_stride(x, out.dtype), result, result.stride(0))
    angles = (as_dense(cos, torch.float32), as_dense(sin, torch.float32))
    call("rope_rotate", out.dtype, *tensors, *angles, tokens, heads, head_dim // 2, -1.0 if inverse else 1.0)
    if result is not out:
        out.copy_(result)


def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    out = empty(gate_up, (len(gate_up), gate_up.shape[1] // 2))
    call("gated_forward", out.dtype, gate_up.contiguous(), out, *out.shape, gelu)
    return out


def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    out = empty(gate_up, gate_up.shape)
    call("gated_backward", out.dtype, gate_up.contiguous(), as_dense(grad, out.dtype), out, *grad.shape, gelu)
    return out


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    rows, width = logits.shape
    if rows and not 0 <= targets.min() <= targets.max() < width:
        raise IndexError(f"a target lies outside the vocabulary of {width}")
    dense, losses = logits.contiguous(), torch.empty(rows, dtype=torch.float32)
    factors = (float(scale), float(cap), float(grad_scale))
    call("cross_entropy", dense.dtype, dense, as_dense(targets, torch.int64), losses, rows, width, *factors)
    if dense is not logits:
        logits.copy_(dense)
    return losses
