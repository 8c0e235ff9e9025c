"""Measures free and peak memory on each kind of device, tunes the allocators, and offloads tensors to the host."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from anytune.errors import TrainingError, first_line
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device, describe

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The share of a limit that a plan may fill. The rest covers fragmentation and the prediction's error.
_USABLE = 0.94
# A GPU's context, which torch's peak does not count, and the work spaces of its matmul library, which it does.
_CONTEXT_BYTES, _GPU_LIBRARY_BYTES = 600 << 20, 64 << 20
# What the process gains between planning and its first step, beside tensors: code, threads and Python's objects.
_CPU_LIBRARY_BYTES = 60 << 20
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Tensors are offloaded in pieces, since torch rounds pinned memory up to a power of two and reuses only equal sizes.
PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class FreeMemory:
    """The memory that a run may use: the process's on a CPU, and the device's on a GPU."""

    limit_bytes: int
    is_requested: bool
    # Where the limit comes from, worded as the subject of a sentence.
    origin: str
    # Memory in use before any weight loads, which is part of the peak.
    taken_bytes: int
    # A GPU's context, which counts against the limit but not in the measured peak.
    context_bytes: int
    # The host's free memory, for offloading.
    host_bytes: int
    # The limit if none were requested.
    most_bytes: int
    # The peak that this process had reached before the run.
    earlier_peak_bytes: int = 0

    @property
    def usable_bytes(self) -> int:
        return int(self.limit_bytes * _USABLE) - self.context_bytes

    def limit_for(self, peak: int) -> float:
        """The smallest limit under which a plan with this peak would fit."""
        return (peak + self.context_bytes) / _USABLE


def free_memory_on(device: Device, requested: int | None, processes: int = 1) -> FreeMemory:
    """The memory that a run may use, measured before its weights load.

    `requested` is the user's `memory_limit`, and `processes` the number of the job's processes on this machine.
    """
    resident = psutil.Process().memory_info().rss if device.is_cpu else 0
    context = _CONTEXT_BYTES if device.has_torch_allocator else 0
    if device.present:
        # This process's GPU context already exists, so the free memory leaves it out.
        limit, origin = resident + free_bytes(device) + context, "The free memory"
        if device.is_cpu and processes > 1:
            limit, origin = resident + (limit - resident) // processes, "A process's share of the free memory"
    else:
        limit, origin = device.memory_bytes, "Its memory"
    most, is_requested = limit, False
    # A request is believed, since systems count memory as used that they would give up. Only what exists bounds it.
    in_all = device.memory_bytes
    if device.present and not device.has_own_memory:
        in_all = min(total for total, _ in _host_limits()) // processes
    if requested is not None and requested <= max(limit, in_all):
        limit, origin, is_requested = requested, "memory_limit", True
    return FreeMemory(
        limit,
        is_requested,
        origin,
        taken_bytes=resident + _CPU_LIBRARY_BYTES if device.is_cpu else _GPU_LIBRARY_BYTES,
        context_bytes=context,
        # Nothing is known of a named profile's host.
        host_bytes=_free_in_host() // processes if device.present else sys.maxsize,
        most_bytes=most,
        earlier_peak_bytes=peak_bytes(device) if device.present else 0,
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a lack of memory. CPUs, Apple GPUs and cuBLAS tell that only by the error's text."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    has_phrase = isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    return has_phrase or isinstance(error, (torch.OutOfMemoryError, MemoryError))


@contextmanager
def explaining_lack_of_memory(device: Device, advice: str) -> Iterator[None]:
    """Turn an out-of-memory error into a `TrainingError` that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"{device} ran out of memory ({first_line(error)}). Try {advice}.") from error


def free_bytes(device: Device) -> int:
    """Memory that could be allocated on the device now."""
    if device.has_torch_allocator:
        # The self-tests' child process holds some memory, and on a GPU in exclusive mode would keep this process out.
        dismiss_child()
        where, backend = device.torch_device, torch.get_device_module(device.torch_device)
        reserved = backend.memory_reserved(where)
        free = device.memory_bytes - reserved
        if device.has_own_memory:
            # Some of Intel's drivers cannot say.
            with suppress(RuntimeError):
                free = backend.mem_get_info(where)[0]
        else:
            # CUDA would count the host's page cache as used.
            free = min(free, _free_in_host())
        return free + reserved - backend.memory_allocated(where)
    if device.vendor == "apple":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _free_in_host()


def _free_in_host() -> int:
    return max(min(limit - used for limit, used in _host_limits()), 0)


def _host_limits() -> list[tuple[int, int]]:
    """Each limit on the host's memory, and the bytes used of it: the machine's, this process's and its cgroups'."""
    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.total - machine.available)]
    if sys.platform == "linux" and (addresses := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append((addresses, psutil.Process().memory_info().vms))
    for folder, limit, used in _control_groups():
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
            limits.append((int((folder / limit).read_text("ascii")), int(counts[used])))
    return limits


def _control_groups() -> Iterator[tuple[Path, str, str]]:
    """This process's cgroups and their ancestors: each folder, its limit's file, and its count of memory in use."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text("utf-8", "replace").splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (own := Path(path.lstrip("/")), *own.parents):
                if not controllers:
                    yield _CGROUP / group, "memory.max", "anon"
                elif "memory" in controllers.split(","):
                    yield _CGROUP / "memory" / group, "memory.limit_in_bytes", "total_rss"


def peak_bytes(device: Device) -> int:
    """The most memory used so far: by the process on a CPU, by tensors on a GPU."""
    if device.vendor == "apple":
        return torch.mps.driver_allocated_memory()
    if not device.is_cpu:
        return torch.get_device_module(device.torch_device).max_memory_allocated(device.torch_device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux, ru_maxrss starts from the parent process's peak, so /proc comes first.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) << 10
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def reuse_freed_memory(device: Device) -> None:
    """Have glibc keep freed tensors' memory, as the GPU allocators do.

    By default it returns large blocks to the system, and every step pays page faults to get them back.
    """
    if device.is_cpu and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def map_large_blocks(device: Device) -> None:
    """Have glibc return each large block to the system as soon as it is freed.

    Gathering sharded weights would otherwise leave holes in the heap that add up to twice the model, and training a
    vision tower holes of three times what its layers keep.
    """
    if device.is_cpu and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def return_freed_memory() -> None:
    """Have glibc return its free memory to the system. Loading leaves holes that activations would never fill."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def memory_released() -> Iterator[None]:
    """Give a job's memory back to the system when the block ends. No variable may then hold the model.

    A model is full of reference cycles, and Python's collector counts objects, not bytes, so it would run much later.
    """
    try:
        yield
    finally:
        gc.collect()
        return_freed_memory()


class Offloaded:
    """A device's tensor, kept in the host's memory until it is needed. Both copies are asynchronous."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._device, self._pinned = tensor.shape, tensor.device, describe(tensor.device).has_own_memory
        self._pieces = []
        for piece in _pieces_of(tensor.detach()):
            copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=self._pinned)
            self._pieces.append(copy.copy_(piece, non_blocking=self._pinned))

    def restored(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._pieces[0].dtype, device=self._device)
        for piece, copy in zip(_pieces_of(tensor), self._pieces, strict=True):
            piece.copy_(copy, non_blocking=self._pinned)
        return tensor


def _pieces_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(PIECE_BYTES // tensor.element_size())
