"""What an adapter adds to a linear layer: LoRA's thin matmuls, their dropout, and single trained rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.hardware.self_tests import Samples
from anytune.internals import foreach_copy_
from anytune.kernels.counter_hash import STRIDE, drop_threshold, mixed
from anytune.kernels.cpu import products
from anytune.ops.autograd import GradScale
from anytune.ops.dispatch import with_kernel
from anytune.ops.matmul import DecodeBuffers, Update, Weight, multiply, runs_in_c


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which adds `scale * dropout(x) @ a.T @ b.T` to a layer's output."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    # The dropout rate for this call, which is zero outside training.
    dropout: float = 0.0
    # DoRA: the length, [out], that each row of the adapted weight is given.
    magnitude: Tensor | None = None


@dataclass(frozen=True)
class ReplacedRows:
    """A few trained rows in place of a weight's own, with no copy of the weight and no gradient for the rest.

    The weight is multiplied as it is, and a thin matmul adds the difference that the rows make.
    """

    ids: Tensor  # [rows], each once
    values: Tensor  # [rows, in]

    def _difference(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return (self.values - weight.index_select(0, self.ids)).to(dtype)

    def correct_output(self, y: Tensor, x: Tensor, weight: Tensor) -> None:
        y.index_add_(1, self.ids, multiply(x.new_empty(len(x), len(self.ids)), x, self._difference(weight, x.dtype).T))

    def correct_input_grad(self, x_grad: Tensor, grad: Tensor, weight: Tensor) -> None:
        multiply(x_grad, grad.index_select(1, self.ids), self._difference(weight, grad.dtype), x_grad)

    def values_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        """The rows' gradient in fp32, since this sum over tokens would overflow fp16 long before any other."""
        out = x.new_empty(self.values.shape, dtype=torch.float32)
        return multiply(out, grad.index_select(1, self.ids).float().T, x.float())


@dataclass(frozen=True)
class Projection:
    """A linear layer's tensors, read from its module for one call so that they cannot go stale."""

    weight: Weight  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None
    buffers: DecodeBuffers | None = None
    # Only the LM head has replaced rows. Its weight is dense, and it is never joined with another projection.
    rows: ReplacedRows | None = None
    # Whether an fp32 matmul with the weight, while that is frozen, is made of 16-bit integer products.
    int16: bool = False


def draw_key(x: Tensor, *count: int) -> Tensor:
    """The key of a new dropout mask, or `count` of them. Backward makes a mask again from its key, so none is stored.

    The key comes from the device's own generator and stays on the device. Seeds and recomputation therefore treat it as
    they treat torch's dropout.
    """
    return torch.randint(-(2**31), 2**31 - 1, (*count, 2), dtype=torch.int32, device=x.device)


def kept_by(key: Tensor, rows: int, width: int, rate: float) -> Tensor:
    """The dropout mask of a key: true where a value is kept.

    Each entry is a hash of the key and its place. Each row has 64 bits of its own, so that no two rows share a run of
    the mask.
    """
    row, column = (torch.arange(size, dtype=torch.int32, device=key.device) * STRIDE for size in (rows, width))
    start, salt = mixed(row + key[0], key[1]), mixed(row + key[1], key[0])
    return mixed(start[:, None] + column, salt[:, None]) >= drop_threshold(rate)


def _masked_examples(make: Samples) -> list[tuple[Any, ...]]:
    key = (make.integers(2**32, 2) - 2**31).int()
    return [
        (make.normal(5, 1100), key, 0.3, 1.0, 0.0, None),
        (make.normal(5, 1104), key, 0.7, 0.5, -1.0, make.normal(5, 1104)),
    ]


@with_kernel(_masked_examples, sized=False)
def masked(x: Tensor, key: Tensor, rate: float, if_kept: float, if_dropped: float, onto: Tensor | None) -> Tensor:
    """`x` [rows, width] times `if_kept` or `if_dropped`, by the key's mask. It is added to `onto`, if given.

    `onto` must be contiguous, and is changed in place.
    """
    result = torch.where(kept_by(key, x.shape[0], x.shape[1], rate), x * if_kept, x * if_dropped)
    return result if onto is None else onto.add_(result)


class AdapterGroup:
    """Adapters that read the same input, so that one matmul serves all their A matrices.

    Each adapter comes with its columns of the joined output.
    """

    def __init__(self, placed: Sequence[tuple[Adapter, slice]]) -> None:
        self.adapters, self.columns = [adapter for adapter, _ in placed], [columns for _, columns in placed]
        self.rate, self.ranks = self.adapters[0].dropout, [len(adapter.a) for adapter in self.adapters]
        self.scales = [adapter.scale / (1 - self.rate) for adapter in self.adapters]
        self.matrices = [adapter.a for adapter in self.adapters] + [adapter.b for adapter in self.adapters]

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes([matrix.numel() for matrix in self.matrices])
        return [part.view(matrix.shape) for part, matrix in zip(parts, self.matrices, strict=True)]

    def _flat_buffer(self, like: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """One tensor for every A and B, so that one launch casts them all; its stacked As; and a view of each."""
        flat = like.new_empty(sum(matrix.numel() for matrix in self.matrices))
        shape = sum(self.ranks), self.matrices[0].shape[1]
        return flat, flat[: shape[0] * shape[1]].view(shape), self._views(flat)

    def _cast(self, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The stacked As and each B, in the compute dtype."""
        count = len(self.adapters)
        if all(matrix.dtype == like.dtype for matrix in self.matrices):
            return self.matrices[0] if count == 1 else torch.cat(self.matrices[:count]), self.matrices[count:]
        _, a, views = self._flat_buffer(like)
        foreach_copy_(views, self.matrices)
        return a, views[count:]

    def _dropped(self, x: Tensor, key: Tensor | None) -> Tensor:
        """`x` with dropped values set to zero. Dropout's 1 / (1 - rate) is part of `scales`."""
        return x if key is None else masked(x, key, self.rate, 1.0, 0.0, None)

    def forward(self, x: Tensor) -> tuple[list[Tensor | None], dict[int, Update]]:
        """What backward needs (the mask's key, and x times the As), and each adapter's update by its first column."""
        key = draw_key(x) if self.rate else None
        a, bs = self._cast(x)
        low = multiply(empty(x, (x.shape[0], a.shape[0])), self._dropped(x, key), a.T)
        parts = zip(self.columns, low.split_with_sizes(self.ranks, 1), bs, self.scales, strict=True)
        return [key, low], {columns.start: (part, b.T, scale) for columns, part, b, scale in parts}

    def backward(
        self, grad: Tensor, x: Tensor, key: Tensor | None, low: Tensor, unscale: GradScale
    ) -> tuple[list[Tensor], Update]:
        """The gradients of each A and B in turn, and the adapters' share of the gradient of `x`, before its mask."""
        a, bs = self._cast(x)
        flat, a_grad, grads = self._flat_buffer(x)
        count = len(self.adapters)
        low_grad = empty(low, low.shape)
        if low.numel() and grad.stride(1) == x.stride(1) == low.stride(1) == 1 and runs_in_c(low_grad, grad, [x, *bs]):
            adapters = [(b, own.start, scale) for b, own, scale in zip(bs, self.columns, self.scales, strict=True)]
            dropped = self._dropped(x, key)
            products.run(*products.adapter_grads(low_grad, grads[:count], grads[count:], grad, dropped, low, adapters))
        else:
            parts = low.split_with_sizes(self.ranks, 1), low_grad.split_with_sizes(self.ranks, 1), grads[count:]
            for part, part_grad, b_grad, b, columns, scale in zip(*parts, bs, self.columns, self.scales, strict=True):
                multiply(part_grad, grad[:, columns], b, alpha=scale)
                # This thin matmul is faster with a wide result, so it computes the transpose.
                multiply(b_grad.T, part.T, grad[:, columns], alpha=scale)
            multiply(a_grad, low_grad.T, self._dropped(x, key))
        if (restored := unscale.restore(flat, self.matrices[0].dtype)) is not flat:
            grads = self._views(restored)
        return list(itertools.chain(*zip(grads[:count], grads[count:], strict=True))), (low_grad, a, 1.0)
