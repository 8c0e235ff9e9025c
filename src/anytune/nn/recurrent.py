"""The fused recurrent blocks of hybrid models: gated convolutions and gated delta nets.

No state passes from one row to the next. Each op keeps little more than its input for backward. Weights are in fp32.
In generation, a row goes on from the state that its last step left in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.nn.blocks import BlockWeights, FlatContext, project_onto_stream
from anytune.nn.kv_cache import CachedContext
from anytune.nn.stream import ApplyNormProjection
from anytune.ops.autograd import Function, GradScale
from anytune.ops.cached import cached_delta_rule
from anytune.ops.delta_rule import EPS, DeltaHeads, delta_rule_for
from anytune.ops.layout import Layout
from anytune.ops.norms import gated_norm_backward, gated_norm_forward, gated_norm_weight_grad
from anytune.ops.short_conv import (
    offsets_of,
    short_conv_backward,
    short_conv_forward,
    short_conv_silu_backward_,
    taps_grad,
)

# From the input projections, side by side, to what the output projection reads. In fp16, its gradients
# carry the given scale.
Mix = Callable[[Tensor, GradScale], Tensor]


def recurrent_block(x: Tensor, block: BlockWeights, mix: Mix, flat: FlatContext) -> Tensor:
    norm_proj, output = block.joined(flat)
    projected, skip = ApplyNormProjection.apply(x, norm_proj, flat.recompute.cheap_ops, *norm_proj.parameters)
    return project_onto_stream(flat.kept(mix(projected, output.scale)), output, block.residual, flat.kept(skip))


def _convolved(x: Tensor, taps: Tensor, bias: Tensor | None, layout: Layout, silu: bool) -> Tensor:
    short_conv_forward(x, taps, bias, offsets_of(layout), out := empty(x, x.shape), silu)
    return out


def _conv_backward(ctx: Any, x: Tensor, taps: Tensor, grad: Tensor, out: Tensor) -> tuple[Tensor | None, ...]:
    """Write the gradient of `x` to `out`. Returns those of the taps and the bias: the function's inputs 1 and 2."""
    short_conv_backward(grad, taps, offsets := offsets_of(ctx.layout), out)
    of_taps = taps_grad(x, grad, offsets, len(taps)) if ctx.needs_input_grad[1] else None
    return of_taps, grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None


class GatedConv(Function):
    """LFM2's mixer. The input has three equal parts, and the output is `second * conv(first * third)`."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, taps: Tensor, bias: Tensor | None, layout: Layout) -> Tensor:
        ctx.save_for_backward(projected, taps, bias)
        ctx.layout = layout
        before, after, x = projected.chunk(3, dim=1)
        return _convolved(torch.mul(before, x, out=empty(x, x.shape)), taps, bias, layout, False).mul_(after)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, taps, bias = ctx.saved_tensors
        result = empty(projected, projected.shape)
        (before, after, x), (before_grad, after_grad, x_grad) = projected.chunk(3, dim=1), result.chunk(3, dim=1)
        product = torch.mul(before, x, out=empty(x, x.shape))
        short_conv_forward(product, taps, bias, offsets_of(ctx.layout), after_grad, False)
        after_grad.mul_(grad)
        of_weights = _conv_backward(ctx, product, taps, torch.mul(grad, after, out=before_grad), x_grad)
        torch.mul(x_grad, x, out=before_grad)
        x_grad.mul_(before)
        return result, *of_weights, None


@dataclass(frozen=True)
class DeltaNet:
    """The sizes and settings of a gated delta net."""

    heads: DeltaHeads
    # The epsilon of the output's norm, and whether that norm's gate is a SiLU instead of a sigmoid.
    eps: float
    silu: bool

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Queries, keys and values together; the output's gate; and what beta and the decay are made from."""
        heads = self.heads
        qkv, gate, b, a = projected.split([heads.width, heads.values, heads.value_heads, heads.value_heads], dim=1)
        return qkv, gate.unflatten(1, (-1, heads.value_dim)), b, a

    def ungrouped(self, projected: Tensor) -> Tensor:
        """Reorder two projections that are stored key head by key head into the order that `split` reads."""
        heads = self.heads
        wide, narrow = projected.split([heads.width + heads.values, 2 * heads.value_heads], dim=1)
        sizes = [heads.key_dim] * 2 + [heads.group * heads.value_dim] * 2
        parts = (
            *wide.unflatten(1, (heads.key_heads, -1)).split(sizes, dim=2),
            *narrow.unflatten(1, (heads.key_heads, -1)).chunk(2, dim=2),
        )
        return torch.cat([part.flatten(1) for part in parts], dim=1)


def _decay_and_beta(a: Tensor, b: Tensor, log_rate: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
    return F.softplus(a + step_bias).mul_(-log_rate.exp()), b.float().sigmoid()


class GatedDeltaNet(Function):
    """A convolution, the delta rule and a gated norm. Backward repeats the convolution."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        log_rate: Tensor,
        step_bias: Tensor,
        norm: Tensor,
        net: DeltaNet,
        layout: Layout,
    ) -> Tensor:
        qkv, gate, b, a = net.split(projected)
        g, beta = _decay_and_beta(a, b, log_rate, step_bias)
        rule = delta_rule_for(qkv.device, qkv.dtype, net.heads)
        mixed = rule.forward(_convolved(qkv, taps, bias, layout, True), g, beta, net.heads, layout)
        out = empty(mixed, (len(mixed), net.heads.values))
        gated_norm_forward(mixed, gate, norm, net.eps, net.silu, out.view(mixed.shape))
        ctx.save_for_backward(projected, mixed, g, beta, taps, bias, log_rate, step_bias, norm)
        ctx.net, ctx.layout, ctx.rule = net, layout, rule
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, mixed, g, beta, taps, bias, log_rate, step_bias, norm = ctx.saved_tensors
        net, layout, needs, grad = ctx.net, ctx.layout, ctx.needs_input_grad, grad.reshape(mixed.shape)
        result, mixed_grad = empty(projected, projected.shape), empty(mixed, mixed.shape)
        (qkv, gate, _, a), (qkv_grad, gate_grad, b_grad, a_grad) = net.split(projected), net.split(result)
        gated_norm_backward(mixed, gate, norm, net.eps, net.silu, grad, mixed_grad, gate_grad)
        of_norm = gated_norm_weight_grad(mixed, gate, net.eps, net.silu, grad) if needs[5] else None
        inputs = _convolved(qkv, taps, bias, layout, True), g, beta, net.heads, layout, mixed_grad
        conv_grad, g_grad, beta_grad = ctx.rule.backward(*inputs)
        del inputs, mixed_grad
        short_conv_silu_backward_(qkv, taps, bias, offsets_of(layout), conv_grad)
        of_conv = _conv_backward(ctx, qkv, taps, conv_grad, qkv_grad)
        b_grad.copy_(torch.ops.aten.sigmoid_backward(beta_grad, beta))
        a_grad.copy_(step_grad := (a + step_bias).sigmoid_().mul_(g_grad).mul_(-log_rate.exp()))
        of_decay = (g_grad * g).sum(0) if needs[3] else None, step_grad.sum(0) if needs[4] else None
        return result, *of_conv, *of_decay, of_norm, None, None


def _convolved_on(x: Tensor, taps: Tensor, bias: Tensor | None, flat: CachedContext, silu: bool) -> Tensor:
    """The convolution of rows that go on from their cached inputs, which it replaces."""
    earlier, places, history = flat.cache[0], flat.step.places, flat.step.history(len(taps) - 1)
    joined = torch.cat([earlier.index_select(0, places).flatten(0, 1), x]).index_select(0, history.joined)
    earlier.index_copy_(0, places, joined.index_select(0, history.last).unflatten(0, (len(places), -1)))
    short_conv_forward(joined, taps, bias, history.offsets, out := torch.empty_like(joined), silu)
    return out.index_select(0, history.new)


def cached_gated_conv(projected: Tensor, taps: Tensor, bias: Tensor | None, flat: CachedContext) -> Tensor:
    """`GatedConv` in generation."""
    before, after, x = projected.chunk(3, dim=1)
    return _convolved_on(before * x, taps, bias, flat, False).mul_(after)


def cached_delta_net(
    projected: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    log_rate: Tensor,
    step_bias: Tensor,
    norm: Tensor,
    net: DeltaNet,
    flat: CachedContext,
) -> Tensor:
    """`GatedDeltaNet` in generation."""
    (qkv, gate, b, a), layout = net.split(projected), flat.layout
    q, k, v = net.heads.split(_convolved_on(qkv, taps, bias, flat, True))
    g, beta = _decay_and_beta(a, b, log_rate, step_bias)
    mixed = cached_delta_rule(q, k, v, g, beta, flat.cache[1], flat.step.places, layout.bounds, layout.lengths, EPS)
    gated_norm_forward(mixed, gate, norm, net.eps, net.silu, out := torch.empty_like(mixed))
    return out.flatten(1)
