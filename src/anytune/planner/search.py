"""Chooses how many tokens run at once and what is recomputed, to be fastest within the memory that there is."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from anytune.data.batching import Limits, MicroBatch, Packing, StepRows, every_micro_batch
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.nn.recompute import Recompute
from anytune.planner.footprint import Footprint, Load

# The leanest plan that is this near the fastest is taken.
_SLACK = 1.05
# A CPU goes this far if activations then shrink to this share.
_CPU_SLACK, _WORTH_MORE = 1.10, 0.75
_BUDGETS = [size << shift for shift in range(11) for size in (64, 80, 96, 112)]
# A retry must save this much, or it would only fail again.
_RETRY_SHARE = 0.7


@dataclass(frozen=True)
class Demand:
    """What the data asks for."""

    packing: Packing
    longest_row: int
    # The tokens of the largest step that there could be.
    largest_step: int
    # Some steps, to estimate time from.
    samples: Sequence[StepRows]


@dataclass(frozen=True)
class MemoryPlan:
    budget: Limits
    recompute: Recompute
    summary: str
    activation_bytes: int
    peak_bytes: int
    # In the host's memory, for a GPU.
    offloaded_bytes: int
    fits: bool


@dataclass(frozen=True)
class Planner:
    device: Device
    footprint: Footprint
    demand: Demand
    free_memory: FreeMemory
    # The recipe's `recompute`.
    request: str = "auto"
    _sampled: dict[Limits, list[MicroBatch]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def plan(self) -> MemoryPlan:
        """The best plan. If none fits, the smallest."""
        return self._best(self.free_memory.usable_bytes) or self.smallest(self.demand.longest_row)

    def smaller_than(self, failed: MemoryPlan) -> MemoryPlan | None:
        fixed = self.free_memory.taken_bytes + self.footprint.resident.total_bytes
        most = fixed + int(failed.activation_bytes * _RETRY_SHARE)
        if smaller := self._best(most, failed):
            return smaller
        # This is worth a try even if it is predicted to need no less: the step may not have the longest row.
        last = self.smallest(self.demand.longest_row)
        return None if last.summary == failed.summary else last

    def smallest(self, row_length: int) -> MemoryPlan:
        """One row at a time, recomputing all that may be."""
        alone = replace(self, demand=replace(self.demand, longest_row=row_length, samples=()))
        # The host may have no room for offloading.
        plans = [alone.priced(Limits(1), recompute) for recompute in self._levels()[:-3:-1]]
        return min(plans, key=lambda plan: (not plan.fits, plan.peak_bytes))

    def longest_row_that_fits(self) -> int:
        low, high = 0, 1 << 24
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.smallest(middle).fits else (low, middle - 1)
        return low

    @functools.cached_property
    def _pass_cost(self) -> int:
        """Fetching the weights and launching each op, in tokens. Measured in fp32 on a CPU, and else estimated."""
        least, launches = (48 * 4 // self.footprint.size, 6e7) if self.device.is_cpu else (400, 2.5e10)
        values = max(self.footprint.layer_values, 1)
        # The arithmetic that is done in the time that a byte takes from another process.
        gathering = self.footprint.resident.pass_bytes * (50 if self.device.is_cpu else 5000)
        return int(max(least, launches / values, gathering / (4 * values * self.footprint.layers)))

    def _levels(self) -> list[Recompute]:
        """From the fastest to the smallest."""
        footprint, count = self.footprint, self.footprint.layers
        nothing = Recompute(cheap_ops=False)
        if self.request == "none" or not footprint.can_recompute:
            return [nothing]
        if footprint.shape is None:
            return [nothing, replace(nothing, layers=count)][self.request == "all" :]
        # Matmuls are at full speed with this many tokens.
        tile, mlps = 512 if self.device.is_cpu else 4096, count * footprint.fused_mlp
        # On a CPU, keeping the cheap ops wins under 1% of the time for half as much memory again.
        levels = [Recompute()] if self.device.is_cpu else [nothing, Recompute()]
        levels += [Recompute(mlps=number, tile=tile) for number in range(1, mlps + 1)]
        levels += [Recompute(mlps=mlps, tile=tile, layers=number) for number in range(1, count + 1)]
        levels = levels[-1:] if self.request == "all" else levels
        levels.append(replace(levels[-1], tile=tile // 4))
        return levels + [replace(levels[-1], offload=True)] * self.device.has_own_memory

    def _groups(self, budget: Limits) -> list[MicroBatch]:
        """The micro-batches of the sampled steps."""
        if budget not in self._sampled:
            self._sampled[budget] = [x for step in self.demand.samples for x in every_micro_batch(step.groups(budget))]
        return self._sampled[budget]

    def passes(self, budget: Limits) -> float:
        """In a step, on average."""
        return len(self._groups(budget)) / len(self.demand.samples)

    def _budgets(self) -> Iterator[tuple[Limits, float]]:
        """Each that is worth a thought, with its time in tokens."""
        samples = self.demand.samples
        for held in {0, self.demand.packing.holds * max(step.longest_shared for step in samples)}:
            for tokens in _BUDGETS:
                budget = Limits(tokens, held, self._pass_cost)
                groups = self._groups(budget)
                if self.demand.packing.kind == "flat":
                    computed = sum(group.tokens for group in groups)
                else:
                    computed = sum(len(group.rows) * max(group.ends) for group in groups)
                yield budget, computed + len(groups) * self._pass_cost
                if tokens >= self.demand.largest_step or self.demand.packing.kind == "single":
                    break

    def _best(self, most_bytes: int, failed: MemoryPlan | None = None) -> MemoryPlan | None:
        levels, timed = self._levels(), []
        for budget, tokens in self._budgets():
            if failed is not None and budget.tokens > failed.budget.tokens:
                continue
            plans = (self.priced(budget, recompute) for recompute in levels)
            if plan := next((x for x in plans if x.fits and x.peak_bytes <= most_bytes), None):
                timed.append((tokens * self.footprint.slowdown(plan.recompute, self.demand.longest_row), plan))
        if not timed:
            return None
        usual, lean = (_leanest(timed, slack) for slack in (_SLACK, _CPU_SLACK))
        return lean if self.device.is_cpu and lean.activation_bytes <= _WORTH_MORE * usual.activation_bytes else usual

    def _load(self, budget: Limits) -> Load:
        demand = self.demand
        tokens = min(budget.tokens, demand.largest_step) if demand.packing.kind != "single" else 0
        running, live = max(demand.longest_row, tokens), max(demand.longest_row, budget.held + tokens)
        # A micro-batch of one row, or of a prefix alone, gathers nothing.
        sharing = [x for x in self._groups(budget) if any(x.starts[1:]) and not x.continuations and budget.tokens > 1]
        gathered = max((sum(group.ends) for group in sharing), default=0)
        return Load(demand.longest_row, running, live, budget.held, gathered)

    def priced(self, budget: Limits, recompute: Recompute) -> MemoryPlan:
        footprint, load = self.footprint, self._load(budget)
        activations = footprint.activation_bytes(load, recompute)
        training, loading = (
            footprint.resident.total_bytes + max(activations, footprint.resident.gathering_bytes),
            footprint.resident.weight_bytes + footprint.resident.loading_bytes,
        )
        peak, offloaded = (
            self.free_memory.taken_bytes + max(training, loading),
            footprint.offloaded_bytes(load, recompute),
        )
        offloaded += footprint.resident.host_bytes
        fits = peak <= self.free_memory.usable_bytes and offloaded <= self.free_memory.host_bytes
        alone = budget.tokens == 1 or all(len(group.rows) == 1 for group in self._groups(budget))
        size = "a row" if alone else f"{budget.tokens:,} tokens"
        summary = f"{size} at a time, recomputing {recompute.describe(footprint.layers)}"
        return MemoryPlan(budget, recompute, summary, activations, peak, offloaded, fits)


def _leanest(timed: list[tuple[float, MemoryPlan]], slack: float) -> MemoryPlan:
    slowest = slack * min(time for time, _ in timed)
    near = [(plan.activation_bytes, time, plan) for time, plan in timed if time <= slowest]
    return min(near, key=lambda entry: entry[:2])[2]
