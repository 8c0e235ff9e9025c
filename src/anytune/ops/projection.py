"""Projections with LoRA adapters: y = x W' + b + scale * dropout(x) A' B', with a hand-written backward.

Projections that read the same input are joined: one matmul serves their weights, and one their A matrices.
Everything is computed in one given dtype, and each gradient is returned in its own tensor's.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.ops.dropout import add_masked, draw_mask, masked
from anytune.ops.fp16_scale import GradScale
from anytune.ops.function import Function
from anytune.ops.matmul import Update, multiply, multiply_updated, reads_as_stored, transposed
from anytune.ops.replaced_rows import ReplacedRows
from anytune.ops.weights import DecodeBuffers, Matrices, Weight, matrices_of


@dataclass(frozen=True)
class Adapter:
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    # The rate for this call: zero outside training.
    dropout: float = 0.0
    # DoRA: the length, [out], that each row of the adapted weight is given.
    magnitude: Tensor | None = None


@dataclass(frozen=True)
class Projection:
    """A linear layer's tensors, read from its module for one call so that they cannot go stale."""

    weight: Weight  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None
    buffers: DecodeBuffers | None = None
    # Only a head has them. Its weight is dense, and it is never joined with another projection.
    rows: ReplacedRows | None = None


def project_reference(x: Tensor, projection: Projection) -> Tensor:
    weight, bias, adapter = projection.weight, projection.bias, projection.adapter
    dense = weight if isinstance(weight, Tensor) else weight.decode_into(x.new_empty(weight.shape), reference=True)
    y = F.linear(x, dense.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if (rows := projection.rows) is not None:
        own_bias = None if bias is None else bias[rows.ids].to(rows.values.dtype)
        y = y.index_copy(-1, rows.ids, F.linear(x.to(rows.values.dtype), rows.values, own_bias).to(y.dtype))
    if adapter is None:
        return y
    dropped = F.dropout(x.to(adapter.a.dtype), adapter.dropout)
    return (y + F.linear(F.linear(dropped, adapter.a), adapter.b) * adapter.scale).to(x.dtype)


class _Adapters:
    """Adapters that read the same input, each with its columns of the output."""

    def __init__(self, placed: Sequence[tuple[Adapter, slice]]) -> None:
        self.adapters, self.columns = [adapter for adapter, _ in placed], [columns for _, columns in placed]
        self.rate, self.ranks = self.adapters[0].dropout, [len(adapter.a) for adapter in self.adapters]
        self.scales = [adapter.scale / (1 - self.rate) for adapter in self.adapters]
        self.matrices = [adapter.a for adapter in self.adapters] + [adapter.b for adapter in self.adapters]

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes([matrix.numel() for matrix in self.matrices])
        return [part.view(matrix.shape) for part, matrix in zip(parts, self.matrices, strict=True)]

    def _new(self, like: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Room for every A and B in one tensor, so that one launch casts them all. Also its stacked As, and views."""
        flat = like.new_empty(sum(matrix.numel() for matrix in self.matrices))
        shape = sum(self.ranks), self.matrices[0].shape[1]
        return flat, flat[: shape[0] * shape[1]].view(shape), self._views(flat)

    def _cast(self, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The stacked As and each B, in the compute dtype."""
        count = len(self.adapters)
        if all(matrix.dtype == like.dtype for matrix in self.matrices):
            return self.matrices[0] if count == 1 else torch.cat(self.matrices[:count]), self.matrices[count:]
        _, a, views = self._new(like)
        torch._foreach_copy_(views, self.matrices)
        return a, views[count:]

    def forward(self, x: Tensor) -> tuple[list[Tensor | None], dict[int, Update]]:
        """The dropout mask and the product with the As; and each adapter's update, by its first column."""
        kept = draw_mask(x, self.rate) if self.rate else None
        a, bs = self._cast(x)
        low = multiply(empty(x, (x.shape[0], a.shape[0])), masked(x, kept), a.T)
        parts = zip(self.columns, low.split_with_sizes(self.ranks, 1), bs, self.scales, strict=True)
        return [kept, low], {columns.start: (part, b.T, scale) for columns, part, b, scale in parts}

    def backward(
        self, grad: Tensor, x: Tensor, kept: Tensor | None, low: Tensor, unscale: GradScale
    ) -> tuple[list[Tensor], Update]:
        """The gradients of each A and B in turn, and the adapters' share of the gradient of `x`, before its mask."""
        (a, bs), (flat, a_grad, grads), count = self._cast(x), self._new(x), len(self.adapters)
        low_grad = empty(low, low.shape)
        parts = zip(
            low.split_with_sizes(self.ranks, 1), low_grad.split_with_sizes(self.ranks, 1), grads[count:], strict=True
        )
        for (part, part_grad, b_grad), b, columns, scale in zip(parts, bs, self.columns, self.scales, strict=True):
            multiply(part_grad, grad[:, columns], b, alpha=scale)
            # A wide result is the faster way round for this thin matmul.
            multiply(b_grad.T, part.T, grad[:, columns], alpha=scale)
        multiply(a_grad, low_grad.T, masked(x, kept))
        if (restored := unscale.restore(flat, self.matrices[0].dtype)) is not flat:
            grads = self._views(restored)
        return list(itertools.chain(*zip(grads[:count], grads[count:], strict=True))), (low_grad, a, 1.0)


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
        self.has_dropout = any(adapter.dropout for adapter, _ in adapted)
        groups = [[one] for one in adapted] if self.has_dropout or not adapted else [adapted]
        self._groups = [_Adapters(group) for group in groups]
        self._trained = [
            (tensor, columns)
            for projection, columns in placed
            for tensor in (projection.weight, projection.bias)
            if isinstance(tensor, Tensor) and tensor.requires_grad
        ]
        self._rows = projections[0].rows
        # In the order of `backward`'s gradients: each A and B, the weights and biases that train, and replaced rows.
        self.parameters = [matrix for adapter, _ in adapted for matrix in (adapter.a, adapter.b)]
        self.parameters += [tensor for tensor, _ in self._trained]
        if self._rows is not None:
            self.parameters.append(self._rows.values)

    @property
    def _weight_under_rows(self) -> Tensor:
        (projection,) = self.projections
        assert isinstance(projection.weight, Tensor)
        return projection.weight

    def matrices(self) -> Matrices:
        weights = [projection.weight for projection in self.projections]
        return matrices_of(weights, self.dtype, self.projections[0].buffers)

    def _bias(self, x: Tensor) -> Tensor | None:
        biases = [projection.bias for projection in self.projections]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self.widths, strict=True)
        parts = [x.new_zeros(width) if bias is None else bias.to(self.dtype) for bias, width in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _output(self, x: Tensor, matrices: Matrices, updates: dict[int, Update]) -> Tensor:
        y, bias, start = empty(x, (x.shape[0], sum(self.widths))), self._bias(x), 0
        if updates and isinstance(joined := matrices[0], Tensor) and len(matrices) < len(self.widths):
            # Our kernel folds in one update a call, and gains nothing from a joined weight.
            matrices = joined.split_with_sizes(self.widths) if reads_as_stored(joined, self.dtype) else matrices
        for matrix in matrices:
            columns = slice(start, start := start + matrix.shape[0])
            update = updates.pop(columns.start, None) if len(matrices) == len(self.widths) else None
            multiply_updated(y[:, columns], x, transposed(matrix), None if bias is None else bias[columns], update)
        for start, (low, up, scale) in updates.items():
            multiply(out := y[:, start : start + up.shape[1]], low, up, out, scale)
        if self._rows is not None:
            self._rows.correct_output(y, x, self._weight_under_rows)
        return y

    def _input_grad(self, grad: Tensor, matrices: Matrices, updates: list[tuple[Update, Tensor | None]]) -> Tensor:
        """Each update comes with its dropout mask."""
        x_grad, onto = empty(grad, (grad.shape[0], matrices[0].shape[1])), None
        folded = updates.pop()[0] if updates and not self.has_dropout else None
        for part, matrix in zip(grad.split_with_sizes([x.shape[0] for x in matrices], 1), matrices, strict=True):
            onto, folded = multiply_updated(x_grad, part, matrix, onto, folded), None
        for (low_grad, a, _), kept in updates:
            if kept is None:
                multiply(x_grad, low_grad, a, x_grad)
            else:
                add_masked(x_grad, multiply(empty(x_grad, x_grad.shape), low_grad, a), kept)
        if self._rows is not None:
            self._rows.correct_input_grad(x_grad, grad, self._weight_under_rows)
        return x_grad

    def forward(self, x: Tensor, matrices: Matrices | None = None) -> tuple[Tensor, list[Tensor | None]]:
        """The output for [tokens, in], in the compute dtype, and the tensors that `backward` needs beside `x`."""
        self._input_dtype, x = x.dtype, x.to(self.dtype)
        results = [group.forward(x) for group in self._groups]
        updates = {start: update for _, of_group in results for start, update in of_group.items()}
        y = self._output(x, matrices or self.matrices(), updates)
        return y, [tensor for saved, _ in results for tensor in saved]

    def replay(self, x: Tensor) -> list[Tensor | None]:
        """What an earlier `forward` gave for `backward`, without the output. It draws the same random numbers."""
        return [tensor for group in self._groups for tensor in group.forward(x.to(self.dtype))[0]]

    def backward(
        self,
        grad: Tensor,
        x: Tensor | None,
        saved: Sequence[Any],
        needs_input: bool,
        matrices: Matrices | None = None,
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if it is needed, and those of `parameters`, which alone need `x` itself."""
        grad = self.scale.narrow(grad, self.dtype)
        grads: list[Tensor] = []
        updates = []
        if self.parameters:
            assert x is not None
            x = x.to(self.dtype)
            for group, kept, low in zip(self._groups, saved[0::2], saved[1::2], strict=True):
                of_group, update = group.backward(grad, x, kept, low, self.scale)
                grads += of_group
                updates.append((update, kept))
            for tensor, columns in self._trained:
                part = grad[:, columns]
                whole = part.T @ x if tensor.ndim == 2 else part.sum(0, dtype=torch.float32)
                if self._rows is not None and tensor.ndim == 2:
                    whole.index_fill_(0, self._rows.ids, 0)
                grads.append(self.scale.restore(whole, tensor.dtype))
            if self._rows is not None:
                grads.append(self.scale.restore(self._rows.values_grad(grad, x), self._rows.values.dtype))
        x_grad = self._input_grad(grad, matrices or self.matrices(), updates) if needs_input else None
        # An input in the compute dtype lies inside the stretch, where gradients stay scaled.
        if x_grad is not None and self._input_dtype != self.dtype:
            x_grad = self.scale.restore(x_grad, self._input_dtype)
        return x_grad, grads


def project(x: Tensor, joined: Joined, out_dtype: torch.dtype, skip: Tensor | None = None) -> Tensor:
    """`skip`, [tokens, out], is added to the output."""
    y = _Project.apply(x.reshape(-1, x.shape[-1]), skip, joined, out_dtype, *joined.parameters)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Project(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, skip: Tensor | None, joined: Joined, out_dtype: torch.dtype, *parameters: Tensor
    ) -> Tensor:
        y, saved = joined.forward(x)
        ctx.save_for_backward(x if parameters else None, *saved)
        ctx.joined = joined
        return y.to(out_dtype) if skip is None else y.to(out_dtype).add_(skip)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        x_grad, grads = ctx.joined.backward(grad, x, saved, ctx.needs_input_grad[0])
        return x_grad, grad if ctx.needs_input_grad[1] else None, None, None, *grads
