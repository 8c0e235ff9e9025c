"""Wrappers of the C kernel of the gated delta rule. `sizes` are the key and value heads, and then their widths."""

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.calls import as_dense, call

Sizes = tuple[int, int, int, int]


def work_floats(longest: int, key_dim: int, value_dim: int, backward: bool) -> int:
    """For each thread, as `lay_out` in the kernel divides them."""
    keys, values = key_dim + -key_dim % 32, value_dim + -value_dim % 32
    floats = 32 * max(keys, values) + (longest + 3) * ((2 + 2 * backward) * keys + (3 + backward) * values + 7)
    return floats + -floats % 16


def _run(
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
    rows, room = len(bounds) - 1, work_floats(longest, sizes[2], sizes[3], bool(grads))
    work = empty(g, (min(torch.get_num_threads(), rows * sizes[0]), room), torch.float32)
    tensors = qkv.contiguous(), as_dense(g, torch.float32), as_dense(beta, torch.float32), out, *(grads or [None] * 3)
    call("delta_rule", qkv.dtype, *tensors, as_dense(bounds, torch.int32), rows, *sizes, float(eps), work, room)


def delta_rule_forward(
    qkv: Tensor, g: Tensor, beta: Tensor, bounds: Tensor, longest: int, sizes: Sizes, eps: float
) -> Tensor:
    _run(qkv, g, beta, out := empty(qkv, (len(qkv), sizes[1], sizes[3])), (), bounds, longest, sizes, eps)
    return out


def delta_rule_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, grad: Tensor, bounds: Tensor, longest: int, sizes: Sizes, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grads = empty(qkv, qkv.shape), empty(g, g.shape, torch.float32), empty(g, g.shape, torch.float32)
    _run(qkv, g, beta, as_dense(grad, qkv.dtype), grads, bounds, longest, sizes, eps)
    return grads
