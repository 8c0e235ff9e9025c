"""The one place that sizes and launches Triton kernels. Every size comes from the device record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from anytune.hardware.device import Device, describe

_ELEMENTS_PER_THREAD = 8
# Takes a kernel, its arguments, its constants and the launch's options.
Rehearse = Callable[[Any, tuple[Any, ...], dict[str, Any], dict[str, int]], None]
_rehearsal: ContextVar[tuple[Device, Rehearse] | None] = ContextVar("rehearsal", default=None)


class LaunchError(Exception):
    """A launch that its device would refuse."""


def _record(tensor: Tensor) -> Device:
    rehearsal = _rehearsal.get()
    return describe(tensor.device) if rehearsal is None else rehearsal[0]


def _lanes(device: Device) -> int:
    # The interpreter runs on a CPU, whose record has no warp size.
    return device.warp_size or 32


def _most_threads(device: Device) -> int:
    """Half of what a program may have, as a power of two, which leaves registers for a second one."""
    return max(1 << (device.max_threads.bit_length() - 2), _lanes(device))


def tile_for(tensor: Tensor, width: int) -> int:
    """Kernels walk wider rows tile by tile, so no width or vocabulary is too large."""
    return min(triton.next_power_of_2(width), _most_threads(_record(tensor)) * _ELEMENTS_PER_THREAD)


def warps_for(device: Device, tile_elements: int) -> int:
    """Counted in threads first, since a warp has 32 lanes on some devices and 64 on others."""
    return max(min(tile_elements // _ELEMENTS_PER_THREAD, _most_threads(device)) // _lanes(device), 1)


def stages_for(device: Device) -> int:
    """Each stage of a pipelined loop keeps its loads in shared memory."""
    return 3 if device.shared_bytes > 96 << 10 else 2


def why_launch_fails(device: Device, threads: int, shared_bytes: int = 0) -> str:
    if threads > device.max_threads:
        return f"it needs {threads:,} threads, and {device.architecture} allows {device.max_threads:,}"
    if shared_bytes > device.shared_bytes:
        return (
            f"it needs {shared_bytes:,} bytes of shared memory, and {device.architecture} has {device.shared_bytes:,}"
        )
    return ""


def launch(kernel: Any, grid: tuple[int, ...], tile_elements: int, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current device."""
    if 0 in grid:
        return
    device = _record(args[0])
    options = {"num_warps": warps_for(device, tile_elements), "num_stages": stages_for(device)}
    if (rehearsal := _rehearsal.get()) is not None:
        rehearsal[1](kernel, args, constants, options)
        return
    if failure := why_launch_fails(device, options["num_warps"] * _lanes(device)):
        raise LaunchError(f"{kernel.__name__} cannot launch: {failure}")
    where = device.torch_device
    with nullcontext() if device.is_cpu else torch.get_device_module(where).device(where):
        kernel[grid](*args, **constants, **options)


@contextmanager
def rehearsing(device: Device, rehearse: Rehearse) -> Iterator[None]:
    """Size each launch for `device`, and hand it to `rehearse` instead of running it."""
    token = _rehearsal.set((device, rehearse))
    try:
        yield
    finally:
        _rehearsal.reset(token)
