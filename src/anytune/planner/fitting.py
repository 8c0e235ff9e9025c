"""Fits a recipe's run into memory: its planner before the weights load, and its workspace once they have.

A run that cannot fit is refused with the flags that would make it fit. Each is tried in the planner before it is named.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anytune.data.batching import step_rows
from anytune.data.examples import Counts, Example, Units, first_labels_of, lengths_of
from anytune.data.splits import Splits
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory, free_memory_on
from anytune.hardware.precision import Precision
from anytune.models.adapters.lora import Lora, lora_shapes
from anytune.models.adapters.targets import resolve_targets
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import choose_storage
from anytune.models.network import Network
from anytune.notices import count, in_units, notify
from anytune.planner.parallelism import Parallelism
from anytune.planner.rollouts import RolloutSize, TeacherSize, matmul_values
from anytune.planner.search import MemoryPlan, Planner, with_tables_placed
from anytune.planner.sizing import Sizing, reads_stored_weights
from anytune.planner.workspace import Workspace, reusable_plan
from anytune.recipe.objectives import OBJECTIVES, noun_for
from anytune.recipe.schema import Recipe

_USUAL_RANK = 16
_ROWS_NAMED = 3
# Sampling a token takes about as long as so many passes without gradients over it.
_SAMPLING_PASSES = 2
# Free memory and the process's own size differ a little from one start to the next, so advice leaves this margin.
_LEEWAY = 0.02


def planner_for(
    recipe: Recipe,
    source: ModelSource,
    device: Device,
    precision: Precision,
    lora: Lora,
    splits: Splits,
    free_memory: FreeMemory | None = None,
    teacher: TeacherSize | None = None,
) -> Planner:
    """The planner for the meta model, with the fastest placement of the weights that fits. `lora` needs no values."""
    free_memory = free_memory or free_memory_on(device, recipe.memory_limit_bytes, recipe.processes)
    _note_problems_with_limit(recipe, device, free_memory, splits)
    sizing = sizing_for(recipe, source, device, precision, lora, splits, free_memory, teacher)
    if recipe.recompute == "all" and not (sizing.is_fused or sizing.meta_model.supports_gradient_checkpointing):
        raise InputError(
            f"recompute 'all' cannot be used: transformers cannot recompute the layers of '{source.name}'."
        )
    return Planner.of(_with_parallelism(sizing, recipe.processes, recipe.shard))


def sizing_for(
    recipe: Recipe,
    source: ModelSource,
    device: Device,
    precision: Precision,
    lora: Lora,
    splits: Splits,
    free_memory: FreeMemory,
    teacher: TeacherSize | None = None,
) -> Sizing:
    """The recipe's run as one process would hold it, with every weight on the device. It decides and notes nothing."""
    # keep_best has the best weights so far, and for a moment those that beat them.
    beside = 2 * 4 * sum(x.numel() for x in lora.trained_tensors().values()) * (recipe.keep_best and device.is_cpu)
    if recipe.objective == "grpo" and recipe.beta:
        # The reference is a copy of each fully trained weight: kept in the host, and in fp32 while it scores.
        beside += (4 + 4 * device.is_cpu) * sum(x.numel() for x in lora.full.values.values())
    beside += teacher.weights if teacher else 0
    free_memory = replace(free_memory, taken_bytes=free_memory.taken_bytes + beside)
    storage = choose_storage(
        source, source.meta_model(), device.torch_device, precision.compute, recipe.quantize, precision.int16
    )
    reference = recipe.kernels == "reference"
    # Any other matmul would upcast the whole head for each pass.
    narrow = bool(storage.narrow) and not reference and reads_stored_weights(device, storage)
    sizing = Sizing(
        source.meta_model(),
        replace(storage, narrow_vocabulary=narrow),
        device,
        free_memory,
        lora,
        splits.training,
        recipe.batch_size,
        splits.longest_row,
        dropout=recipe.dropout,
        seed=recipe.seed if recipe.shuffle else None,
        share_prefix=recipe.share_prefix,
        recompute=recipe.recompute,
        reference=reference,
        tf32=recipe.tf32,
        rank=recipe.rank if recipe.init_adapter is None and lora.modules else None,
        optimizer=recipe.optimizer,
        unit_size=splits.unit_size,
        scoring_passes=_scoring_passes(recipe)
        + (teacher.values / matmul_values(source.meta_model()) if teacher else 0),
        teacher=teacher,
        images=splits.images,
        caches_features=bool(recipe.feature_cache_bytes),
        generates=bool(splits.judging_answers(recipe.metrics or ())) and splits.classes is None,
    )
    return _with_rollouts(sizing, recipe, splits) if splits.has_prompts else sizing


def _with_rollouts(sizing: Sizing, recipe: Recipe, splits: Splits) -> Sizing:
    """Plans for the first step, with the longest prompt in it and every completion at its limit."""
    rows = splits.training
    first = next(step_rows(len(rows), recipe.batch_size, 1, sizing.seed))
    step = [rows[index] for index in (int(lengths_of(rows).argmax()), *first[1:])]
    rollouts = RolloutSize(len(step), recipe.generations if recipe.objective == "grpo" else 1, recipe.max_new_tokens)
    longest = min(splits.longest_row + recipe.max_new_tokens, splits.cut_at or sys.maxsize)
    planned = [row for example in step for row in rollouts.rows_for(example, longest)]
    passes = sizing.scoring_passes + _SAMPLING_PASSES / recipe.iterations
    changes = {"rows": planned, "batch_size": len(planned), "longest_row": longest, "seed": None}
    return replace(sizing, **changes, rollouts=rollouts, scoring_passes=passes)  # type: ignore[arg-type]


def _scoring_passes(recipe: Recipe) -> float:
    """The reference scores a row once. KTO also has the policy and the reference score a mismatched row each time."""
    if recipe.objective == "grpo":
        return (bool(recipe.beta) + (recipe.iterations > 1)) / recipe.iterations
    return OBJECTIVES[recipe.objective].has_reference / recipe.epochs + 2 * (recipe.objective == "kto")


def workspace_for(
    planner: Planner, network: Network, start: Lora, splits: Splits, stored_plan: Mapping[str, Any] | None = None
) -> Workspace:
    """The workspace of the loaded `network`, given its meta model's planner and, on a resume, the checkpoint's plan.

    The run is planned again if loading changed anything: a self-test may have turned a fast path off, the adapter
    `start` may have gained token rows, and a model's own layers can be measured.
    """
    sizing = planner.sizing
    if start.tokens.trained or start.tokens.size:
        sizing = replace(sizing, lora=start)
    loaded = Planner.of(sizing, network)
    if stored_plan and (reused := reusable_plan(stored_plan, loaded, network)):
        return Workspace(network, loaded, reused)
    if sizing is planner.sizing and loaded.footprint.paths == planner.footprint.paths and network.packing == "flat":
        loaded = planner
    return Workspace(network, loaded, require_fit(loaded, splits, network))


def require_fit(planner: Planner, splits: Splits, network: Network | None = None) -> MemoryPlan:
    """The planner's best plan. Raises InputError if not even the smallest fits."""
    if not planner.plan().fits:
        raise InputError(why_it_does_not_fit(planner, splits, network))
    return planner.plan()


def _note_problems_with_limit(recipe: Recipe, device: Device, free_memory: FreeMemory, splits: Splits) -> None:
    limit, peak = in_units(free_memory.limit_bytes), free_memory.earlier_peak_bytes
    if recipe.memory_limit is not None and not free_memory.is_requested:
        notify(f"memory_limit is {recipe.memory_limit}, but there is only {limit} to plan with. Only speed can change.")
    elif free_memory.limit_bytes > free_memory.most_bytes:
        notify(f"only {in_units(free_memory.most_bytes)} seems to be free, but the plan follows memory_limit.")
    # The plan covers only what comes after the data has been read.
    was_exceeded = device.is_cpu and free_memory.is_requested and peak > free_memory.limit_bytes
    if was_exceeded and isinstance(splits.training, StoredExamples):
        store = splits.training.store
        notify(
            f"the process had taken {in_units(peak)} by the time the data was read, and memory_limit is {limit}. "
            f"A row is read whole, and the longest is {store.origin(int(store.index['full_length'].argmax()))}."
        )


def _with_parallelism(sizing: Sizing, processes: int, shard: str) -> Sizing:
    """The first placement that fits: a whole model in each process, shards on the devices, or shards in the host."""
    if processes == 1:
        if shard == "fsdp":
            notify("shard is 'fsdp', but one process holds the whole model. Pass --processes to shard it.")
        return with_tables_placed(sizing)
    sizing = replace(sizing, parallelism=Parallelism(processes))
    obstacle = sizing.why_not_sharded
    if obstacle and shard == "fsdp":
        raise InputError(f"shard 'fsdp' cannot be used: {obstacle}.")
    ways = [] if shard == "fsdp" else [with_tables_placed(sizing)]
    if shard != "none" and not obstacle:
        ways += sizing.sharded()
    elif shard == "auto" and not Planner.of(ways[0]).plan().fits:
        notify(f"the model cannot be sharded: {obstacle}.")
    return next((way for way in ways[:-1] if Planner.of(way).plan().fits), ways[-1])


def why_it_does_not_fit(planner: Planner, splits: Splits, network: Network | None = None) -> str:
    sizing, free_memory, needed = planner.sizing, planner.free_memory, planner.plan().peak_bytes
    ways = _flags_that_fit(planner, splits, network)
    limit = int(free_memory.limit_for(needed) * (1 + _LEEWAY))
    if free_memory.is_requested and limit < free_memory.most_bytes:
        ways.append(f"--memory-limit {limit >> 20}MiB")
    advice = f"It would fit with {' or '.join(ways)}." if ways else "It needs a smaller model, or more memory."
    processes = sizing.parallelism.processes
    each = f" in each of {processes} processes" if processes > 1 else ""
    return (
        f"With rows of up to {sizing.longest_row:,} tokens, training needs at least {in_units(needed)}{each} on "
        f"{sizing.device.name}, and a margin beside. "
        f"{free_memory.origin} is {in_units(free_memory.limit_bytes)}. {advice}"
    )


def _flags_that_fit(planner: Planner, splits: Splits, network: Network | None) -> list[str]:
    """Each flag that is enough alone. If none is, each that is enough together with a --max-length."""
    sizing, model, changes = planner.sizing, planner.sizing.meta_model, {}
    if sizing.recompute == "none":
        changes["--recompute auto"] = replace(sizing, recompute="auto")
    is_replicated = sizing.parallelism.processes > 1 and not sizing.parallelism.is_sharded
    if is_replicated and not sizing.why_not_sharded:
        changes["--shard fsdp"] = sizing.sharded()[-1]
    if sizing.optimizer == "adamw" and sizing.lora.full.values:
        changes["--optimizer adamw8bit"] = replace(sizing, optimizer="adamw8bit")
    if sizing.lora.full.is_model:
        lora = lora_shapes(model, resolve_targets(model, "all-linear"), _USUAL_RANK, 1)
        changes["--method lora"] = replace(sizing, lora=lora)
    elif sizing.storage.quantize in ("none", "int8"):
        changes["--quantize nf4"] = replace(sizing, storage=replace(sizing.storage, quantize="nf4"))
    if sizing.rank is not None and sizing.rank > _USUAL_RANK:
        lora = lora_shapes(model, list(sizing.lora.modules), _USUAL_RANK, 1, sizing.lora.is_dora)
        changes[f"--rank {_USUAL_RANK}"] = replace(sizing, lora=replace(sizing.lora, modules=lora.modules))
    planners = {flag: Planner.of(changed, network) for flag, changed in changes.items()}
    ways = [flag for flag, changed in planners.items() if changed.plan().fits]
    if shorter := _max_length_that_fits(planner, splits):
        ways.append(shorter)
    if planner.tower and 2 * planner.tower.pass_bytes > planner.plan().activation_bytes:
        ways.append("smaller images, which --processor-args can ask for")
    if sizing.teacher and sizing.teacher.weights > planner.footprint.resident.weight_bytes:
        return [*ways, "a teacher that is smaller, or quantised by --teacher-quantize nf4"]
    return ways or [f"{flag} {way}" for flag, x in planners.items() if (way := _max_length_that_fits(x, splits))]


def _max_length_that_fits(planner: Planner, splits: Splits) -> str:
    """The flag, with the rows that it would cut; "" if it would leave nothing to train on."""
    longest = int(planner.longest_row_that_fits() * (1 - _LEEWAY))
    # Rounded down to five significant bits.
    length = longest - longest % (1 << max(longest.bit_length() - 5, 0))
    if planner.sizing.rollouts:
        return f"--max-new-tokens {room}" if (room := length - splits.longest_row) > 0 else ""
    emptied = int((_most(splits.training_units, first_labels_of) >= length).sum())
    if length < 16 or emptied == len(splits.training_units):
        return ""
    # A plan without data has made its rows up.
    if not splits.record:
        return f"--max-length {length}"
    if splits.goes_on:
        return f"--max-length {length} (longer texts go on in further rows)"
    every, noun = (splits.training_units, splits.held_out_units), noun_for(splits.feedback)
    longer = [(units, np.flatnonzero(_most(units, lengths_of) > length)) for units in every]
    cut, total = sum(len(places) for _, places in longer), sum(map(len, every))
    named = [units[int(place)][0].origin for units, places in longer for place in places[:_ROWS_NAMED]][:_ROWS_NAMED]
    if cut > len(named):
        named.append(f"and {cut - len(named):,} more")
    left = f" and leaves {count(emptied, noun)} without a trained token" if emptied else ""
    return f"--max-length {length} (which cuts {cut:,} of {count(total, noun)}{left}: {'; '.join(named)})"


def _most(units: Units, measure: Callable[[Sequence[Example]], Counts]) -> Counts:
    """For each unit, the largest measure of its rows."""
    return measure(units.rows).reshape(-1, units.size).max(1)
