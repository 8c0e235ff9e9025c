"""The base of our autograd functions."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd.function import once_differentiable

P = ParamSpec("P")
R = TypeVar("R")


def without_autocast(function: Callable[P, R]) -> Callable[P, R]:
    """Turns autocast off for the device of the first tensor argument."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        kind = next((x.device.type for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), "cpu")
        if not torch.is_autocast_enabled(kind):
            return function(*args, **kwargs)
        with torch.autocast(kind, enabled=False):
            return function(*args, **kwargs)

    return call


class Function(torch.autograd.Function):
    """Neither pass sees the caller's autocast, so backward computes in the dtypes that forward did."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(without_autocast(cls.forward))  # type: ignore[method-assign]
        cls.backward = staticmethod(once_differentiable(without_autocast(cls.backward)))  # type: ignore
