"""Matmuls of rows that lie sorted by expert, each against its own expert's matrix."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.arena import empty
from anytune.hardware.device import Device, describe
from anytune.hardware.samples import Samples, agree
from anytune.kernels.cpu.grouped import grouped_matmul, grouped_outer
from anytune.notices import in_units, notify_once
from anytune.ops.dispatch import Choice
from anytune.ops.int8 import int8_quantize
from anytune.ops.matmul import choose_matmul, multiply, multiply_updated, reads_as_stored
from anytune.ops.nf4 import NF4Weight, nf4_quantize, sample_of_checkpoint
from anytune.ops.stacks import Quantized, Stack

# A grouped matmul needs all of a stack decoded at once. Beyond this size, each expert's matmul fills a GPU anyway.
MOST_DECODED_BYTES = 1 << 30
# What torch's grouped matmul asks for on a GPU.
_ALIGNED_BYTES, _MOST_GROUPS = 16, 1023


class EachExpert:
    """A matmul for each expert that has rows. The host has to learn where those end, once."""

    rank_multiple = 1

    def __init__(self, ends: Tensor) -> None:
        self._count = len(ends)
        sizes = [end - start for start, end in itertools.pairwise([0, *ends.tolist()])]
        self._used, self._sizes = [index for index, size in enumerate(sizes) if size], [x for x in sizes if x]

    def times(
        self, a: Tensor, stack: Stack, bias: Tensor | None = None, update: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`a @ W' + bias + low @ up`, for a bias of [experts, out] and an update of `low` and [experts, rank, out]."""
        out = empty(a, (len(a), stack.features[0]))
        lows = self._parts(update[0]) if update else ()
        for place, (index, rows, part) in enumerate(zip(self._used, self._parts(out), self._parts(a), strict=True)):
            own = (lows[place], update[1][index], 1.0) if update else None
            multiply_updated(rows, part, stack.matrix(index, a.dtype), None if bias is None else bias[index], own)
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        """`a' b` over each expert's rows: [experts, a's width, b's width]."""
        out = a.new_zeros(self._count, a.shape[1], b.shape[1])
        for index, left, right in zip(self._used, self._parts(a), self._parts(b), strict=True):
            multiply(out[index], left.T, right)
        return out

    def _parts(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split_with_sizes(self._sizes)


class InC:
    """The same in one call of C, whose threads take whole experts. It is for fp32, and reads weights as stored."""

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
            return EachExpert(self._ends).times(a, stack, bias, update)
        fits = a.shape == (int(self._ends[-1]), depth) and stack.count == len(self._ends)
        if not fits or (update and update[1].shape != (stack.count, update[0].shape[1], width)):
            raise RuntimeError(f"{tuple(a.shape)} cannot be multiplied by {stack.count} experts of {stack.features}")
        out, b = empty(a, (len(a), width)), stored if isinstance(stored, Tensor) else stored.kernel_arguments()
        grouped_matmul(out, a, self._ends, b, not stack.is_turned, bias, update)
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        grouped_outer(out := a.new_empty(len(self._ends), a.shape[1], b.shape[1]), a, b, self._ends)
        return out


class AllExperts:
    """The same with one launch of torch's grouped matmul, which reads the ends on the device."""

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


Groups = EachExpert | InC | AllExperts
_LOOP = Choice(EachExpert, "a matmul for each expert")


def groups_for(rows: int, stacks: Sequence[Stack], device: torch.device, dtype: torch.dtype) -> type[Groups]:
    kind = _chosen(device, dtype)
    # A dispatch mode would not see a call of C.
    if kind is not AllExperts:
        return EachExpert if torch._C._len_torch_dispatch_stack() else kind
    is_decoded = any(stack.bytes_to_decode(dtype) for stack in stacks)
    # A few tokens, as in generation, leave most experts idle, and those need no decoding.
    if rows < (stacks[0].count if is_decoded else 1):
        return EachExpert
    return EachExpert if _why_not_all([(x.count, *x.features) for x in stacks], is_decoded, dtype) else kind


def _why_not_all(shapes: Sequence[Sequence[int]], is_decoded: bool, dtype: torch.dtype) -> str:
    if any(size * dtype.itemsize % _ALIGNED_BYTES for shape in shapes for size in shape[1:]):
        return f"their widths are not multiples of {_ALIGNED_BYTES} bytes"
    if any(shape[0] > _MOST_GROUPS for shape in shapes):
        return f"there are over {_MOST_GROUPS:,} of them"
    if is_decoded and max(map(math.prod, shapes)) * dtype.itemsize > MOST_DECODED_BYTES:
        return f"a stack would decode to over {in_units(MOST_DECODED_BYTES)}"
    return ""


def choose_groups_for(
    device: Device, dtype: torch.dtype, shapes: Sequence[Sequence[int]], is_decoded: bool, is_fp8: bool
) -> Choice:
    """The way that a model's stacks of these shapes take in training."""
    choice = choose_groups(device, dtype)
    if choice.function is AllExperts and (reason := _why_not_all(shapes, is_decoded, dtype)):
        return replace(_LOOP, reason=reason)
    return replace(_LOOP, reason="C does not read FP8 as it is stored") if choice.function is InC and is_fp8 else choice


def choose_groups(device: Device, dtype: torch.dtype) -> Choice:
    """On a CPU, torch's grouped matmul is a loop too, and one that reads no weight as stored."""
    if device.has_own_memory:
        fast = Choice(AllExperts, "torch's grouped matmul")
    elif choose_matmul(device, dtype).backend == "C":
        fast = Choice(InC, "a grouped matmul in C")
    else:
        return _LOOP
    failure = device.present and trials.verdict(
        "grouped matmul", _matches_loop, device.torch_device, dtype, fast.function
    )
    return replace(_LOOP, reason=f"{fast.backend} is off: {failure}") if failure else fast


@functools.cache
def _chosen(device: torch.device, dtype: torch.dtype) -> Any:
    choice = choose_groups(describe(device), dtype)
    if choice.reason:
        notify_once(f"{choice.reason}. Each expert has a matmul of its own instead.")
    return choice.function


@torch.no_grad()
def _matches_loop(device: torch.device, dtype: torch.dtype, kind: type[Groups]) -> bool:
    """Every layout that the experts' op uses, with groups of odd sizes and idle experts first, between and last."""
    make, ends = Samples(device, dtype), torch.tensor([0, 3, 3, 140, 141, 141], dtype=torch.int32, device=device)
    x, low, bias = make.normal(141, 72), make.normal(141, 8), make.normal(6, 40)
    stacks = []
    for is_turned, shape in ((False, (40, 72)), (True, (72, 40))):
        dense = make.normal(6, *shape)
        forms: list[Tensor | Quantized] = [dense]
        if kind is InC:
            forms += [dense.bfloat16(), nf4_quantize(rows := dense.flatten(0, 1)), int8_quantize(rows)]
            forms.append(sample_of_checkpoint(make, (len(rows), shape[1]), 32, False))
        stacks += [Stack(form, 6, is_turned) for form in forms]
    thin = Stack(make.normal(6, 8, 72), 6), Stack(make.normal(6, 72, 8), 6, is_turned=True)
    ups = make.normal(6, 8, 40), make.normal(6, 40, 8).mT

    def results(groups: Groups) -> list[Tensor]:
        wide = [groups.times(x, stack, bias, (low, up)) for stack in stacks for up in ups]
        return [*wide, *(groups.times(x, stack) for stack in thin), groups.outer(low, x)]

    return agree(results(kind(ends)), results(EachExpert(ends)), dtype)
