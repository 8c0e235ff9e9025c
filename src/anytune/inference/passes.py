"""Runs micro-batches forward through a loss and, with gradients on, backward.

Training and evaluation share this code, and it knows no particular loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from anytune.data.batching import Limits, Packing
from anytune.data.collating import CollatedBatch, lay_out
from anytune.data.examples import Unit
from anytune.models.adapters.switch import WhichAdapter, using_adapter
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


class Loss(Protocol):
    """A function from a micro-batch's scores to sums, and what the passes must know about it beforehand."""

    # The names of its metrics. A rank that has no rows needs them, to take part in the sum over ranks.
    metrics: tuple[str, ...]
    # True if `loss` reads `Scores.logprobs`. It then skips a cached prefix in which no unit ends.
    reads_logprobs: bool
    # The smallest unit that `loss` accepts, for passes whose result is thrown away.
    idle_unit: Unit

    def loss(self, scores: "Scores") -> LossSums:
        """The sums for one micro-batch. They may depend on no data but `scores` and its units."""
        ...


class Scores:
    """What the model makes of one micro-batch. The model runs when a loss asks for its output."""

    def __init__(
        self,
        network: Network,
        batch: CollatedBatch,
        prefix: "Scores | None",
        loss_scale: float,
        recompute: Recompute | None,
    ) -> None:
        self._network, self._batch, self._prefix = network, batch, prefix
        self._loss_scale, self._recompute = loss_scale, recompute
        self._has_gradients = torch.is_grad_enabled()
        self._kv_caches: dict[WhichAdapter, PrefixKVCache] = {}
        # The log-probabilities of this micro-batch's labels: as computed, and as a leaf for continuations to read.
        self._logprobs: dict[WhichAdapter, tuple[Tensor, Tensor]] = {}

    @property
    def units(self) -> list[Unit]:
        """The units that end in this micro-batch. Each unit of a step ends in exactly one."""
        return self._batch.source.units

    def cross_entropy(self) -> tuple[Tensor, int]:
        """The sum over the labels that this micro-batch predicts, and their number.

        Labels in a cached prefix belong to the prefix's micro-batch. The head makes its gradient during this call,
        which saves the matmul that `logprobs` repeats in backward.
        """
        cache = self._kv_cache("current")
        total = self._network.summed_loss(self._batch.tensors, self._loss_scale, self._recompute, cache)
        return total if self._batch.label_count else total.detach(), self._batch.label_count

    def logprobs(self, adapter: WhichAdapter = "current") -> list[list[Tensor]]:
        """For each row of each of `units`, the fp32 log-probabilities of all its labels, those in a cached prefix too.

        With the "start" adapter or "none", they are the reference policy's, and have no gradient.
        """
        rows = [row for unit in self.units for row in unit]
        pieces = [self._batch.by_row(self._run_model(adapter)[0], rows)]
        prefix = self._prefix
        while prefix is not None:
            pieces.insert(0, prefix._batch.by_row(prefix._run_model(adapter)[1], rows))
            prefix = prefix._prefix
        by_row = iter(pieces[0]) if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True))
        return [[next(by_row) for _ in unit] for unit in self.units]

    def _run_model(self, adapter: WhichAdapter) -> tuple[Tensor, Tensor]:
        if adapter not in self._logprobs:
            if self._prefix is not None:
                # This fills the prefix's KV cache.
                self._prefix._run_model(adapter)
            with torch.set_grad_enabled(self._has_gradients), using_adapter(self._network.model, adapter):
                computed = self._network.logprobs(self._batch.tensors, self._recompute, self._kv_cache(adapter))
            self._logprobs[adapter] = with_leaf(computed)
        return self._logprobs[adapter]

    def _kv_cache(self, adapter: WhichAdapter) -> PrefixKVCache:
        if adapter not in self._kv_caches:
            earlier = None if self._prefix is None else self._prefix._kv_cache(adapter)
            self._kv_caches[adapter] = PrefixKVCache(earlier, bool(self._batch.continuations))
        return self._kv_caches[adapter]

    def release(self) -> list[tuple[Tensor, Tensor]]:
        """Free what was kept for continuations. Returns each tensor that they left a gradient for, and the gradient."""
        pairs = [pair for cache in self._kv_caches.values() for pair in cache.release()]
        pairs += [(computed, leaf.grad) for computed, leaf in self._logprobs.values() if leaf.grad is not None]
        self._logprobs.clear()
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


def run_idle_pass(network: Network, loss: Loss, recompute: Recompute | None = None) -> None:
    """Run the model as one micro-batch of this loss would, with a gradient of zero.

    Each pass gathers sharded weights from all ranks, so a rank with fewer micro-batches makes up for them with these.
    """
    (batch,) = lay_out([loss.idle_unit], Packing(network.packing), Limits(1), network.device)
    total = loss.loss(Scores(network, batch, None, 1.0, recompute)).loss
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

    def run_all(self, batches: Sequence[CollatedBatch], prefix: Scores | None) -> list[Tensor]:
        """The sum of the loss, and then that of each metric."""
        by_batch = [self._run(batch, prefix) for batch in batches]
        return [torch.stack(values).sum() for values in zip(*by_batch, strict=True)]

    def _run(self, batch: CollatedBatch, prefix: Scores | None) -> list[Tensor]:
        """A cached prefix runs forward, then its continuations run forward and backward, and last its own backward."""
        self.before_each()
        scores = Scores(self.network, batch, prefix, self.loss_scale, self.recompute)
        sums: list[Tensor] = []
        roots: list[tuple[Tensor, Tensor]] = []
        try:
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
