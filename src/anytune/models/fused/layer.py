"""Runs one decoder layer on a flat batch, as its family describes it: a token mixer, and then an MLP block.

A block whose tensors can be read from its modules is fused. Any other block calls its modules one by one, and says why.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.internals import untracked_view
from anytune.model_types import DecoderLayer, TextDecoder
from anytune.models.families import (
    BlockNames,
    Family,
    delta_heads,
    exports_keys,
    has_dense_and_experts,
    head_counts,
    input_names,
    is_geglu,
    is_mixture,
    reuses_keys,
    why_mlp_not_fused,
)
from anytune.models.fused.reading import (
    UnreadableError,
    activation_dtype,
    call_in_turn,
    finish_block,
    module_autocast,
    normed,
    read_block,
    read_norm,
)
from anytune.models.rotary import query_scales
from anytune.nn.attention import Heads, SharedKeys, attention_block
from anytune.nn.blocks import BlockWeights, FlatContext, mlp_block
from anytune.nn.compute import enter_scaled
from anytune.nn.instances import must_be_called, package_of
from anytune.nn.kv_cache import CachedContext
from anytune.nn.recompute import recomputed
from anytune.nn.recurrent import (
    DeltaNet,
    GatedConv,
    GatedDeltaNet,
    Mix,
    cached_delta_net,
    cached_gated_conv,
    recurrent_block,
)
from anytune.nn.stream import Norm, Normed
from anytune.notices import notify_once
from anytune.ops.attend.plain import Scoring
from anytune.ops.autograd import GradScale


def run_layer(
    layer: DecoderLayer,
    family: Family,
    flat: FlatContext,
    x: Tensor,
    side: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
) -> Any:
    """The layer's output; or a tuple of that, its keys and its values, if later layers read those.

    `side` is this layer's side input, and `k` and `v` are an earlier layer's keys and values.
    """
    flat, is_exporting = flat.on(x.device), exports_keys(family, layer)

    def run(x: Tensor, is_replay: bool) -> tuple[Tensor, ...]:
        shared = None
        if is_exporting:
            shared = SharedKeys()
        elif k is not None and v is not None:
            shared = SharedKeys((k, v))
        if family.connections is not None:
            x = x if side is None else _with_n_grams(layer, x, side, flat)
            first, second = (getattr(layer, name) for name in family.connections)
            x = _hyper_connected(first, lambda x: mixer_block(layer, family, x, flat), x, flat)
            return (_hyper_connected(second, lambda x: any_mlp(layer, family, x, flat), x, flat),)
        # Recomputation may skip the MLP's output only if nothing after it is kept for backward.
        x = any_mlp(layer, family, mixer_block(layer, family, x, flat, shared), flat, is_replay and side is None)
        if side is not None:
            x = _with_layer_input(layer, family, x, flat.kept(side), flat)
        if family.layer_scale is not None:
            x = x * getattr(layer, family.layer_scale).to(x)
        return (x, *shared.pair) if is_exporting and shared and shared.pair else (x,)

    if flat.layer < flat.recompute.layers and torch.is_grad_enabled():
        flat = flat.for_replay()
        out, *keys = recomputed(run, x.flatten(0, -2), flat.recompute.offload)
    else:
        out, *keys = run(x.flatten(0, -2), False)
    # FSDP2 warns of a layer that returns a view.
    if flat.keep is None and (x.ndim > 2 or family.connections is not None):
        out = untracked_view(out, x.shape)
    return (out, *keys) if is_exporting else out


def mixer_block(
    layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext, shared: SharedKeys | None = None
) -> Tensor:
    """Run the layer's token mixer. The result includes `x`, unless the family has several residual streams."""
    if family.mixer(layer) is not family.attention:
        return _recurrent(layer, family, x, flat)
    if family.picks_keys and flat.layout.longest > layer.self_attn.config.indexer_budget:
        return _sparse_attention(layer.self_attn, x, flat)
    return _attention(layer, family, x, flat, shared)


def scoring_of(layer: DecoderLayer, family: Family, window: int | None) -> Scoring:
    mixer = layer.self_attn
    sinks, both_ways = mixer.sinks if family.has_sinks else None, family.both_ways(mixer.config, window)
    return Scoring(mixer.scaling, window, family.cap(mixer.config), sinks, both_ways=both_ways)


def _head_norm_names(layer: DecoderLayer, family: Family) -> tuple[str, ...]:
    return family.head_norms[:1] if reuses_keys(family, layer) else family.head_norms


def read_attention(layer: DecoderLayer, family: Family, scales: Tensor | None = None) -> tuple[BlockWeights, Heads]:
    """The attention block's tensors and heads, or UnreadableError."""
    block = read_block(layer, family, family.attention, family.connections is None)
    mixer, norms = layer.self_attn, list[Norm]()
    for name in _head_norm_names(layer, family):
        norms.append(read_norm(mixer, name, family, norms[0] if norms else None))
    counts = head_counts(family, layer)
    return block, Heads(counts, mixer.head_dim, norms, scales, family.gates_attention, len(block.inputs) == 2)


def _attention(layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext, shared: SharedKeys | None) -> Tensor:
    mixer, names, scoring = layer.self_attn, family.attention, scoring_of(layer, family, flat.window)
    scales = query_scales(mixer.config, flat.layout) if family.scales_queries else None
    try:
        block, heads = read_attention(layer, family, scales)
    except UnreadableError as error:
        error.notify("an attention block")
    else:
        return attention_block(x, block, heads, scoring, flat, shared)

    counts, adds, norm_names = head_counts(family, layer), family.connections is None, _head_norm_names(layer, family)
    # The same computation, through the block's own modules.
    with module_autocast(x, flat):
        hidden, inputs = call_in_turn(layer, x[None], names.before), input_names(names, layer)
        heads = Heads(counts, mixer.head_dim, (), None, family.gates_attention, len(inputs) == 2)
        projected = torch.cat([getattr(mixer, name)(hidden) for name in inputs], dim=-1)
        projected = projected.unflatten(-1, (-1, mixer.head_dim))
        parts = [projected.index_select(2, places) for places in heads.places(x.device)]
        for index, norm in enumerate(getattr(mixer, name) for name in norm_names):
            is_per_head = len(getattr(mixer, norm_names[0]).weight) == mixer.head_dim
            parts[index] = norm(parts[index] if is_per_head else parts[index].flatten(2)).view(parts[index].shape)
    q, k, v, *gate = (part[0].to(activation_dtype(x, flat)) for part in parts)
    if flat.angles is not None:
        q, k = flat.angles.rotated(q), flat.angles.rotated(k) if counts[1] else k
    if scales is not None:
        q = (q * scales).to(q.dtype)
    k, v = flat.after_prefix(k, v) if shared is None else shared.instead_of(k, v, flat)
    mixed = flat.attend(q, k.to(q.dtype), v.to(q.dtype), scoring)
    if gate:
        mixed = mixed * flat.kept(gate[0].flatten(1)).sigmoid()
    with module_autocast(x, flat):
        return finish_block(layer, family, names, flat.kept(x), getattr(mixer, names.output)(mixed[None]), adds)


def _by_row(flat: FlatContext, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each row, its part of each tensor as a batch of one."""
    return zip(*(each[None].split(list(flat.layout.lengths), dim=1) for each in tensors), strict=True)


def sparse_mask(mixer: Any, row: Tensor) -> Tensor:
    """The mask that attention with an indexer takes, for one row of [1, tokens, width]."""
    # In transformers 5.18 that is a plain causal mask.
    if (create := vars(sys.modules[package_of(mixer)]).get("create_compression_mask")) is None:
        return row.new_full((1, 1, row.shape[1], row.shape[1]), torch.finfo(row.dtype).min).triu_(1)
    return create(config=mixer.config, inputs_embeds=row, attention_mask=None, cache=None)


def _sparse_attention(mixer: Any, x: Tensor, flat: FlatContext) -> Tensor:
    """Run the model's own sparse attention row by row. Only rows above the indexer's budget need it."""
    notify_once(
        f"in a batch with a row of more than {mixer.config.indexer_budget:,} tokens, the model's own sparse attention "
        "runs row by row. Its memory grows with the square of a row's length."
    )
    assert flat.angles is not None
    angles = (each.tile(2).to(activation_dtype(x, flat)) for each in (flat.angles.cos, flat.angles.sin))
    rows = _by_row(flat, x, *angles)
    with module_autocast(x, flat):
        outputs = [mixer(row, (cos, sin), attention_mask=sparse_mask(mixer, row))[0] for row, cos, sin in rows]
    return flat.kept(torch.cat(outputs, dim=1)[0].to(x))


def convolution_of(family: Family, mixer: Any) -> Any:
    return mixer.conv if family.recurrence == "convolution" else mixer.conv1d


def _recurrence_of(family: Family, mixer: Any, flat: FlatContext) -> Mix:
    """The function that a recurrent mixer computes between its input and output projections."""
    conv = convolution_of(family, mixer)

    def mix(projected: Tensor, scale: GradScale) -> Tensor:
        taps = enter_scaled(conv.weight, scale)[:, 0].T.contiguous()
        bias = None if conv.bias is None else enter_scaled(conv.bias, scale)
        if family.recurrence == "convolution":
            if isinstance(flat, CachedContext):
                return cached_gated_conv(projected, taps, bias, flat)
            return GatedConv.apply(projected, taps, bias, flat.layout)
        norm = mixer.norm
        net = DeltaNet(delta_heads(mixer), norm.variance_epsilon, vars(norm).get("activation") != "sigmoid")
        log_rate, step_bias, weight = (enter_scaled(x, scale) for x in (mixer.A_log, mixer.dt_bias, norm.weight))
        in_order = net.ungrouped(projected) if family.recurrence == "delta by key head" else projected
        inputs = in_order, taps, bias, log_rate, step_bias, weight, net
        if isinstance(flat, CachedContext):
            return cached_delta_net(*inputs, flat)
        return GatedDeltaNet.apply(*inputs, flat.layout)

    return mix


def _recurrent(layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    names, adds = family.mixer(layer), family.connections is None
    mixer = getattr(layer, names.block)
    try:
        block = read_block(layer, family, names, adds)
    except UnreadableError as error:
        error.notify("a recurrent block")
    else:
        return recurrent_block(x, block, _recurrence_of(family, mixer, flat), flat)
    with module_autocast(x, flat):
        hidden = call_in_turn(layer, x[None], names.before)
        projected = torch.cat([getattr(mixer, name)(hidden)[0] for name in names.inputs], dim=1)
    mixed = flat.kept(_recurrence_of(family, mixer, flat)(projected.to(activation_dtype(x, flat)), GradScale()))
    with module_autocast(x, flat):
        return finish_block(layer, family, names, flat.kept(x), getattr(mixer, names.output)(mixed[None]), adds)


def read_mlp(layer: DecoderLayer, family: Family, names: BlockNames, adds: bool) -> BlockWeights:
    """The dense MLP block's tensors, or UnreadableError."""
    if reason := why_mlp_not_fused(family, layer):
        raise UnreadableError(reason)
    if family.activation and must_be_called(getattr(getattr(layer, names.block), family.activation)):
        raise UnreadableError("its activation has a hook")
    return read_block(layer, family, names, adds)


def _dense_mlp(
    layer: DecoderLayer,
    family: Family,
    names: BlockNames,
    x: Tensor,
    flat: FlatContext,
    adds: bool,
    is_replay: bool = False,
) -> Tensor:
    mlp = getattr(layer, names.block)
    try:
        block = read_mlp(layer, family, names, adds)
    except UnreadableError as error:
        error.notify("an MLP block")
    else:
        return mlp_block(x, block, is_geglu(family, layer), flat, is_replay)
    with module_autocast(x, flat):
        return finish_block(layer, family, names, x, mlp(call_in_turn(layer, x[None], names.before)), adds)


def _mixture_mlp(layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    names = family.mlp
    if names.before is None:
        return flat.call(getattr(layer, names.block), x[None])[0].to(x)
    try:
        norm = read_norm(layer, names.before, family)
    except UnreadableError as error:
        error.notify("an MLP block")
        routed = call_in_turn(layer, x[None], names.before)[0]
    else:
        routed, x = Normed.apply(x, norm, *norm.parameters)
    return x + flat.call(getattr(layer, names.block), routed[None])[0].to(x)


def _dense_and_experts_mlp(layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    """Gemma 4's dense MLP plus its experts, each with its own norms. The router reads the raw stream."""

    def experts(x: Tensor) -> Tensor:
        with module_autocast(x, flat):
            _, weights, chosen = layer.router(x)
        y = flat.call(layer.experts, normed(layer, "pre_feedforward_layernorm_2", family, x), chosen, weights)
        return normed(layer, "post_feedforward_layernorm_2", family, y.to(x))

    dense = _dense_mlp(layer, family, replace(family.mlp, after="post_feedforward_layernorm_1"), x, flat, adds=False)
    return x + normed(layer, "post_feedforward_layernorm", family, dense + flat.as_mlp(experts, x)).to(x)


def any_mlp(layer: DecoderLayer, family: Family, x: Tensor, flat: FlatContext, is_replay: bool = False) -> Tensor:
    is_routed, is_both = is_mixture(family, layer), has_dense_and_experts(layer)
    if not (is_routed or is_both):
        return _dense_mlp(layer, family, family.mlp, x, flat, family.connections is None, is_replay)
    # The last layer keeps no token if the batch has no label, and a mixture cannot reshape an empty input.
    if not len(x):
        return x
    if is_both:
        return _dense_and_experts_mlp(layer, family, x, flat)
    return flat.as_mlp(lambda x: _mixture_mlp(layer, family, x, flat), x)


def _hyper_connected(connection: Any, block: Callable[[Tensor], Tensor], x: Tensor, flat: FlatContext) -> Tensor:
    """Run a block on a mix of the residual streams that lie side by side in `x`, and add its output to each."""
    with module_autocast(x, flat):
        mixed, _, weights = (each[0] for each in connection(x[None]))
    y = block(mixed.to(x.dtype))
    # The last layer's mixer gives only the kept positions.
    if len(y) != len(x):
        x, weights = flat.kept(x), flat.kept(weights)
    return torch.addcmul(x.unflatten(1, (-1, y.shape[1])), weights[..., None].to(x), y[:, None]).flatten(1)


def _with_n_grams(layer: DecoderLayer, x: Tensor, ids: Tensor, flat: FlatContext) -> Tensor:
    """Add Qwen4's n-gram embeddings, row by row, since the module hashes and convolves over earlier tokens."""
    with module_autocast(x, flat):
        return x + torch.cat([layer.ple(*row, None) for row in _by_row(flat, x, ids)], dim=1)[0].to(x)


def _with_layer_input(layer: DecoderLayer, family: Family, x: Tensor, embedded: Tensor, flat: FlatContext) -> Tensor:
    """Add Gemma 4's per-layer embedding to the residual stream."""
    with module_autocast(x, flat):
        y = layer.per_layer_projection(layer.act_fn(layer.per_layer_input_gate(x[None])) * embedded)
    return x + normed(layer, "post_per_layer_input_norm", family, y.to(x))[0].to(x)


def start_stream(decoder: TextDecoder, family: Family, embedded: Tensor, dtype: torch.dtype) -> Tensor:
    """The residual stream that the first layer reads, made from the embedded tokens."""
    x = embedded.to(decoder.compute.stream(embedded.dtype, dtype, fused=True))
    if family.connections is not None:
        return x.tile(decoder.config.hc_count)
    return x * decoder.embedding_multiplier if family.has_multipliers else x


def end_stream(decoder: TextDecoder, family: Family, x: Tensor) -> Tensor:
    """The head's input, from the last layer's output."""
    return normed(decoder, family.last, family, x) if family.connections is None else getattr(decoder, family.last)(x)


def needs_side_input(decoder: TextDecoder, family: Family) -> bool:
    if family.side_input == "per_layer_inputs":
        return bool(decoder.hidden_size_per_layer_input)
    return family.side_input is not None and bool(decoder.config.ple_layer_ids)


def side_input_of(decoder: TextDecoder, family: Family, ids: Tensor) -> Tensor | None:
    """Compute the decoder's argument that `family.side_input` names, from token ids of any shape."""
    if not needs_side_input(decoder, family):
        return None
    return decoder.get_per_layer_inputs(ids, None) if family.side_input == "per_layer_inputs" else ids


def side_inputs_by_layer(decoder: TextDecoder, family: Family, x: Tensor, side: Tensor | None) -> list[Tensor | None]:
    """Each layer's side input. `x` is the first layer's input, and `side` has its tokens in one dimension."""
    if side is None:
        return [None] * len(decoder.layers)
    if family.side_input == "per_layer_inputs":
        return list(decoder.project_per_layer_inputs(x.flatten(0, -2), side).unbind(1))
    return [None if layer.ple is None else side for layer in decoder.layers]
