"""Recognises what FSDP, DeepSpeed and checkpoint wrappers have done to a module. It imports none of them."""

from typing import Any

import torch
from torch import nn

# Hooks from these packages gather a module's weights around its call, and read no activations.
SHARDING_PACKAGES = ("torch.distributed.fsdp.", "deepspeed.runtime.zero.")
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_fully_sharded(kind: type) -> bool:
    """`fully_shard` gives a module a subclass, whose bases are its own mixin and the class that the module had."""
    return len(kind.__bases__) == 2 and hasattr(kind.__bases__[0], "_get_fsdp_state")


def own_class(module: object) -> Any:
    kind = type(module)
    return kind.__bases__[1] if is_fully_sharded(kind) else kind


def _wrapped_by(module: Any) -> nn.Module | None:
    children = getattr(module, "_modules", {})
    return next((children[name] for name in _WRAPPED if name in children), None)


def is_wrapper(module: nn.Module) -> bool:
    """FSDP1's, or torch's for checkpointing. Each hands on any call, and any attribute that it lacks."""
    return _wrapped_by(module) is not None


def unwrapped(module: Any) -> Any:
    inner = _wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def gathered_dtype(module: Any) -> torch.dtype | None:
    """What FSDP casts this module's weights to as it gathers them, if the module is a unit with such a policy."""
    if is_fully_sharded(type(module)):
        return module._get_fsdp_state()._mp_policy.param_dtype
    return module.mixed_precision.param_dtype if _WRAPPED[0] in module._modules else None
