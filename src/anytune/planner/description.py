"""Describes a whole run's plan, each choice with its reason, for `anytune plan`, run.json and the report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from anytune.data.examples import labels_in, lengths_of
from anytune.data.splits import Splits
from anytune.hardware.collectives import backend_name
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, dtype_name
from anytune.internals import attention_implementation
from anytune.model_types import CausalLM, Tokenizer
from anytune.models import overflow
from anytune.models.adapters.full_weights import text_parameters
from anytune.models.adapters.lora import Lora, adapter_shape, attached_lora
from anytune.models.adapters.targets import last_names
from anytune.models.experts import expert_stacks, find_experts, unsupported_experts
from anytune.models.families import attention_need, layer_shape, why_not_fused
from anytune.models.fused.decoder import notes_on_layers
from anytune.models.linears import bare_weights, decoder_linears, features, find_linears
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.network import Network
from anytune.models.own_layers import why_attention_is_quadratic
from anytune.models.towers import absent_towers
from anytune.models.vocabulary import base_vocabulary_size
from anytune.nn.linear import HoldsScales
from anytune.notices import count, in_units
from anytune.ops.activations import ClampedKernel
from anytune.ops.attend.choice import choose_attention
from anytune.ops.grouped import choose_groups_for
from anytune.ops.inventory import adapter_uses, kernel_uses, method_uses
from anytune.planner.decisions import Decision, Plan, describe_device, describe_kernels
from anytune.planner.exportable import describe_exports
from anytune.planner.footprint import checkpoint_bytes
from anytune.planner.parallelism import bytes_sent
from anytune.planner.schedule import Schedule
from anytune.planner.search import MemoryPlan, Planner
from anytune.planner.workspace import Workspace
from anytune.recipe.functions import name_of
from anytune.recipe.objectives import OBJECTIVES, noun_for
from anytune.recipe.schema import Recipe
from anytune.runs.peft_format import usual_rank_and_alpha

OWN_CODE = "the model's own"
_REFERENCE = Decision("reference", "as requested")
_TOKENS_NAMED = 6
_ROWS = {"flat": "flat, with no padding", "padded": "padded, sorted by length", "single": "one at a time"}


@dataclass(frozen=True)
class UntrainedTokens:
    """The tokens that need trainable embedding rows."""

    # Why each token, by its id, needs them.
    reasons: dict[int, str] = field(default_factory=dict)
    # Why the tokens cannot have them; "" if they can.
    obstacle: str = ""


def describe_plan(
    recipe: Recipe,
    source: ModelSource,
    precision: Precision,
    splits: Splits,
    schedule: Schedule | None,
    tokenizer: Tokenizer | None,
    untrained: UntrainedTokens,
    planned: Workspace | Planner,
) -> Plan:
    """Every topic of the plan. `planned` is the loaded model's workspace, before sharding, or the meta model's planner.

    A plan that was given no data has no `schedule` and no `tokenizer`.
    """
    if isinstance(planned, Workspace):
        planner, memory, model = planned.planner, planned.memory, planned.network.model
        lora, compute = attached_lora(model), describe_compute(recipe, planned.network, planner.device, precision)
    else:
        planner, memory, model = planned, planned.plan(), source.meta_model()
        lora, compute = planner.sizing.lora, _expected_compute(recipe, planner, precision)
    plan = _model(source) | _images(recipe, planner) | compute | _adapter(source.meta_model(), lora)
    plan |= _objective(recipe, lora) | _rollouts(recipe, planner, memory)
    if tokenizer is not None:
        plan |= _tokens(model, tokenizer, lora, untrained)
    if schedule is None:
        basis = "max_length" if recipe.max_length else "assumed"
        plan["data"] = Decision(f"rows of {planner.sizing.longest_row:,} tokens", f"{basis}, since no data was given")
    else:
        plan |= _data_and_steps(recipe, splits, schedule)
    plan |= _processes(recipe, planner, memory) | _memory(planner, memory)
    if schedule is not None:
        plan["saving"] = _saving(recipe, lora, schedule)
    return plan | describe_exports(source, lora, tokenizer)


def updated_plan(plan: Plan, workspace: Workspace, precision: Precision) -> Plan:
    """`plan` with what training may have changed: the precision, by an overflow, and the memory plan."""
    now = _precision(workspace.network.dtype, precision, workspace.planner.sizing.tf32)
    return plan | {"precision": now} | _memory(workspace.planner, workspace.memory)


def describe_compute(recipe: Recipe, network: Network, device: Device, precision: Precision) -> Plan:
    """The dtypes and the code that the loaded network runs. Choosing its kernels runs their self-tests."""
    model, decoder, flat = network.model, network.model.get_decoder(), network.packing == "flat"
    lora, reference = attached_lora(model), recipe.kernels == "reference"
    names = [*(f"{linear}.weight" for linear in decoder_linears(model)), *expert_stacks(model)]
    stored = {dtype_name(weight.dtype) for weight in map(model.get_parameter, names) if weight.is_floating_point()}
    stored |= {module.kind for module in model.modules() if isinstance(module, HoldsScales)}
    is_full = recipe.method == "full"
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()) if is_full or not x.requires_grad)
    is_upcast = stored & {"bf16", "fp16"} and network.dtype == torch.float32
    if flat:
        choice = choose_attention(device, attention_need(decoder, network.dtype))
        attention = Decision(choice.backend, choice.reason)
    else:
        implementation = attention_implementation(decoder.config)
        attention = Decision(f"{OWN_CODE} ({implementation})", why_attention_is_quadratic(model))
    if reference:
        kernels = _REFERENCE
    else:
        vocabulary = features(model.get_output_embeddings())[0] if network.logit_transform else None
        clamped = any(isinstance(experts.gated_kernel, ClampedKernel) for experts in find_experts(model).values())
        uses = kernel_uses(layer_shape(decoder) if flat else None, vocabulary, stored)
        uses |= method_uses(bool(recipe.dropout), lora.is_dora, recipe.optimizer, clamped)
        uses |= {} if is_full else adapter_uses(device, network.dtype)
        kernels = describe_kernels(device, network.dtype, uses, precision.int16)
    return {
        "device": describe_device(device, recipe.device),
        "precision": _precision(network.dtype, precision, recipe.tf32),
        "weights": Decision(
            f"{' and '.join(sorted(stored))}, {in_units(size)}",
            "kept in 16 bits, and upcast for each matmul" if is_upcast else "",
        ),
        "layers": Decision("fused" if flat else OWN_CODE, network.layers_reason),
        **_experts(model, lora, device, network.dtype, reference),
        "rows": Decision(_ROWS[network.packing], network.packing_reason),
        "attention": attention,
        "head": Decision(OWN_CODE if network.logit_transform is None else "fused", network.head_reason),
        "kernels": kernels,
    }


def sent_bytes(planner: Planner, memory: MemoryPlan) -> int:
    """The bytes that each process is predicted to send in a step."""
    sizing, shards = planner.sizing, planner.sizing.shards(planner.footprint.paths.fused_layers)
    return bytes_sent(shards, sizing.lora, sizing.parallelism.processes, planner.passes_per_step(memory.limits))


def predicted_peak(planner: Planner, memory: MemoryPlan) -> str:
    free_memory = planner.free_memory
    host = f", and {in_units(memory.offloaded_bytes)} in the host" if memory.offloaded_bytes else ""
    each = " per process" if planner.sizing.parallelism.processes > 1 else ""
    limit = f"{free_memory.origin[0].lower()}{free_memory.origin[1:]} is {in_units(free_memory.limit_bytes)}"
    return f"predicted peak {in_units(memory.peak_bytes)}{each}{host}; {limit}"


def trainable_values(lora: Lora) -> str:
    return count(sum(tensor.numel() for tensor in lora.trained_tensors().values()), "trainable value")


def _expected_compute(recipe: Recipe, planner: Planner, precision: Precision) -> Plan:
    """What `describe_compute` is expected to find, going by the config."""
    sizing = planner.sizing
    model, device, dtype = sizing.meta_model, sizing.device, sizing.storage.compute
    decoder = model.get_decoder()
    if sizing.is_fused:
        choice = choose_attention(device, attention_need(decoder, dtype))
        notes = notes_on_layers(decoder, device, dtype, sizing.storage.tables_in_host)
        layers = Decision("fused", _joined("once they have passed their self-test on the loaded model", notes))
        attention, shape = Decision(choice.backend, choice.reason), layer_shape(decoder)
    else:
        layers = Decision(OWN_CODE, "kernels is 'reference'" if sizing.reference else why_not_fused(decoder))
        attention, shape = Decision(OWN_CODE), None
    uses = kernel_uses(shape, len(model.get_input_embeddings().weight), [sizing.storage.quantize])
    kernels = _REFERENCE if sizing.reference else describe_kernels(device, dtype, uses, precision.int16)
    return {
        "device": describe_device(device, recipe.device),
        "precision": Decision(precision.name, precision.reason),
        "weights": _expected_weights(planner),
        "layers": layers,
        **_experts(model, sizing.lora, device, dtype, sizing.reference, sizing.storage),
        "attention": attention,
        "kernels": kernels,
    }


def _expected_weights(planner: Planner) -> Decision:
    sizing, storage, resident = planner.sizing, planner.sizing.storage, planner.footprint.resident
    each = " in each process" if sizing.parallelism.is_sharded else ""
    if sizing.lora.full.is_model:
        return Decision(f"fp32, {in_units(resident.weight_bytes + resident.trained_bytes)}{each}")
    size = in_units(resident.weight_bytes + resident.host_bytes)
    if storage.is_quantized:
        return Decision(f"{storage.quantize}, {size}{each}", "the embedding and the head are not quantised")
    return Decision(f"{dtype_name(storage.narrow or storage.compute)}, {size}{each}")


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _images(recipe: Recipe, planner: Planner) -> Plan:
    if (tower := planner.tower) is None:
        return {}
    frozen = "the tower is frozen, and " + (
        "runs once for each image" if recipe.feature_cache_bytes else "runs for each row, since feature_cache is none"
    )
    reason = f"the largest has {tower.images.largest:,} patches, for which the tower takes {in_units(tower.pass_bytes)}"
    return {"images": Decision("the tower and its projector train" if tower.trains else frozen, reason)}


def _model(source: ModelSource) -> Plan:
    towers = absent_towers(source.meta_model())
    values = count(sum(tower.left_out_values for tower in towers.values()), "value")
    loaded = "the model loads" if source.sees else "only the text model loads,"
    reason = f"{loaded} without {', '.join(last_names(towers))}: {values}" if towers else ""
    plan = {"model": Decision(source.name + (f" at {source.commit[:12]}" if source.commit else ""), reason)}
    if (scaling := source.rope_scaling) is not None:
        beyond = ", and more for a longer row" if scaling["rope_type"] == "dynamic" else ""
        reason = f"rope_scaling is {scaling['rope_type']}, by {scaling['factor']:g}"
        plan["context"] = Decision(f"{source.context_length:,} tokens{beyond}", reason)
    return plan


def _precision(dtype: torch.dtype, chosen: Precision, tf32: bool) -> Decision:
    now = chosen if dtype == chosen.compute else Precision(dtype, overflow.OVERFLOW_REASON)
    return Decision(now.name + (" with tf32 matmuls" if tf32 else ""), now.reason)


def _experts(
    model: CausalLM, lora: Lora, device: Device, dtype: torch.dtype, reference: bool, storage: Storage | None = None
) -> Plan:
    """Empty for a model without experts. A meta model comes with the `storage` that it would be loaded in."""
    if own := unsupported_experts(model):
        return {"experts": Decision(f"{OWN_CODE}, and never quantised", own[min(own)])}
    if not (ours := find_experts(model)):
        return {}
    if reference or any(name.rpartition(".")[0] in ours for name in lora.full.values):
        return {"experts": Decision(OWN_CODE, "kernels is 'reference'" if reference else "they are fully trained")}
    shapes = {name: adapter_shape(model, name) for name in expert_stacks(model)}
    if storage is None:
        is_decoded = any(model.get_parameter(name).dtype != dtype for name in shapes)
        kinds = {x.kind for experts in ours.values() for x in experts.children() if isinstance(x, HoldsScales)}
    else:
        stored = storage.expert_bytes(model)
        is_decoded = any(size != math.prod(shapes[name]) * dtype.itemsize for name, size in stored.items())
        kinds = {storage.quantize}
    choice = choose_groups_for(device, dtype, list(shapes.values()), is_decoded, is_decoded and "fp8" in kinds)
    return {"experts": Decision(f"sorted by expert, with {choice.backend}", choice.reason)}


def _adapter(meta_model: CausalLM, lora: Lora) -> Plan:
    values, whole = trainable_values(lora), lora.full
    if whole.is_model:
        is_all = len(whole.values) >= len(list(meta_model.parameters()))
        return {"method": Decision(f"full, in fp32: {values}", "" if is_all else "all but the text model stays frozen")}
    rank, alpha = usual_rank_and_alpha(lora)
    kinds = ("DoRA, " if lora.is_dora else "") + ("rsLoRA, " if lora.rslora else "")
    parts = [f"{kinds}rank {rank}, alpha {alpha:g} on {', '.join(last_names(lora.modules))}"]
    if whole.modules:
        parts.append(f"{', '.join(last_names(whole.modules))} fully trained")
    if others := [name for name in whole.values if not whole.holds(name)]:
        parts.append("biases" if whole.bias != "none" else count(len(others), "other weight"))
    untied = "the head is no longer tied to the embedding, as in PEFT" if whole.unties(meta_model) else ""
    return {"adapter": Decision(f"{'; '.join(parts)}: {values}", _joined(_not_adapted(meta_model, lora), untied))}


def _not_adapted(meta_model: CausalLM, lora: Lora) -> str:
    """The matrices that do not train. In a mixture of experts they may be most of the model, so with their share."""
    parameters, decoder = text_parameters(meta_model), meta_model.get_decoder()
    names = {module: name for name, module in meta_model.named_modules()}
    bare = {names[decoder.get_submodule(name)] for name in bare_weights(meta_model) if name}
    matrices = {f"{name}.weight" for name in find_linears(meta_model)}
    matrices |= {
        name
        for name, weight in parameters.items()
        if name.rpartition(".")[0] in bare and weight.ndim > 1 and not name.endswith("bias")
    }
    if not (left := {name for name in matrices - set(lora.adapted_weights()) if not lora.full.holds(name)}):
        return ""
    listed = f"not adapted: {', '.join(last_names(left))}"
    if not ((stacks := expert_stacks(meta_model)) or unsupported_experts(meta_model)):
        return listed
    # A tied weight has several names, and counts once.
    frozen = sum(weight.numel() for weight in {parameters[name] for name in left & parameters.keys()})
    share = frozen / sum(weight.numel() for weight in set(parameters.values()))
    advice = "add 'experts' to targets to adapt those" if stacks and stacks.keys() <= left else ""
    return _joined(f"{listed}, in all {share:.0%} of the model's weights", advice)


def _tokens(model: CausalLM, tokenizer: Tokenizer, lora: Lora, untrained: UntrainedTokens) -> Plan:
    """Empty unless a token has trainable rows or needs them. `model` may be the meta model."""
    if not (reasons := dict.fromkeys(lora.tokens.ids, "from init_adapter") | untrained.reasons):
        return {}

    def named(ids: Iterable[int]) -> str:
        ids = sorted(ids)
        names = [(x < len(tokenizer) and tokenizer.convert_ids_to_tokens(x)) or f"id {x}" for x in ids[:_TOKENS_NAMED]]
        return ", ".join(names) + (f" and {len(ids) - len(names):,} more" if len(ids) > len(names) else "")

    frozen = set(untrained.reasons if untrained.obstacle else ())
    parts = [f"trainable rows for {named(trained)}"] if (trained := reasons.keys() - frozen) else []
    base = base_vocabulary_size(model)
    if (size := max(lora.tokens.vocabulary_on(model), max(trained, default=0) + 1)) > base:
        parts.append(f"the vocabulary grows from {base:,} to {size:,}")
    if frozen:
        parts.append(f"no trainable rows for {named(frozen)}, since {untrained.obstacle}")
    if len(why := sorted(set(reasons.values()))) > 1:
        why = [f"{named(x for x in reasons if reasons[x] == reason)}: {reason}" for reason in why]
    return {"tokens": Decision("; ".join(parts), "; ".join(why))}


def _objective(recipe: Recipe, lora: Lora) -> Plan:
    """Empty for supervised training."""
    if recipe.objective == "grpo":
        rewards = " + ".join(map(name_of, recipe.reward or ())) or "not given yet"
        return {"objective": Decision(f"grpo, beta {recipe.beta:g}; the reward is {rewards}")}
    if recipe.objective == "distill":
        loss = "forward KL on answers, reverse KL on samples" if recipe.beta is None else f"beta {recipe.beta:g}"
        return {"objective": Decision(f"distill from {recipe.teacher}, {loss}")}
    if not (traits := OBJECTIVES[recipe.objective]).is_preference:
        return {}
    settings = ", ".join(f"{key} {getattr(recipe, key):g}" for key in traits.keys)
    when = "all rows before step 1" if lora.full.values else "each row when it first comes up"
    reference = f"the reference is the model as it starts, and scores {when}" if traits.has_reference else ""
    return {"objective": Decision(f"{recipe.objective}, {settings}", reference)}


def _rollouts(recipe: Recipe, planner: Planner, memory: MemoryPlan) -> Plan:
    """Empty for a run with neither rollouts nor a teacher."""
    plan = {}
    if teacher := planner.sizing.teacher:
        plan["teacher"] = Decision(f"{in_units(teacher.weights)} in each process")
    if rollouts := planner.sizing.rollouts:
        tools = f", with the tools of {', '.join(map(name_of, recipe.tools))}" if recipe.tools else ""
        plan["rollouts"] = Decision(
            f"{rollouts.generations:,} of up to {count(rollouts.max_new_tokens, 'token')} for each prompt, "
            f"at temperature {recipe.temperature:g}{tools}",
            f"sampling takes up to {in_units(memory.sampling_bytes)}; memory and time assume the longest completions",
        )
    return plan


def _data_and_steps(recipe: Recipe, splits: Splits, schedule: Schedule) -> Plan:
    tokens, trained = int(lengths_of(splits.training).sum()), labels_in(splits.training)
    optimizer = "8-bit AdamW" if recipe.optimizer == "adamw8bit" else "AdamW"
    rows = count(len(splits.training_units), noun := noun_for(splits.feedback) if trained else "prompt")
    of_them = f", {trained:,} of them trained" if trained else ""
    held_out = f"; {count(len(splits.held_out_units), noun)} held out" if splits.held_out else ""
    return {
        "data": Decision(f"{rows}, {tokens:,} tokens{of_them}{held_out}"),
        "steps": Decision(
            f"{schedule.steps:,} of up to {count(recipe.batch_size, noun)}; {optimizer} at {schedule.peak:g}, "
            f"{schedule.kind} after {count(schedule.warmup, 'warm-up step')}"
        ),
    }


def _saving(recipe: Recipe, lora: Lora, schedule: Schedule) -> Decision:
    every = count(recipe.save_every, "step") if isinstance(recipe.save_every, int) else recipe.save_every
    size = in_units(checkpoint_bytes(lora, recipe.optimizer, recipe.keep_best))
    text = f"a checkpoint of {size} every {every}, keeping {recipe.keep_checkpoints:,}"
    if recipe.keep_best:
        text += f"; the result is the best of an evaluation every {count(schedule.eval_every or 1, 'step')}"
    if recipe.patience:
        text += f", and the run ends after {recipe.patience:,} with no gain"
    return Decision(text)


def _processes(recipe: Recipe, planner: Planner, memory: MemoryPlan) -> Plan:
    """Empty for a single process."""
    if (parallelism := planner.sizing.parallelism).processes == 1:
        return {}
    if parallelism.is_sharded:
        layout, reason = "the model is sharded", "it would not fit in each"
        traffic = f"a prediction; passes that gather the weights: {planner.passes_per_step(memory.limits):.3g}"
    else:
        layout, reason, traffic = "each has the whole model", "it fits in each" if memory.fits else "", "a prediction"
    if recipe.shard != "auto":
        reason = f"shard is '{recipe.shard}'"
    if parallelism.in_host:
        layout, reason = f"{layout}, and waits in the host", f"{reason}; the shards would not fit on the devices"
    return {
        "processes": Decision(f"{parallelism.processes} over {backend_name(planner.device)}; {layout}", reason),
        "traffic": Decision(f"each process sends {in_units(sent_bytes(planner, memory))} a step", traffic),
    }


def _memory(planner: Planner, memory: MemoryPlan) -> Plan:
    samples = planner.workload.samples
    if reason := planner.sizing.why_nothing_is_shared(planner.footprint.paths.fused_layers):
        sharing = Decision("off", reason)
    elif not any(step.shares_tokens for step in samples):
        sharing = Decision("on", "no gain is expected from it")
    else:
        computed = sum(batch.tokens for batch in planner.micro_batches(memory.limits))
        share = computed / sum(step.row_tokens for step in samples)
        sharing = Decision("on", f"about {share:.0%} of the tokens are computed")
    return {"sharing": sharing, "memory": Decision(memory.summary, predicted_peak(planner, memory))}
