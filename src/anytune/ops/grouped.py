"""Grouped matmuls for a mixture of experts: rows are sorted by expert, and each meets its own expert's matrix.

Four back ends share one interface. Each is made from `ends`, the int32 index at which each expert's rows end.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.arena import empty
from anytune.hardware.device import Device, describe
from anytune.hardware.self_tests import Samples, agree
from anytune.internals import has_dispatch_mode
from anytune.kernels import has_matrix_units, why_no_kernels
from anytune.kernels.cpu.products import grouped_matmul, grouped_outer
from anytune.notices import in_units, notify_once
from anytune.ops.dispatch import Choice
from anytune.ops.matmul import (
    Matrix,
    QuantizedWeight,
    choose_matmul,
    multiply,
    multiply_updated,
    reads_as_stored,
    transposed,
)
from anytune.ops.quantized import Fp8Weight, NF4Weight, int8_quantize, nf4_quantize, sample_of_checkpoint

Quantized = QuantizedWeight | Fp8Weight
# A grouped matmul needs all of a stack decoded at once. Beyond this size, each expert's matmul fills a GPU anyway.
MAX_DECODED_BYTES = 1 << 30
# What torch's grouped matmul asks for on a GPU.
_ALIGNED_BYTES, _MAX_GROUPS = 16, 1023


@dataclass(frozen=True)
class Stack:
    """One matrix for each expert, dense or quantised.

    Views are made for each use, since FSDP or ZeRO may give a parameter other memory between forward and backward.
    """

    # [count, rows, columns], or quantised as one matrix of [count * rows, columns].
    stored: Tensor | Quantized
    count: int
    # Each matrix is stored as [in, out], and not as a linear layer's [out, in].
    is_transposed: bool = False
    # Whether an fp32 matmul with these frozen matrices is made of 16-bit integer products.
    int16: bool = False

    @classmethod
    def of_packed(cls, weight: Quantized, count: int, is_transposed: bool) -> "Stack":
        """A stack of a quantised weight. Its bytes are flattened, so that PEFT refuses to adapt them as a matrix."""
        return cls(replace(weight, packed=weight.packed.flatten()), count, is_transposed)

    @property
    def T(self) -> "Stack":
        return replace(self, is_transposed=not self.is_transposed)

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.stored.shape[-2:]
        return rows if isinstance(self.stored, Tensor) else rows // self.count, columns

    @property
    def features(self) -> tuple[int, int]:
        """Each expert's (out, in), however its matrix is stored."""
        rows, columns = self._matrix_shape
        return (columns, rows) if self.is_transposed else (rows, columns)

    def bytes_to_decode(self, dtype: torch.dtype) -> int:
        """The bytes that `whole` allocates."""
        is_ready = isinstance(self.stored, Tensor) and self.stored.dtype == dtype
        return 0 if is_ready else self.count * math.prod(self.features) * dtype.itemsize

    def whole(self, dtype: torch.dtype, reference: bool = False) -> Tensor:
        """All the matrices, dense and in `dtype`, as [count, in, out]."""
        if isinstance(stored := self.stored, Tensor):
            dense = stored.to(dtype)
        else:
            dense = stored.decode_into(stored.packed.new_empty(stored.shape, dtype=dtype), reference)
            dense = dense.view(self.count, *self._matrix_shape)
        return dense if self.is_transposed else dense.mT

    def part(self, start: int, stop: int) -> "Stack":
        """The experts from `start` up to `stop`."""
        if isinstance(self.stored, Tensor):
            return replace(self, stored=self.stored[start:stop], count=stop - start)
        rows = self.stored.rows(start * self._matrix_shape[0], stop * self._matrix_shape[0])
        stored = rows.unflatten(0, (stop - start, -1)) if isinstance(rows, Tensor) else rows
        return replace(self, stored=stored, count=stop - start)

    def matrix(self, index: int, dtype: torch.dtype) -> Matrix:
        """One expert's matrix as [in, out]. It is decoded only if `multiply` cannot read it as stored."""
        if isinstance(stored := self.stored, Tensor):
            own: Tensor | Quantized = stored[index]
        else:
            rows = self._matrix_shape[0]
            own = stored.rows(index * rows, (index + 1) * rows)
        if isinstance(own, Fp8Weight) or not (isinstance(own, Tensor) or reads_as_stored(own, dtype)):
            own = own.decode_into(empty(own.packed, own.shape, dtype))
        return own if self.is_transposed else transposed(own)


class ExpertLoop:
    """One matmul for each expert that has rows. The host waits for the device once, to read `ends`."""

    rank_multiple = 1

    def __init__(self, ends: Tensor) -> None:
        self._count = len(ends)
        sizes = [end - start for start, end in itertools.pairwise([0, *ends.tolist()])]
        self._used, self._sizes = [index for index, size in enumerate(sizes) if size], [x for x in sizes if x]

    def times(
        self, a: Tensor, stack: Stack, bias: Tensor | None = None, update: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`a @ W.T + bias + low @ up`. `bias` is [experts, out], and `update` is `low` and [experts, rank, out]."""
        out = empty(a, (len(a), stack.features[0]))
        lows = self._parts(update[0]) if update else ()
        # FP8 is decoded for each call, and int16 would need new scales each time for an expert's few rows.
        int16 = stack.int16 and not isinstance(stack.stored, Fp8Weight)
        for place, (index, rows, part) in enumerate(zip(self._used, self._parts(out), self._parts(a), strict=True)):
            own = (lows[place], update[1][index], 1.0) if update else None
            onto = None if bias is None else bias[index]
            multiply_updated(rows, part, stack.matrix(index, a.dtype), onto, own, int16)
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        """`a.T @ b` over each expert's rows, as [experts, a's width, b's width]."""
        out = a.new_zeros(self._count, a.shape[1], b.shape[1])
        for index, left, right in zip(self._used, self._parts(a), self._parts(b), strict=True):
            multiply(out[index], left.T, right)
        return out

    def _parts(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split_with_sizes(self._sizes)


class CGroupedMatmul:
    """All experts in one call of our C kernel, whose threads take whole experts. It computes in fp32 only."""

    rank_multiple = 1

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    def times(
        self, a: Tensor, stack: Stack, bias: Tensor | None = None, update: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        (width, depth), stored = stack.features, stack.stored
        if isinstance(stored, Tensor):
            is_read = stored.is_contiguous()
        else:
            is_read = not (isinstance(stored, NF4Weight) and width * depth % stored.block)
        if not (is_read and reads_as_stored(stored, a.dtype)):
            return ExpertLoop(self._ends).times(a, stack, bias, update)
        fits = a.shape == (int(self._ends[-1]), depth) and stack.count == len(self._ends)
        if not fits or (update and update[1].shape != (stack.count, update[0].shape[1], width)):
            raise RuntimeError(f"{tuple(a.shape)} cannot be multiplied by {stack.count} experts of {stack.features}")
        out = empty(a, (len(a), width))
        grouped_matmul(out, a, self._ends, stored, not stack.is_transposed, bias, update, stack.int16)
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        grouped_outer(out := a.new_empty(len(self._ends), a.shape[1], b.shape[1]), a, b, self._ends)
        return out


class TorchGroupedMatmul:
    """All experts in one call of torch's grouped matmul, which reads `ends` on the device.

    torch has a real kernel only for bf16 on Hopper and B200. Elsewhere it loops, and waits for the device in each call.
    """

    rank_multiple = _ALIGNED_BYTES // 2

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    def times(
        self, a: Tensor, stack: Stack, bias: Tensor | None = None, update: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        out = self._product(a, stack.whole(a.dtype))
        if update:
            out += self._product(*update)
        if bias is not None:
            rows = torch.arange(len(a), dtype=self._ends.dtype, device=a.device)
            out += bias.index_select(0, torch.bucketize(rows, self._ends, right=True))
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        # Some kernels write nothing for an expert without rows.
        is_idle = self._ends == F.pad(self._ends[:-1], (1, 0))
        return self._product(a.T, b).masked_fill_(is_idle[:, None, None], 0)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        # Sharders and some optimisers keep parameters one after another in a buffer, so one may start anywhere.
        a, b = (x.clone() if x.data_ptr() % _ALIGNED_BYTES else x for x in (a, b))
        return F.grouped_mm(a, b, offs=self._ends)


class TritonGroupedMatmul:
    """All experts in one launch of our Triton kernel, which also adds the bias and the adapter's update."""

    # Triton loads a row as whole vectors only if its length is a multiple of 16.
    rank_multiple = 16

    def __init__(self, ends: Tensor) -> None:
        self._ends, self._kernels = ends, importlib.import_module("anytune.kernels.triton.grouped")

    def times(
        self, a: Tensor, stack: Stack, bias: Tensor | None = None, update: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        if (a.shape[1], len(self._ends)) != (stack.features[1], stack.count):
            raise RuntimeError(f"{tuple(a.shape)} cannot be multiplied by {stack.count} experts of {stack.features}")
        out = a.new_empty(len(a), stack.features[0])
        self._kernels.grouped_matmul(out, a, self._ends, stack.whole(a.dtype), bias, update)
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(len(self._ends), a.shape[1], b.shape[1], dtype=torch.float32)
        self._kernels.grouped_outer(out, a, b, self._ends)
        return out


Groups = ExpertLoop | CGroupedMatmul | TorchGroupedMatmul | TritonGroupedMatmul
_LOOP = Choice(ExpertLoop, "a matmul for each expert")


def groups_for(rows: int, stacks: Sequence[Stack], device: torch.device, dtype: torch.dtype) -> type[Groups]:
    """The back end for one call on `rows` sorted rows."""
    kind = _chosen(device, dtype)
    if kind in (ExpertLoop, CGroupedMatmul):
        # A dispatch mode would not see a call into C.
        return ExpertLoop if has_dispatch_mode() else kind
    is_decoded = any(stack.bytes_to_decode(dtype) for stack in stacks)
    # A few tokens, as in generation, leave most experts idle, and those need no decoding.
    if rows < (stacks[0].count if is_decoded else 1):
        return ExpertLoop
    return ExpertLoop if _why_unsuited(kind, [(x.count, *x.features) for x in stacks], is_decoded, dtype) else kind


def _why_unsuited(kind: Any, shapes: Sequence[Sequence[int]], is_decoded: bool, dtype: torch.dtype) -> str:
    """Why a back end does not suit stacks of these shapes, or "" if it does."""
    if kind is TorchGroupedMatmul:
        if any(size * dtype.itemsize % _ALIGNED_BYTES for shape in shapes for size in shape[1:]):
            return f"their widths are not multiples of {_ALIGNED_BYTES} bytes"
        if any(shape[0] > _MAX_GROUPS for shape in shapes):
            return f"there are over {_MAX_GROUPS:,} of them"
    decodes_whole = is_decoded and kind in (TorchGroupedMatmul, TritonGroupedMatmul)
    if decodes_whole and max(map(math.prod, shapes)) * dtype.itemsize > MAX_DECODED_BYTES:
        return f"a stack would decode to over {in_units(MAX_DECODED_BYTES)}"
    return ""


def choose_groups_for(
    device: Device, dtype: torch.dtype, shapes: Sequence[Sequence[int]], is_decoded: bool, is_fp8: bool
) -> Choice:
    """The back end that training uses for a model's stacks of these shapes, for the plan to show."""
    choice = choose_groups(device, dtype)
    if choice.function is CGroupedMatmul and is_fp8:
        return replace(_LOOP, reason="C does not read FP8 as it is stored")
    reason = _why_unsuited(choice.function, shapes, is_decoded, dtype)
    return replace(_LOOP, reason=reason) if reason else choice


def _best_first(device: Device, dtype: torch.dtype) -> list[Choice]:
    if not device.has_torch_allocator:
        # On a CPU, torch's grouped matmul is only a loop, and reads no weight as stored.
        return [Choice(CGroupedMatmul, "a grouped matmul in C")] if choose_matmul(device, dtype).backend == "C" else []
    torchs = Choice(TorchGroupedMatmul, "torch's grouped matmul")
    if not has_matrix_units(device, dtype) or why_no_kernels(device, dtype):
        return [torchs]
    return [Choice(TritonGroupedMatmul, "a grouped matmul in Triton"), torchs]


def choose_groups(device: Device, dtype: torch.dtype) -> Choice:
    """The device's best back end that passes its self-test."""
    reasons: list[str] = []
    for choice in _best_first(device, dtype):
        arguments = choice.backend, _matches_loop, device.torch_device, dtype, choice.function
        if not (failure := device.present and self_tests.why_fails(*arguments)):
            return replace(choice, reason="; ".join(reasons))
        reasons.append(f"{choice.backend} is off: {failure}")
    return replace(_LOOP, reason="; ".join(reasons))


@functools.cache
def _chosen(device: torch.device, dtype: torch.dtype) -> Any:
    choice = choose_groups(describe(device), dtype)
    if choice.reason:
        notify_once(f"{choice.reason}. The experts run with {choice.backend} instead, with the same results.")
    return choice.function


@torch.no_grad()
def _matches_loop(device: torch.device, dtype: torch.dtype, kind: type[Groups]) -> bool:
    actual, expected = (sample_products(device, dtype, kind, each) for each in (kind, ExpertLoop))
    return agree(actual, expected, dtype)


def sample_products(device: torch.device, dtype: torch.dtype, tested: type[Groups], kind: type[Groups]) -> list[Tensor]:
    """What the back end `kind` makes of the inputs of the self-test of `tested`.

    They have every layout in use, sizes that fill no tile, and idle experts first, between and last.
    """
    make, ends = Samples(device, dtype), torch.tensor([0, 3, 3, 140, 141, 141], dtype=torch.int32, device=device)
    # Triton compiles one kernel for all multiples of 16, which a model's sizes are.
    width, depth, rank = (144, 208, 16) if tested is TritonGroupedMatmul else (40, 72, 8)
    x, low, bias = make.normal(141, depth), make.normal(141, rank), make.normal(6, width)
    stacks = []
    for is_transposed, shape in ((False, (width, depth)), (True, (depth, width))):
        dense = make.normal(6, *shape)
        forms: list[Tensor | Quantized] = [dense]
        if tested is CGroupedMatmul:
            forms += [dense.bfloat16(), dense.half(), nf4_quantize(rows := dense.flatten(0, 1)), int8_quantize(rows)]
            forms.append(sample_of_checkpoint(make, (len(rows), shape[1]), 32, False))
        stacks += [Stack(form, 6, is_transposed) for form in forms]
    thin = Stack(make.normal(6, rank, depth), 6), Stack(make.normal(6, depth, rank), 6, is_transposed=True)
    ups, groups = (make.normal(6, rank, width), make.normal(6, width, rank).mT), kind(ends)
    wide = [groups.times(x, stack, bias, (low, up)) for stack in stacks for up in ups]
    return [*wide, *(groups.times(x, stack) for stack in thin), groups.outer(low, x)]
