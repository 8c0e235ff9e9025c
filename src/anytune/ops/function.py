"""The base of our autograd functions."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from anytune.errors import InputError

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


def _first_order_only(backward: Callable[P, R]) -> Callable[P, R]:
    """torch's `once_differentiable` stays silent when the incoming gradient is a constant, as a loss's is."""

    @functools.wraps(backward)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.is_grad_enabled():
            raise InputError("anytune's ops have no second derivative, so create_graph=True cannot be used with them.")
        return backward(*args, **kwargs)

    return call


class Function(torch.autograd.Function):
    """Neither pass sees the caller's autocast, so backward computes in the dtypes that forward did."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(without_autocast(cls.forward))  # type: ignore[method-assign]
        cls.backward = staticmethod(_first_order_only(without_autocast(cls.backward)))  # type: ignore
