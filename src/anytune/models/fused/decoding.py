"""Runs a fused decoder and its head on the steps of generation, over a cache that is allocated once."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anytune.hardware.arena import SMALL_SLAB_BYTES, Arena, allocating_from, empty
from anytune.kernels.cpu.graphs import Graphs
from anytune.model_types import CausalLM, DecoderLayer, TextDecoder
from anytune.models.families import (
    delta_heads,
    has_dense_and_experts,
    head_counts,
    is_geglu,
    is_mixture,
    known_family,
    layers_of,
    reuses_keys,
)
from anytune.models.fused.decoder import FlatDecoder
from anytune.models.fused.features import Features, after_layer, embed
from anytune.models.fused.layer import (
    any_mlp,
    convolution_of,
    end_stream,
    mixer_block,
    needs_side_input,
    read_attention,
    read_mlp,
    scoring_of,
    side_inputs_by_layer,
    start_stream,
)
from anytune.models.fused.reading import UnreadableError
from anytune.models.linears import matmul_dtype
from anytune.models.rotary import angles_of, query_scales, rope_of_layer, rotary_of
from anytune.models.vision import vision_of
from anytune.nn.bound import Block, bind_attention, bind_mlp, example_like
from anytune.nn.compute import autocast_to
from anytune.nn.instances import has_hooks, must_be_called, running_device
from anytune.nn.kv_cache import CachedContext, Step
from anytune.nn.linear import FastLinear
from anytune.ops.layout import Layout
from anytune.ops.losses import LogitTransform
from anytune.ops.projection import Joined


def why_no_fused_decoding(model: CausalLM, longest_row: int) -> str:
    """Why a model has to generate through its own layers; "" if it need not."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if not isinstance(decoder, FlatDecoder):
        return "its layers are not fused"
    if reason := decoder.why_not_flat(drops_padding=True):
        return reason
    if (vision := vision_of(model)) is not None and vision.why_not_fused:
        return vision.why_not_fused
    if any(has_hooks(module) for module in (model, model.base_model, model.get_decoder())):
        return "it has a hook"
    if not isinstance(head, FastLinear) or head.projection() is None or must_be_called(head):
        return "its head has a hook, or is more than a linear layer with plain LoRA"
    return _why_no_cache(model.get_decoder(), running_device(head), longest_row)


def _why_no_cache(decoder: TextDecoder, device: torch.device, longest_row: int) -> str:
    family = known_family(decoder)
    if any(must_be_called(layer) or running_device(layer) != device for layer in decoder.layers):
        return "its layers are offloaded, or on several devices"
    if family.side_input == "ple_input_ids" and needs_side_input(decoder, family):
        return "its n-gram embeddings read earlier tokens"
    if family.picks_keys and longest_row > decoder.config.indexer_budget:
        return f"rows of more than {decoder.config.indexer_budget:,} tokens need its own sparse attention"
    return ""


class CacheShape(NamedTuple):
    """One tensor of a layer's cache, without its first dimension."""

    # Whether that dimension counts tokens, and not rows.
    is_per_token: bool
    shape: tuple[int, ...]
    dtype: torch.dtype


def cache_shapes(decoder: TextDecoder, dtype: torch.dtype) -> Iterator[list[CacheShape]]:
    """The tensors that each layer caches. A layer that reads an earlier layer's keys has none."""
    family = known_family(decoder)
    for layer in layers_of(decoder):
        mixer = getattr(layer, family.mixer(layer).block)
        if family.mixer(layer) is family.attention:
            kv_heads = head_counts(family, layer)[1]
            yield [CacheShape(True, (2, kv_heads, mixer.head_dim), dtype)] if kv_heads else []
            continue
        width, _, taps = convolution_of(family, mixer).weight.shape
        shapes = [CacheShape(False, (taps - 1, width), dtype)]
        if family.recurrence != "convolution":
            heads = delta_heads(mixer)
            shapes.append(CacheShape(False, (heads.value_heads, heads.key_dim, heads.value_dim), torch.float32))
        yield shapes


class _Layer(NamedTuple):
    module: DecoderLayer
    flat: CachedContext
    rope: str | None
    reuses_keys: bool
    # The token mixer and the MLP. None for a layer that does more than run those in turn, and so is called whole.
    blocks: tuple[Block, Block] | None


class CachedDecoder:
    """A model in evaluation mode with its cache. It reads the weights where they lie when it is made."""

    def __init__(self, model: CausalLM, transform: LogitTransform, slots: int, rows: int, prepacks: bool) -> None:
        self._decoder = decoder = model.get_decoder()
        self._family, self._dtype, self._transform = known_family(decoder), matmul_dtype(decoder), transform
        head: Any = model.get_output_embeddings()
        self.device = running_device(head)
        embedded = decoder.embed_tokens(torch.zeros(1, dtype=torch.int64, device=self.device))
        stream = start_stream(decoder, self._family, embedded, self._dtype)
        self._layers: list[_Layer] = []
        self._states: list[Tensor] = []
        by_rope: dict[str | None, list[Tensor]] = {}
        # Arenas have huge pages. Other engines may go on using the prepacked weights, so those get their own.
        for_cache, for_weights = Arena(SMALL_SLAB_BYTES), Arena(SMALL_SLAB_BYTES)
        for index, (layer, shapes) in enumerate(
            zip(layers_of(decoder), cache_shapes(decoder, self._dtype), strict=True)
        ):
            with allocating_from(for_cache):
                own = [empty(stream, (slots if x.is_per_token else rows, *x.shape), x.dtype) for x in shapes]
            self._states += [tensor for tensor, x in zip(own, shapes, strict=True) if not x.is_per_token]
            window, rope = self._family.window(decoder.config, index), rope_of_layer(decoder, index)
            flat = CachedContext(Layout.of([1], self.device), self._dtype, window=window, layer=index)
            flat.cache = by_rope[rope] = own or by_rope[rope]
            flat.prepacks = prepacks
            with allocating_from(for_weights):
                blocks = self._blocks(layer, flat, stream)
            self._layers.append(_Layer(layer, flat, rope, reuses_keys(self._family, layer), blocks))
        example = example_like(stream, (projection := head.projection()).weight.shape[1])
        with allocating_from(for_weights):
            self._head = Joined([projection], self._dtype).bound(example, prepacks)
        # Other layers read more of a step than a graph is told of.
        are_usual = all(x.blocks for x in self._layers) and not (self._states or self._family.scales_queries)
        self.graphs = Graphs(are_usual and stream.is_cpu)

    def _blocks(self, layer: DecoderLayer, flat: CachedContext, stream: Tensor) -> tuple[Block, Block] | None:
        """Each block is bound to its weights if it is of the usual kind, and otherwise runs as it does in training."""
        family = self._family
        if family.connections or family.shares_keys or family.side_input or family.layer_scale:
            return None
        mixer: Block = functools.partial(mixer_block, layer, family, flat=flat)
        mlp: Block = functools.partial(any_mlp, layer, family, flat=flat)
        with suppress(UnreadableError):
            if family.mixer(layer) is family.attention:
                scoring = scoring_of(layer, family, flat.window)
                mixer = bind_attention(*read_attention(layer, family), scoring, flat, stream)
        with suppress(UnreadableError):
            if not (is_mixture(family, layer) or has_dense_and_experts(layer)):
                mlp = bind_mlp(read_mlp(layer, family, family.mlp, True), is_geglu(family, layer), flat, stream)
        return mixer, mlp

    def forget(self, place: int) -> None:
        """Start a new row at this place among the recurrent states."""
        for states in self._states:
            states[place].zero_()

    def logits(self, ids: Tensor, step: Step, keep: Tensor | None, features: Features | None = None) -> Tensor:
        """The fp32 logits after each of the step's tokens, or after those at `keep`."""
        decoder, family, layout = self._decoder, self._family, step.layout
        angles = {rope: angles_of(rotary_of(decoder), rope, layout) for rope in {x.rope for x in self._layers}}
        scales = query_scales(decoder.config, layout) if family.scales_queries else None
        self._layers[-1].flat.keep = keep

        def through_layers(x: Tensor) -> Tensor:
            # Keys and values that later layers read, by layer type.
            keys: dict[str | None, list[Tensor]] = {}
            for (layer, flat, rope, reuses, blocks), side in zip(self._layers, sides, strict=False):
                flat.step, flat.layout, flat.angles, flat.query_scales = step, layout, angles[rope], scales
                if blocks is not None:
                    x = blocks[1](blocks[0](x))
                elif isinstance(x := layer(x, side, *(keys[rope] if reuses else ()), flat=flat), tuple):
                    x, *keys[rope] = x
                x = after_layer(x, features, flat)
            return x

        with autocast_to(self.device, None):
            x, side = embed(decoder, ids, features)
            x = start_stream(decoder, family, x, self._dtype)
            sides = side_inputs_by_layer(decoder, family, x, side)
            if step.only_decodes:
                turns = [tensor for each in angles.values() if each for tensor in (each.cos, each.sin)]
                x = self.graphs.run(functools.partial(through_layers, x), [x, *step.tables, *turns])
            else:
                x = through_layers(x)
            logits = self._head(end_stream(decoder, family, x).contiguous(), None).float()
        return logits if self._transform == LogitTransform() else self._transform(logits)
