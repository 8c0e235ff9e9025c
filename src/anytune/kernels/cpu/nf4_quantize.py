"""Hands the C quantiser its tensors. `build` names the library that is called, and not the weight's dtype."""

import torch
from torch import Tensor

from anytune.kernels.cpu.calls import call

_BLOCK, _GROUP = 64, 256


def quantize_values(build: torch.dtype, values: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    is_bf16, size = values.dtype == torch.bfloat16, len(values)
    values = (values if is_bf16 else values.float()).contiguous()
    packed, largest = values.new_empty((size + 1) // 2, dtype=torch.uint8), edges.new_empty(-(-size // _BLOCK))
    call("nf4_quantize_values", build, values, is_bf16, edges, packed, largest, size)
    return packed, largest


def quantize_scales(build: torch.dtype, scales: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    size = len(scales)
    codes, largest = scales.new_empty(size, dtype=torch.uint8), edges.new_empty(-(-size // _GROUP))
    call("nf4_quantize_scales", build, scales.float().contiguous(), edges, codes, largest, size)
    return codes, largest
