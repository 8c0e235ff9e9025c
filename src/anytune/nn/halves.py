"""The two halves of a decoder layer, fused. Each takes and returns the residual stream, [tokens, width].

Matmuls run in the compute dtype, and the stream may be wider.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.hardware.device import drawing_again, random_state
from anytune.nn.held_keys import HeldKeys
from anytune.nn.recompute import Recompute
from anytune.ops.attend.choice import attend
from anytune.ops.attend.plain import Scoring
from anytune.ops.function import Function
from anytune.ops.gated import gated_backward, gated_forward
from anytune.ops.layout import Layout, even_slices
from anytune.ops.norms import rms_norm_backward, rms_norm_forward, rms_norm_weight_grad
from anytune.ops.projection import Joined, Projection, project
from anytune.ops.rotation import rope_rotate


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm_forward(x, self.weight.to(x.dtype), self.eps)


@dataclass(frozen=True)
class FlatContext:
    """What a layer needs to know about a flat batch."""

    layout: Layout
    cos: Tensor  # fp32 [tokens, head_dim / 2]
    sin: Tensor
    dtype: torch.dtype
    recompute: Recompute = field(default_factory=Recompute)
    held: HeldKeys | None = None
    layer: int = 0
    # The positions at which this layer's output is read; None for all.
    keep: Tensor | None = None

    def on(self, device: torch.device) -> "FlatContext":
        if device == self.cos.device:
            return self
        return replace(self, layout=self.layout.to(device), cos=self.cos.to(device), sin=self.sin.to(device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """[kept tokens, heads * head_dim]."""
        if self.held is not None:
            k, v = self.held.join(self.layer, k, v)
        return self.kept(attend(q, k, v, self.layout, scoring).flatten(1))

    def kept(self, x: Tensor) -> Tensor:
        return x if self.keep is None else x.index_select(0, self.keep)


def attention_half(
    x: Tensor, norm: Norm, qkv: Sequence[Projection], out: Projection, scoring: Scoring, flat: FlatContext
) -> Tensor:
    joined = Joined(qkv, flat.dtype)
    q, k, v, skip = _NormProjectRotate.apply(x, norm.weight, norm, joined, flat, *joined.parameters)
    return project(flat.attend(q, k, v, scoring), Joined([out], flat.dtype, joined.scale), x.dtype, flat.kept(skip))


def mlp_half(
    x: Tensor, norm: Norm, gate_up: Sequence[Projection], down: Projection, flat: FlatContext, is_replay: bool = False
) -> Tensor:
    """In a replay of a recomputed layer, the output is not computed."""
    first = Joined(gate_up, flat.dtype)
    mlp, recompute = _Mlp(norm, first, Joined([down], flat.dtype, first.scale)), flat.recompute
    if flat.layer < recompute.mlps:
        return _TiledMlp.apply(x, norm.weight, mlp, recompute.tile, is_replay, *mlp.parameters)
    return _WholeMlp.apply(x, norm.weight, mlp, recompute.cheap_ops, *mlp.parameters)


def _backward_through_norm(
    ctx: Any, x: Tensor, norm: Norm, joined: Joined, saved: Sequence[Any], grad: Tensor, skip: Tensor
) -> list[Any]:
    """Backward of `joined(norm(x))`: the gradients of `x`, the norm's weight and `joined`'s parameters.

    `saved` is the norm's output, or None to compute it again, and then what `joined` saved.
    """
    (needs_input, needs_weight), (normed, *saved) = ctx.needs_input_grad[:2], saved
    normed = norm(x) if normed is None and joined.parameters else normed
    normed_grad, grads = joined.backward(grad, normed, saved, needs_input or needs_weight)
    del normed
    if normed_grad is None:
        return [None, None, *grads]
    weight_grad = rms_norm_weight_grad(x, norm.eps, normed_grad) if needs_weight else None
    return [rms_norm_backward(x, norm.weight.to(x.dtype), norm.eps, normed_grad, skip), weight_grad, *grads]


class _NormProjectRotate(Function):
    """Gives q, k and v, and `x` again: the residual's gradient then joins the norm's inside one kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, norm: Norm, joined: Joined, flat: FlatContext, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        qkv, saved = joined.forward(normed := norm(x))
        head_dim = 2 * flat.cos.shape[1]
        heads = qkv.view(len(x), -1, head_dim)
        counts = [width // head_dim for width in joined.widths]
        rotated = heads[:, : counts[0] + counts[1]]
        rope_rotate(rotated, flat.cos, flat.sin, rotated, False)
        ctx.save_for_backward(x, weight, None if flat.recompute.cheap_ops else normed, *saved)
        # Not `flat` itself, whose held keys would keep this graph alive in a cycle.
        ctx.eps, ctx.joined, ctx.angles = norm.eps, joined, (flat.cos, flat.sin)
        return *heads.split(counts, dim=1), x

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, skip: Tensor) -> tuple[Any, ...]:
        x, weight, *saved = ctx.saved_tensors
        (cos, sin), rotated_heads = ctx.angles, q_grad.shape[1] + k_grad.shape[1]
        heads = empty(q_grad, (len(x), rotated_heads + v_grad.shape[1], q_grad.shape[2]))
        rotated = torch.cat([q_grad, k_grad, v_grad], dim=1, out=heads)[:, :rotated_heads]
        rope_rotate(rotated, cos, sin, rotated, True)
        grads = _backward_through_norm(ctx, x, Norm(weight, ctx.eps), ctx.joined, saved, heads.flatten(1), skip)
        return *grads[:2], None, None, None, *grads[2:]


@dataclass(frozen=True)
class _Mlp:
    norm: Norm
    first: Joined
    second: Joined

    @property
    def parameters(self) -> list[Tensor]:
        return self.first.parameters + self.second.parameters

    def activate(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The gated activation and its input, and what the first projection's backward needs."""
        gate_up, saved = self.first.forward(normed := self.norm(x))
        return gated_forward(gate_up, False), gate_up, [normed, *saved]

    def backward(
        self, ctx: Any, x: Tensor, grad: Tensor, gate_up: Tensor, first_saved: Sequence[Any], second_saved: list[Any]
    ) -> list[Any]:
        """Each list starts with its projection's input, or None to compute it again."""
        if (activated := second_saved.pop(0)) is None and self.second.parameters:
            activated = gated_forward(gate_up, False)
        activated_grad, second_grads = self.second.backward(grad, activated, second_saved, True)
        assert activated_grad is not None
        del activated
        gate_up_grad = gated_backward(gate_up, activated_grad, False)
        del activated_grad
        return _backward_through_norm(ctx, x, self.norm, self.first, first_saved, gate_up_grad, grad) + second_grads


class _WholeMlp(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mlp: _Mlp, cheap_ops: bool, *parameters: Tensor) -> Tensor:
        activated, gate_up, first_saved = mlp.activate(x)
        out, second_saved = mlp.second.forward(activated)
        if cheap_ops:
            first_saved[0] = None
        ctx.save_for_backward(x, weight, gate_up, *first_saved, None if cheap_ops else activated, *second_saved)
        ctx.mlp, ctx.split = mlp, len(first_saved)
        return out.to(x.dtype).add_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, _, gate_up, *saved = ctx.saved_tensors
        grads = ctx.mlp.backward(ctx, x, grad, gate_up, saved[: ctx.split], saved[ctx.split :])
        return *grads[:2], None, None, *grads[2:]


class _TiledMlp(Function):
    """Keeps only `x`. Backward repeats the first projection, a tile at a time, and has no need of the second."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, mlp: _Mlp, tile: int, is_replay: bool, *parameters: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mlp, ctx.tiles = mlp, even_slices(len(x), tile)
        ctx.random = random_state(x.device) if mlp.first.has_dropout or mlp.second.has_dropout else None
        if is_replay:
            return x
        out = empty(x, x.shape)
        for rows in ctx.tiles:
            torch.add(x[rows], mlp.second.forward(mlp.activate(x[rows])[0])[0], out=out[rows])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, _), mlp = ctx.saved_tensors, ctx.mlp

        def of_tile(rows: slice) -> list[Any]:
            activated, gate_up, first_saved = mlp.activate(x[rows])
            second_saved = [activated, *mlp.second.replay(activated)]
            del activated
            return mlp.backward(ctx, x[rows], grad[rows], gate_up, first_saved, second_saved)

        x_grad = empty(x, x.shape) if ctx.needs_input_grad[0] else None
        sums: list[Any] = []
        with drawing_again(x.device, ctx.random):
            for rows in ctx.tiles:
                part, *grads = of_tile(rows)
                if x_grad is not None:
                    x_grad[rows] = part
                # Otherwise it would still be held at the next tile's peak.
                del part
                if not sums:
                    sums = grads
                elif present := [value for value in grads if value is not None]:
                    torch._foreach_add_([total for total in sums if total is not None], present)
        return x_grad, sums[0], None, None, None, *sums[1:]
