"""Joined projections with frozen weights and plain LoRA on a CPU, in one call into C for each pass.

It computes what `Joined` does otherwise, with no view and no torch op but the allocations. After a matmul Python's own
code is out of the caches, so each op that is left out saves many times what it would take alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.arena import empty
from anytune.hardware.self_tests import Samples, agree
from anytune.kernels.cpu.products import MAX_RANK
from anytune.kernels.cpu.projection import (
    GATED,
    NORMED,
    STORED,
    Activation,
    Prepacked,
    members_of,
    project,
    project_few,
)
from anytune.ops import deferred
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.deferred import Operand, source_of
from anytune.ops.dispatch import notify_fallback
from anytune.ops.int16 import int16_product
from anytune.ops.matmul import is_plain_fp32, reads_as_stored, runs_in_c
from anytune.ops.quantized import int8_quantize, nf4_quantize

# Up to this many tokens, reading a weight as it lies is faster than packing it.
_FEW_TOKENS = 56


class CpuLora:
    """No projection has dropout, DoRA, replaced rows, or a weight or bias that trains."""

    def __init__(self, projections: Sequence[Projection], widths: Sequence[int], int16: bool) -> None:
        self._weights: list[Any] = [projection.weight for projection in projections]
        self._adapters = [projection.adapter for projection in projections]
        self._widths, self._depth, self._int16 = widths, self._weights[0].shape[1], int16
        self._ranks = sum(adapter.a.shape[0] for adapter in self._adapters if adapter is not None)

    def can_make(self, x: Activation) -> bool:
        """The part of `takes` that fails in ordinary runs. An activation that waits in vain holds on to its inputs."""
        return (
            is_plain_fp32(x.values)
            and (x.other is None or is_plain_fp32(x.other))
            and all(each is None or (each.a.shape[0] <= MAX_RANK and is_plain_fp32(each.a)) for each in self._adapters)
            and reads_as_stored(self._weights[0], torch.float32)
            and _has_kernel(self._int16)
        )

    def takes(
        self, x: Operand | None, onto: Tensor | None = None, grad: Operand | None = None, low: Tensor | None = None
    ) -> bool:
        """Whether the kernel can read these arguments of `forward` or `backward`, and the weights.

        It is asked for each pass, since a sharder may give a parameter other memory between them.
        """
        first = x if grad is None else grad
        assert first is not None
        like, depth, total = source_of(first), self._depth, sum(self._widths)
        if not (like.numel() and runs_in_c(like, like, self._weights, self._int16) and _has_kernel(self._int16)):
            return False
        for weight, adapter, width in zip(self._weights, self._adapters, self._widths, strict=True):
            if weight.shape != (width, depth) or not width * depth:
                return False
            if adapter is not None:
                a, b, rank = adapter.a, adapter.b, adapter.a.shape[0]
                fits = 0 < rank <= MAX_RANK and a.shape == (rank, depth) and b.shape == (width, rank)
                if not (fits and is_plain_fp32(a) and is_plain_fp32(b) and a.is_contiguous() and b.is_contiguous()):
                    return False
        tokens = like.shape[0]
        return (
            (x is None or _is_readable(x, (tokens, depth)))
            and (onto is None or _is_readable(onto, (tokens, total)[-onto.ndim :]))
            and (grad is None or _is_readable(grad, (tokens, total)))
            and (low is None or (_is_readable(low, (tokens, self._ranks)) and low.is_contiguous()))
        )

    def forward(self, x: Operand, onto: Tensor | None, needs_output: bool = True) -> tuple[Any, list[Tensor | None]]:
        """The output plus `onto`, and what `AdapterGroup.forward` would save."""
        like = (x := _activation(x)).values
        y = empty(like, (like.shape[0], sum(self._widths))) if needs_output else None
        low = empty(like, (like.shape[0], self._ranks)) if self._ranks else None
        project(y, members_of(self._weights, self._adapters, self._int16 and needs_output), x, low, onto)
        return y, [] if low is None else [None, low]

    def backward(
        self, grad: Operand, x: Operand | None, low: Tensor | None, needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if `needs_input`, and those of each A and B in turn."""
        like = (grad := _activation(grad)).values
        x_grad = empty(like, (like.shape[0], self._depth)) if needs_input else None
        grads = [torch.empty_like(matrix) for each in self._adapters if each for matrix in (each.a, each.b)]
        read, low_grad = None, None
        if self._ranks:
            assert x is not None and low is not None
            read, low_grad = _activation(x), empty(low, low.shape)
        members = members_of(self._weights, self._adapters, self._int16 and needs_input, True, grads)
        project(x_grad, members, read, low, None, grad, low_grad)
        return x_grad, grads

    def bound(self, prepacks: bool) -> Callable[[Operand, Tensor | None], Tensor]:
        """`forward` for generation, with no checks, for inputs like one that `takes` has accepted.

        With `prepacks`, int16 keeps a packed copy of the weights.
        """
        if prepacks and self._int16 and _has_kernel(True, True):
            return self._bound(True)
        has_dense_rows = all(not isinstance(weight, Tensor) or weight.stride(1) == 1 for weight in self._weights)
        return self._bound(False, _FEW_TOKENS if has_dense_rows and _has_kernel(False, True) else 0)

    def _bound(self, prepacks: bool, few_tokens: int = 0) -> Callable[[Operand, Tensor | None], Tensor]:
        members, width = members_of(self._weights, self._adapters, self._int16), sum(self._widths)
        prepacked = Prepacked(self._weights, self._adapters) if prepacks else None
        # The structs point into this memory, which has to outlive a parameter's move to other memory.
        matrices = [matrix for each in self._adapters if each for matrix in (each.a, each.b)]
        self._memory = [(x if isinstance(x, Tensor) else x.packed).detach() for x in (*self._weights, *matrices)]

        def forward(x: Operand, onto: Tensor | None) -> Tensor:
            like = (x := _activation(x)).values
            y = like.new_empty(tokens := like.shape[0], width)
            if prepacked is not None:
                prepacked(y, x, onto)
            elif tokens <= few_tokens:
                project_few(y, members, x, onto)
            else:
                project(y, members, x, like.new_empty(tokens, self._ranks) if self._ranks else None, onto)
            return y

        return forward


def _is_readable(x: Operand, shape: tuple[int, ...]) -> bool:
    if isinstance(x, Tensor):
        return x.shape == shape and is_plain_fp32(x) and x.stride(-1) == 1
    tokens, width = shape
    other: tuple[int, ...]
    if x.kind == NORMED:
        values, other = shape, (width,)
    else:
        gates = width if x.kind == GATED else width // 2
        values, other = (tokens, gates if x.is_packed else 2 * gates), (tokens, gates)
    return _is_readable(x.values, values) and (x.other is None or _is_readable(x.other, other))


def _activation(x: Operand) -> Activation:
    return Activation(STORED, x, x.shape[1]) if isinstance(x, Tensor) else x


def why_kernel_fails(int16: bool, is_bound: bool = False) -> str:
    """Why a kernel fails its self-test on this CPU, which has the C matmul; "" if it passes.

    The bound kernel of int16 is the one for prepacked weights, and that of fp32 the one for few tokens.
    """
    title = "int16 " * int16 + "projection" + " for generation" * is_bound
    failure = self_tests.why_fails(title, _bound_matches if is_bound else _matches_torch, torch.device("cpu"), int16)
    return failure and f"the C kernel {title} is off: {failure}"


@functools.cache
def _has_kernel(int16: bool, is_bound: bool = False) -> bool:
    if reason := why_kernel_fails(int16, is_bound):
        notify_fallback(reason)
    return not reason


@torch.no_grad()
def _matches_torch(device: torch.device, int16: bool) -> bool:
    """The kernel's self-test: each kind of activation, at sizes that fill no strip, tile or slice evenly."""
    make, product = Samples(device, torch.float32), int16_product if int16 else torch.mm
    tokens, depth, widths, actual, expected = 53, 611, (590, 25, 65), list[Any](), list[Tensor]()
    weights, total = [make.normal(width, depth) for width in widths], sum(widths)
    first, last = (Adapter(make.normal(rank, depth), make.normal(n, rank), 0.1) for rank, n in ((5, 590), (17, 65)))
    kernel = CpuLora(list(map(Projection, weights, [None] * 3, [first, None, last])), widths, int16)
    a, b = torch.cat([first.a, last.a]), 0.1 * torch.block_diag(first.b, make.normal(25, 0), last.b)
    inputs: list[Operand] = [deferred.normed(make.normal(tokens, depth), make.normal(depth), 0.1, 1.0)]
    inputs += [deferred.gated(make.normal(tokens, 2 * depth), gelu) for gelu in (False, True)]
    grads: list[Operand] = [wide := make.normal(tokens, total)]
    grads += [deferred.gated_grad(wide, make.normal(tokens, total // 2), gelu) for gelu in (False, True)]
    if int16:
        # The first of these two inputs fills what the second reads.
        packs, packed = deferred.packing(deferred.gated(make.normal(tokens, 2 * depth), False))
        inputs += packs, deferred.gated(packed, False, True)
        grads += wide, deferred.gated_grad(packed[:, : total // 2], make.normal(tokens, total // 2), False, True)
    for x, grad in zip(inputs, grads, strict=True):
        y, (_, low) = kernel.forward(x, onto := make.normal(total))
        x_grad, (a_first, b_first, a_last, b_last) = kernel.backward(grad, x, low, True)
        actual += y, x_grad, torch.cat([a_first, a_last]), b_first, b_last
        x, grad = deferred.computed(x), deferred.computed(grad)
        low, low_grad = x @ a.T, grad @ b
        expected.append(product(x, torch.cat(weights).T) + low @ b.T + onto)
        expected.append(sum(map(product, grad.split(list(widths), 1), weights)) + low_grad @ a)
        expected += low_grad.T @ x, 0.1 * grad[:, :590].T @ low[:, :5], 0.1 * grad[:, -65:].T @ low[:, 5:]
    return agree(actual, expected, torch.float32)


@torch.no_grad()
def _bound_matches(device: torch.device, int16: bool) -> bool:
    """The self-test of a kernel for generation, against training's: each kind of weight, and each tile."""
    make, actual, expected = Samples(device, torch.float32), [], []
    dense = make.normal(131, 611) + make.normal(131, 1)
    weights: list[Any] = [dense, dense[:70].bfloat16(), dense[:9].half(), nf4_quantize(dense), int8_quantize(dense)]
    widths = [weight.shape[0] for weight in weights]
    adapters = [
        Adapter(make.normal(r, 611), make.normal(n, r), 0.1) if r else None
        for r, n in zip((5, 0, 17, 8, 0), widths, strict=True)
    ]
    projections = list(map(Projection, weights, [None] * 5, adapters))
    bound = CpuLora(projections, widths, int16)._bound(int16, _FEW_TOKENS)
    for tokens in (23, 1, 2, 3, 7, 20, 101 if int16 else 22):
        x, onto = (
            deferred.normed(make.normal(tokens, 611), make.normal(611), 0.1, 1.0),
            make.normal(tokens, sum(widths)),
        )
        actual.append(bound(x, onto))
        expected.append(CpuLora(projections, widths, int16).forward(x, onto)[0])
    return agree(actual, expected, torch.float32)
