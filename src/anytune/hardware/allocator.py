"""Sets a GPU's caching allocator up for a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from anytune.hardware import self_tests
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.internals import set_allocator_settings

# Kernels' code loads on first use, and takes memory that the allocator does not count.
_SHARE_OF_FREE = 0.98
_SETTINGS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


@contextmanager
def tuned_allocator(device: Device, free_memory: FreeMemory) -> Iterator[None]:
    """Cap the allocator at the run's limit, and let its segments grow. Both are undone when the block ends.

    Beyond the cap it raises, and the step reruns in smaller micro-batches. Without one, the drivers of Windows and WSL
    would spill to the host's memory, and the run would crawl.
    """
    where, backend = device.torch_device, torch.get_device_module(device.torch_device)
    with ExitStack() as stack:
        if device.has_torch_allocator and hasattr(backend, "get_per_process_memory_fraction"):
            before = backend.get_per_process_memory_fraction(where)
            allowed = free_memory.limit_bytes * (1 if free_memory.is_requested else _SHARE_OF_FREE)
            allowed += backend.memory_allocated(where) - free_memory.context_bytes
            backend.set_per_process_memory_fraction(min(max(allowed, 0) / device.memory_bytes, before), where)
            stack.callback(backend.set_per_process_memory_fraction, before, where)
        if _may_expand_segments(device):
            set_allocator_settings("expandable_segments:True")
            stack.callback(set_allocator_settings, "expandable_segments:False")
        yield


def _may_expand_segments(device: Device) -> bool:
    """Micro-batches differ in size, which fragments fixed segments. A user's own settings of the allocator stand."""
    if device.vendor != "nvidia" or device.system != "Linux" or any(map(os.environ.get, _SETTINGS_VARIABLES)):
        return False
    # Some virtual machines and Jetson's driver lack the calls that this needs.
    return not self_tests.why_fails("expandable segments", _segments_expand, device.torch_device)


def _segments_expand(device: torch.device) -> bool:
    # Earlier self-tests leave ordinary segments, which would serve these blocks.
    torch.cuda.empty_cache()
    set_allocator_settings("expandable_segments:True")
    try:
        blocks = [torch.ones(size << 20, dtype=torch.uint8, device=device) for size in (1, 30, 50)]
        has_expanded = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        return has_expanded and all(block.min().item() == 1 for block in blocks)
    finally:
        set_allocator_settings("expandable_segments:False")
