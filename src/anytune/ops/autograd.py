"""What all our autograd functions share: a base class that ignores autocast, and scaling of fp16 gradients."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from anytune.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
# With this norm, sums over tokens stay far below 65,504, and a large batch's values stay normal numbers.
_SCALED_NORM = 64.0
# Without a ceiling, we would undo each halving by a GradScaler, and it could never cure an overflow.
_MAX_SCALE = 2.0**24


def without_autocast(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with autocast off on the device of its first tensor argument."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        kind = "cpu"
        for x in (*args, *kwargs.values()):
            if isinstance(x, Tensor):
                kind = kind if x.is_cpu else x.device.type
                break
        if not torch.is_autocast_enabled(kind):
            return function(*args, **kwargs)
        with torch.autocast(kind, enabled=False):
            return function(*args, **kwargs)

    return call


def _first_order_only(backward: Callable[P, R]) -> Callable[P, R]:
    """Refuse a second derivative. torch's `once_differentiable` misses one whose incoming gradient is a constant."""

    @functools.wraps(backward)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.is_grad_enabled():
            raise InputError("anytune's ops have no second derivative, so create_graph=True cannot be used with them.")
        return backward(*args, **kwargs)

    return call


class Function(torch.autograd.Function):
    """An autograd function whose passes both ignore the caller's autocast, so backward uses forward's dtypes."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(without_autocast(cls.forward))  # type: ignore[method-assign]
        cls.backward = staticmethod(_first_order_only(without_autocast(cls.backward)))  # type: ignore


def is_scaled(outer: torch.dtype, compute: torch.dtype) -> bool:
    """Whether gradients need a `GradScale` on their way from `outer` tensors into ops that run in `compute`."""
    return outer == torch.float32 and compute == torch.float16


class GradScale:
    """Keeps fp16 gradients in range when the caller's loop has no loss scale, or a poor one.

    One instance serves one region of fp16 ops between fp32 tensors. In backward, the gradient is scaled as it enters
    the region and unscaled as it leaves. So an fp32 gradient is always the true one, with any factor that the caller
    put on the loss. The scale stays on the device, and is a power of two so that it rounds nothing.
    """

    def __init__(self) -> None:
        self._factor: Tensor | None = None

    def narrow(self, grad: Tensor, compute: torch.dtype) -> Tensor:
        """Choose the scale for the incoming gradient, apply it, and cast to `compute`."""
        if is_scaled(grad.dtype, compute):
            self._factor = torch.exp2(torch.log2(_SCALED_NORM / torch.linalg.vector_norm(grad)).floor()).clamp(
                max=_MAX_SCALE
            )
            grad = grad * self._factor
        return grad.to(compute)

    def restore(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """Remove the scale from an outgoing gradient, and cast to `dtype`."""
        return (grad if self._factor is None else grad.float() / self._factor).to(dtype)
