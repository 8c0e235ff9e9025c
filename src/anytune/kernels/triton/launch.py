"""The one place that sizes and launches Triton kernels."""

from contextlib import nullcontext
from typing import Any

import torch
import triton

from anytune.hardware.device import Device, describe

# Kernels walk wider rows tile by tile, so no width or vocabulary is too large.
MAX_TILE = 4096
_ELEMENTS_PER_THREAD = 8


def tile_for(width: int) -> int:
    return min(triton.next_power_of_2(width), MAX_TILE)


def warps_for(device: Device, tile_elements: int) -> int:
    # The interpreter runs on a CPU, whose record has no warp size.
    lanes = device.warp_size or 32
    threads = min(tile_elements // _ELEMENTS_PER_THREAD, device.max_threads)
    return max(threads // lanes, 1)


def launch(kernel: Any, grid: tuple[int, ...], tile_elements: int, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current device."""
    if 0 in grid:
        return
    device = args[0].device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](*args, **constants, num_warps=warps_for(describe(device), tile_elements))
