"""The adapters of joined projections on a GPU, in two launches forward and three backward however many they are.

A thin matrix is [width, rank]: a B, or the transpose of an A. Each belongs to the columns of a wide tensor from its
`start` on, and has a rank's worth of columns in a low tensor. `keys` has the key of each one's dropout mask.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.kernels import has_matrix_units
from anytune.ops.adapters import Adapter, draw_key, kept_by
from anytune.ops.autograd import GradScale
from anytune.ops.dispatch import with_kernel

# With a larger rank the matmuls are no longer thin, and the device's own library is the faster.
_MAX_RANK = 64


def _dropped(wide: Tensor, keys: Tensor | None, index: int, rate: float) -> Tensor:
    return wide if keys is None else wide * kept_by(keys[index], wide.shape[0], wide.shape[1], rate)


def _groups(make: Samples) -> Iterator[tuple[Any, ...]]:
    """For self-tests: the tokens, As, Bs, their starts, keys and rate. The second group leaves columns unadapted."""
    for tokens, rank, starts, widths, rate in (
        (2100, 16, (0, 160, 208), (160, 48, 48), 0.0),
        (37, _MAX_RANK - 3, (0, 155), (70, 101), 0.3),
    ):
        keys = (make.integers(2**32, len(starts), 2) - 2**31).int() if rate else None
        thin_as = [make.normal(rank, 144, dtype=torch.float32).T / 12 for _ in starts]
        yield tokens, thin_as, [make.normal(x, rank, dtype=torch.float32) / 12 for x in widths], starts, keys, rate


def _shrink_examples(make: Samples) -> Iterator[tuple[Any, ...]]:
    for tokens, thin_as, bs, starts, keys, rate in _groups(make):
        yield make.normal(tokens, 144), thin_as, [0] * len(bs), keys, rate, 2.0
        yield make.normal(tokens, 256), bs, starts, None, 0.0, 2.0


@with_kernel(_shrink_examples, sized=False)
def lora_shrink(
    wide: Tensor, thin: Sequence[Tensor], starts: Sequence[int], keys: Tensor | None, rate: float, scale: float
) -> Tensor:
    """`scale * dropout(wide) @ thin` for each thin matrix, side by side. The dropout does not rescale."""
    parts = (
        _dropped(wide[:, start : start + len(x)], keys, i, rate)
        for i, (x, start) in enumerate(zip(thin, starts, strict=True))
    )
    return torch.cat([part @ x.to(wide.dtype) for part, x in zip(parts, thin, strict=True)], 1).mul_(scale)


def _expand_examples(make: Samples) -> Iterator[tuple[Any, ...]]:
    for tokens, thin_as, bs, starts, keys, rate in _groups(make):
        low, out = make.normal(tokens, len(bs) * bs[0].shape[1]), make.normal(tokens, 256)
        yield make.normal(tokens, 144), low, thin_as, [0] * len(bs), keys, rate, None, None
        yield out, low, bs, starts, None, 0.0, out, make.normal(tokens, 256)


@with_kernel(_expand_examples, sized=False)
def lora_expand(
    out: Tensor,
    low: Tensor,
    thin: Sequence[Tensor],
    starts: Sequence[int],
    keys: Tensor | None,
    rate: float,
    onto: Tensor | None,
    skip: Tensor | None,
) -> None:
    """`out = onto + skip` plus each `dropout(low @ thin.T)`. `out` and `onto` are contiguous, and may be one."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for index, (part, x, start) in enumerate(zip(low.chunk(len(thin), 1), thin, starts, strict=True)):
        total[:, start : start + len(x)] += _dropped(part @ x.T.to(low.dtype), keys, index, rate)
    out.copy_(sum((x for x in (onto, skip) if x is not None), total))


def _grads_examples(make: Samples) -> Iterator[tuple[Any, ...]]:
    for tokens, _, bs, starts, keys, rate in _groups(make):
        low_grad, low = (make.normal(tokens, len(bs) * bs[0].shape[1]) for _ in range(2))
        yield make.normal(tokens, 144), low_grad, make.normal(tokens, 256), low, starts, list(map(len, bs)), keys, rate


@with_kernel(_grads_examples, sized=False)
def lora_grads(
    x: Tensor,
    low_grad: Tensor,
    grad: Tensor,
    low: Tensor,
    starts: Sequence[int],
    widths: Sequence[int],
    keys: Tensor | None,
    rate: float,
) -> Tensor:
    """The gradients of each A and its B in turn, in one flat fp32 tensor."""
    grads, lows, low_grads = [], low.chunk(len(starts), 1), low_grad.chunk(len(starts), 1)
    for index, (start, width) in enumerate(zip(starts, widths, strict=True)):
        grads.append(low_grads[index].T @ _dropped(x, keys, index, rate))
        grads.append(grad[:, start : start + width].T @ lows[index])
    return torch.cat([each.flatten().float() for each in grads])


class FusedLora:
    """Adapters that read the same input and have one rank, scale and dropout rate. Each has its own mask."""

    def __init__(self, placed: Sequence[tuple[Adapter, slice]]) -> None:
        self._adapters, self._starts = [adapter for adapter, _ in placed], [columns.start for _, columns in placed]
        self._at_zero, self._rate = [0] * len(placed), self._adapters[0].dropout
        self._scale = self._adapters[0].scale / (1 - self._rate)
        self._bs = [adapter.b for adapter in self._adapters]

    @classmethod
    def of(cls, placed: Sequence[tuple[Adapter, slice]], dtype: torch.dtype) -> Self | None:
        """None unless the adapters are alike, and the kernels would run on matrix units."""
        if not placed or not has_matrix_units(describe(placed[0][0].a.device), dtype):
            return None
        adapters = [adapter for adapter, _ in placed]
        is_alike = len({(x.a.shape, x.a.dtype, x.b.dtype, x.scale, x.dropout) for x in adapters}) == 1
        is_dense = all(x.a.is_contiguous() and x.b.is_contiguous() for x in adapters)
        return cls(placed) if is_alike and is_dense and adapters[0].a.shape[0] <= _MAX_RANK else None

    def _thin_as(self) -> list[Tensor]:
        return [adapter.a.T for adapter in self._adapters]

    def shrink(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        """The keys of new dropout masks, and the scaled product of `x` with each A. Backward needs both."""
        keys = draw_key(x, len(self._adapters)) if self._rate else None
        return keys, lora_shrink(x, self._thin_as(), self._at_zero, keys, self._rate, self._scale)

    def expand(self, out: Tensor, low: Tensor, onto: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
        """Fill `out` with the adapters' updates plus `onto` and `skip`."""
        lora_expand(out, low, self._bs, self._starts, None, 0.0, onto, skip)
        return out

    def backward(
        self, grad: Tensor, x: Tensor, keys: Tensor | None, low: Tensor, unscale: GradScale
    ) -> tuple[list[Tensor], Tensor]:
        """The gradients of each A and B in turn, and the low tensor that `input_grad` takes."""
        low_grad = lora_shrink(grad, self._bs, self._starts, None, 0.0, self._scale)
        flat = lora_grads(x, low_grad, grad, low, self._starts, [b.shape[0] for b in self._bs], keys, self._rate)
        matrices = list(itertools.chain.from_iterable((adapter.a, adapter.b) for adapter in self._adapters))
        parts = unscale.restore(flat, matrices[0].dtype).split_with_sizes([matrix.numel() for matrix in matrices])
        return [part.view(matrix.shape) for part, matrix in zip(parts, matrices, strict=True)], low_grad

    def input_grad(self, low_grad: Tensor, keys: Tensor | None) -> Tensor:
        """The adapters' share of the gradient of `x`."""
        out = low_grad.new_empty((low_grad.shape[0], self._adapters[0].a.shape[1]))
        lora_expand(out, low_grad, self._thin_as(), self._at_zero, keys, self._rate, None, None)
        return out
