"""Triton and C kernels. Each has the name and signature of a plain function in `anytune.ops`."""

import importlib
from types import ModuleType

import torch

from anytune.hardware.device import describe


class KernelUnavailableError(Exception):
    """This device or machine cannot run a kernel; the message says why."""


def kernels_for(device: torch.device) -> ModuleType:
    """The package of kernels for a device, imported on first use since Triton may be absent."""
    record = describe(device)
    if record.is_cpu:
        return importlib.import_module("anytune.kernels.cpu")
    if not record.warp_size:
        raise KernelUnavailableError(f"there are no kernels for {record.name}")
    try:
        return importlib.import_module("anytune.kernels.triton")
    except ImportError as error:
        raise KernelUnavailableError(f"Triton cannot be imported ({error})") from error
