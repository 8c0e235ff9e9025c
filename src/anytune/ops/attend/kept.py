"""Lets a recomputed layer run attention once: its output and log-sum-exp are kept, and only q, k and v are replayed.

This works for any kernel that saves for backward the very q, k and v that it is given.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anytune.ops.autograd import Function


class KeptAttention:
    """The attention of one pass of one recomputed layer. The layer calls it in forward, and again in its replay."""

    def __init__(self) -> None:
        self._out: Tensor | None = None

    def __call__(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The layer's checkpoint sees only this node's tensors, and so has nothing else to compute again.
        inputs = _Saved.apply(q, k, v)
        if (node := inputs[0].grad_fn) is None:
            return kernel(q, k, v)
        if self._out is not None:
            return self._out.detach().requires_grad_()
        places = {id(x): index for index, x in enumerate(inputs)}
        replayed: dict[int, Tensor] = {}

        def pack(x: Tensor) -> Tensor | int:
            return places[id(x)] if id(x) in places else x.detach()

        def unpack(packed: Tensor | int) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            # A checkpoint hands each tensor out once.
            if packed not in replayed:
                replayed.update(enumerate(node.saved_tensors))
            return replayed.pop(packed)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            out = kernel(*inputs)
        self._out = out.detach()
        return out


class _Saved(Function):
    """Passes its inputs on, and saves them for the node after it."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
