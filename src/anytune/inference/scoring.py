"""Runs units through a loss on all ranks, within the memory plan: for a step, an evaluation or log-probabilities."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from anytune.data.batching import Limits, StepUnits, every_micro_batch, rows_apart, share_out
from anytune.data.collating import CollatedBatch, collate, lay_out
from anytune.data.examples import Example, Unit, Units
from anytune.distributed.data_parallel import scatter_units
from anytune.distributed.world import World
from anytune.inference.long_units import Recording, add_long_units
from anytune.inference.passes import Loss, LossSums, NeedsShare, Scores, Totals, run_idle_pass, run_passes
from anytune.models.adapters.switch import WhichAdapter, using_adapter
from anytune.planner.workspace import Workspace

# An evaluation lays out this many units together, so that they can share prefixes.
ROWS_AT_A_TIME = 256


class NextTokenLoss:
    """Cross-entropy, summed over the trained tokens."""

    metrics: tuple[str, ...] = ()
    reads_logprobs = False

    def loss(self, scores: Scores) -> LossSums:
        total, label_count = scores.cross_entropy()
        return LossSums(total, label_count)


class LaidOut(NamedTuple):
    """One rank's units as micro-batches."""

    batches: list[CollatedBatch]
    # The units that no micro-batch can hold, and the micro-batches of their rows.
    long_units: list[Unit]
    their_rows: list[CollatedBatch]


@dataclass(frozen=True)
class Scorer:
    """Lays units out as a training step does. Every rank calls each method, but only rank 0 passes it any units."""

    workspace: Workspace
    world: World
    # This may raise, to give up. `check` calls it, or for an evaluation on several ranks, each round does.
    may_stop: Callable[[], None] = field(default=lambda: None, kw_only=True)

    @property
    def limits(self) -> Limits:
        return self.workspace.memory.limits

    def share(self, units: Sequence[Unit]) -> Sequence[Unit]:
        """This rank's share of rank 0's units."""
        if self.world.size == 1:
            return units
        costs = self.workspace.planner.footprint.costs
        return scatter_units(self.world, share_out(units, self.world.size, self.workspace.packing, costs))

    def lay_out(self, share: Sequence[Unit]) -> LaidOut:
        """The micro-batches of this rank's share. Nothing here waits for the device."""
        planner, limits, device = self.workspace.planner, self.limits, self.workspace.device
        packing = planner.packing_for(max((len(row) for unit in share for row in unit), default=0))
        step, long_units = StepUnits(share, packing).without_long_units(planner.largest_unit(limits))
        batches = [collate(batch, packing, device) for batch in step.micro_batches(limits)]
        return LaidOut(batches, long_units, lay_out(rows_apart(long_units), packing, limits, device))

    def run(self, loss: Loss, share: LaidOut, before_each: Callable[[], None], loss_scale: float = 1.0) -> Totals:
        """The totals of this rank's share. With gradients on, it leaves those of the summed loss times `loss_scale`."""
        network = self.workspace.network
        if isinstance(loss, NeedsShare):
            units = [unit for batch in every_micro_batch([x.source for x in share.batches]) for unit in batch.units]
            loss = loss.on_share(units, self.limits)

        def run(batches: Sequence[CollatedBatch], loss: Loss) -> Totals:
            recompute = self.workspace.memory.recompute if torch.is_grad_enabled() else None
            # Each pass gathers sharded weights from all ranks, so all must run equally many.
            passes = max(self.world.all_gather(len(batches))) if network.is_sharded else len(batches)
            totals = run_passes(network, loss, batches, loss_scale, recompute, before_each)
            for _ in range(passes - len(batches)):
                run_idle_pass(network, recompute)
            return totals

        totals = run(share.batches, loss)
        if share.long_units or (network.is_sharded and loss.reads_logprobs):
            return add_long_units(totals, loss, share.long_units, functools.partial(run, share.their_rows))
        return totals

    def logprobs(self, units: Sequence[Unit], adapter: WhichAdapter) -> dict[int, float]:
        """The log-probability of all of each row's labels, by the row's `digest`."""
        return {key: total for key, (total,) in self.token_logprobs(units, adapter, summed=True).items()}

    def token_logprobs(
        self, units: Sequence[Unit], adapter: WhichAdapter, summed: bool = False
    ) -> dict[int, list[float]]:
        """The log-probability of each of a row's labels, by the row's `digest`."""

        def of_share(share: Sequence[Unit]) -> list[tuple[int, list[float]]]:
            with using_adapter(self.workspace.network.model, adapter):
                self.run(recording := Recording(), self.lay_out(share), self.check)
            rows = [row for unit in share for row in unit]
            parts = [x.sum()[None] if summed else x for x in (recording.by_row[id(row)] for row in rows)]
            values = iter(torch.cat(parts).tolist() if rows else [])
            return [(row.digest, list(itertools.islice(values, len(x)))) for row, x in zip(rows, parts, strict=True)]

        found = dict(pair for pairs in self._from_all_ranks(units, of_share) for pair in pairs)
        if not math.isfinite(sum(map(sum, found.values()))) and self.workspace.upcast():
            return self.token_logprobs(units, adapter, summed)
        return found

    def rounds(self, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
        """The units, in the parts that the ranks share out at once."""
        if self.world.broadcast(len(units)):
            yield units

    def check(self) -> None:
        """Raise if the work should be given up. It is called before each pass."""
        self.world.check()
        self.may_stop()

    @torch.no_grad()
    def _from_all_ranks(self, units: Sequence[Unit], work: Callable[[Sequence[Unit]], Any]) -> list[Any]:
        """What `work` makes of each rank's share in each round, without gradients or dropout."""
        results = []
        for some in self.rounds(units):
            self.workspace.network.model.eval()
            share = self.share(some)
            with self.world.communicating():
                result = self.workspace.run("an evaluation", functools.partial(work, share))
            results += self.world.all_gather(result)
        return results


@dataclass(frozen=True)
class Evaluator(Scorer):
    """Lays out many units together, for passes without gradients."""

    # Several ranks evaluate in rounds of so many units.
    round_size: int = ROWS_AT_A_TIME

    @property
    def limits(self) -> Limits:
        if self.workspace.memory.recompute.layers:
            return super().limits
        # Any row's keys and values take less memory than a training step then keeps of that row.
        return replace(super().limits, max_cached_prefix=self.workspace.planner.workload.longest_row)

    def chunks(self, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
        """What an evaluation takes for steps, where a loss is defined on a step."""
        return _in_slices(units, self.world.broadcast(len(units)), ROWS_AT_A_TIME)

    def means(
        self,
        loss: Loss,
        units: Sequence[Unit],
        prepare: Callable[[Sequence[Unit], Scorer], Sequence[Unit]] = lambda units, _: units,
    ) -> dict[str, float]:
        """The mean of the loss, as "loss", and of each of its metrics. `prepare` readies each chunk for the loss."""
        terms, sums = self.sums(loss, units, prepare)
        return {name: total / terms for name, total in sums.items()}

    def sums(
        self, loss: Loss, units: Sequence[Unit], prepare: Callable[[Sequence[Unit], Scorer], Sequence[Unit]]
    ) -> tuple[float, dict[str, float]]:
        """The number of the loss's terms, and the sums that `means` divides by it."""

        def of_share(share: Sequence[Unit]) -> list[float]:
            totals = self.run(loss, self.lay_out(share), self.check)
            return [totals.terms, *totals.sums.tolist()]

        by_share = [x for chunk in self.chunks(units) for x in self._from_all_ranks(prepare(chunk, self), of_share)]
        # The host adds them, in double precision.
        terms, *sums = map(sum, zip(*by_share, strict=True))
        if not math.isfinite(sums[0]) and self.workspace.upcast():
            return self.sums(loss, units, prepare)
        return terms, dict(zip(("loss", *loss.metrics), sums, strict=True))

    def rounds(self, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
        size = self.round_size if self.world.size > 1 else ROWS_AT_A_TIME
        for some in _in_slices(units, self.world.broadcast(len(units)), size):
            self.may_stop()
            yield some

    def check(self) -> None:
        (self.may_stop if self.world.size == 1 else self.world.check)()


def _in_slices(units: Sequence[Unit], count: int, size: int) -> Iterator[Sequence[Unit]]:
    """`count` is rank 0's number of units. A worker gets as many slices, all empty."""
    return (units[start : start + size] for start in range(0, count, size))


def mean_loss(workspace: Workspace, examples: Sequence[Example]) -> float:
    """The mean next-token loss over all trained tokens."""
    return Evaluator(workspace, World()).means(NextTokenLoss(), Units(examples))["loss"]
