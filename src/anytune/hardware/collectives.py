"""Which device a process takes among several, and what carries tensors between them."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist

from anytune.errors import InputError
from anytune.hardware.device import Device, device_counts
from anytune.hardware.selection import choose_device

_INTERFACE = "GLOO_SOCKET_IFNAME"


def device_of_process(request: str, local_rank: int, may_see_one: bool) -> Device:
    """The device of one process among several. With `may_see_one`, a scheduler may have hidden the others' GPUs."""
    counts = device_counts()
    kind = request if request != "auto" else next((x for x, count in counts.items() if count and x != "cpu"), "cpu")
    if kind == "mps":
        raise InputError("Several processes cannot share Apple's GPU. Leave out --processes, or pass --device cpu.")
    if kind.partition(":")[2] and kind != "cpu:0":
        raise InputError(
            f"device '{request}' is one device, and each process needs its own. Pass --device "
            f"{kind.partition(':')[0]}, and choose the cards with a variable such as CUDA_VISIBLE_DEVICES."
        )
    if kind == "cpu" or not (count := counts.get(kind)):
        return choose_device(request)
    if local_rank >= count and not (may_see_one and count == 1):
        raise InputError(
            f"Each process needs a GPU of its own, and this machine has {count}. Start no more than that on it."
        )
    # First, since a card in exclusive mode would refuse this process while the child that ran its self-tests lives.
    torch.accelerator.set_device_index(index := min(local_rank, count - 1))
    return choose_device(f"{kind}:{index}")


def backend_for(device: Device) -> str:
    """The torch.distributed back end for this device. On AMD, "nccl" is RCCL."""
    if device.vendor == "intel":
        if device.present and not dist.is_xccl_available():
            raise InputError("This torch has no XCCL, which several Intel GPUs need. Leave out --processes.")
        return "xccl"
    has_nccl = dist.is_nccl_available() if device.present else device.system != "Windows"
    return "nccl" if device.vendor in ("nvidia", "amd") and has_nccl else "gloo"


def backend_name(device: Device) -> str:
    backend = backend_for(device)
    return backend if backend == "gloo" else "RCCL" if device.vendor == "amd" else backend.upper()


def machine() -> tuple[str, tuple[int, ...]]:
    """This machine's name, and the cores that this process may use."""
    process = psutil.Process()
    return platform.node(), tuple(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else ()


@contextmanager
def sharing_cores(processes: int) -> Iterator[None]:
    """Divide torch's threads among the processes, since threads that wait by spinning would starve the others."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(before // processes, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def gloo_listening_at(address: str) -> Iterator[None]:
    """Choose gloo's interface. Its default is what the machine's name resolves to, which others often cannot reach."""
    names = [name for name, own in psutil.net_if_addrs().items() if any(x.address == address for x in own)]
    if _INTERFACE in os.environ or not names or sys.platform == "win32":
        yield
        return
    os.environ[_INTERFACE] = names[0]
    try:
        yield
    finally:
        del os.environ[_INTERFACE]
