"""A plan as topics, each a choice with its reason, and its forms as text and as JSON.

`anytune doctor` uses this module, so it loads no transformers.
"""

from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.ops.cpu_lora import why_kernel_fails
from anytune.ops.dispatch import Choice
from anytune.ops.inventory import Uses
from anytune.ops.matmul import choose_matmul, why_no_int16

_HARDWARE = ("name", "vendor", "architecture", "system", "memory_bytes", "warp_size", "max_threads", "shared_bytes")


@dataclass(frozen=True)
class Decision:
    value: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.value}  [{self.reason}]" if self.reason else self.value


Plan = dict[str, Decision]


def lines_of(plan: Plan) -> list[str]:
    return [f"  {topic:<10} {decision}" for topic, decision in plan.items()]


def as_json(device: Device, plan: Plan) -> dict[str, Any]:
    """The fields that `doctor --json` and `plan --json` have in common."""
    return {
        **{topic: plan[topic].value for topic in ("precision", "attention", "kernels")},
        "device": str(device.torch_device),
        "reasons": {topic: decision.reason for topic, decision in plan.items()},
        "hardware": {field: getattr(device, field) for field in _HARDWARE},
    }


def describe_device(device: Device, request: str) -> Decision:
    if not device.present:
        return Decision(str(device), "a named profile, so nothing was tried on it")
    return Decision(str(device), "the best one that works here" if request == "auto" else "as requested")


def describe_kernels(device: Device, dtype: torch.dtype, uses: Uses, int16: bool = False) -> Decision:
    choices = [op.choose(device, dtype, sizes) for op, sizes in uses.items()]
    # Where anytune has no matmul kernel, torch's matmul is no fallback and is not listed.
    if (matmul := choose_matmul(device, dtype)).backend == "C" or matmul.reason:
        choices.append(matmul)
    reason = why_no_int16(device) if int16 else ""
    if not reason and device.present and matmul.backend == "C":
        reason = why_kernel_fails(int16)
    if reason:
        choices.append(Choice(matmul.function, "PyTorch", reason))
    backends = " and ".join(sorted({choice.backend for choice in choices})) or "PyTorch"
    if reasons := dict.fromkeys(choice.reason for choice in choices if choice.reason):
        return Decision(backends, "; ".join(reasons))
    if device.present:
        return Decision(backends, "each passed its self-test here" if choices else "")
    needs = "anytune's 'windows' extra" if device.system == "Windows" else "Triton"
    return Decision(backends, ("" if device.is_cpu else f"given {needs}, and ") + "once each has passed its self-test")
