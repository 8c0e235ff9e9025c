"""The two halves of a decoder layer, fused. Each takes and returns the residual stream, [tokens, width].

Matmuls run in the compute dtype, and the stream may be wider. Norms and the gated activation are recomputed in
backward, which is cheaper than keeping their outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.ops.attend.choice import attend
from anytune.ops.attend.plain import Scoring
from anytune.ops.function import Function
from anytune.ops.gated import gated_backward, gated_forward
from anytune.ops.layout import Layout
from anytune.ops.norms import rms_norm_backward, rms_norm_forward, rms_norm_weight_grad
from anytune.ops.projection import Joined, Projection, project
from anytune.ops.rotation import rope_rotate


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class FlatContext:
    """What every layer needs to know about a flat batch."""

    layout: Layout
    cos: Tensor  # fp32 [tokens, head_dim / 2]
    sin: Tensor
    dtype: torch.dtype

    def on(self, device: torch.device) -> "FlatContext":
        if device == self.cos.device:
            return self
        return FlatContext(self.layout.to(device), self.cos.to(device), self.sin.to(device), self.dtype)


def attention_half(
    x: Tensor, norm: Norm, qkv: Sequence[Projection], out: Projection, scoring: Scoring, flat: FlatContext
) -> Tensor:
    joined = Joined(qkv, flat.dtype)
    q, k, v, skip = _NormProjectRotate.apply(x, norm.weight, norm.eps, joined, flat, *joined.parameters)
    mixed = attend(q, k, v, flat.layout, scoring)
    return skip + project(mixed.flatten(1), Joined([out], flat.dtype, joined.scale), x.dtype)


def mlp_half(x: Tensor, norm: Norm, gate_up: Sequence[Projection], down: Projection, dtype: torch.dtype) -> Tensor:
    first = Joined(gate_up, dtype)
    second = Joined([down], dtype, first.scale)
    return _GatedMlp.apply(x, norm.weight, norm.eps, first, second, *first.parameters, *second.parameters)


def _backward_through_norm(
    ctx: Any, x: Tensor, weight: Tensor, joined: Joined, saved: Sequence[Any], grad: Tensor, skip: Tensor
) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
    """Backward of `joined(norm(x))`: the gradients of `x`, the norm's weight and `joined`'s parameters."""
    needs_input, needs_weight = ctx.needs_input_grad[:2]
    normed = rms_norm_forward(x, weight.to(x.dtype), ctx.eps) if joined.parameters else None
    normed_grad, grads = joined.backward(grad, normed, saved, needs_input or needs_weight)
    if normed_grad is None:
        return None, None, grads
    weight_grad = rms_norm_weight_grad(x, ctx.eps, normed_grad) if needs_weight else None
    return rms_norm_backward(x, weight.to(x.dtype), ctx.eps, normed_grad, skip), weight_grad, grads


class _NormProjectRotate(Function):
    """Gives q, k and v, and `x` again: the residual's gradient then joins the norm's inside one kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, joined: Joined, flat: FlatContext, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        qkv, saved = joined.forward(rms_norm_forward(x, weight.to(x.dtype), eps))
        head_dim = 2 * flat.cos.shape[1]
        heads = qkv.view(len(x), -1, head_dim)
        counts = [width // head_dim for width in joined.widths]
        rotated = heads[:, : counts[0] + counts[1]]
        rope_rotate(rotated, flat.cos, flat.sin, rotated, False)
        ctx.save_for_backward(x, weight, *saved)
        ctx.eps, ctx.joined, ctx.flat = eps, joined, flat
        return *heads.split(counts, dim=1), x

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, skip: Tensor) -> tuple[Any, ...]:
        x, weight, *saved = ctx.saved_tensors
        heads = torch.cat([q_grad, k_grad, v_grad], dim=1)
        rotated = heads[:, : q_grad.shape[1] + k_grad.shape[1]]
        rope_rotate(rotated, ctx.flat.cos, ctx.flat.sin, rotated, True)
        x_grad, weight_grad, grads = _backward_through_norm(ctx, x, weight, ctx.joined, saved, heads.flatten(1), skip)
        return x_grad, weight_grad, None, None, None, *grads


class _GatedMlp(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, first: Joined, second: Joined, *parameters: Tensor
    ) -> Tensor:
        gate_up, first_saved = first.forward(rms_norm_forward(x, weight.to(x.dtype), eps))
        out, second_saved = second.forward(gated_forward(gate_up, False))
        ctx.save_for_backward(x, weight, gate_up, *first_saved, *second_saved)
        ctx.eps, ctx.parts = eps, (first, second, len(first_saved))
        return out.to(x.dtype).add_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, weight, gate_up, *saved = ctx.saved_tensors
        first, second, split = ctx.parts
        activated = gated_forward(gate_up, False) if second.parameters else None
        activated_grad, second_grads = second.backward(grad, activated, saved[split:], True)
        del activated
        gate_up_grad = gated_backward(gate_up, activated_grad, False)
        del activated_grad
        x_grad, weight_grad, grads = _backward_through_norm(ctx, x, weight, first, saved[:split], gate_up_grad, grad)
        return x_grad, weight_grad, None, None, None, *grads, *second_grads
