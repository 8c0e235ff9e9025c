"""Reads a block's tensors from its modules for the fused ops, or else helps to call those modules one by one.

Weights are read on every call, so that no copy goes stale when the model is moved, sharded or changed.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from anytune.model_types import DecoderLayer
from anytune.models.families import BlockNames, Family, input_names
from anytune.nn.blocks import BlockWeights, FlatContext
from anytune.nn.compute import autocast_to
from anytune.nn.foreign import projection_of
from anytune.nn.instances import must_be_called, package_of
from anytune.nn.stream import Norm, ResidualAdd
from anytune.notices import notify_once
from anytune.ops.autograd import is_scaled
from anytune.ops.norms import RmsNorm


class UnreadableError(Exception):
    """A module must be called, since reading its weights would skip something. The message says why."""

    def notify(self, block: str) -> None:
        notify_once(f"{block} calls its own modules, which is slower: {self}. The result is the same.")


@functools.cache
def _ones(width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(width, dtype=torch.float32, device=device)


def _norm_of(module: Any, owner: Any, family: Family, like: Norm | None = None) -> Norm | None:
    """A norm module's tensors; None if it is offloaded, has a hook, or is not of its family's class.

    A norm without a weight gets ones, as wide as the weight of `like`.
    """
    if package_of(module) != package_of(owner) or must_be_called(module):
        return None
    eps = module.variance_epsilon if "variance_epsilon" in vars(module) else module.eps
    if like is not None and not vars(module).get("with_scale", True):
        return Norm(_ones(len(like.weight), like.weight.device), eps, 0.0)
    return None if module.weight.is_meta else Norm(module.weight, eps, family.norm_offset)


def read_norm(owner: Any, name: str, family: Family, like: Norm | None = None) -> Norm:
    if (norm := _norm_of(getattr(owner, name), owner, family, like)) is None:
        raise UnreadableError(f"{name} is offloaded, has a hook, or has been replaced")
    return norm


def normed(owner: Any, name: str, family: Family, x: Tensor) -> Tensor:
    """Apply the norm `owner.name` to `x`, through anytune's kernel if the module can be read."""
    module = getattr(owner, name)
    if (norm := _norm_of(module, owner, family)) is None or norm.weight.device != x.device:
        return module(x)
    return RmsNorm.apply(x.flatten(0, -2), norm.weight, norm.eps, norm.offset).view(x.shape)


def _multiplier(layer: DecoderLayer, family: Family) -> float:
    return layer.residual_multiplier if family.has_multipliers else 1.0


def read_block(layer: DecoderLayer, family: Family, names: BlockNames, adds: bool) -> BlockWeights:
    """The projections, norms and dropout of one block. `adds` says whether it adds its input to its output."""
    block, projections, rate = getattr(layer, names.block), [], 0.0
    for name in (*(input_names(names, layer) if family.shares_keys else names.inputs), names.output):
        if (projection := projection_of(getattr(block, name))) is None:
            raise UnreadableError(f"{name} is offloaded, has a hook or a wrapper, or holds an adapter of another kind")
        projections.append(projection)
    before, after = (read_norm(layer, name, family) if name else None for name in (names.before, names.after))
    if names.dropout:
        if type(dropout := getattr(layer, names.dropout)) is not nn.Dropout or must_be_called(dropout):
            raise UnreadableError(f"{names.dropout} has a hook, or has been replaced")
        rate = dropout.p if dropout.training else 0.0
    residual = ResidualAdd(after, _multiplier(layer, family), rate, adds)
    return BlockWeights(before, projections[:-1], projections[-1], residual)


def _keeps_stream_dtype(x: Tensor, flat: FlatContext) -> bool:
    return flat.dtype == torch.float32 or is_scaled(x.dtype, flat.dtype)


def activation_dtype(x: Tensor, flat: FlatContext) -> torch.dtype:
    """The dtype of activations between modules that are called one by one. `x` is the residual stream."""
    return x.dtype if _keeps_stream_dtype(x, flat) else flat.dtype


def module_autocast(x: Tensor, flat: FlatContext) -> AbstractContextManager[Any]:
    """The autocast context in which modules are called one by one. `x` is the residual stream."""
    return autocast_to(x.device, None if _keeps_stream_dtype(x, flat) else flat.dtype)


def call_in_turn(layer: DecoderLayer, x: Tensor, *names: str | None) -> Tensor:
    """Call the layer's named modules on `x` in turn, and skip names that are None."""
    for name in filter(None, names):
        x = getattr(layer, name)(x)
    return x


def finish_block(layer: DecoderLayer, family: Family, names: BlockNames, x: Tensor, y: Tensor, adds: bool) -> Tensor:
    """Finish a block by calling its closing norm and dropout on `y`, [1, tokens, width], and adding `x`."""
    y = call_in_turn(layer, y.to(x.dtype), names.after, names.dropout)[0].to(x)
    return x.add(y, alpha=_multiplier(layer, family)) if adds else y
