"""The short plan that `train` prints: the topics that a user decides on, a rough time, and notes on what is unusual."""

import textwrap
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from anytune.hardware.precision import planned_arithmetic
from anytune.hardware.speed import matmul_flops
from anytune.notices import count, notify, say
from anytune.ops.matmul import multiply
from anytune.planner.decisions import Decision, Plan, lines_of
from anytune.planner.description import OWN_CODE, predicted_peak, trainable_values
from anytune.planner.search import MemoryPlan, Planner
from anytune.planner.workspace import Workspace
from anytune.runs.peft_format import usual_rank_and_alpha

_TOPICS = (
    "model",
    "context",
    "images",
    "method",
    "objective",
    "rollouts",
    "data",
    "device",
    "processes",
    "steps",
    "memory",
)
# A long line goes on under its value. Paths and flags stay whole.
_WRAPPER = textwrap.TextWrapper(100, subsequent_indent=" " * 13, break_long_words=False, break_on_hyphens=False)
# A step runs at about this share of a bare matmul's rate, as profiled for SmolLM2-135M in fp32 on a CPU.
_SHARE_OF_MATMUL_RATE = 0.6


def print_plan(plan: Plan, workspace: Workspace, steps_left: int) -> None:
    planner, memory, lora = workspace.planner, workspace.memory, workspace.planner.sizing.lora
    if lora.full.is_model:
        method = f"full fine-tuning, {trainable_values(lora)}, kept in fp32"
    else:
        name, rank = "DoRA" if lora.is_dora else "LoRA", usual_rank_and_alpha(lora)[0]
        method = f"{name} of rank {rank}, {trainable_values(lora)}; base in {plan['weights'].value}"
    values = {topic: decision.value for topic, decision in plan.items()} | {
        "method": method,
        "device": f"{planner.device}, in {plan['precision'].value}",
        "memory": predicted_peak(planner, memory),
    }
    brief = {topic: Decision(values[topic]) for topic in _TOPICS if topic in values}
    brief["time"] = describe_time(planner, memory, steps_left, workspace.network.dtype)
    # A run that cannot become a GGUF may not be worth starting.
    if "gguf" not in plan["exports"].value:
        brief["exports"] = plan["exports"]
    lines = map(_WRAPPER.fill, lines_of(brief))
    say("\n".join(["Plan ('anytune plan' and the run's report have the details)", *lines]))
    for note in _notes(plan, workspace):
        notify(f"{note}.")


def describe_time(
    planner: Planner, memory: MemoryPlan, steps: int, dtype: torch.dtype, share_of_device: float = 1
) -> Decision:
    """A rough time for so many steps on a device that is present. Loading, evaluation and saving come on top."""
    matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = partial(multiply, int16=planner.sizing.storage.int16)
    # anytune's own matmul may be much faster than torch's, but `kernels: reference` must not even compile it.
    if planner.sizing.reference:
        matmul = _torch_multiply
    try:
        with planned_arithmetic(planner.device, planner.sizing.tf32):
            rate = share_of_device * matmul_flops(planner.device, dtype, matmul)
    except (RuntimeError, MemoryError):
        # A full or busy device is for the steps to cope with, or to explain.
        return Decision("unknown", "the device's speed could not be measured")
    seconds = planner.flops(memory, steps) / (_SHARE_OF_MATMUL_RATE * rate)
    if seconds < 50:
        time = "under a minute"
    elif seconds < 90 * 60:
        time = f"about {count(round(seconds / 60), 'minute')}"
    else:
        time = f"about {seconds / 3600:,.1f} hours"
    at_most = ", if every completion runs to its limit" if planner.sizing.rollouts else ""
    return Decision(f"{time} for {count(steps, 'step')}{at_most}", f"rough, from a matmul at {rate / 1e9:,.0f} GFLOP/s")


def _torch_multiply(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=out)


def _notes(plan: Plan, workspace: Workspace) -> Iterator[str]:
    """What changes the result, or makes the run slow, and is not in the short plan. Kernels note their own failures."""
    sizing, recompute = workspace.planner.sizing, workspace.memory.recompute
    if plan["model"].reason:
        yield plan["model"].reason
    if "tokens" in plan:
        yield f"special tokens ({plan['tokens'].reason}): {plan['tokens'].value}"
    # A dense model's unadapted layers are the head, or the user's own choice.
    is_unusual = "experts" in plan or sizing.lora.full.unties(sizing.meta_model)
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
