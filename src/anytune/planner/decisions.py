"""Choices with their reasons, as the plan and the doctor show them."""

from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.ops.inventory import Uses
from anytune.ops.matmul import choose_matmul


@dataclass(frozen=True)
class Decision:
    value: str
    reason: str = ""


Plan = dict[str, Decision]
_RECORD = ("name", "vendor", "architecture", "system", "memory_bytes", "warp_size", "max_threads", "shared_bytes")


def lines_of(plan: Plan) -> list[str]:
    return [f"  {topic:<10} {x.value}{f'  [{x.reason}]' if x.reason else ''}" for topic, x in plan.items()]


def as_json(device: Device, plan: Plan) -> dict[str, Any]:
    """The fields that `doctor` and `plan` have in common."""
    return {
        **{topic: plan[topic].value for topic in ("precision", "attention", "kernels")},
        "device": str(device.torch_device),
        "reasons": {topic: decision.reason for topic, decision in plan.items()},
        "hardware": {field: getattr(device, field) for field in _RECORD},
    }


def describe_device(device: Device, request: str) -> Decision:
    if not device.present:
        return Decision(str(device), "a named profile, so nothing was tried on it")
    return Decision(str(device), "the best one that works here" if request == "auto" else "as requested")


def describe_kernels(device: Device, dtype: torch.dtype, uses: Uses) -> Decision:
    choices = [op.choose(device, dtype, sizes) for op, sizes in uses.items()]
    # torch's own matmul is no fallback where there is none of ours.
    if (matmul := choose_matmul(device, dtype)).backend == "C" or matmul.reason:
        choices.append(matmul)
    backends = " and ".join(sorted({choice.backend for choice in choices})) or "PyTorch"
    if reasons := dict.fromkeys(choice.reason for choice in choices if choice.reason):
        return Decision(backends, "; ".join(reasons))
    if device.present:
        return Decision(backends, "each passed its trial here" if choices else "")
    needs = "a C compiler" if device.is_cpu else "anytune's 'windows' extra" if device.system == "Windows" else "Triton"
    return Decision(backends, f"given {needs}, and once each has passed its trial")
