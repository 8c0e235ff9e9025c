"""Frozen projections with LoRA adapters: y = x W' + b + scale * dropout(x) A' B', with a hand-written backward.

Projections that read the same input are joined: one matmul serves their weights, and one their A matrices.
Everything is computed in the input's dtype, and adapters' gradients are returned in the adapters' own.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anytune.ops.nf4 import NF4Weight, nf4_decode


@dataclass(frozen=True)
class Adapter:
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    # The rate for this call: zero outside training.
    dropout: float = 0.0


@dataclass(frozen=True)
class Projection:
    """A linear layer's tensors, read from its module for one call so that they cannot go stale."""

    weight: Tensor | NF4Weight  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None


def lora_linear_reference(x: Tensor, projection: Projection) -> Tensor:
    weight, bias, adapter = projection.weight, projection.bias, projection.adapter
    dense = weight.decode(x.dtype, reference=True) if isinstance(weight, NF4Weight) else weight.to(x.dtype)
    y = F.linear(x, dense, None if bias is None else bias.to(x.dtype))
    if adapter is None:
        return y
    dropped = F.dropout(x.to(adapter.a.dtype), adapter.dropout)
    return (y + F.linear(F.linear(dropped, adapter.a), adapter.b) * adapter.scale).to(x.dtype)


def _as_one_matrix(weights: Sequence[Tensor]) -> Tensor | None:
    """The weights stacked without a copy, if they lie one after another in the same storage."""
    first = weights[0]
    for above, below in itertools.pairwise(weights):
        same_storage = below.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        follows = below.storage_offset() == above.storage_offset() + above.numel()
        if not (same_storage and follows and above.is_contiguous() and below.is_contiguous()):
            return None
    return first.as_strided((sum(len(weight) for weight in weights), first.shape[1]), first.stride())


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class Joined:
    """One call of projections that share an input, with their outputs side by side."""

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        self.projections, self.dtype = projections, dtype
        self.widths = [projection.weight.shape[0] for projection in projections]
        ends = itertools.accumulate(self.widths)
        adapted = [
            (projection.adapter, slice(end - width, end))
            for projection, width, end in zip(projections, self.widths, ends, strict=True)
            if projection.adapter is not None
        ]
        # Each adapter has its own dropout mask, so only those without dropout can share an input.
        has_dropout = any(adapter.dropout for adapter, _ in adapted)
        self._groups = [[one] for one in adapted] if has_dropout or not adapted else [adapted]

    def parameters(self) -> list[Tensor]:
        """A and B of each adapter, in the order of `backward`'s gradients."""
        return [matrix for group in self._groups for adapter, _ in group for matrix in (adapter.a, adapter.b)]

    def weight(self) -> Tensor:
        """The frozen weights as one matrix in the compute dtype. A decoded one lives for a single matmul."""
        weights = [projection.weight for projection in self.projections]
        ready = [weight for weight in weights if isinstance(weight, Tensor) and weight.dtype == self.dtype]
        if len(ready) == len(weights) and (joined := _as_one_matrix(ready)) is not None:
            return joined
        device = weights[0].device
        joined = torch.empty(sum(self.widths), weights[0].shape[1], dtype=self.dtype, device=device)
        for weight, rows in zip(weights, joined.split(self.widths), strict=True):
            if isinstance(weight, NF4Weight):
                nf4_decode(rows, *weight.kernel_arguments())
            else:
                rows.copy_(weight)
        return joined

    def _bias(self, x: Tensor) -> Tensor | None:
        biases = [projection.bias for projection in self.projections]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self.widths, strict=True)
        return _stack([x.new_zeros(width) if bias is None else bias.to(self.dtype) for bias, width in pairs])

    def forward(self, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, list[Tensor | None]]:
        """The output for [tokens, in], and the tensors that `backward` needs beside `x`."""
        y = F.linear(x, self.weight() if weight is None else weight, self._bias(x))
        saved: list[Tensor | None] = []
        for group in self._groups:
            rate = group[0][0].dropout
            kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate) if rate else None
            a = _stack([adapter.a for adapter, _ in group]).to(self.dtype)
            low = (x if kept is None else x * kept) @ a.T
            parts = low.split([len(adapter.a) for adapter, _ in group], dim=1)
            for (adapter, columns), part in zip(group, parts, strict=True):
                y[:, columns].addmm_(part, adapter.b.to(self.dtype).T, alpha=adapter.scale / (1 - rate))
            saved += [kept, low]
        return y, saved

    def backward(
        self, grad: Tensor, x: Tensor, saved: Sequence[Any], needs_input: bool, weight: Tensor | None = None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if it is needed, and those of `parameters()`."""
        x_grad = grad @ (self.weight() if weight is None else weight) if needs_input else None
        adapter_grads: list[Tensor] = []
        for group, kept, low in zip(self._groups, saved[0::2], saved[1::2], strict=True):
            ranks = [len(adapter.a) for adapter, _ in group]
            low_grads, b_grads = [], []
            for (adapter, columns), part in zip(group, low.split(ranks, dim=1), strict=True):
                scale = adapter.scale / (1 - adapter.dropout)
                low_grads.append(grad[:, columns] @ (adapter.b * scale).to(self.dtype))
                # A wide result is the faster way round for this thin matmul.
                b_grad = (part.T @ grad[:, columns]).T
                b_grads.append(torch.empty_like(adapter.b).copy_(b_grad).mul_(scale))
            low_grad = _stack(low_grads, dim=1)
            a_grads = (low_grad.T @ (x if kept is None else x * kept)).to(group[0][0].a.dtype).split(ranks)
            adapter_grads += itertools.chain(*zip(a_grads, b_grads, strict=True))
            if x_grad is not None:
                a = _stack([adapter.a for adapter, _ in group]).to(self.dtype)
                if kept is None:
                    x_grad.addmm_(low_grad, a)
                else:
                    x_grad.addcmul_(low_grad @ a, kept)
        return x_grad, adapter_grads


def lora_linear(x: Tensor, projection: Projection) -> Tensor:
    joined = Joined([projection], x.dtype)
    y = _LoraLinear.apply(x.reshape(-1, x.shape[-1]), joined, *joined.parameters())
    return y.view(*x.shape[:-1], y.shape[-1])


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, joined: Joined, *parameters: Tensor) -> Tensor:
        y, saved = joined.forward(x)
        # Only an adapter's gradient reads the input.
        ctx.save_for_backward(x if parameters else None, *saved)
        ctx.joined = joined
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        x_grad, adapter_grads = ctx.joined.backward(grad, x, saved, ctx.needs_input_grad[0])
        return x_grad, None, *adapter_grads
