"""Projections with LoRA adapters: y = x W' + b + scale * dropout(x) A' B', with a hand-written backward.

Projections that read the same input are joined: one matmul serves their weights, and one their A matrices.
Everything is computed in one given dtype, and each gradient is returned in its own tensor's.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.ops.fp16_scale import GradScale
from anytune.ops.function import Function


class PackedWeight(Protocol):
    """A quantised weight."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def device(self) -> torch.device: ...

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor: ...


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

    weight: Tensor | PackedWeight  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None


def project_reference(x: Tensor, projection: Projection) -> Tensor:
    weight, bias, adapter = projection.weight, projection.bias, projection.adapter
    dense = weight if isinstance(weight, Tensor) else weight.decode_into(x.new_empty(weight.shape), reference=True)
    y = F.linear(x, dense.to(x.dtype), None if bias is None else bias.to(x.dtype))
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

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype, scale: GradScale | None = None) -> None:
        """Calls in one stretch of fp16 ops must share `scale`."""
        self.projections, self.dtype, self.scale = projections, dtype, scale or GradScale()
        self.widths = [projection.weight.shape[0] for projection in projections]
        ends = itertools.accumulate(self.widths)
        placed = [(x, slice(end - width, end)) for x, width, end in zip(projections, self.widths, ends, strict=True)]
        adapted = [(projection.adapter, columns) for projection, columns in placed if projection.adapter is not None]
        # Each adapter has its own dropout mask, so only those without dropout can share an input.
        has_dropout = any(adapter.dropout for adapter, _ in adapted)
        self._groups = [[one] for one in adapted] if has_dropout or not adapted else [adapted]
        self._trained = [
            (tensor, columns)
            for projection, columns in placed
            for tensor in (projection.weight, projection.bias)
            if isinstance(tensor, Tensor) and tensor.requires_grad
        ]
        # A and B of each adapter, then the weights and biases that train: the order of `backward`'s gradients.
        self.parameters = [matrix for adapter, _ in adapted for matrix in (adapter.a, adapter.b)]
        self.parameters += [tensor for tensor, _ in self._trained]

    def matrices(self) -> list[Tensor]:
        """The weights in the compute dtype: as one matrix, unless that alone would take a copy."""
        weights = [projection.weight for projection in self.projections]
        ready = [weight for weight in weights if isinstance(weight, Tensor) and weight.dtype == self.dtype]
        if len(ready) == len(weights):
            return ready if (joined := _as_one_matrix(ready)) is None else [joined]
        joined = torch.empty(sum(self.widths), weights[0].shape[1], dtype=self.dtype, device=weights[0].device)
        for weight, rows in zip(weights, joined.split(self.widths), strict=True):
            if isinstance(weight, Tensor):
                rows.copy_(weight)
            else:
                weight.decode_into(rows)
        return [joined]

    def _bias(self, x: Tensor) -> Tensor | None:
        biases = [projection.bias for projection in self.projections]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self.widths, strict=True)
        return _stack([x.new_zeros(width) if bias is None else bias.to(self.dtype) for bias, width in pairs])

    def _base_forward(self, x: Tensor, matrices: list[Tensor]) -> Tensor:
        bias = self._bias(x)
        if len(matrices) == 1:
            return F.linear(x, matrices[0], bias)
        y = x.new_empty(len(x), sum(self.widths))
        for matrix, columns in zip(matrices, y.split(self.widths, dim=1), strict=True):
            torch.mm(x, matrix.T, out=columns)
        return y if bias is None else y.add_(bias)

    def _base_backward(self, grad: Tensor, matrices: list[Tensor]) -> Tensor:
        first, *others = grad.split([len(matrix) for matrix in matrices], dim=1)
        x_grad = first @ matrices[0]
        for part, matrix in zip(others, matrices[1:], strict=True):
            x_grad.addmm_(part, matrix)
        return x_grad

    def forward(self, x: Tensor, matrices: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor | None]]:
        """The output for [tokens, in], in the compute dtype, and the tensors that `backward` needs beside `x`."""
        self._input_dtype, x = x.dtype, x.to(self.dtype)
        y = self._base_forward(x, matrices or self.matrices())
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
        self,
        grad: Tensor,
        x: Tensor | None,
        saved: Sequence[Any],
        needs_input: bool,
        matrices: list[Tensor] | None = None,
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if it is needed, and those of `parameters`, which alone need `x` itself."""
        grad = self.scale.narrow(grad, self.dtype)
        x_grad = self._base_backward(grad, matrices or self.matrices()) if needs_input else None
        grads: list[Tensor] = []
        if self.parameters:
            assert x is not None
            x = x.to(self.dtype)
            for group, kept, low in zip(self._groups, saved[0::2], saved[1::2], strict=True):
                grads += self._adapters_backward(group, grad, x, kept, low, x_grad)
            for tensor, columns in self._trained:
                part = grad[:, columns]
                whole = part.T @ x if tensor.ndim == 2 else part.sum(0, dtype=torch.float32)
                grads.append(self.scale.restore(whole, tensor.dtype))
        # An input in the compute dtype lies inside the stretch, where gradients stay scaled.
        if x_grad is not None and self._input_dtype != self.dtype:
            x_grad = self.scale.restore(x_grad, self._input_dtype)
        return x_grad, grads

    def _adapters_backward(
        self,
        group: list[tuple[Adapter, slice]],
        grad: Tensor,
        x: Tensor,
        kept: Tensor | None,
        low: Tensor,
        x_grad: Tensor | None,
    ) -> list[Tensor]:
        """The gradients of each A and B. The adapters' share is added to `x_grad`."""
        ranks = [len(adapter.a) for adapter, _ in group]
        low_grads, b_grads = [], []
        for (adapter, columns), part in zip(group, low.split(ranks, dim=1), strict=True):
            scale = adapter.scale / (1 - adapter.dropout)
            low_grads.append(grad[:, columns] @ (adapter.b * scale).to(self.dtype))
            # A wide result is the faster way round for this thin matmul.
            b_grad = self.scale.restore((part.T @ grad[:, columns]).T, adapter.b.dtype)
            b_grads.append(torch.mul(b_grad, scale, out=torch.empty_like(adapter.b)))
        low_grad = _stack(low_grads, dim=1)
        a_grads = self.scale.restore(low_grad.T @ (x if kept is None else x * kept), group[0][0].a.dtype).split(ranks)
        if x_grad is not None:
            a = _stack([adapter.a for adapter, _ in group]).to(self.dtype)
            if kept is None:
                x_grad.addmm_(low_grad, a)
            else:
                x_grad.addcmul_(low_grad @ a, kept)
        return list(itertools.chain(*zip(a_grads, b_grads, strict=True)))


def project(x: Tensor, joined: Joined, out_dtype: torch.dtype) -> Tensor:
    y = _Project.apply(x.reshape(-1, x.shape[-1]), joined, out_dtype, *joined.parameters)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Project(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, joined: Joined, out_dtype: torch.dtype, *parameters: Tensor) -> Tensor:
        y, saved = joined.forward(x)
        ctx.save_for_backward(x if parameters else None, *saved)
        ctx.joined = joined
        return y.to(out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        x_grad, grads = ctx.joined.backward(grad, x, saved, ctx.needs_input_grad[0])
        return x_grad, None, None, *grads
