"""A plan as topics, each a choice with its reason, and the ways to print one: whole, as JSON, or in brief."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from anytune.hardware.device import Device
from anytune.hardware.speed import matmul_flops
from anytune.notices import count, notify, say
from anytune.ops.inventory import Uses
from anytune.ops.matmul import choose_matmul, multiply

# `anytune doctor` uses this module, and loads no transformers.
if TYPE_CHECKING:
    from anytune.planner.search import MemoryPlan, Planner
    from anytune.planner.workspace import Workspace

OWN_CODE = "the model's own"
_HARDWARE = ("name", "vendor", "architecture", "system", "memory_bytes", "warp_size", "max_threads", "shared_bytes")
_BRIEF_TOPICS = ("model", "context", "method", "data", "device", "processes", "steps", "memory")
# A step runs at about this share of a bare matmul's rate, as profiled for SmolLM2-135M in fp32 on a CPU.
_SHARE_OF_MATMUL_RATE = 0.6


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


def describe_kernels(device: Device, dtype: torch.dtype, uses: Uses) -> Decision:
    choices = [op.choose(device, dtype, sizes) for op, sizes in uses.items()]
    # Where anytune has no matmul kernel, torch's matmul is no fallback and is not listed.
    if (matmul := choose_matmul(device, dtype)).backend == "C" or matmul.reason:
        choices.append(matmul)
    backends = " and ".join(sorted({choice.backend for choice in choices})) or "PyTorch"
    if reasons := dict.fromkeys(choice.reason for choice in choices if choice.reason):
        return Decision(backends, "; ".join(reasons))
    if device.present:
        return Decision(backends, "each passed its self-test here" if choices else "")
    needs = "a C compiler" if device.is_cpu else "anytune's 'windows' extra" if device.system == "Windows" else "Triton"
    return Decision(backends, f"given {needs}, and once each has passed its self-test")


def describe_time(planner: "Planner", memory: "MemoryPlan", steps: int, dtype: torch.dtype) -> Decision:
    """A rough time for so many steps on a device that is present. Loading, evaluation and saving come on top."""
    # anytune's own matmul may be much faster than torch's, but `kernels: reference` must not even compile it.
    rate = matmul_flops(planner.device, dtype, _torch_multiply if planner.sizing.reference else multiply)
    seconds = steps * planner.flops_per_step(memory) / (_SHARE_OF_MATMUL_RATE * rate)
    if seconds < 50:
        time = "under a minute"
    elif seconds < 90 * 60:
        time = f"about {count(round(seconds / 60), 'minute')}"
    else:
        time = f"about {seconds / 3600:,.1f} hours"
    return Decision(time, f"rough: from the arithmetic, at {rate / 1e9:,.0f} GFLOP/s measured here")


def _torch_multiply(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b, out=out)


def print_plan(plan: Plan, workspace: "Workspace", steps_left: int) -> None:
    """Print the topics that a user decides on, as `train` starts. What else the user should know follows as notes."""
    lora = workspace.planner.sizing.lora
    if lora.whole.is_model:
        method = plan["method"].value
    else:
        rank = max((weights.rank for weights in lora.modules.values()), default=0)
        values = sum(tensor.numel() for tensor in lora.trained_tensors().values())
        method = f"{'DoRA' if lora.is_dora else 'LoRA'} of rank {rank}, {count(values, 'trainable value')}"
        method += f"; base in {plan['weights'].value}"
    values_of = {topic: decision.value for topic, decision in plan.items()} | {
        "method": method,
        "device": f"{plan['device'].value}, in {plan['precision'].value}",
        "memory": plan["memory"].reason,
    }
    brief = {topic: Decision(values_of[topic]) for topic in _BRIEF_TOPICS if topic in values_of}
    brief["time"] = describe_time(workspace.planner, workspace.memory, steps_left, workspace.network.dtype)
    # A run that cannot become a GGUF may not be worth starting.
    if "gguf" not in plan["exports"].value:
        brief["exports"] = plan["exports"]
    say("\n".join(["Plan ('anytune plan' and the run's report have the details)", *lines_of(brief)]))
    for note in _notes(plan, workspace):
        notify(f"{note}.")


def _notes(plan: Plan, workspace: "Workspace") -> Iterator[str]:
    """What changes the result, or makes the run slow, and is not in the brief plan. Kernels note their own failures."""
    sizing, recompute = workspace.planner.sizing, workspace.memory.recompute
    if plan["model"].reason:
        yield plan["model"].reason
    if "tokens" in plan:
        yield f"special tokens ({plan['tokens'].reason}): {plan['tokens'].value}"
    # A dense model's unadapted layers are the head, or the user's own choice.
    is_unusual = "experts" in plan or sizing.lora.whole.unties(sizing.meta_model)
    if is_unusual and "adapter" in plan and plan["adapter"].reason:
        yield plan["adapter"].reason
    if sizing.recompute == "auto" and (recompute.mlps or recompute.layers):
        yield f"memory is short, so steps are slower: {workspace.memory.summary}"
    if sizing.reference:
        return
    for topic in ("layers", "experts", "head"):
        if topic in plan and plan[topic].value.startswith(OWN_CODE):
            yield f"the {topic} will be {plan[topic].value}, which is slower: {plan[topic].reason}"
    if workspace.network.packing == "flat":
        if plan["layers"].reason:
            yield plan["layers"].reason
        return
    if plan["rows"].reason:
        yield f"rows run one at a time, which is slower: {plan['rows'].reason}"
    if plan["attention"].reason:
        yield f"the model's own attention runs, and {plan['attention'].reason}"
