"""SwiGLU of [tokens, 2 * width]: the gate's columns, then the up projection's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.ops.dispatch import with_kernel


@with_kernel(lambda make: (make.normal(5, 400),))
def swiglu_forward(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


@with_kernel(lambda make: (make.normal(5, 400), make.normal(5, 200)))
def swiglu_backward(gate_up: Tensor, grad: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)], dim=-1)
