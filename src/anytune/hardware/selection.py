"""Chooses the device to run on, or a named profile to plan for, and explains a GPU that torch cannot see."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from anytune.errors import InputError, did_you_mean, first_line
from anytune.hardware.device import Device, DeviceReport, describe, device_counts, device_from_report
from anytune.hardware.precision import why_arithmetic_fails
from anytune.notices import notify_once

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# Display controllers, and the class of AMD's Instinct cards.
_PCI_CLASSES = ("0x03", "0x12")
# Arc A, Arc B and Max. Intel's other GPUs are built into a CPU, and most have no torch back end.
_INTEL_CARDS = ("0x56", "0xe2", "0x0bd")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# Windows, WSL and containers show no PCI devices, but their drivers bring these programs.
_TOOLS = {"NVIDIA": ("nvidia-smi", "-L"), "AMD": ("rocm-smi", "--showid"), "Intel": ("xpu-smi", "discovery")}


def _nvidia(name: str, gib: int, architecture: str, shared_kib: int, system: str = "Linux") -> DeviceReport:
    # torch's Windows builds leave flash attention out.
    features = frozenset({"flash"} if system == "Linux" else ())
    return DeviceReport("cuda", f"NVIDIA {name}", gib << 30, architecture, system, 32, 1024, shared_kib << 10, features)


def _amd(name: str, gib: int, architecture: str, warp_size: int, shared_kib: int = 64) -> DeviceReport:
    features = frozenset({"rocm", "flash"})
    return DeviceReport(
        "cuda", f"AMD {name}", gib << 30, architecture, "Linux", warp_size, 1024, shared_kib << 10, features
    )


# What torch would report of some well-known devices, for `--as`.
PROFILES = {
    "v100-16gb": _nvidia("V100", 16, "sm_70", 96),
    "v100-32gb": _nvidia("V100", 32, "sm_70", 96),
    "t4": _nvidia("T4", 15, "sm_75", 64),
    "a100-40gb": _nvidia("A100", 40, "sm_80", 163),
    "a100-80gb": _nvidia("A100", 80, "sm_80", 163),
    "rtx3090": _nvidia("GeForce RTX 3090", 24, "sm_86", 99),
    "rtx4090": _nvidia("GeForce RTX 4090", 24, "sm_89", 99),
    "rtx4090-windows": _nvidia("GeForce RTX 4090", 24, "sm_89", 99, "Windows"),
    "h100": _nvidia("H100", 80, "sm_90", 227),
    "b200": _nvidia("B200", 179, "sm_100", 227),
    "rtx5090": _nvidia("GeForce RTX 5090", 32, "sm_120", 99),
    # Each of an MI250X's two dies is a device of its own.
    "mi250x": _amd("Instinct MI250X", 64, "gfx90a", 64),
    "mi300x": _amd("Instinct MI300X", 192, "gfx942", 64),
    "mi355x": _amd("Instinct MI355X", 288, "gfx950", 64, shared_kib=160),
    "rx6600": _amd("Radeon RX 6600", 8, "gfx1032", 32),
    "rx7900xt": _amd("Radeon RX 7900 XT", 20, "gfx1100", 32),
    "rx9070": _amd("Radeon RX 9070", 16, "gfx1201", 32),
    # macOS lets the GPU have about two thirds of 16 GiB.
    "apple-m2": DeviceReport("mps", "Apple M2", 10 << 30, "macOS 14", "Darwin", features=frozenset({"bf16"})),
    "arc-b580": DeviceReport(
        "xpu", "Intel Arc B580", 12 << 30, "Xe", "Linux", 32, 1024, 64 << 10, frozenset({"matrix units"})
    ),
    "cpu-avx2": DeviceReport("cpu", "x86 CPU", 16 << 30, "AVX2", features=frozenset({"avx2", "onednn"})),
}


def choose_device(request: str = "auto") -> Device:
    """The record of the device that the user named, or of the best one that works."""
    if request == "auto":
        return _best_device()
    device = find_device(request)
    if failure := why_arithmetic_fails(device, torch.float32):
        raise InputError(f"device {device} cannot multiply matrices: {failure}. Check the build of torch.")
    return device


def find_device(request: str) -> Device:
    """The record of the device that the user named, without testing that it works."""
    match = re.fullmatch(r"(cuda|xpu|mps|cpu)(?::(\d+))?", request)
    if not match:
        raise InputError(f"device '{request}' is not known. Use auto, cpu, cuda, cuda:N, mps, xpu or xpu:N.")
    kind, index = match[1], int(match[2] or 0)
    if index >= (count := device_counts()[kind]):
        if not _gpus() and (advice := advice_on_unused_gpu()):
            raise InputError(f"device '{request}' is not available: {advice}")
        raise InputError(
            f"device '{request}' is not available: torch {torch.__version__} sees {count} {kind} devices here. "
            "Use --device auto, or check the driver and the build of torch."
        )
    return describe(torch.device(kind) if kind == "cpu" else torch.device(kind, index))


def _gpus() -> list[torch.device]:
    return [torch.device(kind, i) for kind, count in device_counts().items() if kind != "cpu" for i in range(count)]


def _best_device() -> Device:
    gpus = _gpus()
    for device in map(describe, gpus):
        if not (failure := why_arithmetic_fails(device, torch.float32)):
            return device
        notify_once(f"{device} is not used, since it cannot multiply matrices: {failure}.")
    if not gpus and (advice := advice_on_unused_gpu()):
        notify_once(advice)
    return describe(torch.device("cpu"))


def named_device(name: str) -> Device:
    """The record of a profile, made by the same code as a real device's."""
    if (report := PROFILES.get(name.lower())) is None:
        raise InputError(f"Unknown device '{name}'.{did_you_mean(name, PROFILES)} The names are: {' '.join(PROFILES)}.")
    return device_from_report(report, torch.device(report.kind), present=False)


def advice_on_unused_gpu() -> str:
    """For a machine where torch sees no GPU: what to do if the machine has one, or "" if it has none."""
    built_for = {"NVIDIA": torch.version.cuda, "AMD": torch.version.hip, "Intel": torch.version.xpu}
    on_pci = _vendors_on_pci()
    present = [vendor for vendor in _TOOLS if vendor in on_pci or _tool_lists_gpu(*_TOOLS[vendor])]
    if not present:
        return ""
    if vendor := next((vendor for vendor in present if built_for[vendor]), None):
        return f"this machine has an {vendor} GPU, but torch cannot open it: {_why_gpu_does_not_open(vendor)}."
    build = next((f"built for {vendor} GPUs" for vendor, version in built_for.items() if version), "a CPU build")
    # PowerShell cannot run a quoted program.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    # uv reads the driver's version, and picks the build of torch that suits it.
    backend = "xpu" if present[0] == "Intel" else "auto"
    release = torch.__version__.partition("+")[0]
    return (
        f"this machine has an {present[0]} GPU, but torch {torch.__version__} is {build}. To use the GPU, run:\n"
        f"  {python} -m pip install uv\n"
        f"  {python} -m uv pip install --reinstall-package torch --torch-backend {backend} torch=={release}"
    )


def _why_gpu_does_not_open(vendor: str) -> str:
    if hidden_by := [name for name in _VISIBILITY if name in os.environ]:
        return f"{hidden_by[0]} is {os.environ[hidden_by[0]]!r}"
    try:
        (torch.xpu if vendor == "Intel" else torch.cuda).init()
    except Exception as error:  # torch raises several kinds, and each names the cause.
        return f"{first_line(error)}. Check the driver, and that this user or container may use the GPU"
    return "it lists no device"


def _vendors_on_pci() -> set[str]:
    vendors = set()
    for folder in _PCI_DEVICES.glob("*"):
        with suppress(OSError, KeyError):
            kind, vendor, model = ((folder / x).read_text("ascii").strip() for x in ("class", "vendor", "device"))
            if kind.startswith(_PCI_CLASSES) and (_PCI_VENDORS[vendor] != "Intel" or model.startswith(_INTEL_CARDS)):
                vendors.add(_PCI_VENDORS[vendor])
    return vendors


def _tool_lists_gpu(name: str, *flags: str) -> bool:
    if (program := shutil.which(name)) is None:
        return False
    try:
        result = subprocess.run([program, *flags], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode == 0 and bool(result.stdout.strip())
