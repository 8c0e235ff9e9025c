"""Wrappers of the C kernels that decode stored weights, and of the NF4 quantiser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.kernels.cpu.library import launch

_BLOCK, _GROUP = 64, 256


def nf4_decode(out: Tensor, parts: Sequence[tuple[Any, ...]]) -> None:
    flats = out.view(-1).split_with_sizes([part[0] for part in parts])
    for flat, (size, packed, codes, scales, *tables, offset, block) in zip(flats, parts, strict=True):
        launch("decode_nf4", out.dtype, flat, size, packed, scales, codes, *tables, float(offset), block)


def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    launch("decode_int8", out.dtype, out, packed, scales, *out.shape)


def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    launch("decode_fp8", out.dtype, out, packed, levels, scales, run, *out.shape)


def quantize_values(build: torch.dtype, values: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """NF4's codes and block scales. `build` names the library that is called, and not the dtype of the values."""
    is_bf16, size = values.dtype == torch.bfloat16, len(values)
    values = (values if is_bf16 else values.float()).contiguous()
    packed, largest = values.new_empty((size + 1) // 2, dtype=torch.uint8), edges.new_empty(-(-size // _BLOCK))
    launch("nf4_quantize_values", build, values, is_bf16, edges, packed, largest, size)
    return packed, largest


def quantize_scales(build: torch.dtype, scales: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    size = len(scales)
    codes, largest = scales.new_empty(size, dtype=torch.uint8), edges.new_empty(-(-size // _GROUP))
    launch("nf4_quantize_scales", build, scales.float().contiguous(), edges, codes, largest, size)
    return codes, largest
