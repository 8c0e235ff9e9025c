"""The head and the loss in one op, which never holds more than a chunk of logits.

Each chunk's gradients are computed while its logits exist, so backward only scales them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anytune.hardware.device import describe
from anytune.ops.cross_entropy import cross_entropy_
from anytune.ops.lora_linear import Joined, Projection

# The head's weight is read twice per chunk; with fewer rows the matmuls wait on memory.
_CPU_CHUNK_ROWS = 384
_GPU_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(logits * scale / cap)`. A cap of 0 means none."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits * self.scale / self.cap) * self.cap if self.cap else logits * self.scale


def chunk_rows(device: torch.device) -> int:
    return _CPU_CHUNK_ROWS if describe(device).is_cpu else _GPU_CHUNK_ROWS


def linear_cross_entropy(
    hidden: Tensor, head: Projection, targets: Tensor, transform: LogitTransform, loss_scale: float = 1.0
) -> Tensor:
    """The fp32 sum of the losses of `hidden` [positions, width], each of which has a target.

    `loss_scale` changes no result. It is the factor that the caller will put on the loss: the gradients made
    here in advance need it too, or they would underflow in fp16.
    """
    joined = Joined([head], hidden.dtype)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (hidden, *joined.parameters()))
    grad_scale = loss_scale if trains else 0.0
    return _LinearCrossEntropy.apply(hidden, targets, joined, transform, grad_scale, *joined.parameters())


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        targets: Tensor,
        joined: Joined,
        transform: LogitTransform,
        grad_scale: float,
        *parameters: Tensor,
    ) -> Tensor:
        weight = joined.weight()
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads, adapter_grads = [], [torch.zeros_like(parameter) for parameter in parameters]
        chunks = max(-(-len(hidden) // chunk_rows(hidden.device)), 1)
        for x, chunk_targets in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits, saved = joined.forward(x, weight)
            total += cross_entropy_(logits, chunk_targets, transform.scale, transform.cap, grad_scale).sum()
            if grad_scale:
                x_grad, grads = joined.backward(logits, x, saved, ctx.needs_input_grad[0], weight)
                hidden_grads += [] if x_grad is None else [x_grad]
                for grad_sum, grad in zip(adapter_grads, grads, strict=True):
                    grad_sum += grad
            # Otherwise this chunk would still be held while the next is made.
            del logits
        ctx.save_for_backward(torch.cat(hidden_grads) if hidden_grads else None, *adapter_grads)
        ctx.grad_scale = grad_scale
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad / ctx.grad_scale
        hidden_grad, *adapter_grads = (
            None if saved is None else (saved.float() * factor).to(saved.dtype) for saved in ctx.saved_tensors
        )
        return hidden_grad, None, None, None, None, *adapter_grads
