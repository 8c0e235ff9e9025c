"""Finds a GPU that this build of torch cannot use."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# Display controllers, and the class of AMD's Instinct cards.
_PCI_CLASSES = ("0x03", "0x12")
# Arc A, Arc B and Max. Intel's other GPUs are built into a CPU, and most have no torch back end.
_INTEL_CARDS = ("0x56", "0xe2", "0x0bd")
# Windows, WSL and containers show no PCI devices, but their drivers bring these.
_TOOLS = {"NVIDIA": ("nvidia-smi", "-L"), "AMD": ("rocm-smi", "--showid"), "Intel": ("xpu-smi", "discovery")}


def advice_on_unused_gpu() -> str:
    """What to do if the machine has a GPU and torch was built without support for it; otherwise ""."""
    built_for = {"NVIDIA": torch.version.cuda, "AMD": torch.version.hip, "Intel": torch.version.xpu}
    present = [vendor for vendor in _TOOLS if vendor in _vendors_on_pci() or _tool_answers(*_TOOLS[vendor])]
    if not present or any(built_for[vendor] for vendor in present):
        return ""
    build = next((f"built for {vendor} GPUs" for vendor, version in built_for.items() if version), "a CPU build")
    # uv reads the driver's version, and picks the build of torch that suits it.
    backend = "xpu" if present[0] == "Intel" else "auto"
    return (
        f"this machine has an {present[0]} GPU, but torch {torch.__version__} is {build}. To use the GPU, run:\n"
        f'  "{sys.executable}" -m pip install uv\n'
        f'  "{sys.executable}" -m uv pip install --reinstall-package torch --torch-backend {backend} torch'
    )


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
