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


class Tiling(NamedTuple):
    """For a kernel of matmuls, whose programs each own some rows and visit others, so many at a time."""

    own: int
    visited: int
    threads: int
    stages: int


# By the width of a head: attention's forward, and its backward for queries and for keys.
_WITH_WARP_GROUPS = {
    64: (Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3), Tiling(64, 64, 128, 3)),
    128: (Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 3)),
    256: (Tiling(128, 64, 256, 2), Tiling(128, 32, 256, 2), Tiling(64, 32, 256, 2)),
}


def attention_tilings(tensor: Tensor, width: int) -> tuple[Tiling, ...]:
    """Elsewhere, tiles are sized to fit in shared memory."""
    device = _record(tensor)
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
    device = _record(args[0])
    _launch(kernel, grid, device, warps_for(device, tile_elements), stages_for(device), args, constants)


def launch_tiled(kernel: Any, grid: tuple[int, ...], tiling: Tiling, *args: Any, **constants: Any) -> None:
    device = _record(args[0])
    _launch(kernel, grid, device, tiling.threads // _lanes(device), tiling.stages, args, constants)


def _launch(
    kernel: Any, grid: tuple[int, ...], device: Device, warps: int, stages: int, args: Any, constants: dict[str, Any]
) -> None:
    if 0 in grid:
        return
    options = {"num_warps": warps, "num_stages": stages}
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
