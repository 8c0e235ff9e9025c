"""The one owner of dtypes.

Trainable weights, their gradients, loss sums, norms' statistics and RoPE angles are always fp32. Only the
compute dtype is a choice, and it is made here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.notices import notify

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    reason: str

    @property
    def needs_loss_scale(self) -> bool:
        return self.compute == torch.float16


def choose_precision(device: Device, request: str = "auto") -> Precision:
    if request == "auto":
        if device.native_bf16:
            return Precision(torch.bfloat16, "this device has native bf16")
        if device.is_cpu:
            return Precision(torch.float32, "this CPU has no native bf16")
        return Precision(torch.float16, f"{device.architecture} has no native bf16; the loss is scaled")
    if request == "bf16" and not device.native_bf16 and not device.is_cpu:
        raise InputError(f"precision 'bf16' cannot be used: {device} has no native bf16. Use auto, fp16 or fp32.")
    if device.is_cpu and (request == "fp16" or (request == "bf16" and not device.native_bf16)):
        notify(f"this CPU emulates {request}. Results are right, but --precision auto is much faster.")
    return Precision(DTYPES[request], "as requested")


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
    """Shut out the caller's autocast and tf32 settings, and restore them afterwards."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with torch.autocast(device.torch_device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before
