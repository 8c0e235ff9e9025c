"""Makes a wrapped or sharded model look like a plain one for a while, for code that inspects, tests or changes it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from anytune.internals import (
    FLAT_PARAMETER,
    FORWARD_HOOKS_KEYS,
    PARAMETERS_KEY,
    flat_parameter_views,
    own_children,
    own_parameters,
)
from anytune.nn.sharders import (
    SHARDING_PACKAGES,
    comes_from,
    is_dtensor,
    is_fsdp2_class,
    is_partitioned,
    is_wrapper,
    unwrapped,
    without_wrappers,
)

# Random weights are overlapping views of one pool. Each starts this many values after the last, and so is aligned.
_SHIFT = 64


def weights_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter as it is between passes, so perhaps sharded, under every name that it has without wrappers."""
    for module in model.modules():
        # FSDP2 may have left gathered copies in their place, in another dtype.
        if is_fsdp2_class(type(module)):
            module.reshard()  # type: ignore[operator]
    return {name: weight for name, _, _, weight in _weight_slots(model)}


def _weight_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each weight's name, the module and the attribute that hold it, and the weight."""
    flat: list[Any] = [x for module in model.modules() if (x := own_parameters(module).get(FLAT_PARAMETER)) is not None]
    # Without use_orig_params, FSDP1 leaves plain attributes where the parameters were.
    views = {view for each in flat for view in flat_parameter_views(each)}
    for prefix, module in model.named_modules(remove_duplicate=False):
        attributes = {name: x for name, x in vars(module).items() if (module, name) in views}
        for attribute, weight in (dict(own_parameters(module).items()) | attributes).items():
            if weight is not None and attribute != FLAT_PARAMETER:
                yield without_wrappers(f"{prefix}.{attribute}".lstrip(".")), module, attribute, weight


def is_shard(weight: Tensor) -> bool:
    return is_partitioned(weight) or is_dtensor(weight)


def unsharded_shape(weight: Any) -> torch.Size:
    return weight.ds_shape if is_partitioned(weight) else weight.shape


def random_like(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Unsharded random weights for self-tests. Together they take the memory of the largest, and no collective."""
    # Shards may be offloaded.
    devices = {
        name: torch.device(x.device_mesh.device_type) if is_dtensor(x) else x.device for name, x in weights.items()
    }
    size = max((unsharded_shape(x).numel() for x in weights.values()), default=0) + _SHIFT * len(weights)
    pools: dict[tuple[torch.device, torch.dtype], Tensor] = {}
    made = {}
    for index, (name, weight) in enumerate(weights.items()):
        shape, device, dtype = unsharded_shape(weight), devices[name], weight.dtype
        if not dtype.is_floating_point:
            made[name] = torch.zeros((), dtype=dtype, device=device).expand(shape)
            continue
        if (device, dtype) not in pools:
            generator = torch.Generator(device).manual_seed(0)
            pools[device, dtype] = torch.empty(size, dtype=dtype, device=device).normal_(std=0.02, generator=generator)
        values = pools[device, dtype][index * _SHIFT :][: shape.numel()].view(shape)
        # A norm whose weight is nearly zero would hide every later error.
        made[name] = values + 1 if len(shape) == 1 else values
    return made


@contextmanager
def as_plain_model(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Remove the model's wrappers and sharding hooks for a while, and swap in `values` for the weights of those names.

    Changes to its modules outlast the context, as do new parameters, new hooks and a change of `requires_grad`.
    """
    with ExitStack() as undo:
        stand_ins: dict[Tensor, nn.Parameter] = {}
        swaps: dict[nn.Module, dict[str, nn.Parameter]] = {module: {} for module in model.modules()}
        for name, module, attribute, weight in _weight_slots(model):
            if name in values and weight not in stand_ins:
                stand_ins[weight] = nn.Parameter(values[name], weight.requires_grad)
            if weight in stand_ins:
                swaps[module][attribute] = stand_ins[weight]
        for module, parameters in swaps.items():
            undo.enter_context(_as_plain_module(module, parameters))
        yield
        for weight, stand_in in stand_ins.items():
            if weight.requires_grad != stand_in.requires_grad:
                weight.requires_grad = stand_in.requires_grad


@contextmanager
def _as_plain_module(module: Any, parameters: dict[str, nn.Parameter]) -> Iterator[None]:
    state = vars(module)
    own = {name: state.pop(name) for name in (PARAMETERS_KEY, *FORWARD_HOOKS_KEYS, *parameters) if name in state}
    wrappers = {name: child for name, child in own_children(module).items() if is_wrapper(child)}
    own_children(module).update({name: unwrapped(child) for name, child in wrappers.items()})
    for kind in FORWARD_HOOKS_KEYS:
        state[kind] = type(own[kind])(
            (key, hook) for key, hook in own[kind].items() if not comes_from(hook, SHARDING_PACKAGES)
        )
    before = {name: x for name, x in own[PARAMETERS_KEY].items() if name != FLAT_PARAMETER} | parameters
    state[PARAMETERS_KEY] = dict(before)
    try:
        yield
    finally:
        own[PARAMETERS_KEY].update(
            {k: x for k, x in state[PARAMETERS_KEY].items() if k not in before or x is not before[k]}
        )
        for kind in FORWARD_HOOKS_KEYS:
            own[kind].update(state[kind])
        state.update(own)
        own_children(module).update(wrappers)
