"""A quick measurement of a device's matmul rate, from which the plan estimates how long a run takes."""

import time

import torch

from anytune.hardware.device import Device, wait_for

# The matrices double in size until this many products take this long, or until they would take noticeable memory.
_REPEATS, _ENOUGH_SECONDS = 4, 0.002
_SIZES = (64, 128, 256, 512, 1024, 2048)


def matmul_flops(device: Device, dtype: torch.dtype) -> float:
    """Floating-point operations per second in torch's matmul. It takes milliseconds, and draws no random numbers."""
    where, best = device.torch_device, 0.0
    for size in _SIZES:
        matrix = torch.ones(size, size, dtype=dtype, device=where)
        # The first product of a size pays for choosing a kernel.
        product = matrix @ matrix
        wait_for(where)
        started = time.perf_counter()
        for _ in range(_REPEATS):
            torch.mm(matrix, matrix, out=product)
        wait_for(where)
        seconds = time.perf_counter() - started
        best = max(best, _REPEATS * 2 * size**3 / seconds)
        # Small matrices are far from the full rate, however long a busy machine took over them.
        if seconds > _ENOUGH_SECONDS * (1 if size >= 256 else 20):
            break
    return best
