"""The rule through our C kernel, and through the `fla` package's Triton kernels."""

import importlib
import itertools
import weakref

import torch
from torch import Tensor

from anytune.ops.delta.heads import EPS, DeltaHeads
from anytune.ops.layout import Layout

# fla makes its tables of chunks again, and waits for the device, unless it meets the very same tensors.
_bounds: weakref.WeakKeyDictionary[Layout, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()


def _c_arguments(heads: DeltaHeads, layout: Layout) -> tuple[Tensor, int, tuple[int, int, int, int], float]:
    return layout.bounds, layout.longest, (heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim), EPS


def c_forward(qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout) -> Tensor:
    from anytune.kernels.cpu.delta_rule import delta_rule_forward

    return delta_rule_forward(qkv, g, beta, *_c_arguments(heads, layout))


def c_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from anytune.kernels.cpu.delta_rule import delta_rule_backward

    return delta_rule_backward(qkv, g, beta, grad, *_c_arguments(heads, layout))


def fla_forward(qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout) -> Tensor:
    if layout not in _bounds:
        _bounds[layout] = layout.bounds.long(), torch.tensor([0, *itertools.accumulate(layout.lengths)], device="cpu")
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    (on_device, on_host), inputs = _bounds[layout], (x[None] for x in (*heads.split(qkv), g, beta))
    out: Tensor = rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=on_device, cu_seqlens_cpu=on_host)[0]
    return out.squeeze(0)


def fla_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Forward runs again, since what fla keeps would double a layer's memory."""
    leaves = [x.detach().requires_grad_() for x in (qkv, g, beta)]
    with torch.enable_grad():
        out = fla_forward(leaves[0], leaves[1], leaves[2], heads, layout)
    qkv_grad, g_grad, beta_grad = torch.autograd.grad(out, leaves, grad)
    return qkv_grad, g_grad, beta_grad
