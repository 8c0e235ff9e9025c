"""What torch says about a device. Real devices and named profiles both become a `Report`."""

import platform
from dataclasses import dataclass

import psutil
import torch


@dataclass(frozen=True)
class Report:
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


def device_counts() -> dict[str, int]:
    """How many devices of each kind torch sees, the best kind first."""
    return {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "xpu": torch.xpu.device_count() if torch.xpu.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }


def read_report(device: torch.device) -> Report:
    readers = {"cuda": _cuda, "xpu": _xpu, "mps": _mps, "cpu": _cpu}
    if device.type not in readers:
        return Report(device.type, device.type, 0, "unknown", platform.system())
    return readers[device.type](device)


def _present(**features: object) -> frozenset[str]:
    return frozenset(name.replace("_", " ") for name, present in features.items() if present)


def _cuda(device: torch.device) -> Report:
    card = torch.cuda.get_device_properties(device)
    # A ROCm build also gives a capability, which only looks like NVIDIA's.
    rocm = torch.version.hip is not None
    return Report(
        "cuda",
        card.name,
        card.total_memory,
        card.gcnArchName.split(":")[0] if rocm else f"sm_{card.major}{card.minor}",
        platform.system(),
        card.warp_size,
        getattr(card, "max_threads_per_block", 1024),
        # ROCm has no opt-in size.
        getattr(card, "shared_memory_per_block_optin", 0) or getattr(card, "shared_memory_per_block", 48 << 10),
        _present(rocm=rocm, flash=torch.backends.cuda.is_flash_attention_available()),
    )


def _xpu(device: torch.device) -> Report:
    card = torch.xpu.get_device_properties(device)
    features = _present(matrix_units=card.has_subgroup_matrix_multiply_accumulate)
    limits = max(card.sub_group_sizes), card.max_work_group_size, getattr(card, "local_mem_size", 64 << 10)
    return Report("xpu", card.name, card.total_memory, "Xe", platform.system(), *limits, features)


def _mps(device: torch.device) -> Report:
    memory = torch.mps.recommended_max_memory()
    features = _present(bf16=torch.backends.mps.is_macos_or_newer(14, 0))
    return Report("mps", "Apple GPU", memory, f"macOS {platform.mac_ver()[0]}", "Darwin", features=features)


def _cpu(device: torch.device) -> Report:
    capabilities = torch.cpu.get_capabilities()
    instructions = frozenset(name for name, value in capabilities.items() if value is True)
    return Report(
        "cpu",
        str(capabilities.get("cpu_name") or platform.machine()),
        psutil.virtual_memory().total,
        torch.backends.cpu.get_cpu_capability(),
        platform.system(),
        features=instructions | _present(onednn=torch.backends.mkldnn.is_available()),
    )
