"""Triton kernels for GPUs and C kernels for CPUs. Each has the name and signature of a plain function in `ops`."""

import importlib
from types import ModuleType

import torch

from anytune.errors import first_line
from anytune.hardware.device import Device


class KernelUnavailableError(Exception):
    """This device or machine cannot run a kernel; the message says why."""


def backend_for(device: Device, dtype: torch.dtype) -> str:
    """The name of the kernels that the device would use, judged from its record alone."""
    if device.is_cpu:
        if dtype not in (torch.float32, torch.bfloat16):
            raise KernelUnavailableError(f"there are no C kernels for {dtype}")
        return "C"
    if device.triton_target is None:
        raise KernelUnavailableError(f"Triton has no back end for {device.name}")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise KernelUnavailableError(f"there are no Triton kernels for {dtype}")
    return "Triton"


def kernels_for(device: Device, dtype: torch.dtype) -> ModuleType:
    """The package of kernels for a device, imported on first use since Triton may be absent."""
    if backend_for(device, dtype) == "C":
        importlib.import_module("anytune.kernels.cpu.library").built_kernels(dtype)
        return importlib.import_module("anytune.kernels.cpu")
    return triton_kernels(device)


def why_no_kernels(device: Device, dtype: torch.dtype) -> str:
    """Why the device has no kernels for `dtype`, or "" if it has. A named profile is judged by its record alone."""
    try:
        (kernels_for if device.present else backend_for)(device, dtype)
    except KernelUnavailableError as error:
        return str(error)
    return ""


def has_matrix_units(device: Device, dtype: torch.dtype) -> bool:
    """Whether Triton's matmuls in `dtype` would run on matrix units. Without those, the vendor's library is faster."""
    return device.triton_target is not None and device.native_bf16 and dtype in (torch.float16, torch.bfloat16)


def triton_kernels(device: Device) -> ModuleType:
    try:
        return importlib.import_module("anytune.kernels.triton")
    except Exception as error:  # A Triton that does not fit its torch or its driver raises more than ImportError.
        extra = "; anytune's 'windows' extra installs it" if device.system == "Windows" else ""
        raise KernelUnavailableError(f"Triton cannot be imported ({first_line(error)}){extra}") from error
