"""Lets code that knows nothing of `GradScale` run inside a stretch of fp16 ops."""

from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.compute import autocast_to
from anytune.ops.fp16_scale import GradScale
from anytune.ops.function import Function


class _Enter(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: GradScale, dtype: torch.dtype) -> Tensor:
        ctx.scale, ctx.dtype = scale, x.dtype
        return x.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.scale.restore(grad, ctx.dtype), None, None


class _Leave(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scale: GradScale) -> Tensor:
        ctx.scale = scale
        return y.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.scale.narrow(grad, torch.float16), None


def entered(x: Tensor, scale: GradScale, dtype: torch.dtype = torch.float32) -> Tensor:
    """For use inside a stretch. Its gradient comes out unscaled."""
    return _Enter.apply(x, scale, dtype) if x.requires_grad else x.to(dtype)


def left(y: Tensor, scale: GradScale) -> Tensor:
    """In fp32, at the end of a stretch."""
    return _Leave.apply(y, scale)


def call_in(dtype: torch.dtype, scale: GradScale | None, module: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
    """The first output of a module that computes in `dtype`. With `scale`, the call is one stretch of fp16 ops."""
    # Where its weights are in fp32, or some are, autocast brings them to the input's dtype.
    with autocast_to(x.device, None if dtype == torch.float32 else dtype):
        if scale is None:
            y = module(x.to(dtype), *more)
        else:
            inputs = entered(x, scale, dtype), *(entered(each, scale, each.dtype) for each in more)
            trained = {name: entered(w, scale, w.dtype) for name, w in module.named_parameters() if w.requires_grad}
            y = torch.func.functional_call(module, trained, inputs)
    y = y[0] if isinstance(y, tuple) else y
    return y if scale is None else left(y, scale)
