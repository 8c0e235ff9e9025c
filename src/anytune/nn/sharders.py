"""Recognises what DDP, FSDP, DeepSpeed and checkpoint wrappers have done to a module, without importing them."""

from typing import Any

import torch
from torch import Tensor, nn

from anytune.internals import (
    CHECKPOINT_CHILD,
    FSDP1_CHILD,
    forward_pre_hooks_of,
    fsdp2_device,
    fsdp2_param_dtype,
    is_flattened_by_fsdp1,
    is_fsdp2_mixin,
    own_children,
    own_parameters,
)

# Hooks from these packages gather a module's weights around its call, and read no activations.
SHARDING_PACKAGES = ("torch.distributed.fsdp.", "deepspeed.")
# True on a module whose weights ZeRO-3 gathers for the call of the layer around it.
GATHERED_BY_LAYER = "is_gathered_by_layer"


def is_fsdp2_class(kind: type) -> bool:
    """`fully_shard` gives a module a subclass, whose bases are its own mixin and the class that the module had."""
    return len(kind.__bases__) == 2 and is_fsdp2_mixin(kind.__bases__[0])


def own_class(module: object) -> Any:
    """The class that the module had before FSDP2 gave it a subclass."""
    kind = type(module)
    return kind.__bases__[1] if is_fsdp2_class(kind) else kind


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    children = own_children(module)
    return children.get(FSDP1_CHILD, children.get(CHECKPOINT_CHILD))


def is_wrapper(module: nn.Module) -> bool:
    """Whether this is FSDP1's wrapper, or torch's for checkpointing. Both pass on calls and unknown attributes."""
    return _wrapped_by(module) is not None


def unwrapped(module: Any) -> Any:
    inner = _wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (FSDP1_CHILD, CHECKPOINT_CHILD))


def is_fsdp1_unit(module: nn.Module) -> bool:
    return FSDP1_CHILD in own_children(module)


def is_engine(module: object) -> bool:
    """Whether this is DDP's or DeepSpeed's wrapper, which holds the model as its `module`."""
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__}
    return not names.isdisjoint(
        ("torch.nn.parallel.distributed.DistributedDataParallel", "deepspeed.runtime.engine.DeepSpeedEngine")
    )


def comes_from(hook: object, packages: tuple[str, ...]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(packages)


def has_zero3_hooks(module: Any) -> bool:
    """Whether `deepspeed.initialize` has hooked the module for ZeRO-3. `zero.Init` only partitions the weights."""
    return any(comes_from(hook, ("deepspeed.runtime.zero.",)) for hook in forward_pre_hooks_of(module))


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 has partitioned this weight."""
    return hasattr(weight, "ds_id")


def is_dtensor(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")


def is_under_fsdp1(model: nn.Module) -> bool:
    """Whether FSDP1 manages any of the weights. Its root wrapper may lie outside `model`."""
    return any(is_flattened_by_fsdp1(weight) for weight in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    has_shards = any(is_partitioned(weight) or is_dtensor(weight) for weight in model.parameters())
    return has_shards or is_under_fsdp1(model) or any(is_fsdp2_class(type(x)) for x in model.modules())


def weight_of(module: nn.Module) -> Any:
    """The module's weight or None, to read its dtype and device. Under ZeRO-3, `module.weight` would gather it."""
    module = unwrapped(module)
    if (weight := own_parameters(module).get("weight")) is not None:
        return weight
    base_layer = own_children(module).get("base_layer")
    return getattr(module, "weight", None) if base_layer is None else weight_of(base_layer)


def is_fsdp_unit(module: nn.Module) -> bool:
    return is_fsdp1_unit(module) or is_fsdp2_class(type(module))


def gathered_dtype(unit: Any) -> torch.dtype | None:
    """What FSDP casts a unit's weights to as it gathers them."""
    return unit.mixed_precision.param_dtype if is_fsdp1_unit(unit) else fsdp2_param_dtype(unit)


def gathering_device(unit: Any) -> torch.device:
    """Where FSDP gathers a unit's weights, whose shards may be offloaded."""
    return unit.compute_device if is_fsdp1_unit(unit) else fsdp2_device(unit)
