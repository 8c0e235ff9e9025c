"""The two halves of a decoder layer, fused. Each takes and returns the residual stream, [tokens, width].

Norms and the gated activation are recomputed in backward, which is cheaper than keeping their outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anytune.ops.attention import attention
from anytune.ops.layout import Layout
from anytune.ops.lora_linear import Joined, Projection, lora_linear
from anytune.ops.rms_norm import rms_norm_backward, rms_norm_forward
from anytune.ops.rope import rope_rotate
from anytune.ops.swiglu import swiglu_backward, swiglu_forward


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class AttentionShape:
    head_dim: int
    scale: float
    window: int | None


@dataclass(frozen=True)
class FlatContext:
    """What every layer needs to know about a flat batch."""

    layout: Layout
    cos: Tensor  # fp32 [tokens, head_dim / 2]
    sin: Tensor


def attention_half(
    x: Tensor, norm: Norm, qkv: Sequence[Projection], out: Projection, shape: AttentionShape, flat: FlatContext
) -> Tensor:
    joined = Joined(qkv, x.dtype)
    q, k, v, skip = _NormProjectRotate.apply(x, norm, joined, shape.head_dim, flat, *joined.parameters())
    mixed = attention(q, k, v, flat.layout, shape.scale, shape.window)
    return skip + lora_linear(mixed.flatten(1), out)


def mlp_half(x: Tensor, norm: Norm, gate_up: Sequence[Projection], down: Projection) -> Tensor:
    first, second = Joined(gate_up, x.dtype), Joined([down], x.dtype)
    return _GatedMlp.apply(x, norm, first, second, *first.parameters(), *second.parameters())


def _backward_through_norm(
    x: Tensor, norm: Norm, joined: Joined, saved: Sequence[Any], grad: Tensor, skip: Tensor, needs_input: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """Backward of `joined(norm(x))`. `skip` is the residual path's gradient."""
    normed = rms_norm_forward(x, norm.weight, norm.eps) if saved else x
    normed_grad, adapter_grads = joined.backward(grad, normed, saved, needs_input)
    if normed_grad is None:
        return None, adapter_grads
    return rms_norm_backward(x, norm.weight, norm.eps, normed_grad, skip), adapter_grads


class _NormProjectRotate(torch.autograd.Function):
    """Gives q, k and v, and `x` again: the residual's gradient then joins the norm's inside one kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm: Norm, joined: Joined, head_dim: int, flat: FlatContext, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        qkv, saved = joined.forward(rms_norm_forward(x, norm.weight, norm.eps))
        heads = qkv.view(len(x), -1, head_dim)
        counts = [width // head_dim for width in joined.widths]
        rotated = heads[:, : counts[0] + counts[1]]
        rope_rotate(rotated, flat.cos, flat.sin, rotated, False)
        ctx.save_for_backward(x, *saved)
        ctx.parts = norm, joined, flat
        return *heads.split(counts, dim=1), x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, skip: Tensor) -> tuple[Any, ...]:
        x, *saved = ctx.saved_tensors
        norm, joined, flat = ctx.parts
        heads = torch.cat([q_grad, k_grad, v_grad], dim=1)
        rotated = heads[:, : q_grad.shape[1] + k_grad.shape[1]]
        rope_rotate(rotated, flat.cos, flat.sin, rotated, True)
        needs_input = ctx.needs_input_grad[0]
        x_grad, grads = _backward_through_norm(x, norm, joined, saved, heads.flatten(1), skip, needs_input)
        return x_grad, None, None, None, None, *grads


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, first: Joined, second: Joined, *parameters: Tensor) -> Tensor:
        gate_up, first_saved = first.forward(rms_norm_forward(x, norm.weight, norm.eps))
        out, second_saved = second.forward(swiglu_forward(gate_up))
        ctx.save_for_backward(x, gate_up, *first_saved, *second_saved)
        ctx.parts = norm, first, second, len(first_saved)
        return out.add_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, gate_up, *saved = ctx.saved_tensors
        norm, first, second, split = ctx.parts
        first_saved, second_saved = saved[:split], saved[split:]
        activated = swiglu_forward(gate_up) if second_saved else gate_up
        activated_grad, second_grads = second.backward(grad, activated, second_saved, True)
        del activated
        gate_up_grad = swiglu_backward(gate_up, activated_grad)
        del activated_grad
        needs_input = ctx.needs_input_grad[0]
        x_grad, first_grads = _backward_through_norm(x, norm, first, first_saved, gate_up_grad, grad, needs_input)
        return x_grad, None, None, None, *first_grads, *second_grads
