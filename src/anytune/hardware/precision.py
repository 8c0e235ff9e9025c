"""Chooses the dtype that a run computes in.

Trainable weights, their gradients, loss sums, norms' statistics and RoPE angles are always fp32. Only the
compute dtype is a choice, and it is made here. `ops/precision.py` then weighs that choice against int16's kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from anytune.errors import InputError
from anytune.hardware import self_tests
from anytune.hardware.device import Device, fp32_matmuls
from anytune.hardware.self_tests import Samples, agree
from anytune.notices import notify_once

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


@dataclass(frozen=True)
class Precision:
    """The compute dtype, and why it was chosen."""

    compute: torch.dtype
    reason: str
    # `auto` chose fp16, so a model that overflows it in forward may compute in fp32 instead.
    may_upcast: bool = False
    # Matmuls with frozen weights are made of scaled 16-bit integers, and all else is in fp32.
    int16: bool = False

    @property
    def name(self) -> str:
        """The value of the recipe's `precision` that asks for this arithmetic."""
        return "int16" if self.int16 else dtype_name(self.compute)


def choose_precision(device: Device, request: str = "auto") -> Precision:
    """The requested precision, or for `auto` the device's best floating-point dtype."""
    if request == "auto":
        return _best_precision(device)
    if request == "int16":
        if not device.is_x86:
            raise InputError(f"precision 'int16' runs only on x86 CPUs, and the device is {device}. Use auto.")
        return Precision(torch.float32, "as requested", int16=True)
    if request not in DTYPES:
        raise InputError(f"precision is {request!r}, but should be 'auto', 'bf16', 'fp16', 'fp32' or 'int16'.")
    if request == "bf16" and not device.native_bf16 and not device.is_cpu:
        raise InputError(f"precision 'bf16' cannot be used: {device} has no native bf16. Use auto, fp16 or fp32.")
    if failure := why_arithmetic_fails(device, DTYPES[request]):
        raise InputError(f"precision '{request}' cannot be used on {device}: {failure}. Use auto.")
    if is_emulated(device, request):
        notify_once(f"this CPU emulates {request}. Results are right, but precision 'auto' is much faster.")
    return Precision(DTYPES[request], "as requested")


def is_emulated(device: Device, name: str) -> bool:
    """Whether the device is a CPU without instructions for the precision so named."""
    return device.is_cpu and (name == "fp16" or (name == "bf16" and not device.native_bf16))


def _best_precision(device: Device) -> Precision:
    if not device.native_bf16:
        reason = f"{'this CPU' if device.is_cpu else device.architecture} has no native bf16"
    elif failure := why_arithmetic_fails(device, torch.bfloat16):
        notify_once(reason := f"bf16 is off: {failure}")
    else:
        return Precision(torch.bfloat16, "this device has native bf16")
    if device.is_cpu:
        return Precision(torch.float32, reason)
    if failure := why_arithmetic_fails(device, torch.float16):
        notify_once(f"fp16 is off: {failure}")
        return Precision(torch.float32, f"{reason}; fp16 is off: {failure}")
    return Precision(torch.float16, f"{reason}; the loss is scaled", may_upcast=True)


def why_arithmetic_fails(device: Device, dtype: torch.dtype) -> str:
    """Why the device cannot train in `dtype`, or "" if it passes the self-test."""
    # fp32 on the CPU is the reference that the other self-tests compare with.
    if not device.present or (device.is_cpu and dtype == torch.float32):
        return ""
    # A GPU that another job has filled raises all sorts of errors, so an error here is not cached.
    title = f"{dtype_name(dtype)} arithmetic"
    return self_tests.why_fails(title, _trains_a_layer, device.torch_device, dtype, keep_errors=False)


def _trains_a_layer(device: torch.device, dtype: torch.dtype) -> bool:
    make = Samples(torch.device("cpu"), dtype)
    values = make.normal(48, 72), make.normal(40, 72) / 8, make.normal(48, 40)

    def results(where: torch.device, precision: torch.dtype) -> tuple[torch.Tensor, ...]:
        x, weight, grad = (value.to(where, precision, copy=True).requires_grad_() for value in values)
        y = torch.nn.functional.silu(x @ weight.T)
        return y, *torch.autograd.grad(y, (x, weight), grad)

    return agree(results(device, dtype), results(torch.device("cpu"), torch.float32), dtype)


def check_tf32(device: Device, precision: Precision) -> None:
    """Refuse a request for tf32 that would do nothing."""
    if not device.tf32:
        raise InputError(f"tf32 cannot be used: {device} has no tf32 matmul. Leave out --tf32.")
    if precision.compute != torch.float32:
        raise InputError(
            f"tf32 rounds fp32 matmuls, but this run computes in {dtype_name(precision.compute)}. "
            "Add --precision fp32, or leave out --tf32."
        )


@contextmanager
def planned_arithmetic(device: Device, tf32: bool = False) -> Iterator[None]:
    """Turn the caller's autocast off and set tf32 as planned, and restore both afterwards."""
    with fp32_matmuls(tf32), torch.autocast(device.torch_device.type, enabled=False):
        yield
