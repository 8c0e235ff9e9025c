"""Chooses the size of a micro-batch and what backward recomputes, to be fastest within the free memory.

The `Planner` of a `Sizing` predicts the memory and time of each candidate, and returns the best as a `MemoryPlan`.
This module needs only torch and transformers, and no recipe.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anytune.data.batching import (
    Limits,
    MicroBatch,
    Packing,
    StepUnits,
    every_micro_batch,
    rows_apart,
)
from anytune.data.examples import labels_in
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.models.network import Network
from anytune.nn.recompute import Recompute
from anytune.ops.layout import rounded_size
from anytune.planner.footprint import Footprint
from anytune.planner.generation import GenerationSizes
from anytune.planner.layer_memory import TokenCounts
from anytune.planner.rollouts import matmul_values
from anytune.planner.sizing import SAMPLE_ROWS, Sizing, Workload
from anytune.planner.tower import TowerSize

_MAX_TOKENS_TRIED = [size << shift for shift in range(11) for size in (64, 80, 96, 112)]
# Among the plans within 5% of the fastest, the one with the least activation memory is taken.
_SLACK = 1.05
# A CPU accepts 10%, if that shrinks the activations by a further quarter.
_CPU_SLACK, _CPU_ACTIVATION_SHARE = 1.10, 0.75
# A CPU's memory is shared with other programs. Without a memory_limit it accepts 13% more arithmetic, if each
# percent saves two of the process's memory.
_CPU_EXTRA, _CPU_RETURN = 0.13, 2
# Python and torch count with their usual size, since a measured one would let the plan differ between starts.
_PROCESS_BYTES = 512 << 20
# The time of a pass without gradients, as a share of one with them.
_FORWARD_SHARE = 0.45
# After running out of memory, activations must shrink to this share, or the retry would only fail again.
_RETRY_SHARE = 0.7


@dataclass(frozen=True)
class MemoryPlan:
    """How a step is cut into micro-batches and what it recomputes, with the memory that this is predicted to take."""

    limits: Limits
    recompute: Recompute
    summary: str
    activation_bytes: int
    peak_bytes: int
    # What a GPU's run keeps in host memory.
    offloaded_bytes: int
    fits: bool
    # What is left for sampling while no step runs, and what the rollouts are predicted to take of it.
    spare_bytes: int = 0
    sampling_bytes: int = 0


class _Sampled(NamedTuple):
    """The micro-batches of the sampled steps."""

    trained: list[MicroBatch]
    # Those among them that hold the rows of long units, and so first run without gradients.
    run_twice: list[MicroBatch]


@dataclass(frozen=True)
class Planner:
    """Searches the plans for one `Sizing`. No plan changes what is learned, beyond rounding and dropout masks."""

    sizing: Sizing
    footprint: Footprint
    workload: Workload
    _sampled: dict[Limits, _Sampled] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, sizing: Sizing, network: Network | None = None, measures: bool = True) -> "Planner":
        return cls(sizing, *sizing.needs(network, measures))

    @property
    def device(self) -> Device:
        return self.sizing.device

    @property
    def free_memory(self) -> FreeMemory:
        return self.sizing.free_memory

    @functools.cached_property
    def tower(self) -> TowerSize | None:
        if (images := self.sizing.images) is None:
            return None
        return TowerSize.of(self.sizing.meta_model, self.sizing.lora, images, self.footprint.size)

    def plan(self) -> MemoryPlan:
        """The best plan, or the smallest if none fits. The search runs once."""
        return self._chosen

    def plan_with(self, limits: Limits, recompute: Recompute, spare_bytes: int | None = None) -> MemoryPlan:
        """The predicted memory for these choices. Sampling gets all that is left, unless `spare_bytes` says."""
        footprint, resident, counts = self.footprint, self.footprint.resident, self._token_counts(limits)
        activations = footprint.activation_bytes(counts, recompute)
        processes, sampling = self.sizing.parallelism.processes, 0
        tower_bytes = self.tower.pass_bytes if self.tower else 0
        if teacher := self.sizing.teacher:
            activations = teacher.with_student(activations, counts.live, self.workload.largest_step // processes)
        if self.tower:
            activations = self.tower.with_decoder(activations, counts.live)
        if spare_bytes is None:
            free = self.free_memory
            spare_bytes = free.usable_bytes - free.taken_bytes - resident.total_bytes - tower_bytes
        if rollouts := self.sizing.rollouts:
            engine = rollouts.engine_bytes(self._generation, spare_bytes, self.workload.longest_row, processes)
            sampling = tower_bytes + engine
        in_training = resident.total_bytes + max(activations, resident.gathering_bytes, sampling)
        peak = self.free_memory.taken_bytes + max(in_training, resident.weight_bytes + resident.loading_bytes)
        offloaded = footprint.offloaded_bytes(counts, recompute) + resident.host_bytes
        fits = peak <= self.free_memory.usable_bytes and offloaded <= self.free_memory.host_bytes
        one_row_each = limits.max_tokens == 1 or all(len(batch.rows) == 1 for batch in self.micro_batches(limits))
        size = "a row" if one_row_each else f"{limits.max_tokens:,} tokens"
        summary = f"{size} at a time, recomputing {recompute.describe(footprint.layers)}"
        return MemoryPlan(limits, recompute, summary, activations, peak, offloaded, fits, spare_bytes, sampling)

    def smaller_than(self, failed: MemoryPlan) -> MemoryPlan | None:
        """The plan to retry with after `failed` ran out of memory; None if it was the smallest."""
        if smaller := self._best_within(failed.activation_bytes * _RETRY_SHARE, failed):
            return smaller
        # The smallest is worth a try even if it is predicted to need no less: the step may not have the longest row.
        last = self.smallest(self.workload.longest_row)
        return None if last.summary == failed.summary else last

    def smallest(self, row_length: int) -> MemoryPlan:
        """The plan that runs one row at a time and recomputes all that it may."""
        one_row = replace(self, workload=replace(self.workload, longest_row=row_length, samples=()))
        # The last two levels, since the host may have no memory to offload to.
        plans = [one_row.plan_with(Limits(1), recompute) for recompute in reversed(self._levels()[-2:])]
        return min(plans, key=lambda plan: (not plan.fits, plan.peak_bytes))

    def longest_row_that_fits(self) -> int:
        low, high = 0, 1 << 24
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.smallest(middle).fits else (low, middle - 1)
        return low

    def largest_unit(self, limits: Limits) -> int:
        """The most tokens that the plan has memory for in one micro-batch. The rows of a larger unit run apart."""
        # A sharded model's ranks count on one forward pass in each micro-batch.
        return 0 if self.workload.packing.kind == "single" else max(self.workload.longest_row, limits.max_tokens)

    def packing_for(self, longest_row: int) -> Packing:
        """An objective may score rows that are longer than any of the data's."""
        if longest_row > self.workload.longest_row and self.sizing.depends_on_length(longest_row):
            return replace(self.workload.packing, shares=False, whole_rows=True)
        return self.workload.packing

    def micro_batches(self, limits: Limits) -> list[MicroBatch]:
        """The micro-batches of all the sampled steps."""
        return self._sample(limits).trained

    def _sample(self, limits: Limits) -> _Sampled:
        if limits not in self._sampled:
            self._sampled[limits] = sampled = _Sampled([], [])
            for step in self.workload.samples:
                rest, long_units = step.without_long_units(self.largest_unit(limits))
                apart = list(every_micro_batch(StepUnits(rows_apart(long_units), step.packing).micro_batches(limits)))
                sampled.trained.extend([*every_micro_batch(rest.micro_batches(limits)), *apart])
                sampled.run_twice.extend(apart)
        return self._sampled[limits]

    def passes_per_step(self, limits: Limits) -> float:
        return len(self.micro_batches(limits)) / len(self.workload.samples)

    def flops_per_step(self, plan: MemoryPlan) -> float:
        """The busiest rank's arithmetic in an average step. Each pass's overhead counts as the tokens that it costs."""
        footprint, sizing = self.footprint, self.sizing
        sampled = self._time_in_tokens(plan.limits) + footprint.costs.pair * self._pairs(plan.limits)
        rows_per_rank = min(sizing.batch_size, len(sizing.units)) / sizing.parallelism.processes
        # A sample holds only the first rows of a very large step.
        tokens = sampled / len(self.workload.samples) * max(rows_per_rank / SAMPLE_ROWS, 1)
        tokens += footprint.costs.label * max(rows_per_rank, 1) * labels_in(sizing.rows) / len(sizing.units)
        # A weight that trains takes a third matmul, for its own gradient.
        per_token = footprint.flops_per_token * (1.5 if sizing.lora.full.is_model else 1)
        slowdown = footprint.slowdown(plan.recompute, self.workload.longest_row)
        return tokens * (per_token * slowdown + footprint.flops_per_token * _FORWARD_SHARE * sizing.scoring_passes)

    def flops(self, plan: MemoryPlan, steps: int) -> float:
        """The busiest rank's arithmetic in so many steps, a vision tower's included."""
        sizing = self.sizing
        generations = sizing.rollouts.generations if sizing.rollouts else 1
        rows = steps * min(sizing.batch_size, len(sizing.units)) / generations
        tower = self.tower.flops(rows, sizing.caches_features) / sizing.parallelism.processes if self.tower else 0
        return steps * self.flops_per_step(plan) + tower

    @functools.cached_property
    def _chosen(self) -> MemoryPlan:
        best = self._best_within(math.inf)
        if best is None:
            return self.smallest(self.workload.longest_row)
        return self._leaner(best) if self.device.is_cpu and not self.free_memory.is_requested else best

    def _leaner(self, plan: MemoryPlan) -> MemoryPlan:
        """The plan with a little more recomputation, if that saves enough of the process's memory; else `plan`."""
        # Every row pays, so the cost is that of the sampled rows and not of the longest.
        tokens = sum(sum(x.ends) - sum(x.starts) for x in self.micro_batches(plan.limits))
        slowdown = functools.partial(self.footprint.slowdown, row_length=2 * self._pairs(plan.limits) / tokens)
        extras = {x: slowdown(x) / slowdown(plan.recompute) - 1 for x in self._levels()}
        level = max((x for x in extras if extras[x] <= _CPU_EXTRA), key=extras.__getitem__)
        leaner = self.plan_with(plan.limits, level)
        whole = plan.activation_bytes + self.footprint.resident.total_bytes + _PROCESS_BYTES
        saved = plan.activation_bytes - max(leaner.activation_bytes, plan.sampling_bytes)
        return leaner if saved > _CPU_RETURN * extras[level] * whole else plan

    def _best_within(self, most_activations: float, failed: MemoryPlan | None = None) -> MemoryPlan | None:
        """Each micro-batch size takes the first level of recomputation that fits, and then their times compete."""
        levels, timed = self._levels(), []
        for limits in self._candidates():
            if failed is not None and limits.max_tokens > failed.limits.max_tokens:
                continue
            plans = (self.plan_with(limits, recompute) for recompute in levels)
            if plan := next((x for x in plans if x.fits and x.activation_bytes <= most_activations), None):
                slowdown = self.footprint.slowdown(plan.recompute, self.workload.longest_row)
                timed.append((self._time_in_tokens(limits) * slowdown, plan))
        if not timed:
            return None
        usual, lean = (_leanest(timed, slack) for slack in (_SLACK, _CPU_SLACK))
        saves_enough = lean.activation_bytes <= _CPU_ACTIVATION_SHARE * usual.activation_bytes
        return lean if self.device.is_cpu and saves_enough else usual

    def _levels(self) -> list[Recompute]:
        """The levels of activation checkpointing that the recipe allows, from the fastest to the smallest.

        Backward recomputes nothing; then norms and activations, which cost no matmul; then more and more MLPs, which
        cost their gate and up projections; then more and more layers, which cost attention's projections too; then
        attention itself in more and more of them, until each keeps only its input. Last, a GPU offloads those inputs to
        the host. A model's own layers are recomputed all or none.
        """
        footprint, count, request = self.footprint, self.footprint.layers, self.sizing.recompute
        nothing = Recompute(cheap_ops=False)
        if request == "none" or not footprint.can_recompute:
            return [nothing]
        if not footprint.paths.fused_layers:
            everything = replace(nothing, layers=count)
            return [everything] if request == "all" else [nothing, everything]
        # Matmuls reach full speed with this many tokens.
        tile, least = (1024, 128) if self.device.is_cpu else (4096, 1024)
        mlps = count if footprint.fused_mlp else 0
        # On a CPU, keeping the cheap ops wins under 1% of the time for half as much memory again.
        levels = [Recompute()] if self.device.is_cpu else [nothing, Recompute()]
        levels += [Recompute(mlps=number, tile=tile) for number in range(1, mlps + 1)]
        keeps = footprint.can_keep_attention
        levels += [Recompute(mlps=mlps, tile=tile, layers=n, attention=n * keeps) for n in range(1, count + 1)]
        levels = levels[-1:] if request == "all" else levels
        levels += [replace(levels[-1], attention=number) for number in reversed(range(count * keeps))]
        levels.append(replace(levels[-1], tile=least))
        if self.device.has_own_memory:
            levels.append(replace(levels[-1], offload=True))
        return levels

    def _candidates(self) -> Iterator[Limits]:
        """Micro-batch sizes up to that of the largest step, each with and without a prefix KV cache."""
        packing = self.workload.packing
        longest_prefix = max(step.longest_shared for step in self.workload.samples) if packing.caches_prefixes else 0
        for cached in {0, longest_prefix}:
            for tokens in _MAX_TOKENS_TRIED:
                yield Limits(tokens, cached, self._pass_cost)
                if tokens >= self.workload.largest_step or packing.kind == "single":
                    break

    def _pairs(self, limits: Limits) -> float:
        """The pairs of a query and a key that it sees, in the sampled steps."""
        spans = (span for x in self.micro_batches(limits) for span in zip(x.starts, x.ends, strict=True))
        return sum(end * end - start * start for start, end in spans) / 2

    def _time_in_tokens(self, limits: Limits) -> float:
        """The time of the sampled steps: the tokens that they compute, padding included, and each pass's overhead."""

        def time(batch: MicroBatch) -> int:
            is_flat = self.workload.packing.kind == "flat"
            return (batch.tokens if is_flat else len(batch.rows) * max(batch.ends)) + self._pass_cost

        trained, run_twice = self._sample(limits)
        return sum(map(time, trained)) + _FORWARD_SHARE * sum(map(time, run_twice))

    @functools.cached_property
    def _generation(self) -> GenerationSizes:
        model, storage = self.sizing.meta_model, self.sizing.storage
        prepacked = 2 * matmul_values(model) * (storage.int16 and not self.sizing.lora.full.is_model)
        return GenerationSizes.of(model, self.footprint.paths.fused_layers, self.device, storage.compute, prepacked)

    @functools.cached_property
    def _pass_cost(self) -> int:
        """The time, in tokens, to fetch the weights and launch each op. Only fp32's and int16's are measured."""
        size = 2 if self.sizing.storage.int16 else self.footprint.size
        least, launches = (48 * 4 // size, 9e8 / size) if self.device.is_cpu else (400, 2.5e10)
        values = max(self.footprint.layer_values, 1)
        # The factor is the arithmetic that is done in the time that one byte takes from another process.
        gathering = self.footprint.resident.pass_bytes * (50 if self.device.is_cpu else 5000)
        return int(max(least, launches / values, gathering / (4 * values * self.footprint.layers)))

    def _token_counts(self, limits: Limits) -> TokenCounts:
        longest = self.workload.longest_row
        if self.device.compiles_each_shape or (self.device.sdpa_compiles_each_shape and not self.footprint.kinds):
            longest = rounded_size(longest)
        tokens = 0 if self.workload.packing.kind == "single" else min(limits.max_tokens, self.workload.largest_step)
        # A micro-batch of one row, or of a prefix alone, gathers no keys.
        batches = self.micro_batches(limits) if limits.max_tokens > 1 else []
        gathered = max((sum(x.ends) for x in batches if any(x.starts[1:]) and not x.continuations), default=0)
        return TokenCounts(
            longest,
            max(longest, tokens),
            max(longest, limits.max_cached_prefix + tokens),
            limits.max_cached_prefix,
            gathered,
        )


def with_tables_placed(sizing: Sizing) -> Sizing:
    """Leave large frozen embedding tables in host memory if that spares recomputation, which costs more."""
    tables = sizing.table_bytes()
    trains = any(name.startswith(table) for table in tables for name in sizing.lora.trained_tensors())
    if not (tables and sizing.device.has_own_memory) or trains or sizing.parallelism.is_sharded:
        return sizing
    plan = Planner.of(sizing).plan()
    is_short = not plan.fits or (sizing.recompute == "auto" and bool(plan.recompute.mlps or plan.recompute.layers))
    moved = replace(sizing, storage=replace(sizing.storage, tables_in_host=True))
    return moved if is_short and (not plan.fits or Planner.of(moved).plan().fits) else sizing


def _leanest(timed: list[tuple[float, MemoryPlan]], slack: float) -> MemoryPlan:
    """The plan with the least activation memory, among those within a factor `slack` of the fastest."""
    slowest = slack * min(time for time, _ in timed)
    near = [(plan.activation_bytes, time, plan) for time, plan in timed if time <= slowest]
    return min(near, key=lambda entry: entry[:2])[2]
