"""Puts one decoder instance on the fused halves.

It gains a path for flat batches. Every other call, such as generation with a cache, still runs transformers' code.
"""

from typing import Any

from torch import Tensor

from anytune.hardware.trials import attempt
from anytune.models.families import Family, described, is_mixture, why_not_fused
from anytune.models.layer_halves import norm_of, run_halves, start_stream
from anytune.models.layer_trial import matches_own_code
from anytune.models.linears import matmul_dtype
from anytune.models.rotary import angles_of, rope_of_layer
from anytune.nn.compute import autocast_to
from anytune.nn.halves import FlatContext
from anytune.nn.held_keys import HeldKeys
from anytune.nn.instances import (
    class_name,
    extend,
    has_foreign_forward,
    has_hooks,
    is_watched,
    must_be_called,
    package_of,
)
from anytune.nn.linear import join_storage
from anytune.nn.recompute import Recompute
from anytune.nn.sharders import unwrapped
from anytune.ops.layout import FlatBatch, Layout
from anytune.ops.norms import RmsNorm

# Their hooks on a layer shard it or move it, and do not read its activations.
_SHARDERS = ("transformers.", "torch.", "deepspeed.", "accelerate.")


class _FlatLayer:
    family: Family

    def forward(self, *args: Any, flat: FlatContext | None = None, **kwargs: Any) -> Any:
        if flat is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return run_halves(self, self.family, args[0], flat)


class FlatDecoder:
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
        dtype, family, recompute = matmul_dtype(self), self.family, recompute or Recompute()
        x, layers = start_stream(self, family, x, dtype), list(self.layers)[: self.config.num_hidden_layers]
        ropes = [rope_of_layer(self, index) for index in range(len(layers))]
        angles = {rope: angles_of(self.rotary_emb, rope, layout) for rope in dict.fromkeys(ropes)}
        with autocast_to(x.device, None):
            for index, (layer, rope) in enumerate(zip(layers, ropes, strict=True)):
                # Nothing reads the last layer's output at a position without a target.
                window, kept = family.window(self.config, index), keep if index == len(layers) - 1 else None
                x = layer(x, flat=FlatContext(layout, dtype, angles[rope], window, recompute, held, index, kept))
            if (norm := norm_of(self.norm, self, family)) is None or norm.weight.device != x.device:
                return self.norm(x)
            return RmsNorm.apply(x.flatten(0, -2), norm.weight, norm.eps, norm.offset).view(x.shape)

    def why_not_flat(self: Any, drops_padding: bool) -> str:
        """The model may have changed since its trial, and hooks must see the shapes and calls that they expect."""
        attention = self.config._attn_implementation
        if attention not in ("eager", "sdpa", "flex_attention", self.tried_attention) and "flash" not in attention:
            return f"its attention has been changed to {attention}"
        if is_watched(self.rotary_emb) or (drops_padding and has_hooks(self.norm, _SHARDERS)):
            return "its rotary embedding or its last norm has a hook"
        for layer in map(unwrapped, self.layers):
            if _FlatLayer not in type(layer).__mro__:
                return f"a layer has been replaced by a {class_name(layer)}"
            if package_of(unwrapped(layer.self_attn)) != package_of(self):
                return f"a layer's attention has been replaced by a {class_name(layer.self_attn)}"
            if has_foreign_forward(layer) or must_be_called(layer.self_attn) or must_be_called(layer.mlp):
                return "a layer, its attention or its MLP has a hook, a wrapper or a forward of someone else's"
            if drops_padding and any(has_hooks(module, _SHARDERS) for module in layer.modules()):
                return "a hook inside a layer would not see the padding"
        return why_not_fused(self)


def join_weights(decoder: Any) -> None:
    """For a model that we loaded, and whose storage is therefore ours."""
    family = described(decoder)
    for layer in decoder.layers:
        for names in [family.attention] if is_mixture(family, layer) else [family.attention, family.mlp]:
            if len(names.inputs) > 1:
                join_storage([getattr(getattr(layer, names.block), name) for name in names.inputs])


def fuse(decoder: Any) -> str:
    """Switch a described decoder to the fused halves if they pass their trial. Returns why not, or "".

    The kernels have trials of their own. This one is of the instance, so its verdict is not kept.
    """
    family = described(decoder)
    if failure := attempt(matches_own_code, decoder, family).failure:
        return f"the fused halves are off: {failure}"
    put_on_halves(decoder)
    return ""


def put_on_halves(decoder: Any) -> None:
    """For a decoder that has passed its trial, here or in another process."""
    family = described(decoder)
    for layer in decoder.layers:
        extend(layer, _FlatLayer)
        layer.family = family
    extend(decoder, FlatDecoder)
    decoder.family, decoder.tried_attention = family, decoder.config._attn_implementation
