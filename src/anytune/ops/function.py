"""The base of our autograd functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def _without_autocast(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(ctx: Any, first: torch.Tensor, *rest: Any) -> Any:
        if not torch.is_autocast_enabled(first.device.type):
            return method(ctx, first, *rest)
        with torch.autocast(first.device.type, enabled=False):
            return method(ctx, first, *rest)

    return call


class Function(torch.autograd.Function):
    """Neither pass sees the caller's autocast, so backward computes in the dtypes that forward did."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(_without_autocast(cls.forward))  # type: ignore[method-assign]
        cls.backward = staticmethod(once_differentiable(_without_autocast(cls.backward)))  # type: ignore
