"""Runs micro-batches forward through a loss and, with gradients on, backward.

Training and evaluation share this code, and it knows no particular loss.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from anytune.data.batching import Limits, Packing
from anytune.data.collating import CollatedBatch, lay_out
from anytune.data.examples import Example, Unit
from anytune.models.network import Network
from anytune.nn.blocks import PrefixKVCache, with_leaf
from anytune.nn.recompute import Recompute


class LossSums(NamedTuple):
    """What a loss makes of one micro-batch. A step adds these up, and divides once by the total count."""

    # An fp32 scalar.
    loss: Tensor
    # How many terms were summed: tokens or pairs, for instance.
    terms: int
    # A scalar for each of the loss's `metrics`, summed over the same terms.
    metrics: Sequence[Tensor] = ()


class Totals(NamedTuple):
    """The sum of the `LossSums` of several micro-batches."""

    # fp32 [1 + metrics] on the device: the loss, and then each metric.
    sums: Tensor
    terms: int


class Scores(Protocol):
    """What the model makes of some units. The model runs when a loss asks for its output, and only once."""

    @property
    def units(self) -> list[Unit]:
        """Each unit of a step is among the units of exactly one call of its loss."""
        ...

    def logprobs(self) -> list[list[Tensor]]:
        """For each row of each unit, the fp32 log-probabilities of all its labels."""
        ...

    def cross_entropy(self) -> tuple[Tensor, int]:
        """The sum over the labels that are predicted here, and their number."""
        ...


class Loss(Protocol):
    """A function from scores to sums, and what the passes must know about it beforehand."""

    # The names of its metrics. A rank that has no rows needs them, to take part in the sum over ranks.
    metrics: tuple[str, ...]
    # True if `loss` reads `Scores.logprobs`. It then trains without dropout, so that two passes over a row agree.
    reads_logprobs: bool

    def loss(self, scores: Scores) -> LossSums:
        """The sums for some units. They may depend on no data but `scores` and its units."""
        ...


@runtime_checkable
class NeedsShare(Protocol):
    """A loss that has work to do on all of a rank's units before their micro-batches run."""

    def on_share(self, units: Sequence[Unit], limits: Limits) -> Loss:
        """The loss for just these units."""
        ...


class Pass:
    """The `Scores` of one micro-batch, and what distillation reads beside them."""

    def __init__(
        self,
        network: Network,
        batch: CollatedBatch,
        prefix: "Pass | None",
        loss_scale: float,
        recompute: Recompute | None,
    ) -> None:
        self._network, self._batch, self._prefix = network, batch, prefix
        self._loss_scale, self._recompute = loss_scale, recompute
        self._cache: PrefixKVCache = PrefixKVCache(prefix._cache if prefix else None, bool(batch.continuations))
        # What was read for this micro-batch's labels: as computed, and as a leaf for continuations to read.
        self._read: tuple[Tensor, Tensor] | None = None

    @property
    def units(self) -> list[Unit]:
        return self._batch.source.units

    def cross_entropy(self) -> tuple[Tensor, int]:
        """Labels in a cached prefix belong to the prefix's micro-batch."""
        total = self._network.summed_loss(self._batch.tensors, self._loss_scale, self._recompute, self._cache)
        return total if self._batch.label_count else total.detach(), self._batch.label_count

    def logprobs(self) -> list[list[Tensor]]:
        return self._by_row(self._network.logprobs)

    def outputs(self) -> list[list[Tensor]]:
        """For each row of each unit, the network's `outputs_at_labels`."""
        return self._by_row(self._network.outputs_at_labels)

    def divergence(self, teacher: Network, taught: Mapping[int, Tensor]) -> tuple[Tensor, int]:
        """Like `cross_entropy`, with each row's "beta". `taught` has the teacher's `outputs`, by a row's `id`."""
        batch, rows = self._batch, self._batch.source.rows
        betas = sorted({row.extras["beta"] for row in rows})
        counts = {beta: batch.counts_of([row for row in rows if row.extras["beta"] == beta]) for beta in betas}
        total = self._network.summed_divergence(
            batch.tensors, teacher, batch.by_label(taught), counts, self._loss_scale, self._recompute, self._cache
        )
        return total if batch.label_count else total.detach(), batch.label_count

    def _by_row(self, read: Callable[..., Tensor]) -> list[list[Tensor]]:
        """What the network gives for each label. Labels in a cached prefix are among them."""
        rows = [row for unit in self.units for row in unit]
        pieces = [self._batch.by_row(self._run_model(read)[0], rows)]
        prefix = self._prefix
        while prefix is not None:
            pieces.insert(0, prefix._batch.by_row(prefix._run_model(read)[1], rows))
            prefix = prefix._prefix
        by_row = iter(pieces[0]) if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        return [[next(by_row) for _ in unit] for unit in self.units]

    def _run_model(self, read: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        if self._read is None:
            if self._prefix is not None:
                # This fills the prefix's KV cache.
                self._prefix._run_model(read)
            self._read = with_leaf(read(self._batch.tensors, self._recompute, self._cache))
        return self._read

    def release(self) -> list[tuple[Tensor, Tensor]]:
        """Free what was kept for continuations. Returns each tensor that they left a gradient for, and the gradient."""
        pairs = self._cache.release()
        if self._read is not None and (grad := self._read[1].grad) is not None:
            pairs.append((self._read[0], grad))
        self._read = None
        return pairs


def run_passes(
    network: Network,
    loss: Loss,
    batches: Sequence[CollatedBatch],
    loss_scale: float = 1.0,
    recompute: Recompute | None = None,
    before_each: Callable[[], None] = lambda: None,
) -> Totals:
    """The loss's totals over any number of micro-batches. Nothing here waits for the device.

    With gradients on, those of the summed loss times `loss_scale` are added to the parameters' gradients.
    `before_each` is called before each micro-batch, and may raise to give up.
    """
    if not batches:
        return Totals(torch.zeros(1 + len(loss.metrics), dtype=torch.float32, device=network.device), 0)
    passes = _Passes(network, loss, loss_scale, recompute, before_each)
    return Totals(torch.stack(passes.run_all(batches, None)), passes.terms)


def run_idle_pass(network: Network, recompute: Recompute | None = None) -> None:
    """Run the model as one micro-batch would, with a gradient of zero.

    Each pass gathers sharded weights from all ranks, so a rank with fewer micro-batches makes up for them with these.
    """
    (batch,) = lay_out([(Example("", [1, 2], [1, 2]),)], Packing(network.packing), Limits(1), network.device)
    total, _ = Pass(network, batch, None, 1.0, recompute).cross_entropy()
    if total.requires_grad:
        total.backward(torch.zeros_like(total))


@dataclass
class _Passes:
    network: Network
    loss: Loss
    loss_scale: float
    recompute: Recompute | None
    before_each: Callable[[], None]
    # The total count of the micro-batches that have run.
    terms: int = 0

    def run_all(self, batches: Sequence[CollatedBatch], prefix: Pass | None) -> list[Tensor]:
        """The sum of the loss, and then that of each metric."""
        by_batch = [self._run(batch, prefix) for batch in batches]
        return [torch.stack(values).sum() for values in zip(*by_batch, strict=True)]

    def _run(self, batch: CollatedBatch, prefix: Pass | None) -> list[Tensor]:
        """A cached prefix runs forward, then its continuations run forward and backward, and last its own backward."""
        self.before_each()
        scores = Pass(self.network, batch, prefix, self.loss_scale, self.recompute)
        sums: list[Tensor] = []
        roots: list[tuple[Tensor, Tensor]] = []
        try:
            # A loss of log-probabilities has nothing to do in a cached prefix in which no unit ends.
            if scores.units or not self.loss.reads_logprobs:
                total, terms, metrics = self.loss.loss(scores)
                self.terms += terms
                sums = [value.detach().float() for value in (total, *metrics)]
                if total.requires_grad:
                    roots.append((total, torch.full_like(total, self.loss_scale)))
                del total, metrics
            if batch.continuations:
                later = self.run_all(batch.continuations, scores)
                sums = [own + more for own, more in zip(sums, later, strict=True)] if sums else later
        finally:
            # Also after running out of memory, or a recomputed layer and its cached keys would keep each other alive.
            roots += scores.release()
        if roots:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        return sums
