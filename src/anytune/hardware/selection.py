"""Chooses the device to run on."""

import re

import torch

from anytune.errors import InputError, did_you_mean
from anytune.hardware.device import Device, describe, record_of
from anytune.hardware.precision import why_arithmetic_fails
from anytune.hardware.profiles import PROFILES
from anytune.hardware.report import device_counts
from anytune.hardware.unused_gpu import advice_on_unused_gpu
from anytune.notices import notify_once


def choose_device(request: str = "auto") -> Device:
    """The record of the device that the user named, or of the best one that works."""
    if request == "auto":
        return _best_device()
    device = find_device(request)
    if failure := why_arithmetic_fails(device, torch.float32):
        raise InputError(f"device {device} cannot multiply matrices: {failure}. Check the build of torch.")
    return device


def find_device(request: str) -> Device:
    match = re.fullmatch(r"(cuda|xpu|mps|cpu)(?::(\d+))?", request)
    if not match:
        raise InputError(f"device '{request}' is not known. Use auto, cpu, cuda, cuda:N, mps, xpu or xpu:N.")
    kind, index, count = match[1], int(match[2] or 0), device_counts()[match[1]]
    if index >= count:
        if not any(n for k, n in device_counts().items() if k != "cpu") and (advice := advice_on_unused_gpu()):
            raise InputError(f"device '{request}' is not available: {advice}")
        raise InputError(
            f"device '{request}' is not available: torch {torch.__version__} sees {count} {kind} devices here. "
            "Use --device auto, or check the driver and the build of torch."
        )
    return describe(torch.device(kind) if kind == "cpu" else torch.device(kind, index))


def _best_device() -> Device:
    gpus = [torch.device(kind, i) for kind, count in device_counts().items() if kind != "cpu" for i in range(count)]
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
    return record_of(report, torch.device(report.kind), present=False)
