"""Reading and tuning memory on each kind of device."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from anytune.errors import TrainingError, first_line
from anytune.hardware.device import Device

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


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
    if device.vendor in ("nvidia", "amd", "intel"):
        backend = torch.get_device_module(device.torch_device)
        where = device.torch_device
        cached = backend.memory_reserved(where) - backend.memory_allocated(where)
        return backend.mem_get_info(where)[0] + cached
    if device.vendor == "apple":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def peak_bytes(device: Device) -> int:
    """The most memory used so far: by the process on a CPU, by tensors on a GPU."""
    if device.vendor == "apple":
        return torch.mps.driver_allocated_memory()
    if not device.is_cpu:
        return torch.get_device_module(device.torch_device).max_memory_allocated(device.torch_device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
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
