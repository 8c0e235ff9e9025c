"""The plan command: what `train` would do, from the model's config alone."""

import json
from typing import Any

from anytune.data.examples import Example
from anytune.data.splits import Splits, encoder_for, max_length_for, read_splits
from anytune.hardware.precision import check_tf32, choose_precision, dtype_name
from anytune.hardware.selection import choose_device, named_device
from anytune.models.families import attention_need, layer_shape, why_not_fused
from anytune.models.fused.decoder import notes_on_layers
from anytune.models.loading.source import ModelSource, quiet_transformers
from anytune.notices import in_units, printable
from anytune.ops.attend.choice import choose_attention
from anytune.ops.inventory import kernel_uses
from anytune.planner import summary as plans
from anytune.planner.decisions import Decision, Plan, as_json, describe_device, describe_kernels, lines_of
from anytune.planner.exportable import describe_exports
from anytune.planner.refusal import why_it_does_not_fit
from anytune.planner.resident import Resident
from anytune.planner.schedule import Schedule, advise_on_lr
from anytune.planner.sizing import Sizing
from anytune.recipe.schema import Recipe
from anytune.training.inheritance import tell_of_inherited
from anytune.training.new_tokens import Untrained, special_tokens
from anytune.training.setup import sizing_for
from anytune.training.start import Start, find_start


def show_plan(recipe: Recipe, profile: str | None, wants_json: bool) -> None:
    named = None if profile is None else named_device(profile)
    with quiet_transformers():
        start = find_start(recipe)
        recipe, source, meta_model, lora = start.recipe, start.source, start.source.meta_model(), start.lora
        if recipe.data:
            splits, tokenizer, tokens = _read_rows(start)
        else:
            splits, tokenizer, tokens = _full_rows(recipe, source), None, {}
    tell_of_inherited(recipe, start.implied_for(splits))
    device = named or choose_device(recipe.device)
    precision = choose_precision(device, recipe.precision)
    if recipe.tf32:
        check_tf32(device, precision)
    sizing = sizing_for(recipe, source, meta_model, device, precision, lora, splits)
    planner = sizing.planner()
    memory, longest = planner.plan(), planner.longest_row_that_fits()
    plan = {
        "model": plans.describe_model(source),
        **plans.describe_context(source),
        "device": describe_device(device, recipe.device),
        "precision": Decision(dtype_name(precision.compute), precision.reason),
        "weights": _describe_weights(sizing, planner.footprint.resident),
        **_describe_paths(sizing),
        **plans.describe_experts(meta_model, lora, device, precision.compute, sizing.reference, sizing.storage),
        **plans.describe_adapter(meta_model, lora),
        **tokens,
    }
    if recipe.data:
        schedule = Schedule.of(recipe, len(splits.training))
        plan |= plans.describe_steps(recipe, splits, schedule) | plans.describe_saving(recipe, lora, schedule)
    else:
        basis = "max_length" if recipe.max_length else "assumed"
        plan["data"] = Decision(f"rows of {sizing.longest_row:,} tokens", f"{basis}, since no data was given")
    plan |= plans.describe_processes(recipe, sizing, planner, memory) | plans.describe_memory(sizing, planner, memory)
    plan |= describe_exports(source, sizing.lora, tokenizer)
    plan["longest"] = _describe_longest(longest, longest and planner.smallest(longest).offloaded_bytes, source)
    plan["fits"] = Decision("yes") if memory.fits else Decision("no", why_it_does_not_fit(sizing, planner, splits))
    advise_on_lr(recipe)
    if wants_json:
        figures = {"peak_bytes": memory.peak_bytes, "fits": memory.fits, "limit_bytes": planner.free_memory.limit_bytes}
        sent = plans.sent_bytes(sizing, planner, memory)
        ranks = {"processes": recipe.processes, "shard": "fsdp" if sizing.parallelism.is_sharded else "none"}
        print(json.dumps(as_json(device, plan) | figures | ranks | {"longest_row": longest, "sent_bytes": sent}))
    else:
        print(printable("\n".join(["Plan", *lines_of(plan)])))


def _read_rows(start: Start) -> tuple[Splits, Any, Plan]:
    """Also the tokenizer, and the plan's line on new tokens. Only the weights could tell of untrained ones."""
    recipe, source, lora = start.recipe, start.source, start.lora
    tokenizer, meta_model = start.tokenizer(), source.meta_model()
    known = len(tokenizer)
    splits, audit = read_splits(recipe, source, encoder_for(recipe, tokenizer), offered_columns=start.offered_columns)
    special = special_tokens(meta_model, tokenizer, known, splits, lora, recipe.init_adapter)
    audit.report()
    untrained = Untrained(dict.fromkeys(special.new, "new"))
    return splits, tokenizer, plans.describe_tokens(meta_model, tokenizer, lora, untrained)


def _full_rows(recipe: Recipe, source: ModelSource) -> Splits:
    """The worst case: rows of `max_length` tokens that are all trained and share nothing."""
    length = max_length_for(recipe, source)
    # More rows than the largest micro-batch holds would change no choice.
    count = min(recipe.batch_size, (1 << 17) // length + 2)
    return Splits([Example("", tokens := [index] * length, tokens) for index in range(count)])


def _describe_weights(sizing: Sizing, resident: Resident) -> Decision:
    storage = sizing.storage
    each = " in each process" * sizing.parallelism.is_sharded
    if sizing.lora.whole.is_model:
        return Decision(f"fp32, {in_units(resident.weight_bytes + resident.trained_bytes)}{each}")
    stored = storage.quantize if storage.is_quantized else dtype_name(storage.narrow or storage.compute)
    left = "the embedding and the head are not quantised" * storage.is_quantized
    return Decision(f"{stored}, {in_units(resident.weight_bytes + resident.host_bytes)}{each}", left)


def _describe_paths(sizing: Sizing) -> Plan:
    decoder, device, dtype = sizing.meta_model.get_decoder(), sizing.device, sizing.storage.compute
    vocabulary = len(sizing.meta_model.get_input_embeddings().weight)
    uses = kernel_uses(layer_shape(decoder) if sizing.is_fused else None, vocabulary, [sizing.storage.quantize])
    kernels = Decision("reference", "as requested") if sizing.reference else describe_kernels(device, dtype, uses)
    if not sizing.is_fused:
        layers = Decision("the model's own", "kernels is 'reference'" if sizing.reference else why_not_fused(decoder))
        return {"layers": layers, "attention": Decision("the model's own"), "kernels": kernels}
    attention = choose_attention(device, attention_need(decoder, dtype))
    notes = notes_on_layers(decoder, device, dtype, sizing.storage.tables_in_host)
    layers = Decision("fused", "once they have passed their trial on the loaded model" + f"; {notes}" * bool(notes))
    return {"layers": layers, "attention": Decision(attention.backend, attention.reason), "kernels": kernels}


def _describe_longest(tokens: int, offloaded: int, source: ModelSource) -> Decision:
    notes: list[Any] = ["a prediction", offloaded and f"it needs {in_units(offloaded)} in the host"]
    notes.append(source.context_length and f"the model's context is {source.context_length:,}")
    return Decision(
        f"a row of {tokens:,} tokens would fit" if tokens else "no row fits", "; ".join(filter(None, notes))
    )
