"""Chooses the size of a micro-batch and what backward recomputes, to be fastest within the free memory.

A `Sizing` describes a run by its shapes alone. Its `Planner` predicts the memory and time of each candidate, and
returns the best as a `MemoryPlan`. This module needs only torch and transformers, and no recipe.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from anytune.data.batching import (
    Costs,
    Limits,
    MicroBatch,
    Packing,
    StepUnits,
    every_micro_batch,
    share_out,
    step_rows,
    steps_per_epoch,
)
from anytune.data.examples import Example, OneRowUnits, Unit, labels_in, lengths_of
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.internals import attention_implementation
from anytune.kernels import why_no_kernels
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.families import why_not_fused
from anytune.models.loading.storage import Storage
from anytune.models.network import Network, why_no_sharing
from anytune.models.overflow import has_large_stream
from anytune.models.rotary import depends_on_length
from anytune.models.vocabulary import large_tables
from anytune.nn.recompute import Recompute
from anytune.ops.matmul import STORED_DTYPES, choose_matmul
from anytune.planner.footprint import CodePaths, Footprint, resident_memory
from anytune.planner.layer_memory import TokenCounts
from anytune.planner.parallelism import Parallelism, Shards

# Time is estimated from at most this many steps and rows.
_SAMPLE_STEPS, _SAMPLE_ROWS = 16, 256
_MAX_TOKENS_TRIED = [size << shift for shift in range(11) for size in (64, 80, 96, 112)]
# Among the plans within 5% of the fastest, the one with the least activation memory is taken.
_SLACK = 1.05
# A CPU accepts 10%, if that shrinks the activations by a further quarter.
_CPU_SLACK, _CPU_ACTIVATION_SHARE = 1.10, 0.75
# A CPU's memory is shared with other programs, so without a memory_limit it accepts 20% more arithmetic to halve its
# own. Python and torch count with their usual size, since a measured one would let the plan differ between starts.
_HALVING_SLACK, _PROCESS_BYTES = 1.20, 512 << 20
# After running out of memory, activations must shrink to this share, or the retry would only fail again.
_RETRY_SHARE = 0.7


@dataclass(frozen=True)
class Sizing:
    """Everything that a run's memory depends on, known before any weights load."""

    meta_model: CausalLM
    storage: Storage
    device: Device
    free_memory: FreeMemory
    lora: Lora
    rows: Sequence[Example]
    batch_size: int
    # Tokens in the longest training or evaluation row.
    longest_row: int
    dropout: float = 0.0
    # The seed that shuffles the rows; None if they keep their order.
    seed: int | None = None
    share_prefix: bool = True
    recompute: str = "auto"
    # Whether the recipe's `kernels` is "reference", which turns every fast path off.
    reference: bool = False
    tf32: bool = False
    # The rank of a new adapter; None for a stored adapter or full fine-tuning.
    rank: int | None = None
    optimizer: str = "adamw"
    parallelism: Parallelism = field(default_factory=Parallelism)

    @property
    def is_fused(self) -> bool:
        """Whether the config allows fused layers. A self-test on the loaded model may still turn them off."""
        return not (self.reference or why_not_fused(self.meta_model.get_decoder()))

    def why_nothing_is_shared(self, flat: bool) -> str:
        """Why rows cannot share their prefixes; "" if they can."""
        if not self.share_prefix:
            return "share_prefix is off"
        if not flat:
            return "only the fused layers share prefixes"
        return why_no_sharing(self.meta_model.get_decoder(), self.longest_row)

    def planner(self, network: Network | None = None, measures: bool = True) -> "Planner":
        """The planner for the code that the loaded `network` runs, or without one, that the config suggests.

        With `measures`, a network that runs the model's own layers is run, to see how much they save for backward.
        """
        expected = "flat" if self.is_fused else "single" if self.reference or self._depends_on_length() else "padded"
        kind = expected if network is None else network.packing
        flat = kind == "flat"
        whole_rows = not flat or self._depends_on_length(self.longest_row)
        packing = Packing(kind, not self.why_nothing_is_shared(flat), whole_rows, not self.parallelism.is_sharded)
        paths = self._code_paths(flat, not self.reference if network is None else network.logit_transform is not None)
        if network is not None and measures and not flat and self.lora.trained_tensors():
            paths = replace(paths, measured=_measure_saved_bytes(network, min(self.longest_row // 3, 24)))
        resident = resident_memory(self.meta_model, self.storage, self.device, self.lora, self.optimizer, paths)
        if self.parallelism.processes > 1:
            resident = resident.on_rank_0(self.parallelism, self.shards(flat), self.device)
        if self.storage.tables_in_host:
            moved = sum(self._table_bytes().values())
            resident = replace(
                resident, weight_bytes=resident.weight_bytes - moved, host_bytes=moved * self.parallelism.processes
            )
        footprint = Footprint(self.meta_model, self.storage, self.device, paths, self.lora, self.dropout, resident)
        return Planner(self, footprint, self._workload(packing, footprint.costs))

    def with_tables_placed(self) -> "Sizing":
        """Leave large frozen embedding tables in host memory if that spares recomputation, which costs more."""
        tables = self._table_bytes()
        trains = any(name.startswith(table) for table in tables for name in self.lora.trained_tensors())
        if not (tables and self.device.has_own_memory) or trains or self.parallelism.is_sharded:
            return self
        plan = self.planner().plan()
        is_short = not plan.fits or (self.recompute == "auto" and bool(plan.recompute.mlps or plan.recompute.layers))
        moved = replace(self, storage=replace(self.storage, tables_in_host=True))
        return moved if is_short and (not plan.fits or moved.planner().plan().fits) else self

    def sharded(self) -> list["Sizing"]:
        """The same run with a sharded model, from the fastest way to the smallest."""
        on_devices = replace(self, parallelism=Parallelism(self.parallelism.processes, is_sharded=True))
        # Weights that train stay beside their optimiser.
        if not self.device.has_own_memory or on_devices.shards(self.is_fused).total.trained:
            return [on_devices]
        return [on_devices, replace(self, parallelism=replace(on_devices.parallelism, in_host=True))]

    def shards(self, flat: bool) -> Shards:
        if not self.parallelism.is_sharded:
            return Shards()
        return Shards.of(self.meta_model, self.storage, self.lora, self.optimizer, self.parallelism.processes, flat)

    def _depends_on_length(self, longest_row: int | None = None) -> bool:
        return depends_on_length(self.meta_model.config.get_text_config(decoder=True), longest_row)

    def _table_bytes(self) -> dict[str, int]:
        size = 2 if self.storage.narrow_vocabulary else self.storage.compute.itemsize
        return {name: table.weight.numel() * size for name, table in large_tables(self.meta_model).items()}

    def _code_paths(self, flat: bool, fused_head: bool) -> CodePaths:
        config, device, dtype = self.meta_model.get_decoder().config, self.device, self.storage.compute
        is_eager = attention_implementation(config) == "eager" or bool(getattr(config, "attn_logit_softcapping", 0))
        kernels = not (self.reference or why_no_kernels(device, dtype))
        return CodePaths(
            fused_layers=flat,
            fused_head=fused_head,
            quadratic=is_eager or not device.fused_sdpa,
            kernels=kernels,
            reads_stored_weights=kernels and reads_stored_weights(device, self.storage),
            reference=self.reference,
            fp32_stream=dtype == torch.float16 and has_large_stream(self.meta_model) and not self.reference,
        )

    def _workload(self, packing: Packing, costs: Costs) -> "Workload":
        count, size = len(self.rows), min(self.batch_size, len(self.rows))
        per_epoch = steps_per_epoch(count, size, None)
        wanted = min(_SAMPLE_STEPS, max(_SAMPLE_ROWS // size, 1), per_epoch)
        # The samples span an epoch, since a file's order may be anything but random.
        steps = itertools.islice(step_rows(count, size, per_epoch, self.seed), 0, per_epoch, per_epoch // wanted)
        processes = self.parallelism.processes
        samples = []
        for step in steps:
            units: Sequence[Unit] = OneRowUnits([self.rows[index] for index in step[: _SAMPLE_ROWS * processes]])
            if processes > 1:
                # A step takes as long as the rank with the most work.
                units = share_out(units, processes, packing, costs)[-1]
            samples.append(StepUnits(units, packing))
        lengths = np.sort(lengths_of(self.rows))[::-1][:size].tolist()
        largest_step = sum(lengths) if packing.kind == "flat" else size * lengths[0]
        return Workload(packing, self.longest_row, largest_step, samples)


def reads_stored_weights(device: Device, storage: Storage) -> bool:
    """Whether matmuls take the weights as they are stored, with no copy in the compute dtype."""
    return choose_matmul(device, storage.compute).backend == "C" and storage.narrow in (None, *STORED_DTYPES)


def _measure_saved_bytes(network: Network, tokens: int) -> tuple[float, float]:
    """Bytes saved for backward per token and per pair of tokens, fitted to rows of 1, 2 and 3 times `tokens`."""
    if not tokens:
        return 0, 0
    short, middle, long = (network.kept_bytes(tokens * times) for times in (1, 2, 3))
    pair = max(long - 2 * middle + short, 0) / (2 * tokens**2)
    return (long - short) / (2 * tokens) - 4 * pair * tokens, pair


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's rows and steps."""

    packing: Packing
    longest_row: int
    # The tokens of the largest step that there could be.
    largest_step: int
    # Some of the steps, to estimate time from.
    samples: Sequence[StepUnits]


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


@dataclass(frozen=True)
class Planner:
    """Searches the plans for one `Sizing`. No plan changes what is learned, beyond rounding and dropout masks."""

    sizing: Sizing
    footprint: Footprint
    workload: Workload
    _sampled: dict[Limits, list[MicroBatch]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def device(self) -> Device:
        return self.sizing.device

    @property
    def free_memory(self) -> FreeMemory:
        return self.sizing.free_memory

    def plan(self) -> MemoryPlan:
        """The best plan, or the smallest if none fits. The search runs once."""
        return self._chosen

    def plan_with(self, limits: Limits, recompute: Recompute) -> MemoryPlan:
        """The predicted memory for these two choices."""
        footprint, resident, counts = self.footprint, self.footprint.resident, self._token_counts(limits)
        activations = footprint.activation_bytes(counts, recompute)
        in_training = resident.total_bytes + max(activations, resident.gathering_bytes)
        peak = self.free_memory.taken_bytes + max(in_training, resident.weight_bytes + resident.loading_bytes)
        offloaded = footprint.offloaded_bytes(counts, recompute) + resident.host_bytes
        fits = peak <= self.free_memory.usable_bytes and offloaded <= self.free_memory.host_bytes
        one_row_each = limits.max_tokens == 1 or all(len(batch.rows) == 1 for batch in self.micro_batches(limits))
        size = "a row" if one_row_each else f"{limits.max_tokens:,} tokens"
        summary = f"{size} at a time, recomputing {recompute.describe(footprint.layers)}"
        return MemoryPlan(limits, recompute, summary, activations, peak, offloaded, fits)

    def smaller_than(self, failed: MemoryPlan) -> MemoryPlan | None:
        """The plan to retry with after `failed` ran out of memory; None if it was the smallest."""
        fixed = self.free_memory.taken_bytes + self.footprint.resident.total_bytes
        if smaller := self._best_within(fixed + int(failed.activation_bytes * _RETRY_SHARE), failed):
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

    def micro_batches(self, limits: Limits) -> list[MicroBatch]:
        """The micro-batches of all the sampled steps."""
        if limits not in self._sampled:
            self._sampled[limits] = [
                x for step in self.workload.samples for x in every_micro_batch(step.micro_batches(limits))
            ]
        return self._sampled[limits]

    def passes_per_step(self, limits: Limits) -> float:
        return len(self.micro_batches(limits)) / len(self.workload.samples)

    def flops_per_step(self, plan: MemoryPlan) -> float:
        """The busiest rank's arithmetic in an average step. Each pass's overhead counts as the tokens that it costs."""
        footprint, sizing = self.footprint, self.sizing
        spans = [span for x in self.micro_batches(plan.limits) for span in zip(x.starts, x.ends, strict=True)]
        sampled = self._time_in_tokens(plan.limits) + footprint.costs.pair * sum(b * b - a * a for a, b in spans) / 2
        rows_per_rank = min(sizing.batch_size, len(sizing.rows)) / sizing.parallelism.processes
        # A sample holds only the first rows of a very large step.
        tokens = sampled / len(self.workload.samples) * max(rows_per_rank / _SAMPLE_ROWS, 1)
        tokens += footprint.costs.label * max(rows_per_rank, 1) * labels_in(sizing.rows) / len(sizing.rows)
        # A weight that trains takes a third matmul, for its own gradient.
        per_token = footprint.flops_per_token * (1.5 if sizing.lora.full.is_model else 1)
        return tokens * per_token * footprint.slowdown(plan.recompute, self.workload.longest_row)

    @functools.cached_property
    def _chosen(self) -> MemoryPlan:
        best = self._best_within(self.free_memory.usable_bytes)
        if best is None:
            return self.smallest(self.workload.longest_row)
        return self._halved(best) if self.device.is_cpu and not self.free_memory.is_requested else best

    def _halved(self, plan: MemoryPlan) -> MemoryPlan:
        """The plan with just enough recomputation to halve the process's memory, if that is cheap; else `plan`."""
        # Every row pays, so the cost is that of the sampled rows and not of the longest.
        spans = [span for x in self.micro_batches(plan.limits) for span in zip(x.starts, x.ends, strict=True)]
        row_length = sum(b * b - a * a for a, b in spans) / sum(b - a for a, b in spans)
        slowest = _HALVING_SLACK * self.footprint.slowdown(plan.recompute, row_length)
        most = (plan.activation_bytes - self.footprint.resident.total_bytes - _PROCESS_BYTES) / 2
        cheap = (x for x in self._levels() if self.footprint.slowdown(x, row_length) <= slowest)
        plans = (self.plan_with(plan.limits, recompute) for recompute in cheap if most > 0)
        return next((x for x in plans if x.activation_bytes <= most), plan)

    def _best_within(self, most_bytes: int, failed: MemoryPlan | None = None) -> MemoryPlan | None:
        """Each micro-batch size takes the first level of recomputation that fits, and then their times compete."""
        levels, timed = self._levels(), []
        for limits in self._candidates():
            if failed is not None and limits.max_tokens > failed.limits.max_tokens:
                continue
            plans = (self.plan_with(limits, recompute) for recompute in levels)
            if plan := next((x for x in plans if x.fits and x.peak_bytes <= most_bytes), None):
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

    def _time_in_tokens(self, limits: Limits) -> int:
        """The time of the sampled steps: the tokens that they compute, padding included, and each pass's overhead."""
        batches = self.micro_batches(limits)
        if self.workload.packing.kind == "flat":
            computed = sum(batch.tokens for batch in batches)
        else:
            computed = sum(len(batch.rows) * max(batch.ends) for batch in batches)
        return computed + len(batches) * self._pass_cost

    @functools.cached_property
    def _pass_cost(self) -> int:
        """The time, in tokens, to fetch the weights and launch each op. Only fp32's and int16's are measured."""
        size = 2 if self.sizing.storage.int16 else self.footprint.size
        least, launches = (48 * 4 // size, 6e7) if self.device.is_cpu else (400, 2.5e10)
        values = max(self.footprint.layer_values, 1)
        # The factor is the arithmetic that is done in the time that one byte takes from another process.
        gathering = self.footprint.resident.pass_bytes * (50 if self.device.is_cpu else 5000)
        return int(max(least, launches / values, gathering / (4 * values * self.footprint.layers)))

    def _token_counts(self, limits: Limits) -> TokenCounts:
        longest = self.workload.longest_row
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


def _leanest(timed: list[tuple[float, MemoryPlan]], slack: float) -> MemoryPlan:
    """The plan with the least activation memory, among those within a factor `slack` of the fastest."""
    slowest = slack * min(time for time, _ in timed)
    near = [(plan.activation_bytes, time, plan) for time, plan in timed if time <= slowest]
    return min(near, key=lambda entry: entry[:2])[2]
