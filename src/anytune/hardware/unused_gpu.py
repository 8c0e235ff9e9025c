"""Finds a GPU that torch does not see, and says why."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from anytune.errors import first_line

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# Display controllers, and the class of AMD's Instinct cards.
_PCI_CLASSES = ("0x03", "0x12")
# Arc A, Arc B and Max. Intel's other GPUs are built into a CPU, and most have no torch back end.
_INTEL_CARDS = ("0x56", "0xe2", "0x0bd")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# Windows, WSL and containers show no PCI devices, but their drivers bring these.
_TOOLS = {"NVIDIA": ("nvidia-smi", "-L"), "AMD": ("rocm-smi", "--showid"), "Intel": ("xpu-smi", "discovery")}


def advice_on_unused_gpu() -> str:
    """For a machine where torch sees no GPU: what to do if it has one, and otherwise ""."""
    built_for = {"NVIDIA": torch.version.cuda, "AMD": torch.version.hip, "Intel": torch.version.xpu}
    on_pci = _vendors_on_pci()
    present = [vendor for vendor in _TOOLS if vendor in on_pci or _tool_answers(*_TOOLS[vendor])]
    if not present:
        return ""
    if vendor := next((vendor for vendor in present if built_for[vendor]), None):
        return f"this machine has an {vendor} GPU, but torch cannot open it: {_why_closed(vendor)}."
    build = next((f"built for {vendor} GPUs" for vendor, version in built_for.items() if version), "a CPU build")
    # PowerShell cannot run a quoted program.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    # uv reads the driver's version, and picks the build of torch that suits it.
    backend, release = "xpu" if present[0] == "Intel" else "auto", torch.__version__.partition("+")[0]
    return (
        f"this machine has an {present[0]} GPU, but torch {torch.__version__} is {build}. To use the GPU, run:\n"
        f"  {python} -m pip install uv\n"
        f"  {python} -m uv pip install --reinstall-package torch --torch-backend {backend} torch=={release}"
    )


def _why_closed(vendor: str) -> str:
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


def _tool_answers(name: str, *flags: str) -> bool:
    if (program := shutil.which(name)) is None:
        return False
    try:
        result = subprocess.run([program, *flags], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode == 0 and bool(result.stdout.strip())
