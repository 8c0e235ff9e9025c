"""The gated activations of an MLP: SwiGLU, GeGLU, and gpt-oss's clamped SwiGLU. Each takes [tokens, 2 * width]."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.self_tests import Samples
from anytune.ops.autograd import Function
from anytune.ops.dispatch import with_kernel

# For self-tests: a whole number of vectors, and an odd width beyond a tile.
_WIDTHS = 96, 1031


def _activate(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


@with_kernel(lambda make, width: [(make.normal(5, width), gelu) for gelu in (False, True)])
def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    """SwiGLU, or with `gelu` tanh GeGLU. The gate's columns come first, and then the up projection's."""
    gate, up = gate_up.chunk(2, dim=-1)
    return _activate(gate, gelu).mul_(up)


def _backward_examples(make: Samples, width: int) -> list[tuple[Any, ...]]:
    return [(make.normal(5, width), make.normal(5, width // 2), gelu) for gelu in (False, True)]


@with_kernel(_backward_examples)
def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    aten = torch.ops.aten
    gate_grad = aten.gelu_backward(grad * up, gate, approximate="tanh") if gelu else aten.silu_backward(grad * up, gate)
    return torch.cat([gate_grad, _activate(gate, gelu).mul_(grad)], dim=-1)


class Gated(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.gelu = gelu
        return gated_forward(gate_up, gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gated_backward(ctx.saved_tensors[0], grad, ctx.gelu), None


def _clamped_examples(make: Samples) -> list[tuple[Any, ...]]:
    return [(make.normal(5, 2 * width), 1.7, 0.75) for width in _WIDTHS]


@with_kernel(_clamped_examples, sized=False)
def clamped_forward(pairs: Tensor, steepness: float, limit: float) -> Tensor:
    """gate * sigmoid(steepness * gate) * (up + 1), with gate capped at `limit` and up clamped to either side of it.

    Each column of the gate is followed by its column of the up projection.
    """
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=limit)
    return (steepness * gate).sigmoid_().mul_(gate).mul_(up.clamp(-limit, limit).add_(1))


def _clamped_backward_examples(make: Samples) -> list[tuple[Any, ...]]:
    return [(make.normal(5, 2 * width), make.normal(5, width), 1.7, 0.75) for width in _WIDTHS]


@with_kernel(_clamped_backward_examples, sized=False)
def clamped_backward(pairs: Tensor, grad: Tensor, steepness: float, limit: float) -> Tensor:
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    logit = gate.clamp(max=limit).mul_(steepness)
    gate_grad = torch.ops.aten.silu_backward(up.clamp(-limit, limit).add_(1).mul_(grad), logit)
    up_grad = logit.sigmoid_().mul_(gate.clamp(max=limit)).mul_(grad)
    grads = gate_grad.masked_fill_(gate > limit, 0), up_grad.masked_fill_(up.abs() > limit, 0)
    return torch.stack(grads, dim=2).flatten(1)


@dataclass(frozen=True)
class GatedKernel:
    """SwiGLU or GeGLU as the activation of a mixture's experts."""

    gelu: bool

    def __call__(self, gate_up: Tensor) -> Tensor:
        return gated_forward(gate_up, self.gelu)

    def backward(self, gate_up: Tensor, grad: Tensor) -> Tensor:
        return gated_backward(gate_up, grad, self.gelu)


@dataclass(frozen=True)
class ClampedKernel:
    """gpt-oss's activation, for a mixture's experts."""

    steepness: float
    limit: float

    def __call__(self, pairs: Tensor) -> Tensor:
        return clamped_forward(pairs, self.steepness, self.limit)

    def backward(self, pairs: Tensor, grad: Tensor) -> Tensor:
        return clamped_backward(pairs, grad, self.steepness, self.limit)


ActivationKernel = GatedKernel | ClampedKernel
