"""The plan of a run: each choice with its reason, for the terminal and for run.json."""

from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, dtype_name
from anytune.models.linears import decoder_linears, find_linears
from anytune.models.lora import Lora
from anytune.models.network import Network
from anytune.nn.linear import NF4Linear
from anytune.notices import count, say
from anytune.ops.attention import choose_attention
from anytune.ops.cross_entropy import cross_entropy_
from anytune.ops.dispatch import Op
from anytune.ops.nf4 import nf4_decode
from anytune.ops.rms_norm import rms_norm_backward, rms_norm_forward
from anytune.ops.rope import rope_rotate
from anytune.ops.swiglu import swiglu_backward, swiglu_forward
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import short_targets, usual_rank_and_alpha
from anytune.training.inputs import Splits
from anytune.training.memory import MemoryPlan
from anytune.training.schedule import Schedule


@dataclass(frozen=True)
class Decision:
    value: str
    reason: str = ""


Plan = dict[str, Decision]


def print_plan(plan: Plan) -> None:
    say("Plan")
    for topic, decision in plan.items():
        say(f"  {topic:<10} {decision.value}{f'  [{decision.reason}]' if decision.reason else ''}")


def describe_compute(recipe: Recipe, network: Network, device: Device, precision: Precision) -> Plan:
    model, flat = network.model, network.packing == "flat"
    linears: list[Any] = list(decoder_linears(model).values())
    stored = {"nf4" if isinstance(x, NF4Linear) else dtype_name(x.weight.dtype) for x in linears}
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()) if not x.requires_grad)
    widened = stored & {"bf16", "fp16"} and precision.compute == torch.float32
    if flat:
        choice = choose_attention(
            device.torch_device, precision.compute, model.get_decoder().layers[0].self_attn.head_dim
        )
        attention = Decision(choice.backend, choice.reason)
    else:
        attention = Decision(f"the model's own ({model.config._attn_implementation})")
    rows = {"flat": "flat, with no padding", "padded": "padded, sorted by length", "single": "one at a time"}
    return {
        "device": Decision(str(device), "the best one present" if recipe.device == "auto" else "as requested"),
        "precision": Decision(dtype_name(precision.compute) + " with tf32 matmuls" * recipe.tf32, precision.reason),
        "weights": Decision(
            f"{' and '.join(sorted(stored))}, {size / 2**20:,.0f} MiB",
            "kept as the checkpoint has them, and widened for each matmul" if widened else "",
        ),
        "layers": Decision("fused" if flat else "the model's own", network.layers_reason),
        "rows": Decision(rows[network.packing], network.packing_reason),
        "attention": attention,
        "head": Decision("the model's own" if network.logit_transform is None else "fused", network.head_reason),
        "kernels": _describe_kernels(recipe, network, device, precision),
    }


def _describe_kernels(recipe: Recipe, network: Network, device: Device, precision: Precision) -> Decision:
    if recipe.kernels == "reference":
        return Decision("reference", "as requested")
    ops: list[Op[..., Any]] = [cross_entropy_] if network.logit_transform else []
    if network.packing == "flat":
        ops += [rms_norm_forward, rms_norm_backward, rope_rotate, swiglu_forward, swiglu_backward]
    if recipe.quantize == "nf4":
        ops.append(nf4_decode)
    declined: dict[str, list[str]] = {}
    backends = set()
    for op in ops:
        choice = op.choice(device.torch_device, precision.compute)
        backends.add(choice.backend)
        if choice.reason:
            declined.setdefault(choice.reason, []).append(op.name)
    reasons = [
        reason if len(names) == len(ops) else f"{', '.join(names)}: {reason}" for reason, names in declined.items()
    ]
    return Decision(" and ".join(sorted(backends)) or "PyTorch", "; ".join(reasons) or "each passed its trial here")


def describe_adapter(model: Any, lora: Lora) -> Plan:
    rank, alpha = usual_rank_and_alpha(lora)
    values = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    names = sorted({target.rpartition(".")[2] for target in short_targets(model, lora)})
    linears = find_linears(model)
    left = {name.rpartition(".")[2] for name in linears if name not in lora.modules}
    # Experts and routers are often bare parameters, which no linear layer holds.
    for name, module in model.get_decoder().named_modules():
        if not isinstance(module, (torch.nn.Linear, torch.nn.Embedding)) and ".lora_" not in name:
            matrices = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
            left |= {name.rpartition(".")[2]} if matrices and name else set()
    value = f"rank {rank}, alpha {alpha:g} on {', '.join(names)}: {count(values, 'trainable value')}"
    return {"adapter": Decision(value, f"not adapted: {', '.join(sorted(left))}" if left else "")}


def describe_steps(recipe: Recipe, splits: Splits, schedule: Schedule, memory: MemoryPlan) -> Plan:
    tokens, targets = sum(map(len, splits.training)), sum(x.target_count for x in splits.training)
    held_out = f"; {count(len(splits.held_out), 'row')} held out" if splits.held_out else ""
    return {
        "data": Decision(f"{count(len(splits.training), 'row')}, {tokens:,} tokens, {targets:,} targets{held_out}"),
        "steps": Decision(
            f"{schedule.steps:,} of up to {count(recipe.batch_size, 'row')}; AdamW at {schedule.peak:g}, "
            f"{schedule.kind} after {count(schedule.warmup, 'warm-up step')}"
        ),
        "memory": Decision(
            f"{memory.token_budget:,} tokens at a time{', recomputing each layer' * memory.recompute}", memory.reason
        ),
    }
