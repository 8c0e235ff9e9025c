"""What the fused blocks of a decoder layer have in common, and the MLP block.

Each block takes and returns the residual stream, [tokens, width]. Matmuls run in the compute dtype, and the stream may
be in fp32.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from anytune.hardware.arena import empty
from anytune.hardware.device import random_state, replaying_random_state
from anytune.internals import foreach_add_
from anytune.nn.compute import call_in
from anytune.nn.recompute import Recompute, recomputed
from anytune.nn.stream import ApplyResidualAdd, Norm, NormProjection, ResidualAdd
from anytune.ops.adapters import Projection
from anytune.ops.attend.choice import attend
from anytune.ops.attend.kept import KeptAttention
from anytune.ops.attend.plain import Scoring
from anytune.ops.autograd import Function, GradScale, is_scaled
from anytune.ops.deferred import Operand, computed, gated, gated_grad, packing
from anytune.ops.layout import Layout, even_slices
from anytune.ops.projection import Joined, project
from anytune.ops.rotation import Angles


class PrefixKVCache:
    """Carries a shared prefix's keys and values to the micro-batches that continue it, and their gradients back.

    Each micro-batch has one. `earlier` belongs to the micro-batch that this one continues.
    """

    def __init__(self, earlier: "PrefixKVCache | None", is_continued: bool) -> None:
        self._earlier: tuple[PrefixKVCache, ...] = () if earlier is None else (*earlier._earlier, earlier)
        self._is_continued = is_continued
        # By layer, the keys and the values: each as computed, and as a leaf at which a continuation's backward stops.
        self._layers: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def join(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """This micro-batch's keys and values, after those of the micro-batches that it continues."""
        # A recomputed layer comes here twice.
        if self._is_continued and layer not in self._layers:
            # A view would keep the queries alive too.
            self._layers[layer] = [with_leaf(empty(heads, heads.shape).copy_(heads)) for heads in (k, v)]
        if not self._earlier:
            return k, v
        keys, values = ([earlier._layers[layer][part][1] for earlier in self._earlier] for part in (0, 1))
        return torch.cat([*keys, k]), torch.cat([*values, v])

    def release(self) -> list[tuple[Tensor, Tensor]]:
        """Empty the cache. Returns each tensor that continuations left a gradient for, with that gradient."""
        pairs = [pair for layer in self._layers.values() for pair in layer]
        self._layers, self._is_continued = {}, False
        return [(computed, leaf.grad) for computed, leaf in pairs if leaf.grad is not None]


def with_leaf(computed: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor, and a detached alias that sums in fp32 the gradients of several backward passes."""
    leaf = computed.detach().requires_grad_(computed.requires_grad)
    leaf.grad_dtype = torch.float32
    return computed, leaf


class _TrainersScale(GradScale):
    """Adds no factor, since our trainer scales the loss itself."""

    def narrow(self, grad: Tensor, compute: torch.dtype) -> Tensor:
        return grad.to(compute)


class FlatContext:
    """What a layer needs to know about a flat batch.

    This is not a dataclass, since FSDP looks inside those among a layer's arguments, and would round the angles.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        angles: Angles | None = None,
        window: int | None = None,
        recompute: Recompute | None = None,
        prefix_cache: PrefixKVCache | None = None,
        layer: int = 0,
        keep: Tensor | None = None,
    ) -> None:
        self.layout, self.dtype, self.window, self.layer = layout, dtype, window, layer
        self.recompute = recompute or Recompute()
        # None in a layer without RoPE.
        self.angles = angles
        # Set only by our own trainer.
        self.prefix_cache = prefix_cache
        # The positions at which this layer's output is read; None for all.
        self.keep = keep
        self._kept_attention: KeptAttention | None = None

    def on(self, device: torch.device) -> "FlatContext":
        if device == self.layout.positions.device:
            return self
        moved = copy.copy(self)
        moved.layout, moved.angles = self.layout.to(device), self.angles and self.angles.on(device)
        return moved

    def for_replay(self) -> "FlatContext":
        """The context of one pass of a recomputed layer, and of its replay."""
        own = copy.copy(self)
        own._kept_attention = KeptAttention() if self.layer < self.recompute.attention else None
        return own

    def grad_scale(self) -> GradScale:
        """A prefix KV cache carries gradients between micro-batches, so with one the loss scale is the only factor."""
        return GradScale() if self.prefix_cache is None else _TrainersScale()

    def scales_gradients(self, x: Tensor) -> bool:
        """Whether each region of fp16 ops that reads the stream `x` scales its gradients by a factor of its own."""
        return self.prefix_cache is None and is_scaled(x.dtype, self.dtype)

    def call(self, module: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
        """Call one of the model's own modules in the compute dtype."""
        return call_in(self.dtype, GradScale() if self.scales_gradients(x) else None, module, x, *more)

    def as_mlp(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Run an MLP block that cannot be cut into tiles, and keep only `x` if the plan says so."""
        if self.recompute.layers <= self.layer < self.recompute.mlps and torch.is_grad_enabled():
            return recomputed(lambda x, _: run(x), x, offload=False)
        return run(x)

    def after_prefix(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """These keys and values, after those of any cached prefix."""
        return (k, v) if self.prefix_cache is None else self.prefix_cache.join(self.layer, k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Attention's output, [kept tokens, heads * head_dim]. `k` and `v` include those of a cached prefix."""
        if self._kept_attention is not None:
            scoring = replace(scoring, kept=self._kept_attention)
        return self.kept(attend(q, k, v, self.layout, scoring).flatten(1))

    def kept(self, x: Tensor) -> Tensor:
        return x if self.keep is None else x.index_select(0, self.keep)


@dataclass(frozen=True)
class BlockWeights:
    """The tensors of an attention, recurrent or MLP block, read from their modules for one call."""

    norm: Norm | None
    # Side by side, their outputs are q, k and v, or the gate and up.
    inputs: Sequence[Projection]
    output: Projection
    residual: ResidualAdd

    def joined(self, flat: FlatContext, apart: bool = False) -> tuple[NormProjection, Joined]:
        """The input and output projections. In fp16 they share a gradient scale, unless they are `apart`."""
        scale = flat.grad_scale()
        norm_proj = NormProjection(self.norm, Joined(self.inputs, flat.dtype, scale))
        return norm_proj, Joined([self.output], flat.dtype, flat.grad_scale() if apart else scale)


def project_onto_stream(mixed: Tensor, output: Joined, residual: ResidualAdd, skip: Tensor) -> Tensor:
    """The end of an attention or recurrent block: its output projection, added to the stream `skip`."""
    if residual.only_adds:
        return project(mixed, output, skip.dtype, skip)
    return ApplyResidualAdd.apply(project(mixed, output, skip.dtype), skip, residual, *residual.parameters)


def mlp_block(x: Tensor, block: BlockWeights, gelu: bool, flat: FlatContext, is_replay: bool = False) -> Tensor:
    """The fused MLP block. When a checkpointed layer runs again (`is_replay`), the output is not computed."""
    mlp, recompute = _Mlp(*block.joined(flat), block.residual, gelu), flat.recompute
    if flat.layer < recompute.mlps:
        return _TiledMlp.apply(x, mlp, recompute.tile, is_replay, *mlp.parameters)
    return _WholeMlp.apply(x, mlp, recompute.cheap_ops, torch.is_grad_enabled(), *mlp.parameters)


@dataclass(frozen=True)
class _Mlp:
    norm_proj: NormProjection
    down: Joined
    residual: ResidualAdd
    gelu: bool

    @property
    def parameters(self) -> list[Tensor]:
        return self.norm_proj.parameters + self.down.parameters + self.residual.parameters

    def activate(self, x: Tensor, keeps_normed: bool = True) -> tuple[Operand, list[Any]]:
        """The gated activation, and a list of its input and of what `norm_proj.backward` needs."""
        gate_up, saved = self.norm_proj.forward(x, keeps_normed)
        return self.down.operand(gated(gate_up, self.gelu)), [gate_up, *saved]

    def backward(
        self, x: Tensor, grad: Tensor, needs_input: bool, first: Sequence[Any], second: list[Any], last: list[Any]
    ) -> list[Any]:
        """The gradients of `x` and of `parameters`.

        The lists are what `activate`, the down projection and the residual add saved. `second` starts with the down
        projection's input, or with None to compute that again.
        """
        gate_up, *first = first
        is_packed = gate_up.shape[1] < sum(self.norm_proj.joined.widths)
        out_grad, of_residual = self.residual.backward(last, grad)
        last.clear()
        if (activated := second.pop(0)) is None and self.down.parameters:
            activated = self.down.operand(gated(gate_up, self.gelu, is_packed))
        activated_grad, of_down = self.down.backward(out_grad, activated, second, True)
        assert activated_grad is not None
        del activated, out_grad
        gate_up_grad = self.norm_proj.joined.operand(gated_grad(gate_up, activated_grad, self.gelu, is_packed))
        del activated_grad
        x_grad, of_norm_proj = self.norm_proj.backward(
            x, first, gate_up_grad, grad if self.residual.adds else None, needs_input
        )
        return [x_grad, *of_norm_proj, *of_down, *of_residual]


class _WholeMlp(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: _Mlp, cheap_ops: bool, trains: bool, *parameters: Tensor) -> Tensor:
        activated, first = mlp.activate(x, keeps_normed=not cheap_ops)
        if not cheap_ops:
            activated = computed(activated)
        elif trains and not isinstance(activated, Tensor) and mlp.norm_proj.joined.packs(activated):
            activated, first[0] = packing(activated)
        y, second = mlp.down.forward(activated, skip=x if mlp.residual.only_adds else None)
        out, last = (y, mlp.residual.kept(y, x)) if mlp.residual.only_adds else mlp.residual.forward(y, x)
        ctx.save_for_backward(x, *first, None if cheap_ops else activated, *second, *last)
        ctx.mlp, ctx.cuts = mlp, (len(first), -len(last))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, *saved), (start, end) = ctx.saved_tensors, ctx.cuts
        parts = saved[:start], saved[start:end], saved[end:]
        x_grad, *grads = ctx.mlp.backward(x, grad, ctx.needs_input_grad[0], *parts)
        return x_grad, None, None, None, *grads


class _TiledMlp(Function):
    """Keeps only `x`. Backward repeats the first projection, a tile at a time, and the second only for a norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: _Mlp, tile: int, is_replay: bool, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mlp, ctx.tiles = mlp, even_slices(len(x), tile)
        draws = mlp.norm_proj.joined.has_dropout or mlp.down.has_dropout or mlp.residual.dropout
        ctx.random = random_state(x.device) if draws else None
        if is_replay:
            return x
        out = empty(x, x.shape)
        for rows in ctx.tiles:
            mlp.residual.forward(mlp.down.forward(mlp.activate(x[rows], keeps_normed=False)[0])[0], x[rows], out[rows])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x,), mlp, needs_input = ctx.saved_tensors, ctx.mlp, ctx.needs_input_grad[0]

        def of_tile(rows: slice) -> list[Any]:
            activated, first = mlp.activate(x[rows])
            y, saved = mlp.down.forward(activated) if mlp.residual.norm else (None, mlp.down.replay(activated))
            second, last = [activated, *saved], mlp.residual.kept(y, x[rows])
            del activated, y, saved
            return mlp.backward(x[rows], grad[rows], needs_input, first, second, last)

        x_grad = empty(x, x.shape) if needs_input else None
        sums: list[Tensor] = []
        with replaying_random_state(x.device, ctx.random):
            for rows in ctx.tiles:
                part, *grads = of_tile(rows)
                if x_grad is not None:
                    x_grad[rows] = part
                # Otherwise it would still be held at the next tile's peak.
                del part
                if sums:
                    foreach_add_(sums, grads)
                sums = sums or grads
        return x_grad, None, None, None, *sums
