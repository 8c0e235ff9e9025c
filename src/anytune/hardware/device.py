"""The device record: every fact that a choice of dtype, kernel or batch size depends on.

Abilities come from the architecture, never from a proxy such as a CUDA version or NCCL. torch's `is_bf16_supported` is
no guide either: it says yes on every AMD card, and on cards that only emulate bf16.
"""

import functools
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anytune.hardware.host import limit_matmul_caches

Vendor = Literal["cpu", "nvidia", "amd", "apple", "intel", "other"]
# SDPA's back ends where shapes keep changing. cuDNN's would take a second to build a plan for each.
FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


@dataclass(frozen=True)
class DeviceReport:
    """What torch reports of a real device, or would report of a named profile."""

    # torch's device type. AMD GPUs are "cuda" too.
    kind: str
    name: str
    memory_bytes: int
    # sm_90, gfx90a, AVX2 or a macOS version.
    architecture: str = ""
    system: str = "Linux"
    warp_size: int = 0
    max_threads: int = 1024
    shared_bytes: int = 0
    # Such as "rocm", "flash", "matrix units", "onednn", and a CPU's instruction sets.
    features: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Device(DeviceReport):
    """A device's report, and the abilities that follow from it."""

    torch_device: torch.device
    # False for a named profile, on which nothing can run.
    present: bool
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
    def is_x86(self) -> bool:
        return self.is_cpu and not self.features.isdisjoint({"sse2", "avx2"})

    @property
    def has_torch_allocator(self) -> bool:
        """Whether the device has a context, pinned copies and torch's caching allocator, as CUDA and its likes do."""
        return self.vendor in ("nvidia", "amd", "intel")

    @property
    def has_own_memory(self) -> bool:
        """Whether the device does not share the host's memory, so that offloading helps."""
        return self.has_torch_allocator and "unified memory" not in self.features

    @property
    def compiles_each_shape(self) -> bool:
        """Whether every op builds a graph for each shape that it meets, and keeps it for ever."""
        return self.vendor == "apple"

    @property
    def sdpa_compiles_each_shape(self) -> bool:
        """Whether SDPA does so. On Hopper and Blackwell it may be cuDNN's, which takes a second for each shape."""
        return self.compiles_each_shape or self.architecture.startswith(("sm_9", "sm_10"))

    @property
    def optimizer_skips(self) -> bool:
        """Whether torch's fused optimisers can skip an update here without asking the host."""
        return self.has_torch_allocator or self.is_cpu

    @property
    def has_warp_groups(self) -> bool:
        """Whether the device has Hopper's wide matrix instructions, which Triton uses and FlashAttention 2 does not."""
        return self.architecture == "sm_90"

    @property
    def multiplies_into_views(self) -> bool:
        """Whether a matmul may write into part of a tensor. On Apple GPUs it may silently write elsewhere."""
        return self.vendor != "apple"

    def __str__(self) -> str:
        return f"{self.torch_device} ({self.name}, {self.architecture})"


@functools.cache
def describe(device: torch.device) -> Device:
    """The record of a device in this machine."""
    if device.type == "cpu":
        limit_matmul_caches()
    return device_from_report(read_report(device), device, present=True)


def device_counts() -> dict[str, int]:
    """How many devices of each kind torch sees, the best kind first."""
    return {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "xpu": torch.xpu.device_count() if torch.xpu.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }


def read_report(device: torch.device) -> DeviceReport:
    readers = {"cuda": _read_cuda, "xpu": _read_xpu, "mps": _read_mps, "cpu": _read_cpu}
    if device.type not in readers:
        return DeviceReport(device.type, device.type, 0, "unknown", platform.system())
    return readers[device.type](device)


def _features(**features: object) -> frozenset[str]:
    return frozenset(name.replace("_", " ") for name, present in features.items() if present)


def _read_cuda(device: torch.device) -> DeviceReport:
    card = torch.cuda.get_device_properties(device)
    # A ROCm build also gives a capability, which only looks like NVIDIA's.
    rocm = torch.version.hip is not None
    return DeviceReport(
        "cuda",
        card.name,
        card.total_memory,
        card.gcnArchName.split(":")[0] if rocm else f"sm_{card.major}{card.minor}",
        platform.system(),
        card.warp_size,
        getattr(card, "max_threads_per_block", 1024),
        # ROCm has no larger size of shared memory that a kernel can opt in to.
        getattr(card, "shared_memory_per_block_optin", 0) or getattr(card, "shared_memory_per_block", 48 << 10),
        _features(
            rocm=rocm,
            flash=torch.backends.cuda.is_flash_attention_available(),
            # An AMD APU may have memory set aside, which the host does not count.
            unified_memory=getattr(card, "is_integrated", False) and not rocm,
        ),
    )


def _read_xpu(device: torch.device) -> DeviceReport:
    card = torch.xpu.get_device_properties(device)
    return DeviceReport(
        "xpu",
        card.name,
        card.total_memory,
        "Xe",
        platform.system(),
        warp_size=max(card.sub_group_sizes),
        max_threads=card.max_work_group_size,
        shared_bytes=getattr(card, "local_mem_size", 64 << 10),
        features=_features(
            matrix_units=card.has_subgroup_matrix_multiply_accumulate,
            unified_memory=getattr(card, "is_integrated_gpu", False),
        ),
    )


def _read_mps(device: torch.device) -> DeviceReport:
    memory = torch.mps.recommended_max_memory()
    features = _features(bf16=torch.backends.mps.is_macos_or_newer(14, 0))
    return DeviceReport("mps", "Apple GPU", memory, f"macOS {platform.mac_ver()[0]}", "Darwin", features=features)


def _read_cpu(device: torch.device) -> DeviceReport:
    capabilities = torch.cpu.get_capabilities()
    instructions = frozenset(name for name, value in capabilities.items() if value is True)
    return DeviceReport(
        "cpu",
        str(capabilities.get("cpu_name") or platform.machine()),
        psutil.virtual_memory().total,
        torch.backends.cpu.get_cpu_capability(),
        platform.system(),
        features=instructions | _features(onednn=torch.backends.mkldnn.is_available()),
    )


def device_from_report(report: DeviceReport, device: torch.device, present: bool) -> Device:
    by_kind = {"cuda": _amd if "rocm" in report.features else _nvidia, "xpu": _intel, "mps": _apple, "cpu": _cpu}
    abilities = by_kind[report.kind](report) if report.kind in by_kind else {"vendor": "other", "native_bf16": False}
    return Device(**vars(report), torch_device=device, present=present, **abilities)


def _nvidia(report: DeviceReport) -> dict[str, Any]:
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


def _amd(report: DeviceReport) -> dict[str, Any]:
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


def _intel(report: DeviceReport) -> dict[str, Any]:
    matrix_units = "matrix units" in report.features
    return {"vendor": "intel", "native_bf16": matrix_units, "triton_target": ("xpu", ""), "fused_sdpa": matrix_units}


def _apple(report: DeviceReport) -> dict[str, Any]:
    return {"vendor": "apple", "native_bf16": "bf16" in report.features}


def _cpu(report: DeviceReport) -> dict[str, Any]:
    # oneDNN claims bf16 on plain AVX-512 too, and emulates it at a quarter of fp32's speed.
    has_instructions = bool(report.features & {"avx512_bf16", "amx_bf16", "bf16", "sve_bf16"})
    # Without oneDNN, as on macOS, torch's bf16 matmul does not use those instructions.
    return {"vendor": "cpu", "native_bf16": has_instructions and "onednn" in report.features, "fused_sdpa": True}


@contextmanager
def fp32_matmuls(tf32: bool = False) -> Iterator[None]:
    """Have fp32 matmuls exact, or on a GPU in tf32, whatever the caller or a container has set. That is restored."""
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    # torch has an older setting too, and raises when that is read while the newer ones disagree with it.
    gpu.fp32_precision = cpu.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    cpu.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        gpu.fp32_precision, cpu.fp32_precision = before


def wait_for(device: torch.device) -> None:
    """Return once the device has done all its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)` through pinned memory. A plain copy would wait for all the device's queued work."""
    if tensor.is_cpu and device.type != "cpu" and describe(device).has_torch_allocator:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def replaying_random_state(device: torch.device, state: Tensor | None) -> Iterator[None]:
    """Draw the numbers that followed a saved `random_state` again, and then restore the current state."""
    if state is None:
        yield
        return
    with forked_random_state(describe(device)):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def forked_random_state(device: Device) -> AbstractContextManager[None]:
    """Restore the random state of the CPU and the device when the block ends."""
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
