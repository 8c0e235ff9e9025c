"""The divergence between a student's and a teacher's whole next-token distributions, from their logits."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from anytune.hardware.device import Device, describe
from anytune.ops.layout import even_slices
from anytune.ops.losses import LogitTransform

# The most fp32 copies of a block of logits that exist at once.
BLOCK_COPIES = 12


def block_rows(device: Device) -> int:
    """The most positions whose distributions exist at once. On a CPU they should stay in its caches."""
    return 4 if device.is_cpu else 128


def _kl(of: Tensor, to: Tensor) -> Tensor:
    return (of.exp() * (of - to)).sum(1)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """From log-probabilities: the forward KL at a beta of 0, the reverse KL at 1, and else the generalised JSD."""
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def divergences(student: Tensor, teacher: Tensor, counts: Mapping[float, Tensor]) -> Tensor:
    """Each position's fp32 loss, from fp32 logits. For each beta, `counts` says how often each position counts.

    Heads may be padded to different widths, and no token lies in the difference.
    """
    width = min(student.shape[1], teacher.shape[1])
    student, teacher = (logits[:, :width].log_softmax(1) for logits in (student, teacher))
    return torch.stack([x * _divergence(student, teacher, beta) for beta, x in counts.items()]).sum(0)


def divergences_(
    student: Tensor,
    teacher: Tensor,
    transforms: tuple[LogitTransform, LogitTransform],
    counts: Mapping[float, Tensor],
    grad_scale: float,
) -> Tensor:
    """`divergences` of two heads' outputs, a block at a time.

    Unless `grad_scale` is 0, `student` becomes the gradient of the losses' sum, times `grad_scale`.
    """
    losses = student.new_empty(len(student), dtype=torch.float32)
    for rows in even_slices(len(student), block_rows(describe(student.device))):
        with torch.set_grad_enabled(bool(grad_scale)):
            own = student[rows].detach().float().requires_grad_(bool(grad_scale))
            pairs = zip(transforms, (own, teacher[rows].float()), strict=True)
            first, second = (x if transform == LogitTransform() else transform(x) for transform, x in pairs)
            found = divergences(first, second, {beta: x[rows] for beta, x in counts.items()})
        losses[rows] = found.detach()
        if grad_scale:
            student[rows] = torch.autograd.grad(found, own, torch.full_like(found, grad_scale))[0]
    return losses
