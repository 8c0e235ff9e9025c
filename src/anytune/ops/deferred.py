"""Activations that are described but not yet computed, so that the projection which reads one can make it on the way.

On a CPU the norm or the gate, the rounding to int16 and the adapters' thin matmuls are each bound by memory. Together
in one kernel they read the activation's inputs once, and write only what the frozen weights' matmul reads.

The gate and up projections' outputs are half of all that a layer saves, so under int16 backward gets them *packed*: a
gate and its value of the up projection share one fp32's place. Each has a sign, 6 bits of exponent and 9 of mantissa.
That is four times as exact as bf16 and, unlike fp16, needs no scale: it reaches from 5e-10 to 8e9, and is NaN beyond.
"""

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.projection import GATED, GATED_GRAD, NORMED, Activation
from anytune.ops.activations import gated_backward, gated_forward
from anytune.ops.norms import rms_norm_forward

Operand = Tensor | Activation
# What is taken from an fp32's exponent, counted in a packed value's last bits.
_PACKED_BIAS = 96 << 9


def normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Activation:
    return Activation(NORMED, x, x.shape[1], weight, eps=eps, offset=offset)


def gated(gate_up: Tensor, gelu: bool, is_packed: bool = False) -> Activation:
    return Activation(GATED, gate_up, gate_up.shape[1] // (1 if is_packed else 2), None, gelu, is_packed)


def gated_grad(gate_up: Tensor, grad: Tensor, gelu: bool, is_packed: bool = False) -> Activation:
    """The gradient of `gate_up`, from that of the gated activation."""
    return Activation(GATED_GRAD, gate_up, 2 * grad.shape[1], grad, gelu, is_packed)


def packing(x: Activation) -> tuple[Activation, Tensor]:
    """The same gated activation, and a tensor that holds its `gate_up` packed once the activation has been made."""
    packed = empty(x.values, (x.values.shape[0], x.width))
    return x._replace(other=packed), packed


def _packed(gate_up: Tensor) -> Tensor:
    bits = torch.stack(gate_up.chunk(2, 1), 2).view(torch.int32)
    magnitudes = ((((bits & 0x7FFFFFFF) >> 13) + 1 >> 1) - _PACKED_BIAS).clamp(0, 0x7FFF)
    return (bits >> 16 & -0x8000 | magnitudes).short().view(torch.float32)[..., 0]


def unpacked(packed: Tensor) -> Tensor:
    bits = torch.cat(packed[..., None].view(torch.int16).unbind(2), 1).int()
    magnitudes = bits & 0x7FFF
    values = ((bits & -0x8000) << 16 | magnitudes + _PACKED_BIAS << 14).view(torch.float32)
    return values.masked_fill(magnitudes == 0, 0).masked_fill(magnitudes == 0x7FFF, torch.nan)


def source_of(x: Operand) -> Tensor:
    """The tensor itself, or one with the activation's tokens, dtype and device."""
    return x if isinstance(x, Tensor) else x.values


def computed(x: Operand) -> Tensor:
    if isinstance(x, Tensor):
        return x
    values = unpacked(x.values) if x.is_packed else x.values
    if x.kind == GATED:
        if x.other is not None:
            x.other.copy_(_packed(values))
        return gated_forward(values, x.gelu)
    assert x.other is not None
    if x.kind == NORMED:
        return rms_norm_forward(values, x.other, x.eps, x.offset)
    return gated_backward(values, x.other, x.gelu)
