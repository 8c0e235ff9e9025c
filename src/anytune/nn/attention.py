"""The fused attention block of a decoder layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.internals import view_base
from anytune.nn.blocks import BlockWeights, FlatContext, project_onto_stream
from anytune.nn.compute import enter_scaled, leave_scaled
from anytune.nn.stream import Norm, NormProjection
from anytune.ops.attend.plain import Scoring
from anytune.ops.autograd import Function
from anytune.ops.norms import head_norm_backward_, head_norm_forward
from anytune.ops.rotation import Angles


@dataclass(frozen=True)
class Heads:
    """How a layer's input projections divide into attention heads, and what is done to those before attention."""

    # The numbers of query, key and value heads.
    counts: tuple[int, int, int]
    head_dim: int
    # The norms of queries, keys and values, as far as they have any. Each is as wide as one head, or as all.
    norms: Sequence[Norm] = ()
    # fp32 [tokens, 1, 1], by which the queries are multiplied.
    query_scales: Tensor | None = None
    # Whether each query head is followed by the gate of its output.
    is_gated: bool = False
    # Whether the keys' projection gives the values too.
    keys_are_values: bool = False

    @property
    def gate_counts(self) -> list[int]:
        """The number of gate heads as a list, which is empty without gates."""
        return [self.counts[0]] if self.is_gated else []

    def in_order(self, projected: Tensor) -> Tensor:
        """The projections' output as [tokens, heads, head_dim]: the queries, keys, values and then any gates."""
        heads, queries = projected.unflatten(1, (-1, self.head_dim)), self.counts[0]
        if self.is_gated:
            parts = [heads[:, : 2 * queries : 2], heads[:, 2 * queries :], heads[:, 1 : 2 * queries : 2]]
        elif self.keys_are_values:
            parts = [heads, heads[:, queries:]]
        else:
            return heads
        return torch.cat(parts, dim=1, out=empty(heads, (len(heads), sum(x.shape[1] for x in parts), self.head_dim)))

    def split(self, qkv: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The normed and rotated queries and keys, the values and any gates. Without norms, `qkv` is overwritten."""
        queries, keys, values = self.counts
        qk, v, *gate = qkv.split_with_sizes([queries + keys, values, *self.gate_counts], 1)
        if self.norms:
            normed = empty(qkv, (len(qkv), sum(self.counts[: len(self.norms)]), self.head_dim))
            for norm, part, out in self.normed_parts(qkv, normed):
                head_norm_forward(part, norm.weight, norm.eps, norm.offset, out)
            qk, v = (normed, v) if len(self.norms) < 3 else normed.split([queries + keys, values], dim=1)
        if angles is not None:
            angles.rotate_(qk)
        q, k = qk.split_with_sizes([queries, keys], 1)
        return q, k, v, gate[0] if gate else None

    def places(self, device: torch.device) -> tuple[Tensor, ...]:
        """The indices of the queries, keys, values and any gates among the projected heads."""
        sizes = [*self.counts, *self.gate_counts]
        projected = sum(sizes) - (self.counts[2] if self.keys_are_values else 0)
        indices = replace(self, head_dim=1).in_order(torch.arange(projected, device=device)[None])
        return indices.flatten().split(sizes)

    def projected_grad(self, grad: Tensor, gate_grad: Tensor) -> Tensor:
        """The backward pass of `in_order`, from the gradient of queries, keys and values, and that of the gates."""
        queries, keys, _ = self.counts
        if self.is_gated:
            out = empty(grad, (len(grad), queries + grad.shape[1], self.head_dim))
            out[:, : 2 * queries : 2], out[:, 1 : 2 * queries : 2] = grad[:, :queries], gate_grad
            out[:, 2 * queries :] = grad[:, queries:]
            grad = out
        elif self.keys_are_values:
            grad[:, queries : queries + keys] += grad[:, queries + keys :]
            grad = grad[:, : queries + keys].contiguous()
        return grad.flatten(1)

    def normed_parts(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each norm, with its part of each of the tensors [tokens, heads, head_dim] in rows of its width."""
        start = 0
        for norm, count in zip(self.norms, self.counts, strict=False):
            heads = slice(start, start := start + count)
            yield norm, *(x[:, heads].view(len(x), -1, len(norm.weight)) for x in tensors)


@dataclass
class SharedKeys:
    """Keys and values, a cached prefix's included, that later layers reuse. A layer that finds none leaves its own.

    Their gradients are never scaled, since each layer has its own factor.
    """

    pair: tuple[Tensor, Tensor] | None = None

    def instead_of(self, k: Tensor, v: Tensor, flat: FlatContext) -> tuple[Tensor, Tensor]:
        self.pair = self.pair or flat.after_prefix(k, v)
        return self.pair


def attention_block(
    x: Tensor, block: BlockWeights, heads: Heads, scoring: Scoring, flat: FlatContext, shared: SharedKeys | None = None
) -> Tensor:
    # Keys that other layers reuse must leave this layer's fp16 gradient scale.
    is_apart = shared is not None and shared.pair is None and flat.scales_gradients(x)
    norm_proj, output = block.joined(flat, is_apart)
    parameters = norm_proj.parameters + [weight for norm in heads.norms for weight in norm.parameters]
    q, k, v, gate, skip = _ToHeads.apply(x, norm_proj, heads, flat.angles, flat.recompute.cheap_ops, *parameters)
    if is_apart:
        q, k, v = leave_scaled(torch.cat([q, k, v], dim=1), norm_proj.joined.scale).split(list(heads.counts), dim=1)
    k, v = flat.after_prefix(k, v) if shared is None else shared.instead_of(k, v, flat)
    if k.dtype != flat.dtype:
        q, k, v = (
            part if part.dtype == flat.dtype else enter_scaled(part, output.scale, flat.dtype) for part in (q, k, v)
        )
    if heads.query_scales is not None:
        q = (q * heads.query_scales).to(q.dtype)
    if scoring.sinks is not None:
        scoring = replace(scoring, sinks=enter_scaled(scoring.sinks, output.scale))
    mixed = flat.attend(q, k, v, scoring)
    if heads.is_gated:
        mixed = _SigmoidGated.apply(mixed, flat.kept(gate.flatten(1)))
    return project_onto_stream(mixed, output, block.residual, flat.kept(skip))


class _ToHeads(Function):
    """Gives q, k, v and any gates, and `x` again: the residual's gradient then joins the norm's inside one kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_proj: NormProjection,
        heads: Heads,
        angles: Angles | None,
        cheap_ops: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor | None, ...]:
        projected, saved = norm_proj.forward(x, keeps_normed=not cheap_ops)
        qkv = heads.in_order(projected)
        del projected
        ctx.save_for_backward(x, qkv if heads.norms else None, *saved)
        ctx.norm_proj, ctx.heads, ctx.angles = norm_proj, heads, angles
        return *heads.split(qkv, angles), x

    @staticmethod
    def backward(
        ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, gate_grad: Tensor, skip: Tensor
    ) -> tuple[Any, ...]:
        (x, qkv, *saved), norm_proj, heads = ctx.saved_tensors, ctx.norm_proj, ctx.heads
        grad = _side_by_side(q_grad, k_grad, v_grad)
        if ctx.angles is not None:
            ctx.angles.rotate_(grad[:, : sum(heads.counts[:2])], inverse=True)
        of_norms = []
        for norm, part, part_grad in heads.normed_parts(qkv, grad):
            of_norms += [
                norm_proj.joined.scale.restore(each, torch.float32) for each in norm.weight_grads(part, part_grad)
            ]
            head_norm_backward_(part, norm.weight, norm.eps, norm.offset, part_grad)
        grad = heads.projected_grad(grad, gate_grad)
        x_grad, grads = norm_proj.backward(x, saved, grad, skip, ctx.needs_input_grad[0])
        return x_grad, None, None, None, None, *grads, *of_norms


def _side_by_side(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The three gradients as one tensor that may be overwritten. A back end may have written them so already."""
    shape, base = (q.shape[0], q.shape[1] + k.shape[1] + v.shape[1], q.shape[2]), view_base(q)
    if (
        base is not None
        and base is view_base(k)
        and base is view_base(v)
        and base.shape == shape
        and base.is_contiguous()
    ):
        starts = [(x.storage_offset() - base.storage_offset()) // shape[2] for x in (q, k, v)]
        if starts == [0, q.shape[1], q.shape[1] + k.shape[1]]:
            return base
    return torch.cat([q, k, v], dim=1, out=empty(q, shape))


class _SigmoidGated(Function):
    """`x * sigmoid(gate)`. It keeps only its inputs, which attention and the heads' norms keep anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        return torch.sigmoid(gate, out=empty(x, x.shape)).mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gate = ctx.saved_tensors
        opened = torch.sigmoid(gate, out=empty(x, x.shape))
        x_grad = torch.mul(grad, opened, out=empty(x, x.shape))
        return x_grad, opened.neg_().add_(1).mul_(x_grad).mul_(x)
