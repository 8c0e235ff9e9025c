"""Runs one decoder layer on a flat batch, as its family describes it.

A half whose tensors can be read from its modules is fused. Any other calls its modules one by one, and says why.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.models.families import (
    Family,
    HalfNames,
    hands_on_keys,
    has_experts_beside,
    is_geglu,
    is_mixture,
    why_own_mlp,
)
from anytune.models.layer_mixers import mixer_half
from anytune.models.layer_reading import (
    UnreadableError,
    calling_modules,
    end_by_modules,
    normed,
    read_half,
    read_norm,
    through,
)
from anytune.nn.attention import SharedKeys
from anytune.nn.halves import FlatContext, mlp_half
from anytune.nn.instances import must_be_called
from anytune.nn.recompute import recomputed
from anytune.nn.stream import Normed


def _dense_half(
    layer: Any, family: Family, names: HalfNames, x: Tensor, flat: FlatContext, adds: bool, is_replay: bool = False
) -> Tensor:
    mlp = getattr(layer, names.block)
    try:
        if reason := why_own_mlp(family, layer):
            raise UnreadableError(reason)
        if family.activation and must_be_called(getattr(mlp, family.activation)):
            raise UnreadableError("its activation has a hook")
        half = read_half(layer, family, names, adds)
    except UnreadableError as error:
        error.tell("an MLP half")
    else:
        return mlp_half(x, half, is_geglu(family, layer), flat, is_replay)
    with calling_modules(x, flat):
        return end_by_modules(layer, family, names, x, mlp(through(layer, x[None], names.before)), adds)


def _mixture_half(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    names = family.mlp
    if names.before is None:
        return flat.call(getattr(layer, names.block), x[None])[0].to(x)
    try:
        norm = read_norm(layer, names.before, family)
    except UnreadableError as error:
        error.tell("an MLP half")
        routed = through(layer, x[None], names.before)[0]
    else:
        routed, x = Normed.apply(x, norm, *norm.parameters)
    return x + flat.call(getattr(layer, names.block), routed[None])[0].to(x)


def _dense_and_experts_half(layer: Any, family: Family, x: Tensor, flat: FlatContext) -> Tensor:
    """Each of the two has norms of its own. The router reads the stream itself."""

    def experts(x: Tensor) -> Tensor:
        with calling_modules(x, flat):
            _, weights, chosen = layer.router(x)
        y = flat.call(layer.experts, normed(layer, "pre_feedforward_layernorm_2", family, x), chosen, weights)
        return normed(layer, "post_feedforward_layernorm_2", family, y.to(x))

    dense = _dense_half(layer, family, replace(family.mlp, after="post_feedforward_layernorm_1"), x, flat, adds=False)
    return x + normed(layer, "post_feedforward_layernorm", family, dense + flat.as_mlp(experts, x)).to(x)


def _mlp_half(layer: Any, family: Family, x: Tensor, flat: FlatContext, is_replay: bool = False) -> Tensor:
    is_routed, is_both = is_mixture(family, layer), has_experts_beside(layer)
    if not (is_routed or is_both):
        return _dense_half(layer, family, family.mlp, x, flat, family.connections is None, is_replay)
    # A batch may have no target, and a mixture has no way to reshape no tokens.
    if not len(x):
        return x
    if is_both:
        return _dense_and_experts_half(layer, family, x, flat)
    return flat.as_mlp(lambda x: _mixture_half(layer, family, x, flat), x)


def _connected(connection: Any, half: Callable[[Tensor], Tensor], x: Tensor, flat: FlatContext) -> Tensor:
    """`x` is several streams, side by side. A mixer's half gives only the kept positions."""
    with calling_modules(x, flat):
        mixed, _, weights = (each[0] for each in connection(x[None]))
    y = half(mixed.to(x.dtype))
    if len(y) != len(x):
        x, weights = flat.kept(x), flat.kept(weights)
    return torch.addcmul(x.unflatten(1, (-1, y.shape[1])), weights[..., None].to(x), y[:, None]).flatten(1)


def _with_n_grams(layer: Any, x: Tensor, ids: Tensor, flat: FlatContext) -> Tensor:
    """Row by row, since the module hashes earlier tokens and convolves along them."""
    rows = zip(*(each[None].split(list(flat.layout.lengths), dim=1) for each in (x, ids)), strict=True)
    with calling_modules(x, flat):
        return x + torch.cat([layer.ple(*row, None) for row in rows], dim=1)[0].to(x)


def _with_layer_input(layer: Any, family: Family, x: Tensor, embedded: Tensor, flat: FlatContext) -> Tensor:
    with calling_modules(x, flat):
        y = layer.per_layer_projection(layer.act_fn(layer.per_layer_input_gate(x[None])) * embedded)
    return x + normed(layer, "post_per_layer_input_norm", family, y.to(x))[0].to(x)


def run_halves(
    layer: Any,
    family: Family,
    flat: FlatContext,
    x: Tensor,
    side: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
) -> Any:
    """The stream; and from a layer that hands on its keys and values, those too.

    `side` is this layer's side input, and `k` and `v` are an earlier layer's.
    """
    flat, hands_on = flat.on(x.device), hands_on_keys(family, layer)

    def run(x: Tensor, is_replay: bool) -> tuple[Tensor, ...]:
        shared = SharedKeys() if hands_on else None if k is None or v is None else SharedKeys((k, v))
        if family.connections is not None:
            x = x if side is None else _with_n_grams(layer, x, side, flat)
            first, second = (getattr(layer, name) for name in family.connections)
            x = _connected(first, lambda x: mixer_half(layer, family, x, flat), x, flat)
            return (_connected(second, lambda x: _mlp_half(layer, family, x, flat), x, flat),)
        # A replay may skip the MLP's output only if nothing after it is kept for backward.
        x = _mlp_half(layer, family, mixer_half(layer, family, x, flat, shared), flat, is_replay and side is None)
        if side is not None:
            x = _with_layer_input(layer, family, x, flat.kept(side), flat)
        if family.layer_scale is not None:
            x = x * getattr(layer, family.layer_scale).to(x)
        return (x, *shared.pair) if hands_on and shared and shared.pair else (x,)

    if flat.layer < flat.recompute.layers and torch.is_grad_enabled():
        out, *keys = recomputed(run, x.flatten(0, -2), flat.recompute.offload)
    else:
        out, *keys = run(x.flatten(0, -2), False)
    # FSDP2 warns of a layer that returns a view.
    if flat.keep is None and (x.ndim > 2 or family.connections is not None):
        out = torch.ops.aten._unsafe_view(out, x.shape)
    return (out, *keys) if hands_on else out
