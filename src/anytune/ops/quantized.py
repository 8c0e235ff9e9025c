"""Quantised weights (NF4, int8 and FP8): how each is stored, quantised and decoded."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.kernels import KernelUnavailableError, kernels_for
from anytune.kernels.cpu import matmuls
from anytune.ops.dispatch import notify_fallback, with_kernel

# NF4 has a scale for each block of values, and a second scale for each group of those scales.
BLOCK = 64
GROUP = 256
# The block sizes that a checkpoint's own 4-bit weights may have.
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
# Values quantised, or decoded from FP8, at a time. This bounds the fp32 temporaries.
_CHUNK, _FP8_CHUNK = 1 << 20, 1 << 22

# The NormalFloat levels of QLoRA (Dettmers et al., 2023).
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@functools.cache
def code_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The 16 levels of the values, and the 256 levels of the scales: seven decades, finer towards 1."""
    scale_levels = [torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu")]
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        levels = (edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6)
        scale_levels += [levels, -levels]
    return torch.tensor(_LEVELS, dtype=torch.float32, device=device), torch.cat(scale_levels).sort()[0].to(device)


def bytes_per_value(is_nested: bool = True, block: int = BLOCK) -> float:
    """The size of a 4-bit value with its share of the scales, which are 8-bit codes if `is_nested` and else fp32."""
    return 1 / 2 + (1 + 4 / GROUP if is_nested else 4) / block


@dataclass(frozen=True)
class NF4Weight:
    """NF4 with double quantisation, in bitsandbytes' layout.

    The flattened weight is cut into blocks of 64 values. Each value is a 4-bit code, first value in the high nibble,
    times its block's scale. The scales, less their mean (`offset`), are 8-bit codes in groups of 256. A checkpoint's
    own weights may have other blocks, other levels, such as FP4's, and scales in fp32.
    """

    packed: Tensor  # uint8 [ceil(values / 2), 1]
    scales: Tensor  # uint8 [blocks], or fp32 if there are no groups
    group_scales: Tensor | None  # fp32 [groups]
    offset: float
    shape: tuple[int, int]
    block: int = BLOCK
    # A checkpoint's own levels, in place of `code_tables`.
    tables: tuple[Tensor, Tensor] | None = None
    kind: str = "nf4"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, int]:
        codes, scale_codes = self.tables or code_tables(self.device)
        return self.packed, codes, self.scales, scale_codes, self.group_scales, self.offset, self.block

    def as_part(self) -> tuple[Any, ...]:
        """What `nf4_decode` takes for this weight: its number of values, and then its `kernel_arguments`."""
        return self.shape[0] * self.shape[1], *self.kernel_arguments()

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (nf4_decode.plain if reference else nf4_decode)(out, [self.as_part()])
        return out

    def rows(self, start: int, stop: int) -> "NF4Weight | Tensor":
        """A range of rows that shares this weight's bytes, or is decoded to fp32 if it begins inside a block."""
        first, end = start * self.shape[1], stop * self.shape[1]
        if first % self.block:
            return self.decode_into(self.packed.new_empty(self.shape, dtype=torch.float32))[start:stop]
        low, high = first // self.block, -(-end // self.block)
        scales, groups = self.scales[low:high], self.group_scales
        if groups is not None:
            groups = groups[low // GROUP : -(-high // GROUP)]
            if low % GROUP:
                scales, groups = self.float_scales(low, high), None
        packed, shape = self.packed[first // 2 : (end + 1) // 2], (stop - start, self.shape[1])
        return NF4Weight(packed, scales, groups, self.offset, shape, self.block, self.tables, self.kind)

    def float_scales(self, low: int, high: int) -> Tensor:
        """The fp32 scales of the blocks from `low` up to `high`."""
        if self.group_scales is None:
            return self.scales[low:high]
        groups = self.group_scales[low // GROUP : -(-high // GROUP)].repeat_interleave(GROUP)
        levels = (self.tables or code_tables(self.device))[1].index_select(0, self.scales[low:high].int())
        return levels * groups[low % GROUP :][: high - low] + self.offset


@functools.cache
def _edges(device: torch.device) -> list[Tensor]:
    """For each of the `code_tables`, the points halfway between its levels."""
    return [(levels[:-1] + levels[1:]) / 2 for levels in code_tables(device)]


def _nearest_codes(values: Tensor, edges: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each value's nearest level after dividing by its block's largest magnitude, and those magnitudes."""
    blocks = F.pad(values.float(), (0, -len(values) % block)).view(-1, block)
    largest = blocks.abs().amax(dim=1)
    # The floor turns an all-zero block into zeros, not NaN.
    scaled = blocks * largest.clamp(min=1e-37).reciprocal()[:, None]
    return torch.bucketize(scaled, edges, out_int32=True).to(torch.uint8).flatten(), largest


def _quantize_values(values: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    packed, block_scales = [], []
    for chunk in values.split(_CHUNK):
        codes, largest = _nearest_codes(chunk, edges, BLOCK)
        packed.append((codes[0::2] * 16 + codes[1::2])[: (len(chunk) + 1) // 2])
        block_scales.append(largest)
    return torch.cat(packed), torch.cat(block_scales)


def _quantize_scales(scales: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    codes, largest = _nearest_codes(scales, edges, GROUP)
    return codes[: len(scales)], largest


# Takes flat values and the edges between levels. Gives their codes, and the largest magnitude of each block or group.
_Stage = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Quantizer = Callable[[Tensor], NF4Weight]


def _quantize_with(quantize_values: _Stage, quantize_scales: _Stage, weight: Tensor) -> NF4Weight:
    edges, scale_edges = _edges(weight.device)
    packed, scales = quantize_values(weight.detach().flatten(), edges)
    # A sum's rounding depends on its order, so torch computes this mean for the C quantiser too.
    offset = scales.mean()
    scale_codes, group_scales = quantize_scales(scales - offset, scale_edges)
    return NF4Weight(packed[:, None], scale_codes, group_scales, offset.item(), (weight.shape[0], weight.shape[1]))


def nf4_quantize(weight: Tensor) -> NF4Weight:
    """Quantise [out, in] on its own device, in plain PyTorch.

    The bytes are those of bitsandbytes' portable kernels. Its C kernel for CPUs looks a scale's code up in a coarse
    table, and so picks the neighbour of the nearest code for under 1% of blocks.
    """
    return _quantize_with(_quantize_values, _quantize_scales, weight)


def sample_of_checkpoint(make: Samples, shape: tuple[int, int], block: int, is_nested: bool) -> NF4Weight:
    """A random 4-bit weight for self-tests, with a block size or fp32 scales such as only checkpoints have."""
    weight, blocks = nf4_quantize(make.normal(*shape)), -(-shape[0] * shape[1] // block)
    scales = make.integers(256, blocks).to(torch.uint8) if is_nested else make.normal(blocks, dtype=torch.float32)
    groups = make.normal(-(-blocks // GROUP), dtype=torch.float32) if is_nested else None
    return replace(weight, scales=scales, group_scales=groups, block=block)


def _nf4_examples(make: Samples) -> list[tuple[Any, ...]]:
    # More than one group: of whole blocks, and with a short last block and an odd number of values.
    whole, odd = ([nf4_quantize(make.normal(rows, width)) for rows in (131, 9, 35)] for width in (128, 129))
    joined = [whole[:1], whole[:2], whole, odd[:2]]
    joined += [[sample_of_checkpoint(make, (72, 128), *form)] for form in ((32, True), (64, False), (128, True))]
    parts = [[weight.as_part() for weight in weights] for weights in joined]
    return [(make.normal(sum(part[0] for part in own)), own) for own in parts]


@with_kernel(_nf4_examples, sized=False)
def nf4_decode(out: Tensor, parts: Sequence[tuple[Any, ...]]) -> None:
    """Fill contiguous `out` with one weight after another: code * scale, computed in fp32 and rounded once.

    Each part is a weight's `as_part`. All have one block size, and either all have groups of scales or none has.
    """
    for flat, part in zip(out.view(-1).split_with_sizes([part[0] for part in parts]), parts, strict=True):
        size, packed, codes, scales, scale_codes, group_scales, offset, block = part
        if group_scales is not None:
            scales = scale_codes[scales.int()] * group_scales.repeat_interleave(GROUP)[: len(scales)] + offset
        # One look-up gives both values of a byte.
        pairs = torch.stack([codes.repeat_interleave(16), codes.repeat(16)], dim=1)
        whole_blocks = F.pad(packed.flatten().int(), (0, -packed.numel() % (block // 2)))
        flat.copy_(F.embedding(whole_blocks, pairs).view(-1, block).mul_(scales[:, None]).view(-1)[:size])


def decode_joined(weights: Sequence[Any], out: Tensor) -> Tensor:
    """Fill contiguous `out` with the rows of dense or quantised weights. 4-bit weights of one form take one launch."""
    forms = {(x.block, x.group_scales is None) if isinstance(x, NF4Weight) else None for x in weights}
    if len(forms) == 1 and None not in forms:
        nf4_decode(out, [weight.as_part() for weight in weights])
        return out
    for weight, rows in zip(weights, out.split_with_sizes([weight.shape[0] for weight in weights]), strict=True):
        if isinstance(weight, Tensor):
            rows.copy_(weight)
        else:
            weight.decode_into(rows)
    return out


def choose_quantizer(device: torch.device, compute: torch.dtype) -> Quantizer:
    """The C quantiser for NF4 if it passes its self-test, and otherwise `nf4_quantize`.

    The C kernels are built once for each dtype. `compute` picks the build that training will load anyway.
    """
    record = describe(device)
    if not record.is_cpu:
        # A GPU runs the plain form faster than a disk delivers the weights.
        return nf4_quantize
    build = compute if compute == torch.bfloat16 else torch.float32
    try:
        kernels_for(record, build)
    except KernelUnavailableError as error:
        reason = str(error)
    else:
        if not (failure := self_tests.why_fails("nf4_quantize", _c_quantizer_matches, device, build)):
            return c_quantizer(build)
        reason = f"the C kernel nf4_quantize is off: {failure}"
    notify_fallback(reason)
    return nf4_quantize


def c_quantizer(build: torch.dtype) -> Quantizer:
    stages = functools.partial(matmuls.quantize_values, build), functools.partial(matmuls.quantize_scales, build)
    return functools.partial(_quantize_with, *stages)


def are_identical(one: NF4Weight, other: NF4Weight) -> bool:
    assert one.group_scales is not None and other.group_scales is not None
    tensors = (one.packed, other.packed), (one.scales, other.scales), (one.group_scales, other.group_scales)
    return (one.offset, one.shape) == (other.offset, other.shape) and all(torch.equal(*pair) for pair in tensors)


def _c_quantizer_matches(device: torch.device, build: torch.dtype) -> bool:
    """The C quantiser's self-test, which asks for equal bytes and not just for near values."""
    # Large enough to use several threads, with a block of zeros, a short last block and an odd number of values.
    weight = Samples(device, torch.float32).normal(521, 513)
    weight[1] = 0
    return all(are_identical(c_quantizer(build)(x), nf4_quantize(x)) for x in (weight, weight.bfloat16()))


@dataclass(frozen=True)
class Int8Weight:
    """A weight of whole numbers from -127 to 127, times a scale for each row."""

    # int8 [values, 1], so that code which takes it for the matrix fails instead of leaving the scales out.
    packed: Tensor
    scales: Tensor  # fp32 [out]
    shape: tuple[int, int]
    kind: ClassVar[str] = "int8"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor]:
        return self.packed, self.scales

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (int8_decode.plain if reference else int8_decode)(out, *self.kernel_arguments())
        return out

    def rows(self, start: int, stop: int) -> "Int8Weight":
        width = self.shape[1]
        return Int8Weight(self.packed[start * width : stop * width], self.scales[start:stop], (stop - start, width))


def int8_quantize(weight: Tensor) -> Int8Weight:
    """Quantise [out, in] on its own device."""
    (height, width), weight = weight.shape, weight.detach()
    packed = torch.empty(height, width, dtype=torch.int8, device=weight.device)
    scales = torch.empty(height, dtype=torch.float32, device=weight.device)
    step = max(_CHUNK // width, 1)
    for rows, codes, scale in zip(weight.split(step), packed.split(step), scales.split(step), strict=True):
        # A GPU divides by a number as a product with its inverse, so that is what every device does.
        torch.mul(rows.abs().amax(dim=1).float(), 1 / 127, out=scale)
        # The floor turns an all-zero row into zeros, not NaN.
        codes.copy_((rows / scale.clamp(min=1e-37)[:, None]).round_())
    return Int8Weight(packed.view(-1, 1), scales, (height, width))


def _int8_examples(make: Samples) -> list[tuple[Any, ...]]:
    # Rows of whole vectors, and odd ones that are wider than a tile.
    shapes = (48, 128), (3, 4099)
    return [(make.normal(*shape), *int8_quantize(make.normal(*shape)).kernel_arguments()) for shape in shapes]


@with_kernel(_int8_examples, sized=False)
def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    """Fill contiguous `out` [out, in] with value * scale, computed in fp32 and rounded once."""
    out.copy_(packed.view(out.shape) * scales[:, None])


@dataclass(frozen=True)
class Fp8Weight:
    """A checkpoint's weight in 8-bit floats: each byte's level, times a scale for each `run` of values in a row.

    That covers one scale for a tensor, for a row or for a square block. Bytes are looked up in `levels`, so no device
    needs FP8 arithmetic.
    """

    packed: Tensor  # uint8 [values, 1]
    levels: Tensor  # fp32 [256]
    scales: Tensor  # fp32 [out, ceil(in / run)]
    run: int
    shape: tuple[int, int]
    kind: ClassVar[str] = "fp8"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor, int]:
        return self.packed, self.levels, self.scales, self.run

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (fp8_decode.plain if reference else fp8_decode)(out, *self.kernel_arguments())
        return out

    def rows(self, start: int, stop: int) -> "Fp8Weight":
        width = self.shape[1]
        packed, scales = self.packed[start * width : stop * width], self.scales[start:stop]
        return replace(self, packed=packed, scales=scales, shape=(stop - start, width))


def levels_of(dtype: torch.dtype) -> Tensor:
    """The value of each of the 256 bytes in one of torch's 8-bit float dtypes."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def _fp8_examples(make: Samples) -> list[tuple[Any, ...]]:
    def example(rows: int, width: int, run: int) -> tuple[Any, ...]:
        packed = make.integers(256, rows * width, 1).to(torch.uint8)
        levels, scales = (make.normal(*shape, dtype=torch.float32) for shape in ((256,), (rows, -(-width // run))))
        return make.normal(rows, width), packed, levels, scales, run

    # Whole runs; a short last one in rows wider than a tile; and one scale for a row.
    return [example(48, 256, 128), example(3, 4099, 128), example(5, 72, 72)]


@with_kernel(_fp8_examples, sized=False)
def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    """Fill contiguous `out` [out, in] with level * scale, computed in fp32 and rounded once."""
    width = out.shape[1]
    step = max(_FP8_CHUNK // width, 1)
    for rows, codes, own in zip(out.split(step), packed.view(out.shape).split(step), scales.split(step), strict=True):
        values = levels.index_select(0, F.pad(codes.int(), (0, -width % run)).flatten()).view(*own.shape, run)
        rows.copy_(values.mul_(own[..., None]).flatten(1)[:, :width])
