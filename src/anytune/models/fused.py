"""Puts one decoder instance on the fused halves.

It gains a path for flat batches. Every other call, such as generation with a cache, still runs transformers' code.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples, agree
from anytune.hardware.trials import attempt
from anytune.models.families import family_of, mlp_fits, why_not_fused
from anytune.models.linears import matmul_dtype
from anytune.models.rotary import flat_context
from anytune.nn.compute import autocast_to
from anytune.nn.foreign import projection_of
from anytune.nn.halves import FlatContext, Norm, attention_half, mlp_half
from anytune.nn.held_keys import HeldKeys
from anytune.nn.instances import class_name, extend, has_foreign_forward, has_hooks, must_be_called, running_device
from anytune.nn.linear import join_storage
from anytune.nn.recompute import Recompute, recomputed
from anytune.notices import notify_once
from anytune.ops.attend.plain import Scoring
from anytune.ops.fp16_scale import is_scaled
from anytune.ops.layout import FlatBatch, Layout
from anytune.ops.norms import RmsNorm
from anytune.ops.projection import Projection
from anytune.ops.rotation import Rope

# Their hooks on a layer shard it or move it, and do not read its activations.
_SHARDERS = ("transformers.", "torch.", "deepspeed.", "accelerate.")


def _qkv(layer: Any) -> list[Any]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _gate_up(layer: Any) -> list[Any]:
    return [layer.mlp.gate_proj, layer.mlp.up_proj]


def _norm(module: Any, owner: Any) -> Norm | None:
    """None if the module has to be called: it is offloaded, watched, or not the class that its family uses."""
    is_own = type(module).__module__ == type(owner).__module__
    if not is_own or must_be_called(module) or module.weight.is_meta:
        return None
    return Norm(module.weight, module.variance_epsilon)


def _read(norm: Any, linears: list[Any], owner: Any) -> tuple[Norm, list[Projection]] | None:
    projections = [projection for linear in linears if (projection := projection_of(linear)) is not None]
    if (readable := _norm(norm, owner)) is not None and len(projections) == len(linears):
        return readable, projections
    notify_once(
        "some layers call their own projections, which is slower: they are offloaded, have hooks, "
        "or hold more than plain LoRA."
    )
    return None


def _between_modules(x: Tensor, flat: FlatContext) -> torch.dtype | None:
    """The dtype of activations between modules that are called one by one; None for fp32, with no autocast."""
    return None if flat.dtype == torch.float32 or is_scaled(x.dtype, flat.dtype) else flat.dtype


def _attention_half(layer: Any, x: Tensor, flat: FlatContext, window: int | None) -> Tensor:
    mixer = layer.self_attn
    scoring = Scoring(mixer.scaling, window)
    if parts := _read(layer.input_layernorm, [*_qkv(layer), mixer.o_proj], layer):
        norm, (*qkv, out) = parts
        return attention_half(x, norm, qkv, out, scoring, flat)
    dtype = _between_modules(x, flat)
    with autocast_to(x.device, dtype):
        normed = layer.input_layernorm(x[None])
        q, k, v = (linear(normed).to(dtype or x.dtype).view(len(x), -1, mixer.head_dim) for linear in _qkv(layer))
    mixed = flat.attend(Rope.apply(q, flat.cos, flat.sin), Rope.apply(k, flat.cos, flat.sin), v, scoring)
    with autocast_to(x.device, dtype):
        return flat.kept(x) + mixer.o_proj(mixed[None])[0].to(x.dtype)


def _mlp_half(layer: Any, x: Tensor, flat: FlatContext, is_replay: bool) -> Tensor:
    mlp, norm = layer.mlp, layer.post_attention_layernorm
    fits = mlp_fits(layer) and not must_be_called(mlp.act_fn)
    if fits and (parts := _read(norm, [*_gate_up(layer), mlp.down_proj], layer)):
        return mlp_half(x, parts[0], parts[1][:2], parts[1][2], flat, is_replay)
    with autocast_to(x.device, _between_modules(x, flat)):
        return x + mlp(norm(x[None]))[0].to(x.dtype)


def _run_halves(layer: Any, x: Tensor, flat: FlatContext, window: int | None) -> Tensor:
    flat = flat.on(x.device)

    def run(rows: Tensor, is_replay: bool) -> Tensor:
        return _mlp_half(layer, _attention_half(layer, rows, flat, window), flat, is_replay)

    if flat.layer < flat.recompute.layers and torch.is_grad_enabled():
        out = recomputed(run, x.flatten(0, -2), flat.recompute.offload)
    else:
        out = run(x.flatten(0, -2), False)
    return out.view(x.shape) if flat.keep is None else out


class _FlatLayer:
    def forward(self, *args: Any, flat: FlatContext | None = None, **kwargs: Any) -> Any:
        if flat is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return _run_halves(self, args[0], flat, **kwargs)


class FlatDecoder:
    @property
    def attention_window(self: Any) -> int | None:
        return self.family.window(self.config)

    def forward(self: Any, *args: Any, flat_batch: FlatBatch | None = None, **kwargs: Any) -> Any:
        """With `flat_batch`, the final hidden states of the positions that have a target."""
        if flat_batch is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self.run_flat(
            self.embed_tokens(flat_batch.input_ids), flat_batch.layout, flat_batch.target_positions, **kwargs
        )

    def run_flat(
        self: Any,
        x: Tensor,
        layout: Layout,
        keep: Tensor | None = None,
        recompute: Recompute | None = None,
        held: HeldKeys | None = None,
    ) -> Tensor:
        """From embedded tokens, [..., width], to final hidden states: all of them, or those at `keep`."""
        dtype = matmul_dtype(self)
        x = x.to(self.compute.stream(x.dtype, dtype, fused=True))
        flat = replace(flat_context(self.rotary_emb, layout, dtype), recompute=recompute or Recompute(), held=held)
        layers, window = list(self.layers)[: self.config.num_hidden_layers], self.attention_window
        with autocast_to(x.device, None):
            for index, layer in enumerate(layers):
                # Nothing reads the last layer's output at a position without a target.
                x = layer(x, flat=replace(flat, layer=index, keep=keep if layer is layers[-1] else None), window=window)
            if (norm := _norm(self.norm, self)) is None or norm.weight.device != x.device:
                return self.norm(x)
            return RmsNorm.apply(x.flatten(0, -2), norm.weight, norm.eps).view(x.shape)

    def why_not_flat(self: Any, drops_padding: bool) -> str:
        """The model may have changed since its trial, and hooks must see the shapes and calls that they expect."""
        attention = self.config._attn_implementation
        if attention not in ("eager", "sdpa", "flex_attention", self.tried_attention) and "flash" not in attention:
            return f"its attention has been changed to {attention}"
        if must_be_called(self.rotary_emb) or (drops_padding and has_hooks(self.norm, _SHARDERS)):
            return "its rotary embedding or its last norm has a hook"
        for layer in self.layers:
            if _FlatLayer not in type(layer).__mro__:
                return f"a layer has been replaced by a {class_name(layer)}"
            if type(layer.self_attn).__module__ != type(self).__module__:
                return f"a layer's attention has been replaced by a {class_name(layer.self_attn)}"
            if has_foreign_forward(layer) or must_be_called(layer.self_attn) or must_be_called(layer.mlp):
                return "a layer, its attention or its MLP has a hook or a forward of someone else's"
            if drops_padding and any(has_hooks(module, _SHARDERS) for module in layer.modules()):
                return "a hook inside a layer would not see the padding"
        return why_not_fused(self)


def join_weights(decoder: Any) -> None:
    """For a model that we loaded, and whose storage is therefore ours."""
    for layer in decoder.layers:
        join_storage(_qkv(layer))
        join_storage(_gate_up(layer))


def fuse(decoder: Any) -> str:
    """Switch a described decoder to the fused halves if they pass their trial. Returns why not, or "".

    The kernels have trials of their own. This one is of the instance, so its verdict is not kept.
    """
    family = family_of(decoder)
    assert family is not None
    window = family.window(decoder.config)
    if failure := attempt(_matches_own_layer, decoder, window).failure:
        return f"the fused halves are off: {failure}"
    for layer in decoder.layers:
        extend(layer, _FlatLayer)
    extend(decoder, FlatDecoder)
    decoder.family, decoder.tried_attention = family, decoder.config._attn_implementation
    return ""


def _matches_own_layer(decoder: Any, window: int | None) -> bool:
    """Run two rows through the first layer both ways, and compare the output and the input's gradient."""
    layer, embedded, dtype = decoder.layers[0], decoder.embed_tokens.weight.dtype, matmul_dtype(decoder)
    device, width = running_device(layer), decoder.config.hidden_size
    make, layout = Samples(device, decoder.compute.stream(embedded, dtype, fused=False)), Layout.of((11, 5), device)
    x, grad = make.normal(16, width).requires_grad_(), make.normal(16, width)

    def own(row: Tensor, dtype: torch.dtype) -> Tensor:
        positions = torch.arange(len(row), device=row.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance >= (window or len(row)))
        mask = row.new_zeros(1, 1, *hidden.shape).masked_fill_(hidden, torch.finfo(row.dtype).min)
        # Flash attention takes no such mask, and is causal by itself.
        is_flash = "flash" in decoder.config._attn_implementation
        angles = decoder.rotary_emb(row, positions[None])
        with decoder.compute.around_own_layers(embedded, dtype, device):
            return layer(row[None], attention_mask=None if is_flash else mask, position_embeddings=angles)[0]

    def with_gradient(out: Tensor) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, x, grad.to(out))

    def own_results(stream: torch.dtype, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return with_gradient(torch.cat([own(row, dtype) for row in x.to(stream).split(list(layout.lengths))]))

    with autocast_to(x.device, None):
        ours = with_gradient(_run_halves(layer, x, flat_context(decoder.rotary_emb, layout, dtype), window))
    theirs = own_results(x.dtype, dtype)
    if (alike := agree(ours, theirs, dtype)) or dtype == torch.float32:
        return alike
    # Sharp attention magnifies rounding on both sides, so ask which is nearer to fp32.
    with decoder.compute.switched_to(torch.float32):
        exact = own_results(torch.float32, torch.float32)
    errors = [[(value - best).norm() for value in pair] for best, *pair in zip(exact, ours, theirs, strict=True)]
    return all(our_error <= 1.5 * their_error for our_error, their_error in errors)
