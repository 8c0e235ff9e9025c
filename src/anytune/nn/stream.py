"""How an attention or MLP block reads the residual stream, and how its result is added to it.

Like `Joined`, each part lists the `parameters` that train, and its backward gives their gradients in that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.ops import deferred
from anytune.ops.autograd import Function
from anytune.ops.deferred import Operand
from anytune.ops.norms import rms_norm_backward, rms_norm_forward, rms_norm_weight_grad
from anytune.ops.projection import Joined


class Norm:
    """An RMSNorm that scales by `weight + offset`."""

    def __init__(self, weight: Tensor, eps: float, offset: float = 0.0) -> None:
        self.weight, self.eps, self.offset = weight, eps, offset
        self.parameters = [weight] if weight.requires_grad else []

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm_forward(x, self.weight, self.eps, self.offset)

    def weight_grads(self, x: Tensor, grad: Tensor) -> list[Tensor]:
        return [rms_norm_weight_grad(x, self.eps, grad) for _ in self.parameters]

    def backward(self, x: Tensor, grad: Tensor, skip: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        grads = self.weight_grads(x, grad)
        return rms_norm_backward(x, self.weight, self.eps, grad, skip, self.offset), grads


class Normed(Function):
    """Gives `norm(x)`, and `x` again: the residual's gradient then joins the norm's inside one kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.norm = norm
        return norm(x), x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skip: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, grads = ctx.norm.backward(ctx.saved_tensors[0], grad, skip)
        return x_grad, None, *grads


@dataclass(frozen=True)
class NormProjection:
    """The start of a block: `joined(norm(x))`."""

    norm: Norm | None
    joined: Joined

    @property
    def parameters(self) -> list[Tensor]:
        return (self.norm.parameters if self.norm else []) + self.joined.parameters

    def _normed(self, x: Tensor) -> Operand:
        norm = self.norm
        return self.joined.operand(deferred.normed(x, norm.weight, norm.eps, norm.offset)) if norm else x

    def forward(self, x: Tensor, keeps_normed: bool) -> tuple[Tensor, list[Tensor | None]]:
        """The output, and the tensors that `backward` needs beside `x`."""
        normed = self.norm(x) if keeps_normed and self.norm else None
        out, saved = self.joined.forward(self._normed(x) if normed is None else normed)
        return out, [normed, *saved]

    def backward(
        self, x: Tensor, saved: Sequence[Any], grad: Operand, skip: Tensor | None, needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of `parameters`. That of `x` includes `skip`, the residual connection's."""
        norm, (normed, *saved) = self.norm, saved
        if normed is None and self.joined.parameters:
            normed = self._normed(x)
        normed_grad, grads = self.joined.backward(grad, normed, saved, needs_input or bool(norm and norm.parameters))
        del normed
        if normed_grad is None:
            return None, grads
        if norm is None:
            return normed_grad if skip is None else normed_grad.add_(skip), grads
        x_grad, of_norm = norm.backward(x, normed_grad, skip)
        return x_grad, of_norm + grads


class ApplyNormProjection(Function):
    """Gives the projection and, like `Normed`, `x` again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm_proj: NormProjection, cheap_ops: bool, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        projected, saved = norm_proj.forward(x, keeps_normed=not cheap_ops)
        ctx.save_for_backward(x, *saved)
        ctx.norm_proj = norm_proj
        return projected, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skip: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        x_grad, grads = ctx.norm_proj.backward(x, saved, grad, skip, ctx.needs_input_grad[0])
        return x_grad, None, None, *grads


@dataclass(frozen=True)
class ResidualAdd:
    """The end of a block: `x + scale * dropout(norm(y))`, in the dtype of the stream `x`."""

    norm: Norm | None = None
    scale: float = 1.0
    # The rate for this call: zero outside training.
    dropout: float = 0.0
    # If False, `x` is left out, and the caller adds the result to the stream.
    adds: bool = True

    @property
    def parameters(self) -> list[Tensor]:
        return self.norm.parameters if self.norm else []

    @property
    def only_adds(self) -> bool:
        return self.adds and self.norm is None and self.scale == 1 and not self.dropout

    @property
    def _factor(self) -> float:
        return self.scale / (1 - self.dropout) if self.dropout < 1 else 0.0

    def kept(self, y: Tensor | None, x: Tensor) -> list[Tensor | None]:
        """What backward needs: `y` if there is a norm, and a new dropout mask."""
        mask = empty(x, x.shape, torch.bool).bernoulli_(1 - self.dropout) if self.dropout else None
        return [y if self.norm else None, mask]

    def forward(self, y: Tensor, x: Tensor, out: Tensor | None = None) -> tuple[Tensor, list[Tensor | None]]:
        _, mask = saved = self.kept(y, x)
        branch = self.norm(y.to(x.dtype)) if self.norm else y
        if mask is not None:
            branch = torch.mul(branch, mask, out=empty(branch, branch.shape))
        if out is None:
            out = branch if branch is not y and branch.dtype == x.dtype else empty(x, x.shape)
        if not self.adds:
            return torch.mul(branch, self._factor, out=out), saved
        return torch.add(x, branch, alpha=self._factor, out=out), saved

    def backward(self, saved: Sequence[Any], grad: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradient of `y`, in the stream's dtype. That of `x`, if it is added, is `grad` itself."""
        y, mask = saved
        if self._factor != 1 or mask is not None:
            grad = torch.mul(grad, self._factor, out=empty(grad, grad.shape))
            grad = grad if mask is None else grad.mul_(mask)
        return self.norm.backward(y.to(grad.dtype), grad) if self.norm else (grad, [])


class ApplyResidualAdd(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, residual: ResidualAdd, *parameters: Tensor) -> Tensor:
        out, saved = residual.forward(y, x)
        ctx.save_for_backward(*saved)
        ctx.residual = residual
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y_grad, grads = ctx.residual.backward(ctx.saved_tensors, grad)
        return y_grad, grad if ctx.residual.adds else None, None, *grads
