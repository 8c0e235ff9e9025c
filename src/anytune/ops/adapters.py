"""The thin matmuls of LoRA adapters, forward and backward."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.ops.dropout import draw_key, masked
from anytune.ops.fp16_scale import GradScale
from anytune.ops.matmul import Update, multiply


@dataclass(frozen=True)
class Adapter:
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    # The rate for this call: zero outside training.
    dropout: float = 0.0
    # DoRA: the length, [out], that each row of the adapted weight is given.
    magnitude: Tensor | None = None


class AdapterGroup:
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

    def _dropped(self, x: Tensor, key: Tensor | None) -> Tensor:
        """Dropout's own factor is in `scales`."""
        return x if key is None else masked(x, key, self.rate, 1.0, 0.0, None)

    def forward(self, x: Tensor) -> tuple[list[Tensor | None], dict[int, Update]]:
        """The dropout mask's key and the product with the As; and each adapter's update, by its first column."""
        key = draw_key(x) if self.rate else None
        a, bs = self._cast(x)
        low = multiply(empty(x, (x.shape[0], a.shape[0])), self._dropped(x, key), a.T)
        parts = zip(self.columns, low.split_with_sizes(self.ranks, 1), bs, self.scales, strict=True)
        return [key, low], {columns.start: (part, b.T, scale) for columns, part, b, scale in parts}

    def backward(
        self, grad: Tensor, x: Tensor, key: Tensor | None, low: Tensor, unscale: GradScale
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
        multiply(a_grad, low_grad.T, self._dropped(x, key))
        if (restored := unscale.restore(flat, self.matrices[0].dtype)) is not flat:
            grads = self._views(restored)
        return list(itertools.chain(*zip(grads[:count], grads[count:], strict=True))), (low_grad, a, 1.0)
