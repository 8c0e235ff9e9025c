"""Switches one decoder instance to the fused blocks.

The decoder gains a path for flat batches. Every other call, such as generation with a cache, runs transformers' code.
"""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.device import Device
from anytune.hardware.self_tests import attempt
from anytune.internals import attention_implementation
from anytune.model_types import TextDecoder
from anytune.models.families import (
    Family,
    attention_need,
    input_names,
    is_mixture,
    known_family,
    layer_shape,
    layers_of,
    reuses_keys,
    why_mlp_not_fused,
    why_not_fused,
)
from anytune.models.fused.features import Features, after_layer, embed
from anytune.models.fused.layer import (
    convolution_of,
    end_stream,
    needs_side_input,
    run_layer,
    side_inputs_by_layer,
    start_stream,
)
from anytune.models.fused.self_test import matches_own_code
from anytune.models.linears import matmul_dtype
from anytune.models.rotary import angles_of, rope_of_layer, rotary_of
from anytune.models.vocabulary import large_tables, tables_in_host
from anytune.nn.blocks import FlatContext, PrefixKVCache
from anytune.nn.compute import autocast_to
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
from anytune.ops.attend.choice import choose_attention
from anytune.ops.delta_rule import choose_delta_rule
from anytune.ops.layout import FlatBatch, Layout

# Packages whose hooks only shard or move a layer, and do not read its activations.
_SHARDERS = ("transformers.", "torch.", "deepspeed.", "accelerate.")


class _FlatLayer:
    """Mixin for a decoder layer. The fused path runs inside its `forward`, so that sharding hooks fire."""

    family: Family

    def forward(self: Any, *args: Any, flat: FlatContext | None = None, **kwargs: Any) -> Any:
        if flat is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return run_layer(self, self.family, flat, *args)


class FlatDecoder:
    """Mixin for a decoder that has passed the self-test of the fused blocks."""

    def forward(
        self: Any, *args: Any, flat_batch: FlatBatch | None = None, features: Features | None = None, **kwargs: Any
    ) -> Any:
        """With `flat_batch`, return the final hidden states of the positions that have a label."""
        if flat_batch is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        x, side = embed(self, flat_batch.input_ids, features)
        return self.run_flat(x, flat_batch.layout, flat_batch.label_positions, side=side, features=features, **kwargs)

    def run_flat(
        self: Any,
        x: Tensor,
        layout: Layout,
        keep: Tensor | None = None,
        recompute: Recompute | None = None,
        prefix_cache: PrefixKVCache | None = None,
        side: Tensor | None = None,
        features: Features | None = None,
    ) -> Tensor:
        """From embedded tokens, [..., width], to final hidden states: all of them, or those at `keep`.

        `side` is the family's side input, with the tokens along one dimension.
        """
        dtype, family, recompute = matmul_dtype(self), self.family, recompute or Recompute()
        assert side is not None or not needs_side_input(self, family), f"its layers need {family.side_input}"
        x, layers = start_stream(self, family, x, dtype), list(self.layers)[: self.config.num_hidden_layers]
        ropes = [rope_of_layer(self, index) for index in range(len(layers))]
        angles = {rope: angles_of(rotary_of(self), rope, layout) for rope in dict.fromkeys(ropes)}
        # Shared keys and values by layer type. Layers get them as arguments, where checkpointing and FSDP look.
        keys: dict[str | None, list[Tensor]] = {}
        with autocast_to(x.device, None):
            sides = side_inputs_by_layer(self, family, x, side)
            for index, (layer, rope) in enumerate(zip(layers, ropes, strict=True)):
                # Nothing reads the last layer's output at a position without a label.
                window, kept = family.window(self.config, index), keep if index == len(layers) - 1 else None
                flat = FlatContext(layout, dtype, angles[rope], window, recompute, prefix_cache, index, kept)
                if reuses_keys(family, layer):
                    more = [sides[index], *keys[rope]]
                else:
                    more = [] if side is None else [sides[index]]
                if isinstance(x := layer(x, *more, flat=flat), tuple):
                    x, *keys[rope] = x
                x = after_layer(x, features, flat)
            return end_stream(self, family, x)

    def why_not_flat(self: Any, drops_padding: bool) -> str:
        """Why this call must run the model's own layers; "" if it need not.

        The model may have changed since its self-test, and hooks must see the shapes and calls that they expect.
        """
        attention, family = attention_implementation(self.config), self.family
        if attention not in ("eager", "sdpa", "flex_attention", self.tested_attention) and "flash" not in attention:
            return f"its attention has been changed to {attention}"
        if is_watched(rotary_of(self)) or (drops_padding and has_hooks(getattr(self, family.last), _SHARDERS)):
            return "its rotary embedding or its last norm has a hook"
        for layer in map(unwrapped, self.layers):
            if _FlatLayer not in type(layer).__mro__:
                return f"a layer has been replaced by a {class_name(layer)}"
            mixer, mlp = getattr(layer, (names := family.mixer(layer)).block), getattr(layer, family.mlp.block)
            if package_of(unwrapped(mixer)) != package_of(self):
                return f"a layer's attention has been replaced by a {class_name(mixer)}"
            if names is family.recurrent and not _is_readable(family, mixer):
                return "a layer's convolution or gated norm is offloaded, has a hook, or has been replaced"
            # A mixture is called, whatever has been done to it.
            is_mlp_watched = must_be_called(mlp) and not is_mixture(family, layer)
            if has_foreign_forward(layer) or must_be_called(mixer) or is_mlp_watched:
                return "a layer, its attention or its MLP has a hook, a wrapper or a forward of someone else's"
            if drops_padding and any(has_hooks(module, _SHARDERS) for module in layer.modules()):
                return "a hook inside a layer would not see the padding"
        return why_not_fused(self)


def _is_readable(family: Family, mixer: Any) -> bool:
    """Whether a recurrent mixer's convolution and norm can be read. They cannot be called on flat rows."""
    conv, norm = convolution_of(family, mixer), getattr(mixer, "norm", mixer)
    # Compared by name, since a fully trained convolution has gained a mixin.
    is_own = class_name(conv) == "torch.nn.modules.conv.Conv1d" and package_of(norm) == package_of(mixer)
    return is_own and not (must_be_called(conv) or must_be_called(norm) or conv.weight.is_meta)


def join_weights(decoder: TextDecoder) -> None:
    """Store each block's input projections side by side. Only for models that anytune loaded itself."""
    family = known_family(decoder)
    for layer in decoder.layers:
        for names in (family.mixer(layer), family.mlp):
            if len(inputs := input_names(names, layer)) > 1:
                join_storage([getattr(getattr(layer, names.block), name) for name in inputs])


def fuse(decoder: TextDecoder) -> str:
    """Switch a decoder of a known family to the fused blocks if they pass their self-test. Returns why not, or "".

    The kernels have self-tests of their own. This one tests the instance, so its result is not cached.
    """
    family = known_family(decoder)
    if failure := attempt(matches_own_code, decoder, family).failure:
        return f"the fused blocks are off: {failure}"
    use_fused_blocks(decoder)
    return ""


def use_fused_blocks(decoder: TextDecoder) -> None:
    """Switch a decoder to the fused blocks, after it has passed their self-test here or on another rank."""
    family = known_family(decoder)
    for layer in decoder.layers:
        extend(layer, _FlatLayer)
        layer.family = family
    extend(decoder, FlatDecoder)
    decoder.family, decoder.tested_attention = family, attention_implementation(decoder.config)


def notes_on_layers(decoder: TextDecoder, device: Device, dtype: torch.dtype, moves_tables: bool = False) -> str:
    """The plan's remarks on a fused decoder; empty if all is fused and attention has one back end.

    `moves_tables` says that the large tables of a meta model will be kept in host memory.
    """
    family, layers, shape, notes = known_family(decoder), layers_of(decoder), layer_shape(decoder), []
    if reason := next(filter(None, (why_mlp_not_fused(family, layer) for layer in layers)), ""):
        notes.append(f"the MLP runs its own code, since {reason}")
    if shape.delta is not None:
        rule, why = choose_delta_rule(device, dtype, shape.delta)
        notes.append(f"the delta rule runs in {rule.backend}" + (f", {why}" if why else ""))
    if family.picks_keys and shape.heads:
        longest = decoder.config.indexer_budget
        notes.append(f"rows of more than {longest:,} tokens take the model's own sparse attention")
    if shape.heads and layer_shape(decoder, -1).head_dim not in (0, shape.head_dim):
        needs = attention_need(decoder, dtype), attention_need(decoder, dtype, index=-1)
        first, last = (choose_attention(device, need).backend for need in needs)
        if first != last:
            notes.append(f"heads of {needs[1].head_dim} take {last} attention")
    if tables := list(large_tables(decoder)) if moves_tables else tables_in_host(decoder):
        notes.append(f"{tables[0].rpartition('.')[2]} stays in the host, since the device's memory is short")
    return "; ".join(notes)
