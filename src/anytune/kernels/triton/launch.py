"""The one place that sizes and launches Triton kernels. Every size comes from the device record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from anytune.hardware.device import Device, describe

_ELEMENTS_PER_THREAD = 8
# Takes the place of a launch. It is given the kernel, its arguments, its constants and the launch's options.
LaunchHandler = Callable[[Any, tuple[Any, ...], dict[str, Any], dict[str, int]], None]
_interception: ContextVar[tuple[Device, LaunchHandler] | None] = ContextVar("interception", default=None)


class LaunchError(Exception):
    """A launch that its device would refuse."""


def device_of(tensor: Tensor) -> Device:
    interception = _interception.get()
    return describe(tensor.device) if interception is None else interception[0]


def _lanes(device: Device) -> int:
    # The interpreter runs on a CPU, whose record has no warp size.
    return device.warp_size or 32


def _thread_limit(device: Device) -> int:
    """Half the threads that a program may have, as a power of two, which leaves registers for a second program."""
    return max(1 << (device.max_threads.bit_length() - 2), _lanes(device))


def tile_for(tensor: Tensor, width: int) -> int:
    """The tile size for rows of `width`. Kernels walk wider rows tile by tile, so no width is too large."""
    return min(triton.next_power_of_2(width), _thread_limit(device_of(tensor)) * _ELEMENTS_PER_THREAD)


def warps_for(device: Device, tile_elements: int) -> int:
    """The warps for a tile. They are counted in threads first, since a warp has 32 or 64 lanes by device."""
    return max(min(tile_elements // _ELEMENTS_PER_THREAD, _thread_limit(device)) // _lanes(device), 1)


def stages_for(device: Device) -> int:
    """The depth of a pipelined loop, each stage of which keeps its loads in shared memory."""
    return 3 if device.shared_bytes > 96 << 10 else 2


class Tiling(NamedTuple):
    """The launch sizes of an attention kernel. Each program computes `own` rows, and reads `visited` at a time."""

    own: int
    visited: int
    threads: int
    stages: int


# Measured tilings for Hopper, by the width of a head: attention's forward, and its backward for queries and for keys.
_WITH_WARP_GROUPS = {
    64: (Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3), Tiling(64, 64, 128, 3)),
    128: (Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3)),
    256: (Tiling(128, 64, 256, 2), Tiling(128, 32, 256, 2), Tiling(64, 32, 256, 2)),
}


def attention_tilings(tensor: Tensor, width: int) -> tuple[Tiling, ...]:
    """The tilings of attention's three kernels: the measured ones on Hopper, else the largest that fit."""
    device = device_of(tensor)
    if device.has_warp_groups and (measured := _WITH_WARP_GROUPS.get(max(width, 64))):
        return measured
    rows = 1 << (max(device.shared_bytes, 64 << 10) // (4 * width * tensor.element_size())).bit_length() - 1
    own, visited = max(min(rows, 64), 16), max(min(rows // 2, 64), 16)
    return (Tiling(own, visited, 128 if own * width <= 4096 else 256, 2 if rows >= 32 else 1),) * 3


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
    device = device_of(args[0])
    _launch(kernel, grid, device, warps_for(device, tile_elements), stages_for(device), args, constants)


def launch_tiled(kernel: Any, grid: tuple[int, ...], tiling: Tiling, *args: Any, **constants: Any) -> None:
    device = device_of(args[0])
    _launch(
        kernel, grid, device, tiling.threads // _lanes(device), min(tiling.stages, stages_for(device)), args, constants
    )


def _launch(
    kernel: Any, grid: tuple[int, ...], device: Device, warps: int, stages: int, args: Any, constants: dict[str, Any]
) -> None:
    if 0 in grid:
        return
    options = {"num_warps": warps, "num_stages": stages}
    if (interception := _interception.get()) is not None:
        interception[1](kernel, args, constants, options)
        return
    if failure := why_launch_fails(device, warps * _lanes(device)):
        raise LaunchError(f"{kernel.__name__} cannot launch: {failure}")
    where = device.torch_device
    with nullcontext() if device.is_cpu else torch.get_device_module(where).device(where):
        kernel[grid](*args, **constants, **options)


@contextmanager
def intercepting_launches(device: Device, handle: LaunchHandler) -> Iterator[None]:
    """Size each launch for `device`, and hand it to `handle` instead of running it."""
    token = _interception.set((device, handle))
    try:
        yield
    finally:
        _interception.reset(token)
