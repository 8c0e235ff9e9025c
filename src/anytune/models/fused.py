"""Puts one decoder instance on the fused halves.

The instance's class becomes a subclass that adds a path for flat batches. Every other call, such as
generation with a cache, still runs transformers' own code, and no other instance changes.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from anytune.models.families import family_of, mlp_fits
from anytune.models.rotary import flat_context
from anytune.nn.halves import AttentionShape, FlatContext, Norm, attention_half, mlp_half
from anytune.nn.linear import join_storage
from anytune.ops.dispatch import Samples, agree, why_untrusted
from anytune.ops.layout import FlatBatch, Layout
from anytune.ops.rms_norm import rms_norm


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _qkv(layer: Any) -> list[Any]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _gate_up(layer: Any) -> list[Any]:
    return [layer.mlp.gate_proj, layer.mlp.up_proj]


def _run_halves(layer: Any, x: Tensor, flat: FlatContext, window: int | None, keep: Tensor | None = None) -> Tensor:
    mixer = layer.self_attn
    qkv = [linear.projection() for linear in _qkv(layer)]
    shape = AttentionShape(mixer.head_dim, mixer.scaling, window)
    x = attention_half(x, _norm(layer.input_layernorm), qkv, mixer.o_proj.projection(), shape, flat)
    if keep is not None:
        x = x.index_select(0, keep)
    if not mlp_fits(mixer.config):
        return x + layer.mlp(layer.post_attention_layernorm(x))
    gate_up = [linear.projection() for linear in _gate_up(layer)]
    return mlp_half(x, _norm(layer.post_attention_layernorm), gate_up, layer.mlp.down_proj.projection())


class _FlatLayer:
    def forward(self, *args: Any, flat: FlatContext | None = None, **kwargs: Any) -> Any:
        if flat is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return _run_halves(self, args[0], flat, **kwargs)


class _FlatDecoder:
    def forward(self: Any, *args: Any, flat_batch: FlatBatch | None = None, **kwargs: Any) -> Any:
        """With `flat_batch`, the final hidden states of the positions that have a target."""
        if flat_batch is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        flat = flat_context(self.rotary_emb, flat_batch.layout)
        x = self.embed_tokens(flat_batch.input_ids)
        for layer in self.layers:
            # Nothing reads the last MLP's output at a position without a target.
            keep = flat_batch.target_positions if layer is self.layers[-1] else None
            x = layer(x, flat=flat, window=self.attention_window, keep=keep)
        return rms_norm(x, self.norm.weight, self.norm.variance_epsilon)


@functools.cache
def _subclass(mixin: type, original: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": __name__})


def fuse(decoder: Any) -> str:
    """Switch a described decoder to the fused halves if they pass their trial. Returns why not, or ""."""
    family = family_of(decoder)
    assert family is not None
    window = family.window(decoder.config)
    for layer in decoder.layers:
        join_storage(_qkv(layer))
        join_storage(_gate_up(layer))
    if reason := why_untrusted(lambda: _matches_own_layer(decoder, window)):
        return f"the fused halves are off: {reason}"
    for layer in decoder.layers:
        layer.__class__ = _subclass(_FlatLayer, layer.__class__)
    decoder.__class__ = _subclass(_FlatDecoder, decoder.__class__)
    decoder.attention_window = window
    return ""


@torch.enable_grad()
def _matches_own_layer(decoder: Any, window: int | None) -> bool:
    """Run two rows through the first layer both ways, and compare the output and the input's gradient."""
    layer, weight = decoder.layers[0], decoder.embed_tokens.weight
    make, layout = Samples(weight.device, weight.dtype), Layout.of((11, 5), weight.device)
    x, grad = make.normal(16, weight.shape[1]).requires_grad_(), make.normal(16, weight.shape[1])

    def own(row: Tensor) -> Tensor:
        positions = torch.arange(len(row), device=row.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance >= (window or len(row)))
        mask = row.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(row.dtype).min)
        angles = decoder.rotary_emb(row, positions[None])
        return layer(row[None], attention_mask=mask[None, None], position_embeddings=angles)[0]

    expected = torch.cat([own(row) for row in x.split(list(layout.lengths))])
    actual = _run_halves(layer, x, flat_context(decoder.rotary_emb, layout), window)
    results = [(out, *torch.autograd.grad(out, x, grad)) for out in (actual, expected)]
    return agree(results[0], results[1], weight.dtype)
