"""Chooses the device to run on, or a named profile to plan for, and explains a GPU that torch cannot see."""

import os
import re

import torch

from anytune.errors import InputError, did_you_mean, first_line
from anytune.hardware.device import Device, DeviceReport, describe, device_counts, device_from_report
from anytune.hardware.installation import gpu_vendors, reinstall_command
from anytune.hardware.precision import why_arithmetic_fails
from anytune.notices import notify_once

_VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel"}
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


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
    if failure := _why_unusable(device):
        raise InputError(f"device {device} {failure}")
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
        if not (failure := _why_unusable(device)):
            return device
        notify_once(f"{device} is not used, since it {failure}")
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
    if not (present := gpu_vendors()):
        return ""
    if (vendor := next((vendor for vendor in present if built_for[vendor]), None)) is None:
        build = next((f"built for {vendor} GPUs" for vendor, version in built_for.items() if version), "a CPU build")
        return f"this machine has an {present[0]} GPU, but torch {torch.__version__} is {build}.{_remedy(present[0])}"
    cannot = f"this machine has an {vendor} GPU, but torch cannot open it"
    if hidden_by := [name for name in _VISIBILITY if name in os.environ]:
        return f"{cannot}: {hidden_by[0]} is {os.environ[hidden_by[0]]!r}."
    try:
        (torch.xpu if vendor == "Intel" else torch.cuda).init()
        cause = "it lists no device"
    except Exception as error:  # torch raises several kinds, and each names the cause.
        cause = first_line(error)
    return f"{cannot}: {cause}. Check the driver, and that this user or container may use the GPU.{_remedy(vendor)}"


def _remedy(vendor: str) -> str:
    """How to get the right torch for a GPU. Apple's have only one build."""
    if vendor not in _VENDOR_NAMES.values():
        return ""
    when = "Once ROCm is installed, this" if vendor == "AMD" else "This"
    command = reinstall_command(vendor, torch.__version__.partition("+")[0])
    return f" {when} installs the build of torch that suits the GPU and its driver:\n{command}"


def _why_unusable(device: Device) -> str:
    if failure := why_arithmetic_fails(device, torch.float32):
        return f"cannot multiply matrices: {failure}.{_remedy(_VENDOR_NAMES.get(device.vendor, ''))}"
    return ""
