"""A quick measurement of a device's matmul rate, from which the plan estimates how long a run takes."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from anytune.hardware.device import Device, wait_for

# A GPU loads or compiles a kernel for each size, so it gets just one. Larger matrices would take noticeable memory.
_CPU_SIZES, _GPU_SIZES = (128, 256, 512, 1024), (2048,)
# The matrices stop growing once a product takes this long, which is more than a thread waits to be scheduled.
_ENOUGH_SECONDS = 0.01
# The fastest try counts, since the first chooses a kernel, and another process may interrupt any.
_TRIES = 3


def matmul_flops(device: Device, dtype: torch.dtype, multiply: Callable[[Tensor, Tensor, Tensor], object]) -> float:
    """Floating-point operations per second of `multiply(out, a, b)`. It draws no random numbers."""
    best = 0.0
    for size in _CPU_SIZES if device.is_cpu else _GPU_SIZES:
        matrix, times = torch.ones(size, size, dtype=dtype, device=device.torch_device), []
        product = torch.empty_like(matrix)
        for _ in range(_TRIES):
            started = time.perf_counter()
            multiply(product, matrix, matrix)
            wait_for(device.torch_device)
            times.append(time.perf_counter() - started)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > _ENOUGH_SECONDS:
            break
    return best
