"""The device record: every fact that a choice of dtype, kernel or batch size depends on."""

import functools
import platform
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import torch

from anytune.errors import InputError

Vendor = Literal["cpu", "nvidia", "amd", "apple", "intel"]


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    vendor: Vendor
    name: str
    architecture: str
    native_bf16: bool
    tf32: bool = False
    # Zero where Triton has no back end for the device.
    warp_size: int = 0
    max_threads: int = 1024
    flash_attention: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    def __str__(self) -> str:
        return f"{self.torch_device} ({self.name}, {self.architecture})"


def choose_device(request: str = "auto") -> Device:
    """The record of the device that the user named, or of the best one present."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "xpu": torch.xpu.device_count() if torch.xpu.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if request == "auto":
        request = next(kind for kind, count in counts.items() if count)
    match = re.fullmatch(r"(cuda|xpu|mps|cpu)(?::(\d+))?", request)
    if not match:
        raise InputError(f"device '{request}' is not known. Use auto, cpu, cuda, cuda:N, mps, xpu or xpu:N.")
    kind, index = match[1], int(match[2] or 0)
    if index >= counts[kind]:
        raise InputError(
            f"device '{request}' is not available: torch {torch.__version__} sees {counts[kind]} {kind} "
            "devices here. Use --device auto, or install a build of torch for this device."
        )
    return describe(torch.device(kind) if kind == "cpu" else torch.device(kind, index))


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type == "cuda":
        # ROCm builds also answer to "cuda", with capabilities that only look like NVIDIA's.
        return _amd(device) if torch.version.hip else _nvidia(device)
    if device.type == "xpu":
        properties = torch.xpu.get_device_properties(device)
        matrix_units = bool(properties.has_subgroup_matrix_multiply_accumulate)
        architecture = "matrix units" if matrix_units else "no matrix units"
        return Device(device, "intel", properties.name, architecture, native_bf16=matrix_units)
    if device.type == "mps":
        has_bf16 = bool(torch.backends.mps.is_macos_or_newer(14, 0))
        return Device(device, "apple", "Apple GPU", f"macOS {platform.mac_ver()[0]}", native_bf16=has_bf16)
    return _cpu(device)


def _nvidia(device: torch.device) -> Device:
    properties = torch.cuda.get_device_properties(device)
    # torch.cuda.is_bf16_supported() also says yes on cards that only emulate it.
    ampere = properties.major >= 8
    return Device(
        device,
        "nvidia",
        properties.name,
        f"sm_{properties.major}{properties.minor}",
        native_bf16=ampere,
        tf32=ampere,
        warp_size=32,
        flash_attention=ampere and torch.backends.cuda.is_flash_attention_available(),
    )


def _amd(device: torch.device) -> Device:
    properties = torch.cuda.get_device_properties(device)
    architecture = properties.gcnArchName.split(":")[0]
    # Matrix units for bf16 came with CDNA (gfx908) and RDNA 3 (gfx11).
    native_bf16 = bool(re.fullmatch(r"gfx(908|90a|9[4-9]\w|1[1-9]\w\w)", architecture))
    return Device(
        device,
        "amd",
        properties.name,
        architecture,
        native_bf16=native_bf16,
        tf32=architecture.startswith(("gfx94", "gfx95")),
        warp_size=properties.warp_size,
        flash_attention=native_bf16 and architecture != "gfx908",
    )


def _cpu(device: torch.device) -> Device:
    capabilities = torch.cpu.get_capabilities()
    # oneDNN claims bf16 on plain AVX-512 too, and emulates it at a quarter of fp32's speed.
    has_instructions = any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    # Without oneDNN, as on macOS, torch's bf16 matmul does not use those instructions.
    native_bf16 = has_instructions and torch.backends.mkldnn.is_available()
    name = str(capabilities.get("cpu_name") or platform.machine())
    return Device(device, "cpu", name, torch.backends.cpu.get_cpu_capability(), native_bf16=native_bf16)


def wait_for(device: torch.device) -> None:
    """Return once the device has done all its queued work, so that a time measured after it is true."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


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
