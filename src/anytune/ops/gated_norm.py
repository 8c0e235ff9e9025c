"""RMSNorm of each head of [tokens, heads, width], times the SiLU or the sigmoid of a gate of the same shape."""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.norms import rms_norm_backward, rms_norm_forward, rms_norm_weight_grad


def _opened(gate: Tensor, silu: bool) -> Tensor:
    wide = gate.float()
    return wide.sigmoid().mul_(wide) if silu else wide.sigmoid()


def _examples(make: Samples, heads: int, width: int, outputs: int) -> list[tuple[Any, ...]]:
    def sliced() -> Tensor:
        return make.normal(5, heads + 2, width)[:, 1:-1]

    weight = make.normal(width, dtype=torch.float32)
    return [(sliced(), sliced(), weight, 0.1, silu, *(sliced() for _ in range(outputs))) for silu in (False, True)]


@with_kernel(lambda make, heads, width: _examples(make, heads, width, 1))
def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, out: Tensor) -> None:
    out.copy_(rms_norm_forward.plain(x.float(), weight, eps).mul_(_opened(gate, silu)))


@with_kernel(lambda make, heads, width: _examples(make, heads, width, 3))
def gated_norm_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, grad: Tensor, x_grad: Tensor, gate_grad: Tensor
) -> None:
    """Writes the last two."""
    wide, outer = x.float(), grad.float()
    x_grad.copy_(rms_norm_backward.plain(wide, weight, eps, outer * _opened(gate, silu), None))
    opened_grad, aten = rms_norm_forward.plain(wide, weight, eps).mul_(outer), torch.ops.aten
    if silu:
        gate_grad.copy_(aten.silu_backward(opened_grad, gate.float()))
    else:
        gate_grad.copy_(aten.sigmoid_backward(opened_grad, _opened(gate, silu)))


def gated_norm_weight_grad(x: Tensor, gate: Tensor, eps: float, silu: bool, grad: Tensor) -> Tensor:
    """In fp32."""
    return rms_norm_weight_grad(x, eps, _opened(gate, silu).mul_(grad))
