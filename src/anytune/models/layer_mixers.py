"""Runs the first half of a decoder layer: attention, or a hybrid's recurrent mixer."""

import sys
from typing import Any

import torch
from torch import Tensor

from anytune.models.families import Family, delta_heads, head_counts, input_names
from anytune.models.layer_reading import (
    UnreadableError,
    between_modules,
    calling_modules,
    end_by_modules,
    read_half,
    read_norm,
    through,
)
from anytune.models.rotary import query_scales
from anytune.nn.attention import Heads, SharedKeys, attention_half
from anytune.nn.halves import FlatContext
from anytune.nn.instances import package_of
from anytune.nn.recurrent import DeltaNet, GatedConv, GatedDeltaNet, Mix, recurrent_half
from anytune.nn.stream import Norm
from anytune.nn.stretch import entered
from anytune.notices import notify_once
from anytune.ops.attend.plain import Scoring
from anytune.ops.fp16_scale import GradScale


def mixer_half(layer: Any, family: Family, x: Tensor, flat: FlatContext, shared: SharedKeys | None = None) -> Tensor:
    """Where the layer's connections join the result to the stream, `x` is not added."""
    if family.mixer(layer) is not family.attention:
        return _recurrent_half(layer, family, x, flat)
    if family.picks_keys and flat.layout.longest > layer.self_attn.config.indexer_budget:
        return _sparse_attention(layer.self_attn, x, flat)
    return _attention_half(layer, family, x, flat, shared)


def _attention_half(layer: Any, family: Family, x: Tensor, flat: FlatContext, shared: SharedKeys | None) -> Tensor:
    mixer, names, config = layer.self_attn, family.attention, layer.self_attn.config
    scoring = Scoring(mixer.scaling, flat.window, family.cap(config), mixer.sinks if family.has_sinks else None)
    counts, adds = head_counts(family, layer), family.connections is None
    scales = query_scales(config, flat.layout) if family.scales_queries else None
    norm_names = family.head_norms if counts[1] else family.head_norms[:1]
    try:
        half, norms = read_half(layer, family, names, adds), list[Norm]()
        for name in norm_names:
            norms.append(read_norm(mixer, name, family, norms[0] if norms else None))
    except UnreadableError as error:
        error.tell("an attention half")
    else:
        heads = Heads(counts, mixer.head_dim, norms, scales, family.gates_attention, len(half.inputs) == 2)
        return attention_half(x, half, heads, scoring, flat, shared)

    with calling_modules(x, flat):
        normed, inputs = through(layer, x[None], names.before), input_names(names, layer)
        heads = Heads(counts, mixer.head_dim, (), None, family.gates_attention, len(inputs) == 2)
        projected = torch.cat([getattr(mixer, name)(normed) for name in inputs], dim=-1).unflatten(
            -1, (-1, mixer.head_dim)
        )
        parts = [projected.index_select(2, places) for places in heads.places(x.device)]
        for index, norm in enumerate(getattr(mixer, name) for name in norm_names):
            is_per_head = len(getattr(mixer, norm_names[0]).weight) == mixer.head_dim
            parts[index] = norm(parts[index] if is_per_head else parts[index].flatten(2)).view(parts[index].shape)
    q, k, v, *gate = (part[0].to(between_modules(x, flat)) for part in parts)
    if flat.angles is not None:
        q, k = flat.angles.rotated(q), flat.angles.rotated(k) if counts[1] else k
    if scales is not None:
        q = (q * scales).to(q.dtype)
    k, v = flat.with_held(k, v) if shared is None else shared.instead_of(k, v, flat)
    mixed = flat.attend(q, k.to(q.dtype), v.to(q.dtype), scoring)
    if gate:
        mixed = mixed * flat.kept(gate[0].flatten(1)).sigmoid()
    with calling_modules(x, flat):
        return end_by_modules(layer, family, names, flat.kept(x), getattr(mixer, names.output)(mixed[None]), adds)


def sparse_mask(mixer: Any, row: Tensor) -> Tensor:
    """What attention with an indexer takes as its mask, for one row of [1, tokens, width]."""
    # In older releases of transformers it takes a plain causal mask.
    if (create := vars(sys.modules[package_of(mixer)]).get("create_compression_mask")) is None:
        return row.new_full((1, 1, row.shape[1], row.shape[1]), torch.finfo(row.dtype).min).triu_(1)
    return create(config=mixer.config, inputs_embeds=row, attention_mask=None, cache=None)


def _sparse_attention(mixer: Any, x: Tensor, flat: FlatContext) -> Tensor:
    """Up to the indexer's budget it would pick every key, which is plain attention."""
    notify_once(
        f"in a batch with a row of more than {mixer.config.indexer_budget:,} tokens, the model's own sparse attention "
        "runs row by row. Its memory grows with the square of a row's length."
    )
    assert flat.angles is not None
    angles = (
        torch.cat([half, half], dim=1).to(between_modules(x, flat)) for half in (flat.angles.cos, flat.angles.sin)
    )
    rows = zip(*(each[None].split(list(flat.layout.lengths), dim=1) for each in (x, *angles)), strict=True)
    with calling_modules(x, flat):
        outputs = [mixer(row, (cos, sin), attention_mask=sparse_mask(mixer, row))[0] for row, cos, sin in rows]
    return flat.kept(torch.cat(outputs, dim=1)[0].to(x))


def convolution_of(family: Family, mixer: Any) -> Any:
    return mixer.conv if family.recurrence == "convolution" else mixer.conv1d


def _mix_of(family: Family, mixer: Any, flat: FlatContext) -> Mix:
    conv = convolution_of(family, mixer)

    def mix(projected: Tensor, scale: GradScale) -> Tensor:
        taps = entered(conv.weight, scale)[:, 0].T.contiguous()
        bias = None if conv.bias is None else entered(conv.bias, scale)
        if family.recurrence == "convolution":
            return GatedConv.apply(projected, taps, bias, flat.layout)
        norm = mixer.norm
        net = DeltaNet(delta_heads(mixer), norm.variance_epsilon, vars(norm).get("activation") != "sigmoid")
        weights = (entered(weight, scale) for weight in (mixer.A_log, mixer.dt_bias, norm.weight))
        in_order = net.ungrouped(projected) if family.recurrence == "delta by key head" else projected
        return GatedDeltaNet.apply(in_order, taps, bias, *weights, net, flat.layout)

    return mix


def _recurrent_half(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    names, adds = family.mixer(layer), family.connections is None
    mixer = getattr(layer, names.block)
    try:
        half = read_half(layer, family, names, adds)
    except UnreadableError as error:
        error.tell("a recurrent half")
    else:
        return recurrent_half(x, half, _mix_of(family, mixer, flat), flat)
    with calling_modules(x, flat):
        normed = through(layer, x[None], names.before)
        projected = torch.cat([getattr(mixer, name)(normed)[0] for name in names.inputs], dim=1)
    mixed = flat.kept(_mix_of(family, mixer, flat)(projected.to(between_modules(x, flat)), GradScale()))
    with calling_modules(x, flat):
        return end_by_modules(layer, family, names, flat.kept(x), getattr(mixer, names.output)(mixed[None]), adds)
