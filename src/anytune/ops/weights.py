"""Weights in the form that a matmul takes, with as few copies as can be."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from anytune.ops.matmul import QuantizedWeight, reads_as_stored


class PackedWeight(Protocol):
    """A quantised weight."""

    @property
    def packed(self) -> Tensor: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def device(self) -> torch.device: ...

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor: ...


Weight = Tensor | PackedWeight
Matrices = Sequence[Tensor | QuantizedWeight]


class DecodeBuffers:
    """One buffer for each shape of weight, which all layers take turns in.

    A buffer remembers what it holds, so tiles and a recomputed layer's backward decode nothing twice. It is
    therefore only for a loop that knows its frozen weights to stay as they are.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], tuple[Tensor, list[Any]]] = {}

    def decoded(self, weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
        key = dtype, weights[0].device, *(tuple(weight.shape) for weight in weights)
        sources = [_place(x if isinstance(x, Tensor) else x.packed) for x in weights]
        buffer, held = self._buffers.pop(key, (None, None))
        if buffer is None or held != sources:
            buffer = _decoded(weights, dtype, buffer)
        self._buffers[key] = buffer, sources
        return buffer


def matrices_of(weights: Sequence[Weight], dtype: torch.dtype, buffers: DecodeBuffers | None) -> Matrices:
    """The weights as one matrix, unless that alone would take a copy."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    ready: list[Any] = [x for x in weights if (isinstance(x, Tensor) and x.dtype == dtype) or reads_as_stored(x, dtype)]
    if len(ready) == len(weights):
        joined = _as_one_matrix(dense) if len(dense) == len(weights) else None
        return ready if joined is None else [joined]
    if buffers is None or any(weight.requires_grad for weight in dense):
        return [_decoded(weights, dtype)]
    return [buffers.decoded(weights, dtype)]


def _place(tensor: Tensor) -> tuple[torch.UntypedStorage, int]:
    """Storages are equal only if they are the same."""
    return tensor.untyped_storage(), int(tensor.storage_offset())


def _as_one_matrix(weights: Sequence[Tensor]) -> Tensor | None:
    """The weights stacked without a copy, if they lie one after another in the same storage."""
    first = weights[0]
    for above, below in itertools.pairwise(weights):
        follows = _place(below) == (_place(above)[0], above.storage_offset() + above.numel())
        if not (follows and below.dtype == above.dtype and above.is_contiguous() and below.is_contiguous()):
            return None
    return first.as_strided((sum(len(weight) for weight in weights), first.shape[1]), first.stride())


def _decoded(weights: Sequence[Weight], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    widths = [weight.shape[0] for weight in weights]
    if out is None:
        out = torch.empty(sum(widths), weights[0].shape[1], dtype=dtype, device=weights[0].device)
    for weight, rows in zip(weights, out.split(widths), strict=True):
        if isinstance(weight, Tensor):
            rows.copy_(weight)
        else:
            weight.decode_into(rows)
    return out
