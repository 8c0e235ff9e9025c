"""The plan of a run: each choice with its reason, for the terminal and for run.json."""

from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, dtype_name
from anytune.models import overflow
from anytune.models.families import layer_shape
from anytune.models.linears import bare_weights, decoder_linears, features, find_linears
from anytune.models.lora import Lora
from anytune.models.network import Network
from anytune.models.own_layers import why_attention_is_quadratic
from anytune.nn.linear import NF4Linear
from anytune.notices import count, say
from anytune.ops.attend.choice import Need, choose_attention
from anytune.ops.inventory import kernel_uses
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import short_targets, usual_rank_and_alpha
from anytune.training.decisions import Decision, Plan, describe_device, describe_kernels, lines_of
from anytune.training.inputs import Splits
from anytune.training.memory import MemoryPlan
from anytune.training.schedule import Schedule


def print_plan(plan: Plan) -> None:
    say("\n".join(["Plan", *lines_of(plan)]))


def describe_precision(recipe: Recipe, network: Network, precision: Precision) -> Decision:
    reason = precision.reason if network.dtype == precision.compute else overflow.REASON
    return Decision(dtype_name(network.dtype) + " with tf32 matmuls" * recipe.tf32, reason)


def describe_compute(recipe: Recipe, network: Network, device: Device, precision: Precision) -> Plan:
    model, decoder, flat = network.model, network.model.get_decoder(), network.packing == "flat"
    linears: list[Any] = list(decoder_linears(model).values())
    stored = {"nf4" if isinstance(x, NF4Linear) else dtype_name(x.weight.dtype) for x in linears}
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()) if not x.requires_grad)
    widened = stored & {"bf16", "fp16"} and network.dtype == torch.float32
    shape = layer_shape(decoder) if flat else None
    if shape is not None:
        choice = choose_attention(device, Need(network.dtype, shape.head_dim, decoder.attention_window is not None))
        attention = Decision(choice.backend, choice.reason)
    else:
        own = f"the model's own ({decoder.config._attn_implementation})"
        attention = Decision(own, why_attention_is_quadratic(model))
    vocabulary = features(model.get_output_embeddings())[0] if network.logit_transform else None
    if recipe.kernels == "reference":
        kernels = Decision("reference", "as requested")
    else:
        kernels = describe_kernels(device, network.dtype, kernel_uses(shape, vocabulary, recipe.quantize == "nf4"))
    rows = {"flat": "flat, with no padding", "padded": "padded, sorted by length", "single": "one at a time"}
    return {
        "device": describe_device(device, recipe.device),
        "precision": describe_precision(recipe, network, precision),
        "weights": Decision(
            f"{' and '.join(sorted(stored))}, {size / 2**20:,.0f} MiB",
            "kept in 16 bits, and widened for each matmul" if widened else "",
        ),
        "layers": Decision("fused" if flat else "the model's own", network.layers_reason),
        "rows": Decision(rows[network.packing], network.packing_reason),
        "attention": attention,
        "head": Decision("the model's own" if network.logit_transform is None else "fused", network.head_reason),
        "kernels": kernels,
    }


def describe_adapter(model: Any, lora: Lora) -> Plan:
    rank, alpha = usual_rank_and_alpha(lora)
    values = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    names = sorted({target.rpartition(".")[2] for target in short_targets(model, lora)})
    linears = find_linears(model)
    left = {name.rpartition(".")[2] for name in linears if name not in lora.modules}
    left |= {name.rpartition(".")[2] for name in bare_weights(model) if name}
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
