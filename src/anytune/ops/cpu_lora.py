"""Joined projections with frozen weights and plain LoRA on a CPU, in one call into C forward and two backward.

It computes what `Joined` does otherwise, with no view and no torch op but the allocations. After a matmul Python's own
code is out of the caches, so each op that is left out saves many times what it would take alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu import products
from anytune.ops.adapters import Projection
from anytune.ops.matmul import is_plain_fp32, runs_in_c


class CpuLora:
    """No projection has dropout, DoRA, replaced rows, or a weight or bias that trains."""

    def __init__(self, projections: Sequence[Projection], widths: Sequence[int], int16: bool) -> None:
        self._weights: list[Any] = [projection.weight for projection in projections]
        self._adapters = [projection.adapter for projection in projections]
        self._widths, self._int16 = widths, int16
        self._ranks = [adapter.a.shape[0] for adapter in self._adapters if adapter is not None]

    def takes(self, wide: Tensor, is_grad: bool, *more: Tensor | None) -> bool:
        """Whether the kernels can read the input or the output's gradient, these other tensors, and the weights.

        It is asked for each pass, since a sharder may give a parameter other memory between them.
        """
        if not (is_plain_fp32(wide) and wide.stride(1) == 1 and wide.numel()):
            return False
        depth = self._weights[0].shape[1]
        for weight, adapter, width in zip(self._weights, self._adapters, self._widths, strict=True):
            if weight.shape != (width, depth) or not width * depth:
                return False
            if adapter is not None:
                a, b, rank = adapter.a, adapter.b, adapter.a.shape[0]
                fits = 0 < rank <= products.MAX_RANK and a.shape == (rank, depth) and b.shape == (width, rank)
                if not (fits and is_plain_fp32(a) and is_plain_fp32(b) and a.is_contiguous() and b.is_contiguous()):
                    return False
        (tokens, own), total = wide.shape, sum(self._widths)
        shapes = ((tokens, depth), (tokens, sum(self._ranks))) if is_grad else ((total,), (tokens, total))
        return (
            own == (total if is_grad else depth)
            and all(x is None or (x.shape in shapes and is_plain_fp32(x) and x.stride(-1) == 1) for x in more)
            and runs_in_c(wide, wide, self._weights, self._int16)
        )

    def _updates(self, low: Tensor | None, is_grad: bool) -> list[products.UpdateFields]:
        """Each adapter's update of the output, from `low`, or of the input's gradient, from the gradient of `low`."""
        updates, first = [], 0
        for adapter in self._adapters:
            if adapter is None or low is None:
                updates.append(products.NO_UPDATE)
            else:
                up, scale = (adapter.a, 1.0) if is_grad else (adapter.b, adapter.scale)
                updates.append(products.update_fields(low, first, up, not is_grad, scale))
                first += adapter.a.shape[0]
        return updates

    def forward(self, x: Tensor, onto: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
        """The output plus `onto`, and what `AdapterGroup.forward` would save."""
        y, low, first = empty(x, (x.shape[0], sum(self._widths))), None, b""
        if self._ranks:
            low, thin = empty(x, (x.shape[0], sum(self._ranks))), [each.a for each in self._adapters if each]
            first = products.matmul(low, x, thin, True, None, [products.NO_UPDATE] * len(thin))
        updates = self._updates(low, is_grad=False)
        products.run(first + products.matmul(y, x, self._weights, True, onto, updates, 1.0, self._int16))
        return y, [] if low is None else [None, low]

    def backward(
        self, grad: Tensor, x: Tensor | None, low: Tensor | None, needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if `needs_input`, and those of each A and B in turn."""
        x_grad, low_grad, steps, sums, grads = None, None, b"", b"", list[Tensor]()
        if low is not None:
            assert x is not None
            low_grad, placed, start = empty(low, low.shape), [], 0
            for adapter, width in zip(self._adapters, self._widths, strict=True):
                if adapter is not None:
                    grads += torch.empty_like(adapter.a), torch.empty_like(adapter.b)
                    placed.append((adapter.b, start, adapter.scale))
                start += width
            steps, sums = products.adapter_grads(low_grad, grads[0::2], grads[1::2], grad, x, low, placed)
        if needs_input:
            x_grad, updates = empty(grad, (grad.shape[0], self._weights[0].shape[1])), self._updates(low_grad, True)
            steps += products.matmul(x_grad, grad, self._weights, False, None, updates, 1.0, self._int16)
        products.run(steps, sums)
        return x_grad, grads
