"""Changes how one module behaves, and no other instance of its class. Also tells who else has changed a module."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anytune.internals import HOOKED_FORWARD_KEY, accelerate_hook, has_accelerate_hook, has_hub_kernel, hooks_of
from anytune.nn.sharders import (
    GATHERED_BY_LAYER,
    SHARDING_PACKAGES,
    comes_from,
    gathering_device,
    is_fsdp_unit,
    is_wrapper,
    own_class,
    weight_of,
)

# Each of our subclasses, with the class and the mixins that it was made from.
_ORIGINS: dict[type, tuple[type, tuple[type, ...]]] = {}


@functools.cache
def _subclass(original: Any, mixins: tuple[type, ...]) -> type[nn.Module]:
    base = _subclass(original, mixins[:-1]) if len(mixins) > 1 else original

    # Trainer and generate read the signature.
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, self).forward(*args, **kwargs)  # type: ignore[misc]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, mixins), self.__getstate__()

    # transformers and PEFT look classes up by module and name.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce}
    subclass: type[nn.Module] = type(original.__name__, (mixins[-1], base), names | members)
    _ORIGINS[subclass] = original, mixins
    return subclass


def _blank(original: type, mixins: tuple[type, ...]) -> nn.Module:
    return object.__new__(_subclass(original, mixins))


def extend(module: nn.Module, mixin: type) -> None:
    """Put `mixin`'s methods in front of the module's own. The module can still be copied and pickled."""
    if isinstance(module, mixin):
        return
    before: Any = type(module)
    original, mixins = _ORIGINS.get(own := own_class(module), (own, ()))
    after = _subclass(original, (*mixins, mixin))
    if before is not own:
        # FSDP2's mixin has to stay the first base.
        members = {name: x for name, x in vars(before).items() if name != "forward"}
        after = type(before.__name__, (before.__bases__[0], after), members)
    module.__class__ = after
    # accelerate's hooks keep the method that was there when they were added.
    for name in ("forward", HOOKED_FORWARD_KEY):
        if getattr(vars(module).get(name), "__func__", None) is before.forward:
            setattr(module, name, type(module).forward.__get__(module))


def package_of(module: object) -> str:
    """The Python module that defines this object's class."""
    return own_class(module).__module__


def class_name(module: object) -> str:
    return f"{package_of(module)}.{own_class(module).__name__}"


@functools.cache
def _names_in(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def parameter_names(module: nn.Module) -> list[str]:
    return _names_in(type(module).forward)


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to `forward`, all as keywords."""
    return dict(zip(parameter_names(module), args, strict=False), **kwargs)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone has put a `forward` of their own on this instance. accelerate's does not count."""
    # On a GPU, transformers puts a kernel from the Hub on each norm and activation. It computes the same thing.
    if has_hub_kernel(module):
        return False
    replaced = vars(module).get(HOOKED_FORWARD_KEY if has_accelerate_hook(module) else "forward")
    return replaced is not None and getattr(replaced, "__func__", None) is not type(module).forward


def has_hooks(module: nn.Module, ignoring: tuple[str, ...] = ("transformers.",)) -> bool:
    """Whether the module has a hook from outside the `ignoring` packages. transformers' act only when asked to."""
    return any(not comes_from(hook, ignoring) for hook in hooks_of(module))


def must_be_called(module: nn.Module) -> bool:
    """Whether reading the module's weights instead of calling it would skip someone's code."""
    if is_wrapper(module):
        return True
    if vars(module).get(GATHERED_BY_LAYER):
        return is_watched(module)
    return has_hooks(module) or has_foreign_forward(module)


def is_watched(module: nn.Module) -> bool:
    """Whether someone's code reads the module's input or output. A sharder's hook only gathers its weights."""
    return has_hooks(module, ("transformers.", *SHARDING_PACKAGES)) or has_foreign_forward(module)


def running_device(module: nn.Module) -> torch.device:
    """The device on which a module computes. If it is offloaded, its weights are elsewhere."""
    if (device := getattr(accelerate_hook(module), "execution_device", None)) is not None:
        return torch.device(device)
    if is_fsdp_unit(module):
        return gathering_device(module)
    # DataParallel's replicas have weights but no parameters.
    return (next(module.parameters()) if (weight := weight_of(module)) is None else weight).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put each module in evaluation mode, and afterwards back in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    # Not model.eval(), which also swaps the Hub's kernels.
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
