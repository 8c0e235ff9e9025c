"""Wrappers of the C kernels that work a row or a value at a time: norms, RoPE, activations, loss, dropout, AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.counter_hash import drop_threshold
from anytune.kernels.cpu.library import as_dense, launch, with_token_stride


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    out, (rows, width) = empty(x, x.shape), x.shape
    tensors = x.contiguous(), width, as_dense(weight, torch.float32), None, None, out, width
    launch("rms_norm_forward", x.dtype, *tensors, rows, 1, width, float(eps), float(offset))
    return out


def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None, offset: float = 0.0
) -> Tensor:
    out, (rows, width) = empty(x, x.shape), x.shape
    grads = [None if tensor is None else as_dense(tensor, x.dtype) for tensor in (grad, skip)]
    tensors = x.contiguous(), width, as_dense(weight, torch.float32), *grads, out, width
    launch("rms_norm_backward", x.dtype, *tensors, rows, 1, width, float(eps), float(offset))
    return out


def head_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    result, stride = with_token_stride(out, out.dtype)
    tensors = *with_token_stride(x, out.dtype), as_dense(weight, torch.float32), None, None, result, stride
    launch("rms_norm_forward", out.dtype, *tensors, *x.shape, float(eps), float(offset))
    if result is not out:
        out.copy_(result)


def head_norm_backward_(x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor) -> None:
    result, stride = with_token_stride(grad, grad.dtype)
    tensors = *with_token_stride(x, grad.dtype), as_dense(weight, torch.float32), result, None, result, stride
    launch("rms_norm_backward", grad.dtype, *tensors, *x.shape, float(eps), float(offset))
    if result is not grad:
        grad.copy_(result)


def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    tokens, heads, head_dim = x.shape
    x = x if x.dtype is out.dtype and x.stride(2) == 1 else as_dense(x, out.dtype)
    result = out if out.stride(2) == 1 else out.new_empty(out.shape)
    tensors = (x, x.stride(0), x.stride(1), result, result.stride(0), result.stride(1))
    angles = (as_dense(cos, torch.float32), as_dense(sin, torch.float32))
    launch("rope_rotate", out.dtype, *tensors, *angles, tokens, heads, head_dim // 2, -1.0 if inverse else 1.0)
    if result is not out:
        out.copy_(result)


def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = gate_up.shape
    out = empty(gate_up, (rows, width // 2))
    launch("gated_forward", out.dtype, gate_up.contiguous(), None, out, rows, width // 2, gelu)
    return out


def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    out = empty(gate_up, gate_up.shape)
    launch("gated_backward", out.dtype, gate_up.contiguous(), as_dense(grad, out.dtype), out, *grad.shape, gelu)
    return out


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    rows, width = logits.shape
    if rows and not 0 <= targets.min() <= targets.max() < width:
        raise IndexError(f"a target lies outside the vocabulary of {width}")
    dense, losses = logits.contiguous(), torch.empty(rows, dtype=torch.float32)
    factors = (float(scale), float(cap), float(grad_scale))
    launch("cross_entropy", dense.dtype, dense, as_dense(targets, torch.int64), losses, rows, width, *factors)
    if dense is not logits:
        logits.copy_(dense)
    return losses


def clamped_forward(pairs: Tensor, steepness: float, limit: float) -> Tensor:
    out = empty(pairs, (len(pairs), pairs.shape[1] // 2))
    launch("clamped_forward", out.dtype, pairs.contiguous(), None, out, out.numel(), float(steepness), float(limit))
    return out


def clamped_backward(pairs: Tensor, grad: Tensor, steepness: float, limit: float) -> Tensor:
    out, inputs = empty(pairs, pairs.shape), (pairs.contiguous(), as_dense(grad, pairs.dtype))
    launch("clamped_backward", out.dtype, *inputs, out, grad.numel(), float(steepness), float(limit))
    return out


def masked(x: Tensor, key: Tensor, rate: float, if_kept: float, if_dropped: float, onto: Tensor | None) -> Tensor:
    out = empty(x, x.shape) if onto is None else onto
    choice = (drop_threshold(rate), float(if_kept), float(if_dropped))
    launch("masked", x.dtype, x.contiguous(), out, key, *x.shape, *choice, onto is not None)
    return out


def scale_columns(x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    out, bias = empty(x, x.shape), None if bias is None else as_dense(bias, x.dtype)
    launch("scale_columns", x.dtype, x.contiguous(), as_dense(factors, torch.float32), bias, out, *x.shape)
    return out


def scale_columns_backward(grad: Tensor, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    x_grad, sums = empty(grad, grad.shape), grad.new_empty(grad.shape[1], dtype=torch.float32)
    inputs = (grad.contiguous(), as_dense(x, grad.dtype), as_dense(factors, torch.float32))
    launch("scale_columns_backward", grad.dtype, *inputs, x_grad, sums, *grad.shape)
    return x_grad, sums


def adamw8bit_(
    skip: Tensor,
    tensors: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    numbers = [float(x) for x in (lr, 1 - beta1, 1 - beta2, eps, 1 - lr * weight_decay)]
    for own in tensors:
        launch("adamw8bit", skip.dtype, *own, skip, own[0].numel(), *numbers)
