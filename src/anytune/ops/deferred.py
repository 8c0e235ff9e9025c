"""Activations that are described but not yet computed, so that the projection which reads one can make it on the way.

On a CPU the norm or the gate, the rounding to int16 and the adapters' thin matmuls are each bound by memory. Together
in one kernel they read the activation's inputs once, and write only what the frozen weights' matmul reads.
"""

from torch import Tensor

from anytune.kernels.cpu.projection import GATED, GATED_GRAD, NORMED, Activation
from anytune.ops.activations import gated_backward, gated_forward
from anytune.ops.norms import rms_norm_forward

Operand = Tensor | Activation


def normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Activation:
    return Activation(NORMED, x, x.shape[1], weight, eps=eps, offset=offset)


def gated(gate_up: Tensor, gelu: bool) -> Activation:
    return Activation(GATED, gate_up, gate_up.shape[1] // 2, gelu=gelu)


def gated_grad(gate_up: Tensor, grad: Tensor, gelu: bool) -> Activation:
    """The gradient of `gate_up`, from that of the gated activation."""
    return Activation(GATED_GRAD, gate_up, gate_up.shape[1], grad, gelu)


def source_of(x: Operand) -> Tensor:
    """The tensor itself, or one with the activation's tokens, dtype and device."""
    return x if isinstance(x, Tensor) else x.values


def computed(x: Operand) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if x.kind == GATED:
        return gated_forward(x.values, x.gelu)
    assert x.other is not None
    if x.kind == NORMED:
        return rms_norm_forward(x.values, x.other, x.eps, x.offset)
    return gated_backward(x.values, x.other, x.gelu)
