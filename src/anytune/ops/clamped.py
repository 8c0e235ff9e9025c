"""gpt-oss's activation of [tokens, 2 * width], in which each gate's column is followed by its up projection's.

It is gate * sigmoid(steepness * gate) * (up + 1), after gates are capped at a limit, and ups at either side of it.
"""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel

# Whole vectors, and an odd width beyond a tile.
_WIDTHS = 96, 1031


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    return [(make.normal(5, 2 * width), 1.7, 0.75) for width in _WIDTHS]


@with_kernel(_examples, sized=False)
def clamped_forward(pairs: Tensor, steepness: float, limit: float) -> Tensor:
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=limit)
    return (steepness * gate).sigmoid_().mul_(gate).mul_(up.clamp(-limit, limit).add_(1))


def _backward_examples(make: Samples) -> list[tuple[Any, ...]]:
    return [(make.normal(5, 2 * width), make.normal(5, width), 1.7, 0.75) for width in _WIDTHS]


@with_kernel(_backward_examples, sized=False)
def clamped_backward(pairs: Tensor, grad: Tensor, steepness: float, limit: float) -> Tensor:
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    reach = gate.clamp(max=limit).mul_(steepness)
    gate_grad = torch.ops.aten.silu_backward(up.clamp(-limit, limit).add_(1).mul_(grad), reach)
    up_grad = reach.sigmoid_().mul_(gate.clamp(max=limit)).mul_(grad)
    grads = gate_grad.masked_fill_(gate > limit, 0), up_grad.masked_fill_(up.abs() > limit, 0)
    return torch.stack(grads, dim=2).flatten(1)
