"""A quick measurement of a device's matmul rate, from which the plan estimates how long a run takes."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from anytune.hardware.device import Device, wait_for

# The matrices double in size until a product takes this long. Larger ones would take noticeable memory.
_ENOUGH_SECONDS = 0.001
_SIZES = (128, 256, 512, 1024, 2048)
# The fastest try counts, since the first chooses a kernel, and another process may interrupt any.
_TRIES = 3


def matmul_flops(device: Device, dtype: torch.dtype, multiply: Callable[[Tensor, Tensor, Tensor], object]) -> float:
    """Floating-point operations per second of `multiply(out, a, b)`. Takes milliseconds, and no random numbers."""
    best = 0.0
    for size in _SIZES:
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=device.torch_device), math.inf
        product = torch.empty_like(matrix)
        for _ in range(_TRIES):
            started = time.perf_counter()
            multiply(product, matrix, matrix)
            wait_for(device.torch_device)
            seconds = min(seconds, time.perf_counter() - started)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _ENOUGH_SECONDS:
            break
    return best
