"""Runs a step's micro-batches forward and, in training, backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.models.network import Network
from anytune.nn.held_keys import PrefixKVCache
from anytune.nn.recompute import Recompute
from anytune.ops.layout import FlatBatch


@dataclass(frozen=True)
class Passes:
    network: Network
    loss_scale: float = 1.0
    recompute: Recompute | None = None
    before_each: Callable[[], None] = lambda: None

    def summed_loss(self, batches: Sequence[FlatBatch], earlier: PrefixKVCache | None = None) -> Tensor:
        """With gradients on, those of the sum times `loss_scale` are added to the parameters'."""
        return torch.stack([self._run(batch, earlier) for batch in batches]).sum()

    def _run(self, batch: FlatBatch, earlier: PrefixKVCache | None) -> Tensor:
        self.before_each()
        held = PrefixKVCache(earlier, holds=bool(batch.continuations))
        try:
            loss = self.network.summed_loss(batch, self.loss_scale, self.recompute, held)
            total = loss.detach()
            roots = (
                [(loss, torch.full_like(total, self.loss_scale))] if loss.requires_grad and len(batch.targets) else []
            )
            del loss
            if batch.continuations:
                total = total + self.summed_loss(batch.continuations, held)
        finally:
            # Also after a lack of memory, or a recomputed layer and its held keys would keep each other alive.
            from_continuations = held.release()
        if roots := roots + from_continuations:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        return total
