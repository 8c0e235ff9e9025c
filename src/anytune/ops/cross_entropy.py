"""Cross-entropy that overwrites the logits with their gradient."""

import torch
from torch import Tensor

from anytune.ops.dispatch import with_kernel


@with_kernel(lambda make: (make.normal(5, 5000) * 4, make.integers(5000, 5), 1.0, 0.0, 2.0))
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
