"""Which GPUs a machine has, and the build of torch that suits them. `start.py` runs this before torch is installed."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# Display controllers, and the class of AMD's Instinct cards.
_PCI_CLASSES = ("0x03", "0x12")
# Arc A, Arc B and Max. Intel's other GPUs are built into a CPU, and most have no torch back end.
_INTEL_CARDS = ("0x56", "0xe2", "0x0bd")
# Windows, WSL and containers show no PCI devices, but their drivers bring these programs.
_TOOLS = {"NVIDIA": ("nvidia-smi", "-L"), "AMD": ("rocm-smi", "--showid"), "Intel": ("xpu-smi", "discovery")}
# CUDA 13 has dropped the cards below this compute capability, such as the V100.
_OLDEST_IN_CUDA_13 = 7.5


def gpu_vendors() -> list[str]:
    """The vendors of this machine's GPUs, the best supported first."""
    on_pci = _vendors_on_pci()
    return [vendor for vendor, tool in _TOOLS.items() if vendor in on_pci or _output_of(*tool)]


def torch_backend(vendor: str | None) -> str:
    """The value of uv's `--torch-backend`. For `auto`, uv reads NVIDIA's driver version or AMD's architecture."""
    if vendor == "NVIDIA":
        # uv does not look at the card.
        capabilities = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
        with suppress(ValueError):
            return "cu126" if min(map(float, capabilities)) < _OLDEST_IN_CUDA_13 else "auto"
    return {None: "cpu", "Intel": "xpu"}.get(vendor, "auto")


def reinstall_command(vendor: str, release: str) -> str:
    """The lines that replace this environment's torch with the same release, built for the vendor's GPU."""
    # PowerShell cannot run a quoted program.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    flags = f"--reinstall-package torch --torch-backend {torch_backend(vendor)}"
    return f"  {python} -m pip install uv\n  {python} -m uv pip install {flags} torch=={release}"


def _vendors_on_pci() -> set[str]:
    vendors = set()
    for folder in _PCI_DEVICES.glob("*"):
        with suppress(OSError, KeyError):
            kind, vendor, model = ((folder / x).read_text("ascii").strip() for x in ("class", "vendor", "device"))
            if kind.startswith(_PCI_CLASSES) and (_PCI_VENDORS[vendor] != "Intel" or model.startswith(_INTEL_CARDS)):
                vendors.add(_PCI_VENDORS[vendor])
    return vendors


def _output_of(name: str, *flags: str) -> bytes:
    """What a program prints; nothing if it is absent or fails."""
    if (program := shutil.which(name)) is None:
        return b""
    try:
        return subprocess.run([program, *flags], capture_output=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return b""
