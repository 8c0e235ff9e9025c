"""SwiGLU, or with `gelu` tanh GeGLU, of [tokens, 2 * width]: the gate's columns, then the up projection's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.function import Function


def _activate(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


@with_kernel(lambda make, width: [(make.normal(5, width), gelu) for gelu in (False, True)])
def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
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
