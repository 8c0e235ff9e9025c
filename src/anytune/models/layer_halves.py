"""Runs one decoder layer on a flat batch, as its family describes it.

A half whose tensors can be read from its modules is fused. Any other calls its modules one by one, and says why.
"""

from typing import Any

import torch
from torch import Tensor, nn

from anytune.models.families import Family, HalfNames, is_geglu, is_mixture, why_own_mlp
from anytune.models.rotary import query_scales
from anytune.nn.compute import autocast_to
from anytune.nn.foreign import projection_of
from anytune.nn.halves import FlatContext, Half, Heads, attention_half, mlp_half
from anytune.nn.instances import must_be_called, package_of
from anytune.nn.recompute import recomputed
from anytune.nn.stream import Norm, Normed, Outlet
from anytune.notices import notify_once
from anytune.ops.attend.plain import Scoring
from anytune.ops.fp16_scale import is_scaled


class _UnreadableError(Exception):
    """A module has to be called; the message says why."""


def norm_of(module: Any, owner: Any, family: Family) -> Norm | None:
    """None if the module has to be called: it is offloaded, watched, or not the class that its family uses."""
    is_own = package_of(module) == package_of(owner)
    if not is_own or must_be_called(module) or module.weight.is_meta:
        return None
    eps = module.variance_epsilon if "variance_epsilon" in vars(module) else module.eps
    return Norm(module.weight, eps, family.norm_offset)


def _read_norm(owner: Any, name: str, family: Family) -> Norm:
    if (norm := norm_of(getattr(owner, name), owner, family)) is None:
        raise _UnreadableError(f"{name} is offloaded, has a hook, or has been replaced")
    return norm


def _multiplier(layer: Any, family: Family) -> float:
    return layer.residual_multiplier if family.has_multipliers else 1.0


def _read_half(layer: Any, family: Family, names: HalfNames) -> Half:
    block, projections, rate = getattr(layer, names.block), [], 0.0
    for name in (*names.inputs, names.output):
        if (projection := projection_of(getattr(block, name))) is None:
            raise _UnreadableError(f"{name} is offloaded, has a hook or a wrapper, or holds an adapter of another kind")
        projections.append(projection)
    before, after = (_read_norm(layer, name, family) if name else None for name in (names.before, names.after))
    if names.dropout:
        if type(dropout := getattr(layer, names.dropout)) is not nn.Dropout or must_be_called(dropout):
            raise _UnreadableError(f"{names.dropout} has a hook, or has been replaced")
        rate = dropout.p if dropout.training else 0.0
    return Half(before, projections[:-1], projections[-1], Outlet(after, _multiplier(layer, family), rate))


def _between_modules(x: Tensor, flat: FlatContext) -> torch.dtype | None:
    """The dtype of activations between modules that are called one by one; None for fp32, with no autocast."""
    return None if flat.dtype == torch.float32 or is_scaled(x.dtype, flat.dtype) else flat.dtype


def _through(layer: Any, x: Tensor, *names: str | None) -> Tensor:
    for name in filter(None, names):
        x = getattr(layer, name)(x)
    return x


def _add_by_modules(layer: Any, family: Family, names: HalfNames, x: Tensor, y: Tensor) -> Tensor:
    return x.add(_through(layer, y.to(x.dtype), names.after, names.dropout)[0].to(x), alpha=_multiplier(layer, family))


def _attention_half(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    mixer, names, config = layer.self_attn, family.attention, layer.self_attn.config
    scoring = Scoring(mixer.scaling, flat.window, family.cap(config))
    counts = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    scales = query_scales(config, flat.layout) if family.scales_queries else None
    try:
        half, norms = _read_half(layer, family, names), [_read_norm(mixer, name, family) for name in family.head_norms]
    except _UnreadableError as reason:
        notify_once(f"an attention half calls its own modules, which is slower: {reason}.")
    else:
        return attention_half(x, half, Heads(counts, norms, scales), scoring, flat)

    dtype = _between_modules(x, flat)
    with autocast_to(x.device, dtype):
        normed = _through(layer, x[None], names.before)
        parts = [getattr(mixer, name)(normed) for name in names.inputs]
        if len(parts) == 1:
            parts = list(parts[0].split([count * mixer.head_dim for count in counts], dim=-1))
        for index, norm in enumerate(getattr(mixer, name) for name in family.head_norms):
            is_per_head = len(norm.weight) == mixer.head_dim
            parts[index] = norm(parts[index].unflatten(-1, (-1, mixer.head_dim)) if is_per_head else parts[index])
    q, k, v = (part.to(dtype or x.dtype).reshape(len(x), -1, mixer.head_dim) for part in parts)
    if flat.angles is not None:
        q, k = flat.angles.rotated(q), flat.angles.rotated(k)
    mixed = flat.attend(q if scales is None else (q * scales).to(q.dtype), k, v, scoring)
    with autocast_to(x.device, dtype):
        return _add_by_modules(layer, family, names, flat.kept(x), getattr(mixer, names.output)(mixed[None]))


def _mixture_half(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    names = family.mlp
    assert names.before is not None
    try:
        norm = _read_norm(layer, names.before, family)
    except _UnreadableError as error:
        notify_once(f"an MLP half calls its own modules, which is slower: {error}.")
        normed = _through(layer, x[None], names.before)[0]
    else:
        normed, x = Normed.apply(x, norm, *norm.parameters)
    return x + flat.call(getattr(layer, names.block), normed[None])[0].to(x)


def _mlp_half(layer: Any, family: Family, x: Tensor, flat: FlatContext, is_replay: bool) -> Tensor:
    if is_mixture(family, layer):
        # A batch may have no target, and a mixture no way to reshape no tokens.
        return flat.as_mlp(lambda x: _mixture_half(layer, family, x, flat), x) if len(x) else x
    try:
        if reason := why_own_mlp(family, layer):
            raise _UnreadableError(reason)
        if must_be_called(getattr(layer.mlp, family.activation)):
            raise _UnreadableError("its activation has a hook")
        half = _read_half(layer, family, family.mlp)
    except _UnreadableError as error:
        notify_once(f"an MLP half calls its own modules, which is slower: {error}.")
    else:
        return mlp_half(x, half, is_geglu(family, layer), flat, is_replay)
    with autocast_to(x.device, _between_modules(x, flat)):
        return _add_by_modules(layer, family, family.mlp, x, layer.mlp(_through(layer, x[None], family.mlp.before)))


def run_halves(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    flat = flat.on(x.device)

    def run(rows: Tensor, is_replay: bool) -> Tensor:
        return _mlp_half(layer, family, _attention_half(layer, family, rows, flat), flat, is_replay)

    if flat.layer < flat.recompute.layers and torch.is_grad_enabled():
        out = recomputed(run, x.flatten(0, -2), flat.recompute.offload)
    else:
        out = run(x.flatten(0, -2), False)
    # FSDP2 warns of a layer that returns a view.
    return out if flat.keep is not None or x.ndim == 2 else torch.ops.aten._unsafe_view(out, x.shape)


def start_stream(decoder: Any, family: Family, embedded: Tensor, dtype: torch.dtype) -> Tensor:
    """What the first layer reads."""
    x = embedded.to(decoder.compute.stream(embedded.dtype, dtype, fused=True))
    return x * decoder.embedding_multiplier if family.has_multipliers else x
