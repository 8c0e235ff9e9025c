"""Reading and tuning memory on each kind of device."""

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

from anytune.errors import TrainingError, first_line
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The share of a limit that a plan may fill. The rest covers fragmentation and the prediction's error.
_USABLE = 0.94
# A GPU's context, which is no tensor, and the work spaces of its matmul library, which are.
_CONTEXT_BYTES, _GPU_LIBRARY_BYTES = 600 << 20, 64 << 20
# What the process gains between planning and its first step, beside tensors: code, threads and Python's objects.
_CPU_LIBRARY_BYTES = 60 << 20
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class FreeMemory:
    """The memory that a run may use: the process's on a CPU, and the device's on a GPU."""

    limit_bytes: int
    is_requested: bool
    # What the limit is, as the subject of a sentence.
    origin: str
    # Part of the peak before any weight loads.
    taken_bytes: int
    # Under the limit, but no part of the peak.
    unseen_bytes: int
    # Free in the host, for offloading.
    host_bytes: int
    # The limit if none were requested.
    most_bytes: int
    earlier_peak_bytes: int = 0

    @property
    def usable_bytes(self) -> int:
        return int(self.limit_bytes * _USABLE) - self.unseen_bytes

    def limit_for(self, peak: int) -> float:
        return (peak + self.unseen_bytes) / _USABLE


def free_memory_on(device: Device, requested: int | None, sharers: int = 1) -> FreeMemory:
    """Call it before the weights load. `sharers` are the job's processes on this machine."""
    resident = psutil.Process().memory_info().rss if device.is_cpu else 0
    unseen = _CONTEXT_BYTES * device.has_own_memory
    if device.present:
        # Our context is there already.
        limit, origin = resident + free_bytes(device) + unseen, "The free memory"
        if device.is_cpu and sharers > 1:
            limit, origin = resident + (limit - resident) // sharers, "A process's share of the free memory"
    else:
        limit, origin = device.memory_bytes, "Its memory"
    most, is_requested = limit, requested is not None and requested <= limit
    if requested is not None and is_requested:
        limit, origin = requested, "memory_limit"
    taken = resident + _CPU_LIBRARY_BYTES if device.is_cpu else _GPU_LIBRARY_BYTES
    # Nothing is known of a named device's host.
    host, earlier = (_free_in_host() // sharers, peak_bytes(device)) if device.present else (sys.maxsize, 0)
    return FreeMemory(limit, is_requested, origin, taken, unseen, host, most, earlier)


@contextmanager
def kept_within(device: Device, free_memory: FreeMemory) -> Iterator[None]:
    """Have a GPU's allocator refuse to pass a requested limit, so that the step runs again smaller instead."""
    backend = torch.get_device_module(device.torch_device)
    if not (free_memory.is_requested and device.has_own_memory and hasattr(backend, "get_per_process_memory_fraction")):
        yield
        return
    where = device.torch_device
    before = backend.get_per_process_memory_fraction(where)
    share = (free_memory.limit_bytes - free_memory.unseen_bytes + backend.memory_allocated(where)) / device.memory_bytes
    backend.set_per_process_memory_fraction(min(share, before), where)
    try:
        yield
    finally:
        backend.set_per_process_memory_fraction(before, where)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's and Intel's allocators have an error class for it. CPUs, Apple GPUs and cuBLAS have just a text."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    is_told = isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    return is_told or isinstance(error, (torch.OutOfMemoryError, MemoryError))


@contextmanager
def explaining_lack_of_memory(device: Device, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"{device} ran out of memory ({first_line(error)}). Try {advice}.") from error


def free_bytes(device: Device) -> int:
    """Memory that could be allocated on the device now."""
    if device.has_own_memory:
        # The trials' child holds some, and on a GPU in exclusive mode would keep this process out.
        dismiss_child()
        backend = torch.get_device_module(device.torch_device)
        where = device.torch_device
        cached = backend.memory_reserved(where) - backend.memory_allocated(where)
        return backend.mem_get_info(where)[0] + cached
    if device.vendor == "apple":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _free_in_host()


def _free_in_host() -> int:
    """The machine's figure knows nothing of a container's or a cluster job's limit."""
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux" and (addresses := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free.append(addresses - psutil.Process().memory_info().vms)
    for folder, limit, used in _control_groups():
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
            free.append(int((folder / limit).read_text("ascii")) - int(counts[used]))
    return max(min(free), 0)


def _control_groups() -> Iterator[tuple[Path, str, str]]:
    """This process's and those above it, each with the names of its limit and of what it cannot give back."""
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
    # Linux's ru_maxrss starts from that of the process which started this one.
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
    """Have glibc return each at once. Gathered weights would leave holes in its heap that add up to twice the model."""
    if device.is_cpu and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def return_freed_memory() -> None:
    """Loading leaves holes in glibc's heap that activations would never fill."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def memory_released() -> Iterator[None]:
    """Give a job's memory back to the system when it ends. The block must leave no variable that holds the model.

    A model is full of reference cycles, and the collector counts objects, not bytes, so it would come much later.
    """
    try:
        yield
    finally:
        gc.collect()
        return_freed_memory()
