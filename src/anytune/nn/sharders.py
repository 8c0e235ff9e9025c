"""Recognises what DDP, FSDP, DeepSpeed and checkpoint wrappers have done to a module, without importing them."""

from typing import Any

import torch
from torch import Tensor, nn

# Hooks from these packages gather a module's weights around its call, and read no activations.
SHARDING_PACKAGES = ("torch.distributed.fsdp.", "deepspeed.")
_FSDP1, _CHECKPOINTED = "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
# Under FSDP1, the parameter that holds all of a unit's weights.
FLAT_PARAMETER = "_flat_param"
# True on a module whose weights ZeRO-3 gathers for the call of the layer around it.
GATHERED_BY_LAYER = "is_gathered_by_layer"


def is_fsdp2_class(kind: type) -> bool:
    """`fully_shard` gives a module a subclass, whose bases are its own mixin and the class that the module had."""
    return len(kind.__bases__) == 2 and hasattr(kind.__bases__[0], "_get_fsdp_state")


def own_class(module: object) -> Any:
    kind = type(module)
    return kind.__bases__[1] if is_fsdp2_class(kind) else kind


def _wrapped_by(module: Any) -> nn.Module | None:
    children = getattr(module, "_modules", {})
    return children.get(_FSDP1, children.get(_CHECKPOINTED))


def is_wrapper(module: nn.Module) -> bool:
    """FSDP1's, or torch's for checkpointing. Each hands on any call, and any attribute that it lacks."""
    return _wrapped_by(module) is not None


def unwrapped(module: Any) -> Any:
    inner = _wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (_FSDP1, _CHECKPOINTED))


def is_fsdp1_unit(module: nn.Module) -> bool:
    return _FSDP1 in module._modules


def is_engine(module: object) -> bool:
    """DDP or DeepSpeed, which holds the model as its `module`."""
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__}
    return not names.isdisjoint(
        ("torch.nn.parallel.distributed.DistributedDataParallel", "deepspeed.runtime.engine.DeepSpeedEngine")
    )


def comes_from(hook: object, packages: tuple[str, ...]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(packages)


def has_zero3_hooks(module: Any) -> bool:
    """`deepspeed.initialize` adds them. `zero.Init` only partitions the weights."""
    return any(comes_from(hook, ("deepspeed.runtime.zero.",)) for hook in module._forward_pre_hooks.values())


def is_partitioned(weight: Tensor) -> bool:
    """By ZeRO-3."""
    return hasattr(weight, "ds_id")


def is_dtensor(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")


def is_under_fsdp1(model: nn.Module) -> bool:
    """The wrapper of the root may lie outside `model`, but it marks the parameters."""
    return any(getattr(weight, "_fsdp_flattened", False) for weight in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    has_shards = any(is_partitioned(weight) or is_dtensor(weight) for weight in model.parameters())
    return has_shards or is_under_fsdp1(model) or any(is_fsdp2_class(type(x)) for x in model.modules())


def weight_of(module: Any) -> Any:
    """If it has one, for its dtype and device. Under ZeRO-3, `module.weight` would gather it for the whole pass."""
    module = unwrapped(module)
    if (weight := module._parameters.get("weight")) is not None:
        return weight
    return weight_of(module.base_layer) if "base_layer" in module._modules else getattr(module, "weight", None)


def is_fsdp_unit(module: nn.Module) -> bool:
    return is_fsdp1_unit(module) or is_fsdp2_class(type(module))


def gathered_dtype(unit: Any) -> torch.dtype | None:
    """What FSDP casts a unit's weights to as it gathers them."""
    return (unit.mixed_precision if is_fsdp1_unit(unit) else unit._get_fsdp_state()._mp_policy).param_dtype


def gathering_device(unit: Any) -> torch.device:
    """Where FSDP gathers a unit's weights, whose shards may be offloaded."""
    return unit.compute_device if is_fsdp1_unit(unit) else unit._get_fsdp_state()._device
