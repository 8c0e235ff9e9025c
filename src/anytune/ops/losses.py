"""Cross-entropy that overwrites the logits with their gradient."""

from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.function import Function


def _examples(make: Samples, width: int) -> list[tuple[Any, ...]]:
    forms = [(1.0, cap, grad_scale) for cap in (0.0, 30.0) for grad_scale in (0.0, 2.0)]
    return [(make.normal(5, width) * 4, make.integers(width, 5), *form) for form in forms]


@with_kernel(_examples)
def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    """The fp32 loss of each row of `cap * tanh(logits * scale / cap)`; a cap of 0 means none.

    Unless `grad_scale` is 0, `logits` becomes the gradient of the losses' sum, times `grad_scale`.
    """
    scores = logits.float() if scale == 1 else logits.float() * scale
    if cap:
        scores = torch.tanh(scores / cap).mul_(cap)
    log_probabilities = torch.log_softmax(scores, dim=-1)
    losses = -log_probabilities.gather(1, targets[:, None])
    if grad_scale:
        grad = log_probabilities.exp_().scatter_(1, targets[:, None], torch.expm1(-losses))
        if cap:
            grad *= 1 - (scores / cap).square()
        logits.copy_(grad.mul_(scale * grad_scale))
    return losses[:, 0]


def rows_with_targets(labels: Tensor, vocabulary: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The flattened positions that have a target, and those targets. A GPU kernel would not notice a bad one."""
    if labels.is_floating_point():
        raise InputError(f"Labels are {labels.dtype}, but should be token ids.")
    labels = labels.flatten()
    rows = (labels != ignore_index).nonzero()[:, 0]
    targets = labels[rows].long()
    if (outside := (targets < 0) | (targets >= vocabulary)).any():
        raise InputError(
            f"Label {targets[outside][0].item()} is neither {ignore_index} nor one of the {vocabulary:,} token ids."
        )
    return rows, targets


class CrossEntropy(Function):
    """The sum of the losses."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.cap = cap
        return cross_entropy_(logits, targets, 1.0, cap, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        # The caller's factor is applied before rounding, so that a loss scale can save small values.
        cross_entropy_(wide := logits.to(torch.float32, copy=True), targets, 1.0, ctx.cap, 1.0)
        return wide.mul_(grad).to(logits.dtype), None, None
