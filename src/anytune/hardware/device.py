"""The device record: every fact that a choice of dtype, kernel or batch size depends on.

Abilities come from the architecture, never from a proxy such as a CUDA version or NCCL. torch's own
`is_bf16_supported` is no guide either: it says yes on every AMD card, and on those that only emulate bf16.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from anytune.hardware.host import limit_matmul_caches
from anytune.hardware.report import Report, read_report

Vendor = Literal["cpu", "nvidia", "amd", "apple", "intel", "other"]


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    # A named profile is not present, so nothing can be tried on it.
    present: bool
    name: str
    architecture: str
    system: str
    memory_bytes: int
    warp_size: int
    max_threads: int
    shared_bytes: int
    vendor: Vendor
    native_bf16: bool
    tf32: bool = False
    # Triton's name for its back end and architecture.
    triton_target: tuple[str, int | str] | None = None
    # Whether flash attention's algorithm suits the device, and whether this torch was built with it.
    flash_capable: bool = False
    flash_in_torch: bool = False
    # Head sizes whose flash backward does not fit in shared memory.
    flash_gaps: range = range(0)
    # Whether SDPA has a kernel for training that never builds all the scores.
    fused_sdpa: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    @property
    def has_own_memory(self) -> bool:
        """Whether it is apart from the host: copies then go through pinned memory, and offloading frees some."""
        return self.vendor in ("nvidia", "amd", "intel")

    @property
    def optimizer_skips(self) -> bool:
        """Whether torch's fused optimisers can skip an update here without asking the host."""
        return self.has_own_memory or self.is_cpu

    @property
    def has_warp_groups(self) -> bool:
        """Hopper's wide matrix instructions, which Triton uses and FlashAttention 2 does not."""
        return self.architecture == "sm_90"

    @property
    def multiplies_into_views(self) -> bool:
        """Apple's matmul may write nothing, or write to the wrong place, when its output is part of a tensor."""
        return self.vendor != "apple"

    def __str__(self) -> str:
        return f"{self.torch_device} ({self.name}, {self.architecture})"


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        limit_matmul_caches()
    return record_of(read_report(device), device, present=True)


def record_of(report: Report, device: torch.device, present: bool) -> Device:
    tables = {"cuda": _amd if "rocm" in report.features else _nvidia, "xpu": _intel, "mps": _apple, "cpu": _cpu}
    abilities = tables[report.kind](report) if report.kind in tables else {"vendor": "other", "native_bf16": False}
    limits = report.memory_bytes, report.warp_size, report.max_threads, report.shared_bytes
    return Device(device, present, report.name, report.architecture, report.system, *limits, **abilities)


def _nvidia(report: Report) -> dict[str, Any]:
    capability = int(report.architecture.removeprefix("sm_"))
    ampere = capability >= 80
    return {
        "vendor": "nvidia",
        "native_bf16": ampere,
        "tf32": ampere,
        "triton_target": ("cuda", capability) if capability >= 70 else None,
        "flash_capable": ampere,
        "flash_in_torch": ampere and "flash" in report.features,
        "flash_gaps": range(193, 225) if report.shared_bytes < 128 << 10 else range(0),
        "fused_sdpa": True,
    }


def _amd(report: Report) -> dict[str, Any]:
    # Matrix units for bf16 came with CDNA (gfx908) and RDNA 3 (gfx11). On RDNA 2, bf16 can abort the process.
    matrix_units = bool(re.fullmatch(r"gfx(908|90a|9[4-9]\w|1[1-9]\w\w)", report.architecture))
    attention_kernels = matrix_units and report.architecture != "gfx908"
    return {
        "vendor": "amd",
        "native_bf16": matrix_units,
        "tf32": report.architecture.startswith(("gfx94", "gfx95")),
        "triton_target": ("hip", report.architecture),
        "flash_capable": attention_kernels,
        "flash_in_torch": attention_kernels and "flash" in report.features,
        "fused_sdpa": attention_kernels,
    }


def _intel(report: Report) -> dict[str, Any]:
    matrix_units = "matrix units" in report.features
    return {"vendor": "intel", "native_bf16": matrix_units, "triton_target": ("xpu", ""), "fused_sdpa": matrix_units}


def _apple(report: Report) -> dict[str, Any]:
    return {"vendor": "apple", "native_bf16": "bf16" in report.features}


def _cpu(report: Report) -> dict[str, Any]:
    # oneDNN claims bf16 on plain AVX-512 too, and emulates it at a quarter of fp32's speed.
    has_instructions = bool(report.features & {"avx512_bf16", "amx_bf16", "bf16", "sve_bf16"})
    # Without oneDNN, as on macOS, torch's bf16 matmul does not use those instructions.
    return {"vendor": "cpu", "native_bf16": has_instructions and "onednn" in report.features, "fused_sdpa": True}


def wait_for(device: torch.device) -> None:
    """Return once the device has done all its queued work, so that a time measured after it is true."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. From ordinary memory, that would wait for all the device's queued work."""
    if tensor.is_cpu and device.type != "cpu" and describe(device).has_own_memory:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def drawing_again(device: torch.device, state: torch.Tensor | None) -> Iterator[None]:
    """Draw the numbers that followed a `random_state`, and then go on as before."""
    if state is None:
        yield
        return
    with own_random_state(describe(device)):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def own_random_state(device: Device) -> AbstractContextManager[None]:
    """Give the caller's random state back afterwards."""
    if device.is_cpu:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device.torch_device], device_type=device.torch_device.type)


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seed this device's generator alone; torch.manual_seed would seed every device's."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
