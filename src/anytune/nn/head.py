"""Has a model's head compute the loss instead of logits, inside its own forward, where its weight is present."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.ops.head_loss import LogitTransform, head_loss
from anytune.ops.losses import rows_with_targets
from anytune.ops.projection import Joined

# Lifts small probabilities clear of fp16's underflow. A head that trains sums over rows, and has no room for it.
_FP16_SCALE = 16.0


@dataclass
class LossRequest:
    head: object
    # The target of each position, so already shifted.
    labels: Tensor
    ignore_index: int
    transform: LogitTransform
    # The head fills these in.
    total: Tensor | None = None
    targets: int = 0

    def serve(self, hidden: Tensor, head: Joined) -> Tensor:
        """Compute the summed loss. The result stands in for the logits of one position."""
        rows, targets = rows_with_targets(self.labels.to(hidden.device), head.widths[0], self.ignore_index)
        scale = _FP16_SCALE if head.dtype == torch.float16 and not head.parameters else 1.0
        self.total = head_loss(hidden.flatten(0, -2).index_select(0, rows), head, targets, self.transform, scale)
        self.targets = len(targets)
        return hidden.new_zeros(*hidden.shape[:-2], 1, head.widths[0]) + _link_to(self.total)

    def total_behind(self, stand_in: Tensor) -> Tensor:
        """The summed loss, whose backward first passes what the head returned. Sharders hook that to gather it."""
        assert self.total is not None
        return self.total + _link_to(stand_in).to(self.total)


def _link_to(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, with a gradient of zero, but after `x` in the graph."""
    return x.flatten()[:0].sum()


open_request: ContextVar[LossRequest | None] = ContextVar("open_request", default=None)


@contextmanager
def requesting(request: LossRequest) -> Iterator[None]:
    token = open_request.set(request)
    try:
        yield
    finally:
        open_request.reset(token)
