"""Lets code that knows only plain models inspect, try and change one that is wrapped or sharded."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.sharders import (
    FLAT_PARAMETER,
    SHARDING_PACKAGES,
    comes_from,
    is_dtensor,
    is_fsdp2_class,
    is_partitioned,
    is_wrapper,
    unwrapped,
    without_wrappers,
)

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# Values by which one random weight is shifted against the last. It keeps them aligned.
_SHIFT = 64


def weights_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter as it is between passes, under every name that it has without wrappers."""
    for module in model.modules():
        # FSDP2 may have left gathered copies in their place, in another dtype.
        if is_fsdp2_class(type(module)):
            module.reshard()  # type: ignore[operator]
    return {name: weight for name, _, _, weight in _places(model)}


def _places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each weight's name, the module and the attribute that hold it, and the weight."""
    flat: list[Any] = [x for module in model.modules() if (x := module._parameters.get(FLAT_PARAMETER)) is not None]
    # Without use_orig_params, FSDP1 leaves plain attributes where the parameters were.
    views = {(x.module, x.param_name) for each in flat for x in (*each._param_infos, *each._shared_param_infos)}
    for prefix, module in model.named_modules(remove_duplicate=False):
        held = {name: x for name, x in vars(module).items() if (module, name) in views}
        for attribute, weight in (dict(module._parameters.items()) | held).items():
            if weight is not None and attribute != FLAT_PARAMETER:
                yield without_wrappers(f"{prefix}.{attribute}".lstrip(".")), module, attribute, weight


def is_shard(weight: Tensor) -> bool:
    return is_partitioned(weight) or is_dtensor(weight)


def unsharded_shape(weight: Any) -> torch.Size:
    return weight.ds_shape if is_partitioned(weight) else weight.shape


def random_like(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Whole weights to run trials with, which take the memory of the largest and need no other process."""
    # Shards may be offloaded.
    devices = {
        name: torch.device(x.device_mesh.device_type) if is_dtensor(x) else x.device for name, x in weights.items()
    }
    size = max((unsharded_shape(x).numel() for x in weights.values()), default=0) + _SHIFT * len(weights)
    pools: dict[tuple[torch.device, torch.dtype], Tensor] = {}
    made = {}
    for index, (name, weight) in enumerate(weights.items()):
        shape, (device, dtype) = unsharded_shape(weight), (kind := (devices[name], weight.dtype))
        if not dtype.is_floating_point:
            made[name] = torch.zeros((), dtype=dtype, device=device).expand(shape)
            continue
        if kind not in pools:
            generator = torch.Generator(device).manual_seed(0)
            pools[kind] = torch.empty(size, dtype=dtype, device=device).normal_(std=0.02, generator=generator)
        values = pools[kind][index * _SHIFT :][: shape.numel()].view(shape)
        # A norm of nearly zero would hide all that follows it.
        made[name] = values + 1 if len(shape) == 1 else values
    return made


@contextmanager
def as_plain_model(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Meanwhile the model has no wrappers and no sharder's hooks, and `values` in place of the weights so named.

    What is done to its modules stays, and so do new parameters, new hooks and a change of `requires_grad`.
    """
    with ExitStack() as undo:
        stand_ins: dict[Tensor, nn.Parameter] = {}
        swaps: dict[nn.Module, dict[str, nn.Parameter]] = {module: {} for module in model.modules()}
        for name, module, attribute, weight in _places(model):
            if name in values and weight not in stand_ins:
                stand_ins[weight] = nn.Parameter(values[name], weight.requires_grad)
            if weight in stand_ins:
                swaps[module][attribute] = stand_ins[weight]
        for module, parameters in swaps.items():
            undo.enter_context(_plain(module, parameters))
        yield
        for weight, stand_in in stand_ins.items():
            if weight.requires_grad != stand_in.requires_grad:
                weight.requires_grad = stand_in.requires_grad


@contextmanager
def _plain(module: Any, parameters: dict[str, nn.Parameter]) -> Iterator[None]:
    state = vars(module)
    own = {name: state.pop(name) for name in ("_parameters", *_HOOKS, *parameters) if name in state}
    wrappers = {name: child for name, child in module._modules.items() if is_wrapper(child)}
    module._modules.update({name: unwrapped(child) for name, child in wrappers.items()})
    for kind in _HOOKS:
        state[kind] = type(own[kind])(
            (key, hook) for key, hook in own[kind].items() if not comes_from(hook, SHARDING_PACKAGES)
        )
    before = {name: x for name, x in own["_parameters"].items() if name != FLAT_PARAMETER} | parameters
    state["_parameters"] = dict(before)
    try:
        yield
    finally:
        own["_parameters"].update(
            {k: x for k, x in state["_parameters"].items() if k not in before or x is not before[k]}
        )
        for kind in _HOOKS:
            own[kind].update(state[kind])
        state.update(own)
        module._modules.update(wrappers)
