"""NF4 with double quantisation, in bitsandbytes' layout.

The flattened weight is cut into blocks of 64 values. Each value is a 4-bit code, first value in the high
nibble, times its block's scale. The scales, less their mean, are 8-bit codes in groups of 256.
A checkpoint's own weights may have other blocks, other levels, such as FP4's, and scales in fp32.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel

BLOCK = 64
GROUP = 256
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
# Values quantised at a time, which bounds the fp32 temporaries.
_CHUNK = 1 << 20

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
    """Four bits, and for each block a float, or a byte and its share of a group's float."""
    return 1 / 2 + (1 + 4 / GROUP if is_nested else 4) / block


@dataclass(frozen=True)
class NF4Weight:
    packed: Tensor  # uint8 [ceil(values / 2), 1]
    scales: Tensor  # uint8 [blocks], or fp32 if there are no groups
    group_scales: Tensor | None  # fp32 [groups]
    offset: float
    shape: tuple[int, int]
    block: int = BLOCK
    # A checkpoint's own, in place of `code_tables`.
    tables: tuple[Tensor, Tensor] | None = None
    kind: str = "nf4"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, int]:
        codes, scale_codes = self.tables or code_tables(self.device)
        return self.packed, codes, self.scales, scale_codes, self.group_scales, self.offset, self.block

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (nf4_decode.plain if reference else nf4_decode)(out, *self.kernel_arguments())
        return out

    def rows(self, start: int, stop: int) -> "NF4Weight | Tensor":
        """They share its bytes, unless they begin inside a block: then they are decoded."""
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
        """Of a range of blocks."""
        if self.group_scales is None:
            return self.scales[low:high]
        groups = self.group_scales[low // GROUP : -(-high // GROUP)].repeat_interleave(GROUP)
        levels = (self.tables or code_tables(self.device))[1].index_select(0, self.scales[low:high].int())
        return levels * groups[low % GROUP :][: high - low] + self.offset


@functools.cache
def _edges(device: torch.device) -> list[Tensor]:
    """For each table, the points halfway between its levels."""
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


# From flat values and the edges between levels, their codes and the largest magnitude of each block or group.
_Stage = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def quantize_with(quantize_values: _Stage, quantize_scales: _Stage, weight: Tensor) -> NF4Weight:
    edges, scale_edges = _edges(weight.device)
    packed, scales = quantize_values(weight.detach().flatten(), edges)
    # A sum's rounding depends on its order, so no kernel takes this over.
    offset = scales.mean()
    scale_codes, group_scales = quantize_scales(scales - offset, scale_edges)
    return NF4Weight(packed[:, None], scale_codes, group_scales, offset.item(), (weight.shape[0], weight.shape[1]))


def nf4_quantize(weight: Tensor) -> NF4Weight:
    """Quantise [out, in] on its own device, in plain PyTorch."""
    return quantize_with(_quantize_values, _quantize_scales, weight)


def sample_of_checkpoint(make: Samples, shape: tuple[int, int], block: int, is_nested: bool) -> NF4Weight:
    """Random values in one of the forms that only checkpoints have."""
    weight, blocks = nf4_quantize(make.normal(*shape)), -(-shape[0] * shape[1] // block)
    scales = make.integers(256, blocks).to(torch.uint8) if is_nested else make.normal(blocks, dtype=torch.float32)
    groups = make.normal(-(-blocks // GROUP), dtype=torch.float32) if is_nested else None
    return replace(weight, scales=scales, group_scales=groups, block=block)


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    # More than one group: of whole blocks, and with a short last block and an odd number of values.
    weights = [nf4_quantize(make.normal(*shape)) for shape in ((192, 128), (131, 129))]
    weights += [sample_of_checkpoint(make, (72, 128), *form) for form in ((32, True), (64, False), (128, True))]
    return [(make.normal(*weight.shape), *weight.kernel_arguments()) for weight in weights]


@with_kernel(_examples, sized=False)
def nf4_decode(
    out: Tensor,
    packed: Tensor,
    codes: Tensor,
    scales: Tensor,
    scale_codes: Tensor,
    group_scales: Tensor | None,
    offset: float,
    block: int,
) -> None:
    """Fill contiguous `out` with code * scale, computed in fp32 and rounded once."""
    if group_scales is not None:
        scales = scale_codes[scales.int()] * group_scales.repeat_interleave(GROUP)[: len(scales)] + offset
    # One look-up gives both values of a byte.
    pairs = torch.stack([codes.repeat_interleave(16), codes.repeat(16)], dim=1)
    whole_blocks = F.pad(packed.flatten().int(), (0, -packed.numel() % (block // 2)))
    values = F.embedding(whole_blocks, pairs).view(-1, block).mul_(scales[:, None])
    out.view(-1).copy_(values.view(-1)[: out.numel()])
