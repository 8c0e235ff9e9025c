"""The plan of a run: each choice with its reason, for the terminal and for run.json."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from anytune.data.batching import every_micro_batch
from anytune.data.examples import labels_in, lengths_of
from anytune.data.splits import Splits
from anytune.hardware.collectives import backend_name
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, dtype_name
from anytune.models import overflow
from anytune.models.adapters.full_weights import text_parameters
from anytune.models.adapters.lora import Lora, adapter_shape, attached_lora
from anytune.models.adapters.targets import last_names
from anytune.models.experts import expert_stacks, find_experts, own_experts
from anytune.models.families import attention_need, layer_shape
from anytune.models.linears import bare_weights, decoder_linears, features, find_linears
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.network import Network
from anytune.models.own_layers import why_attention_is_quadratic
from anytune.models.towers import absent_towers
from anytune.models.vocabulary import base_vocabulary_size
from anytune.nn.linear import HoldsScales
from anytune.notices import count, in_units, say
from anytune.ops.activations import ClampedKernel
from anytune.ops.attend.choice import choose_attention
from anytune.ops.grouped import choose_groups_for
from anytune.ops.inventory import kernel_uses, method_uses
from anytune.planner.decisions import Decision, Plan, describe_device, describe_kernels, lines_of
from anytune.planner.description import UntrainedTokens
from anytune.planner.footprint import checkpoint_bytes
from anytune.planner.parallelism import bytes_sent
from anytune.planner.schedule import Schedule
from anytune.planner.search import MemoryPlan, Planner, Sizing
from anytune.recipe.schema import Recipe
from anytune.runs.peft_format import usual_rank_and_alpha

_TOKENS_NAMED = 6


def print_plan(plan: Plan) -> None:
    say("\n".join(["Plan", *lines_of(plan)]))


def describe_model(source: ModelSource) -> Decision:
    towers = absent_towers(source.meta_model())
    values = count(sum(tower.left_out_values for tower in towers.values()), "value")
    reason = f"only the text model loads, without {', '.join(last_names(towers))}: {values}" if towers else ""
    return Decision(source.name + (f" at {source.commit[:12]}" if source.commit else ""), reason)


def describe_context(source: ModelSource) -> Plan:
    """Nothing, unless the recipe scales RoPE."""
    if (scaling := source.rope_scaling) is None:
        return {}
    beyond = ", and more for a longer row" * (scaling["rope_type"] == "dynamic")
    reason = f"rope_scaling is {scaling['rope_type']}, by {scaling['factor']:g}"
    return {"context": Decision(f"{source.context_length:,} tokens{beyond}", reason)}


def describe_precision(recipe: Recipe, network: Network, precision: Precision) -> Decision:
    reason = precision.reason if network.dtype == precision.compute else overflow.REASON
    return Decision(dtype_name(network.dtype) + " with tf32 matmuls" * recipe.tf32, reason)


def describe_compute(recipe: Recipe, network: Network, device: Device, precision: Precision) -> Plan:
    model, decoder, flat = network.model, network.model.get_decoder(), network.packing == "flat"
    weights = [*map(model.get_parameter, [*(f"{x}.weight" for x in decoder_linears(model)), *expert_stacks(model)])]
    stored = {dtype_name(weight.dtype) for weight in weights if weight.is_floating_point()}
    stored |= {module.kind for module in model.modules() if isinstance(module, HoldsScales)}
    is_full = recipe.method == "full"
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()) if is_full or not x.requires_grad)
    widened = stored & {"bf16", "fp16"} and network.dtype == torch.float32
    shape = layer_shape(decoder) if flat else None
    if shape is not None:
        choice = choose_attention(device, attention_need(decoder, network.dtype))
        attention = Decision(choice.backend, choice.reason)
    else:
        own = f"the model's own ({decoder.config._attn_implementation})"
        attention = Decision(own, why_attention_is_quadratic(model))
    vocabulary = features(model.get_output_embeddings())[0] if network.logit_transform else None
    if recipe.kernels == "reference":
        kernels = Decision("reference", "as requested")
    else:
        clamped = any(isinstance(experts.gated_kernel, ClampedKernel) for experts in find_experts(model).values())
        of_method = method_uses(bool(recipe.dropout), attached_lora(model).is_dora, recipe.optimizer, clamped)
        kernels = describe_kernels(device, network.dtype, kernel_uses(shape, vocabulary, stored) | of_method)
    rows = {"flat": "flat, with no padding", "padded": "padded, sorted by length", "single": "one at a time"}
    return {
        "device": describe_device(device, recipe.device),
        "precision": describe_precision(recipe, network, precision),
        "weights": Decision(
            f"{' and '.join(sorted(stored))}, {in_units(size)}",
            "kept in 16 bits, and widened for each matmul" if widened else "",
        ),
        "layers": Decision("fused" if flat else "the model's own", network.layers_reason),
        **describe_experts(model, attached_lora(model), device, network.dtype, recipe.kernels == "reference"),
        "rows": Decision(rows[network.packing], network.packing_reason),
        "attention": attention,
        "head": Decision("the model's own" if network.logit_transform is None else "fused", network.head_reason),
        "kernels": kernels,
    }


def describe_experts(
    model: Any, lora: Lora, device: Device, dtype: torch.dtype, reference: bool, storage: Storage | None = None
) -> Plan:
    """Nothing, unless it has any. A skeleton comes with the `storage` that it would have."""
    if own := own_experts(model):
        return {"experts": Decision("the model's own, and never quantised", own[min(own)])}
    if not (ours := find_experts(model)):
        return {}
    if reference or any(name.rpartition(".")[0] in ours for name in lora.whole.values):
        return {"experts": Decision("the model's own", "kernels is 'reference'" if reference else "they train whole")}
    shapes = {name: adapter_shape(model, name) for name in expert_stacks(model)}
    if storage is None:
        is_decoded = any(model.get_parameter(name).dtype != dtype for name in shapes)
        kinds = {x.kind for experts in ours.values() for x in experts.children() if isinstance(x, HoldsScales)}
    else:
        is_decoded = any(
            x != math.prod(shapes[name]) * dtype.itemsize for name, x in storage.expert_bytes(model).items()
        )
        kinds = {storage.quantize}
    choice = choose_groups_for(device, dtype, list(shapes.values()), is_decoded, is_decoded and "fp8" in kinds)
    return {"experts": Decision(f"sorted by expert, with {choice.backend}", choice.reason)}


def describe_adapter(meta_model: Any, lora: Lora) -> Plan:
    values = count(sum(tensor.numel() for tensor in lora.trained_tensors().values()), "trainable value")
    if lora.whole.is_model:
        frozen = len(lora.whole.values) < len(list(meta_model.parameters()))
        return {"method": Decision(f"full, in fp32: {values}", "all but the text model stays frozen" * frozen)}
    (rank, alpha), whole = usual_rank_and_alpha(lora), lora.whole
    kinds = "DoRA, " * lora.is_dora + "rsLoRA, " * lora.rslora
    parts = [f"{kinds}rank {rank}, alpha {alpha:g} on {', '.join(last_names(lora.modules))}"]
    if whole.modules:
        parts.append(f"{', '.join(last_names(whole.modules))} whole")
    if others := [name for name in whole.values if not whole.holds(name)]:
        parts.append("biases" if whole.bias != "none" else count(len(others), "other weight"))
    notes = _left_unadapted(meta_model, lora)
    notes += ["the head is no longer tied to the embedding, as in PEFT"] * whole.unties(meta_model)
    return {"adapter": Decision(f"{'; '.join(parts)}: {values}", "; ".join(notes))}


def _left_unadapted(meta_model: Any, lora: Lora) -> list[str]:
    adapted, own, names = (
        lora.adapted_weights(),
        text_parameters(meta_model),
        {x: n for n, x in meta_model.named_modules()},
    )
    bare = {names[meta_model.get_decoder().get_submodule(name)] for name in bare_weights(meta_model) if name}
    matrices = {f"{name}.weight" for name in find_linears(meta_model)}
    matrices |= {x for x in own if x.rpartition(".")[0] in bare and own[x].ndim > 1 and not x.endswith("bias")}
    left = [name for name in matrices if name not in adapted and not lora.whole.holds(name)]
    if not left:
        return []
    note = f"not adapted: {', '.join(last_names(left))}"
    if not ((stacks := expert_stacks(meta_model)) or own_experts(meta_model)):
        return [note]
    values = [sum(x.numel() for x in {own[name] for name in some if name in own}) for some in (left, own)]
    advice = ["add 'experts' to targets to adapt those"] * bool(stacks and stacks.keys() <= set(left))
    return [f"{note}, in all {values[0] / values[1]:.0%} of the model's weights", *advice]


def describe_tokens(model: Any, tokenizer: Any, lora: Lora, untrained: UntrainedTokens) -> Plan:
    """Nothing, unless a token has rows or needs them. `model` may be a skeleton."""
    reasons = dict.fromkeys(lora.tokens.ids, "from init_adapter") | untrained.reasons
    if not reasons:
        return {}

    def named(ids: Iterable[int]) -> str:
        ids = sorted(ids)
        names = [(x < len(tokenizer) and tokenizer.convert_ids_to_tokens(x)) or f"id {x}" for x in ids[:_TOKENS_NAMED]]
        return ", ".join(names) + f" and {len(ids) - len(names):,} more" * (len(ids) > len(names))

    frozen = set(untrained.reasons if untrained.obstacle else ())
    parts = [f"trainable rows for {named(trained)}"] if (trained := reasons.keys() - frozen) else []
    base = base_vocabulary_size(model)
    if (size := max(lora.tokens.vocabulary_on(model), max(trained, default=0) + 1)) > base:
        parts.append(f"the vocabulary grows from {base:,} to {size:,}")
    if frozen:
        parts.append(f"no trainable rows for {named(frozen)}, since {untrained.obstacle}")
    kinds = sorted(set(reasons.values()))
    why = [f"{named(x for x in reasons if reasons[x] == kind)}: {kind}" for kind in kinds] if kinds[1:] else kinds
    return {"tokens": Decision("; ".join(parts), "; ".join(why))}


def describe_steps(recipe: Recipe, splits: Splits, schedule: Schedule) -> Plan:
    tokens, targets = int(lengths_of(splits.training).sum()), labels_in(splits.training)
    optimizer = "8-bit AdamW" if recipe.optimizer == "adamw8bit" else "AdamW"
    held_out = f"; {count(len(splits.held_out), 'row')} held out" if splits.held_out else ""
    return {
        "data": Decision(f"{count(len(splits.training), 'row')}, {tokens:,} tokens, {targets:,} targets{held_out}"),
        "steps": Decision(
            f"{schedule.steps:,} of up to {count(recipe.batch_size, 'row')}; {optimizer} at {schedule.peak:g}, "
            f"{schedule.kind} after {count(schedule.warmup, 'warm-up step')}"
        ),
    }


def describe_saving(recipe: Recipe, lora: Lora, schedule: Schedule) -> Plan:
    every = count(recipe.save_every, "step") if isinstance(recipe.save_every, int) else recipe.save_every
    size = in_units(checkpoint_bytes(lora, recipe.optimizer, recipe.keep_best))
    best = (
        f"; the result is the best of an evaluation every {count(schedule.eval_every or 1, 'step')}" * recipe.keep_best
    )
    return {"saving": Decision(f"a checkpoint of {size} every {every}, keeping {recipe.keep_checkpoints:,}{best}")}


def sent_bytes(sizing: Sizing, planner: Planner, memory: MemoryPlan) -> int:
    shards = sizing.shards(planner.workload.packing.kind == "flat")
    return bytes_sent(shards, sizing.lora, sizing.parallelism.processes, planner.passes_per_step(memory.limits))


def describe_processes(recipe: Recipe, sizing: Sizing, planner: Planner, memory: MemoryPlan) -> Plan:
    """Nothing, for one."""
    if (parallelism := sizing.parallelism).processes == 1:
        return {}
    auto = "it would not fit in each" if parallelism.is_sharded else "it fits in each"
    reasons = [
        f"shard is '{recipe.shard}'" if recipe.shard != "auto" else auto * (memory.fits or parallelism.is_sharded)
    ]
    reasons.append("the shards would not fit on the devices" * parallelism.in_host)
    layout = "the model is sharded" if parallelism.is_sharded else "each has the whole model"
    layout += ", and waits in the host" * parallelism.in_host
    passes = f"; passes that gather the weights: {planner.passes_per_step(memory.limits):.3g}" * parallelism.is_sharded
    sent = in_units(sent_bytes(sizing, planner, memory))
    return {
        "processes": Decision(
            f"{parallelism.processes} over {backend_name(sizing.device)}; {layout}", "; ".join(filter(None, reasons))
        ),
        "traffic": Decision(f"each process sends {sent} a step", f"a prediction{passes}"),
    }


def describe_memory(sizing: Sizing, planner: Planner, memory: MemoryPlan) -> Plan:
    samples, free_memory = planner.workload.samples, planner.free_memory
    if reason := sizing.why_nothing_is_shared(planner.workload.packing.kind == "flat"):
        sharing = Decision("off", reason)
    elif not any(step.longest_shared for step in samples):
        sharing = Decision("on", "no gain is expected from it")
    else:
        computed = sum(
            group.tokens for step in samples for group in every_micro_batch(step.micro_batches(memory.limits))
        )
        sharing = Decision(
            "on", f"about {computed / sum(step.row_tokens for step in samples):.0%} of the tokens are computed"
        )
    host = f", and {in_units(memory.offloaded_bytes)} in the host" if memory.offloaded_bytes else ""
    each = " in each process" * (sizing.parallelism.processes > 1)
    limit = f"{free_memory.origin[0].lower()}{free_memory.origin[1:]} is {in_units(free_memory.limit_bytes)}"
    return {
        "sharing": sharing,
        "memory": Decision(memory.summary, f"predicted peak {in_units(memory.peak_bytes)}{each}{host}; {limit}"),
    }
