"""Says why a run does not fit, and which flags would make it fit. Each is tried in the planner before it is named."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from anytune.data.examples import first_labels_of, lengths_of
from anytune.data.splits import Splits
from anytune.models.adapters.lora import lora_shapes
from anytune.models.adapters.targets import resolve_targets
from anytune.models.network import Network
from anytune.notices import count, in_units
from anytune.planner.parallelism import why_not_sharded
from anytune.planner.search import Planner
from anytune.planner.sizing import Sizing

_USUAL_RANK = 16
_ROWS_NAMED = 3
# Free memory and the process's own size differ a little from one start to the next.
_LEEWAY = 0.02


def why_it_does_not_fit(sizing: Sizing, planner: Planner, splits: Splits, network: Network | None = None) -> str:
    free_memory, needed = planner.free_memory, planner.plan().peak_bytes
    ways = list(_smaller_runs(sizing, planner, splits, network))
    if (
        free_memory.is_requested
        and (limit := int(free_memory.limit_for(needed) * (1 + _LEEWAY))) < free_memory.most_bytes
    ):
        ways.append(f"--memory-limit {limit >> 20}MiB")
    advice = f"It would fit with {' or '.join(ways)}." if ways else "It needs a smaller model, or more memory."
    each = f" in each of {sizing.parallelism.processes} processes" * (sizing.parallelism.processes > 1)
    return (
        f"With rows of up to {sizing.longest_row:,} tokens, training needs at least {in_units(needed)}{each} on "
        f"{sizing.device.name}, and a margin beside. {free_memory.origin} is {in_units(free_memory.limit_bytes)}. {advice}"
    )


def _smaller_runs(sizing: Sizing, planner: Planner, splits: Splits, network: Network | None) -> Iterator[str]:
    changes = {}
    if sizing.recompute == "none":
        changes["--recompute auto"] = replace(sizing, recompute="auto")
    if sizing.parallelism.processes > 1 and not (
        sizing.parallelism.is_sharded or why_not_sharded(sizing.meta_model, sizing.storage)
    ):
        changes["--shard fsdp"] = sizing.sharded()[-1]
    if sizing.optimizer == "adamw" and sizing.lora.whole.values:
        changes["--optimizer adamw8bit"] = replace(sizing, optimizer="adamw8bit")
    if sizing.lora.whole.is_model:
        lora = lora_shapes(sizing.meta_model, resolve_targets(sizing.meta_model, "all-linear"), _USUAL_RANK, 1)
        changes["--method lora"] = replace(sizing, lora=lora)
    elif sizing.storage.quantize in ("none", "int8"):
        changes["--quantize nf4"] = replace(sizing, storage=replace(sizing.storage, quantize="nf4"))
    if sizing.rank is not None and sizing.rank > _USUAL_RANK:
        lora = lora_shapes(sizing.meta_model, list(sizing.lora.modules), _USUAL_RANK, 1, sizing.lora.is_dora)
        changes[f"--rank {_USUAL_RANK}"] = replace(sizing, lora=replace(sizing.lora, modules=lora.modules))
    planners = {flag: changed.planner(network) for flag, changed in changes.items()}
    ways = [flag for flag, changed in planners.items() if changed.plan().fits]
    ways += _shorter_rows(splits, planner)
    yield from ways or (f"{flag} {way}" for flag, changed in planners.items() for way in _shorter_rows(splits, changed))


def _shorter_rows(splits: Splits, planner: Planner) -> list[str]:
    longest = int(planner.longest_row_that_fits() * (1 - _LEEWAY))
    length = longest - longest % (1 << max(longest.bit_length() - 5, 0))
    emptied = int((first_labels_of(splits.training) >= length).sum())
    if length < 16 or emptied == len(splits.training):
        return []
    # A plan without data has made its rows up.
    if not splits.record:
        return [f"--max-length {length}"]
    if splits.goes_on:
        return [f"--max-length {length} (longer texts go on in further rows)"]
    longer = [(rows, np.flatnonzero(lengths_of(rows) > length)) for rows in (splits.training, splits.held_out)]
    cut, total = sum(len(places) for _, places in longer), len(splits.training) + len(splits.held_out)
    named = [rows[int(place)].origin for rows, places in longer for place in places[:_ROWS_NAMED]][:_ROWS_NAMED]
    which = "; ".join(named) + f"; and {cut - len(named):,} more" * (cut > len(named))
    left = f" and leaves {count(emptied, 'row')} without a target" * bool(emptied)
    return [f"--max-length {length} (which cuts {cut:,} of {count(total, 'row')}{left}: {which})"]
