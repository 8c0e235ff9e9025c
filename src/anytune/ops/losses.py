"""Cross-entropy, and a model's head fused with it.

The fused ops never hold more than a chunk of logits. `head_loss` computes each chunk's gradients while its logits
exist, so backward only scales them. `head_logprobs` does the same for a frozen head. A head that trains sums its
gradient over labels whose weights are not known by then, so its logits are computed again in backward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.errors import InputError
from anytune.hardware.arena import empty
from anytune.hardware.device import Device, describe, random_state, replaying_random_state
from anytune.hardware.self_tests import Samples
from anytune.ops.autograd import Function
from anytune.ops.dispatch import with_kernel
from anytune.ops.layout import even_slices
from anytune.ops.projection import Joined

# The head's weight is read twice per chunk; with fewer rows the matmuls wait on memory.
_CPU_CHUNK_ROWS = 384
_GPU_CHUNK_ROWS = 1024
# Lifts small probabilities clear of fp16's underflow.
_FP16_SCALE = 16.0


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


def labelled_positions(labels: Tensor, vocabulary: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The flattened positions that have a label, and those labels. A GPU kernel would not notice one out of range."""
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
    """The summed cross-entropy of logits that the caller has made."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.cap = cap
        return cross_entropy_(logits, targets, 1.0, cap, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        # The caller's factor is applied before rounding, so that a loss scale can save small values.
        cross_entropy_(upcast := logits.to(torch.float32, copy=True), targets, 1.0, ctx.cap, 1.0)
        return upcast.mul_(grad).to(logits.dtype), None, None


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(logits * scale / cap)`. A cap of 0 means none."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits * self.scale / self.cap) * self.cap if self.cap else logits * self.scale

    def at(self, temperature: float) -> "LogitTransform":
        """This transform, and then a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap / temperature)


def chunk_rows(device: Device) -> int:
    """The most positions whose logits exist at once."""
    return _CPU_CHUNK_ROWS if device.is_cpu else _GPU_CHUNK_ROWS


def fp16_head_scale(head: Joined) -> float:
    """A factor for the logits' gradient where no loss scale is known. A head that trains sums over rows, so gets 1."""
    return _FP16_SCALE if head.dtype == torch.float16 and not head.parameters else 1.0


def head_loss(
    hidden: Tensor,
    head: Joined,
    labels: Tensor,
    transform: LogitTransform,
    loss_scale: float = 1.0,
    counts: Tensor | None = None,
) -> Tensor:
    """The fp32 sum of the losses of `hidden` [positions, width], each of which has a label.

    With `counts`, each loss is counted that many times.

    The gradients made in advance are those of the sum times `loss_scale`, which can keep small probabilities from
    underflowing in fp16. Backward replaces that factor with the caller's, in fp32.
    """

    def of_chunk(logits: Tensor, rows: slice, grad_scale: float) -> Tensor:
        return cross_entropy_(logits, labels[rows], transform.scale, transform.cap, grad_scale)

    return head_sum(hidden, head, of_chunk, loss_scale, counts)


# From the logits of some rows, each row's fp32 loss. Like `cross_entropy_`, it leaves the gradient in their place.
ChunkLoss = Callable[[Tensor, slice, float], Tensor]


def head_sum(hidden: Tensor, head: Joined, of_chunk: ChunkLoss, loss_scale: float, counts: Tensor | None) -> Tensor:
    """`head_loss` for any loss of a position's logits."""
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (hidden, *head.parameters))
    return _HeadLoss.apply(hidden, counts, head, of_chunk, loss_scale if trains else 0.0, *head.parameters)


class _HeadLoss(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        counts: Tensor | None,
        head: Joined,
        of_chunk: ChunkLoss,
        grad_scale: float,
        *parameters: Tensor,
    ) -> Tensor:
        matrices = head.matrices()
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = empty(hidden, hidden.shape) if grad_scale and ctx.needs_input_grad[0] else None
        sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters] if grad_scale else []
        for rows in even_slices(len(hidden), chunk_rows(describe(hidden.device))):
            logits, saved = head.forward(hidden[rows], matrices)
            losses = of_chunk(logits, rows, grad_scale)
            total += (losses if counts is None else losses * counts[rows]).sum()
            if grad_scale:
                if counts is not None and parameters:
                    logits.mul_(counts[rows, None])
                x_grad, _ = head.backward(logits, hidden[rows], saved, hidden_grad is not None, matrices, sums)
                if hidden_grad is not None and x_grad is not None:
                    # With a frozen head, counts can wait for this much narrower gradient.
                    hidden_grad[rows] = x_grad if counts is None or parameters else x_grad.mul_(counts[rows, None])
                del x_grad
            # Whatever stays of this chunk could keep the next one's logits from taking its place in the arena.
            del logits, saved
        ctx.save_for_backward(hidden_grad, *sums)
        ctx.grad_scale = grad_scale
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad / ctx.grad_scale
        # Autograd rounds each to its input's dtype.
        hidden_grad, *sums = ctx.saved_tensors
        if hidden_grad is not None:
            hidden_grad = empty(hidden_grad, hidden_grad.shape, torch.float32).copy_(hidden_grad).mul_(factor)
        return hidden_grad, None, None, None, None, *(total * factor for total in sums)


def head_logprobs(hidden: Tensor, head: Joined, labels: Tensor, transform: LogitTransform) -> Tensor:
    """The fp32 log-probability of each label, [positions], from `hidden` [positions, width]."""
    if head.parameters:
        return _TrainedHeadLogprobs.apply(hidden, labels, head, transform, *head.parameters)
    trains = torch.is_grad_enabled() and hidden.requires_grad
    return _FrozenHeadLogprobs.apply(hidden, labels, head, transform, fp16_head_scale(head) if trains else 0.0)


def _label_logprobs(
    hidden: Tensor, labels: Tensor, head: Joined, transform: LogitTransform, grad_scale: float
) -> tuple[Tensor, Tensor | None]:
    """With a `grad_scale`, also the gradient of each position's cross-entropy times that, for a frozen head."""
    matrices, losses = head.matrices(), hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_grad = empty(hidden, hidden.shape) if grad_scale else None
    for rows in even_slices(len(hidden), chunk_rows(describe(hidden.device))):
        logits, saved = head.forward(hidden[rows], matrices)
        losses[rows] = cross_entropy_(logits, labels[rows], transform.scale, transform.cap, grad_scale)
        if hidden_grad is not None:
            hidden_grad[rows] = cast(Tensor, head.backward(logits, hidden[rows], saved, True, matrices, [])[0])
        del logits, saved
    return losses.neg_(), hidden_grad


class _FrozenHeadLogprobs(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, head: Joined, transform: LogitTransform, grad_scale: float
    ) -> Tensor:
        logprobs, hidden_grad = _label_logprobs(hidden, labels, head, transform, grad_scale)
        ctx.save_for_backward(hidden_grad)
        ctx.grad_scale = grad_scale
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad,) = ctx.saved_tensors
        # Each position's weight is applied in fp32, since it may be far outside fp16's range.
        weighted = empty(hidden_grad, hidden_grad.shape, torch.float32).copy_(hidden_grad)
        return weighted.mul_(grad[:, None] / -ctx.grad_scale), None, None, None, None


class _TrainedHeadLogprobs(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, head: Joined, transform: LogitTransform, *parameters: Tensor
    ) -> Tensor:
        # Saving the parameters makes autograd notice if they change before backward computes the logits again.
        ctx.save_for_backward(hidden, labels, *parameters)
        ctx.head, ctx.transform = head, transform
        ctx.random = random_state(hidden.device) if head.has_dropout else None
        return _label_logprobs(hidden, labels, head, transform, 0.0)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, labels, *parameters), head, transform = ctx.saved_tensors, ctx.head, ctx.transform
        # The logits' gradient carries the positions' relative weights. The largest may be far outside fp16's range.
        largest = F.pad(grad.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).amax()
        matrices, relative = head.matrices(), grad[:, None] / -largest
        hidden_grad = empty(hidden, hidden.shape, torch.float32) if ctx.needs_input_grad[0] else None
        sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        with replaying_random_state(hidden.device, ctx.random):
            for rows in even_slices(len(hidden), chunk_rows(describe(hidden.device))):
                logits, saved = head.forward(hidden[rows], matrices)
                cross_entropy_(logits, labels[rows], transform.scale, transform.cap, 1.0)
                logits.mul_(relative[rows])
                x_grad, _ = head.backward(logits, hidden[rows], saved, hidden_grad is not None, matrices, sums)
                if hidden_grad is not None and x_grad is not None:
                    torch.mul(x_grad, largest[None], out=hidden_grad[rows])
                del logits, saved, x_grad
        return hidden_grad, None, None, None, *(total.mul_(largest) for total in sums)
