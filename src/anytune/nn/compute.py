"""How one model computes. Its modules share one `Compute`, and tell the ops which dtype to use."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.ops.autograd import Function, GradScale, is_scaled
from anytune.ops.matmul import DecodeBuffers

_in_own_layers = ContextVar("in_own_layers", default=False)


@dataclass
class Compute:
    # None follows the caller: autocast's dtype if that is on, else the weights'.
    precision: torch.dtype | None = None
    # Whether fp32 may take over if fp16 overflows in forward.
    may_upcast: bool = False
    # Plain PyTorch everywhere.
    reference: bool = False
    # For a loop that is not ours, fp16 ops scale their own gradients. That takes fp32 activations between them,
    # which a model's own layers may not accept.
    scales_gradients: bool = False
    own_layers_take_fp32: bool = True
    # Whether the residual stream is too large for fp16, and so is in fp32 beside fp16 matmuls.
    large_stream: bool = False
    # Our own loop has these. In another, torch's allocator reuses the memory instead.
    buffers: DecodeBuffers | None = None
    # The dtype of the caller's autocast, while that is turned off around a model's own layers.
    _from_autocast: torch.dtype | None = None

    @contextmanager
    def switched_to(self, precision: torch.dtype) -> Iterator[None]:
        before, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = before

    def dtype(self, stored: torch.dtype, device: torch.device) -> torch.dtype:
        """What matmuls compute in, for weights that are stored as given."""
        if self.precision is not None:
            return self.precision
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        # Checkpointing runs layers again during backward.
        is_inside = _in_own_layers.get() or torch._C._current_graph_task_id() != -1
        return self._from_autocast if self._from_autocast and is_inside else stored

    def stream(self, embedded: torch.dtype, dtype: torch.dtype, fused: bool) -> torch.dtype:
        """The dtype of the residual stream. As under autocast, an fp32 embedding keeps it in fp32."""
        wants_fp32 = self.large_stream or (self.scales_gradients and torch.is_grad_enabled())
        widens = wants_fp32 and dtype == torch.float16 and (fused or self.own_layers_take_fp32)
        return torch.float32 if embedded == torch.float32 or widens else dtype

    def runs_in_fp32(self, embedded: torch.dtype, dtype: torch.dtype) -> bool:
        """Whether a model's own code, between our linear layers, sees nothing but fp32."""
        stream = self.stream(embedded, dtype, fused=False)
        return dtype == torch.float32 or (is_scaled(stream, dtype) and self.own_layers_take_fp32)

    @contextmanager
    def around_own_layers(self, embedded: torch.dtype, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
        """Autocast is on only where the caller wants it, or a model's own code meets tensors of two dtypes."""
        follows_autocast = self.precision is None and torch.is_autocast_enabled(device.type)
        is_off = self.runs_in_fp32(embedded, dtype) or (embedded == dtype and not follows_autocast)
        self._from_autocast = dtype if follows_autocast else None
        token = _in_own_layers.set(True)
        try:
            with autocast_to(device, None if is_off else dtype):
                yield
        finally:
            _in_own_layers.reset(token)


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """None turns autocast off."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class StreamEmbedding:
    """Starts the residual stream in its planned dtype, whatever the embedding is stored in."""

    compute: Compute

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        embedding = self
        if self.compute.precision == torch.float32 != self.weight.dtype and hasattr(self, "embed_scale"):
            # It would round its scale and the product to its weight's 16 bits. So it gets the wanted rows, widened.
            (ids,), embedding = (*args, *kwargs.values()), copy.copy(self)
            rows = F.embedding(ids.flatten(), self.weight, self.padding_idx).float()
            vars(embedding).update(weight=rows, padding_idx=None)
            args, kwargs = (torch.arange(len(rows), device=ids.device).view(ids.shape),), {}
        x: Tensor = super(StreamEmbedding, embedding).forward(*args, **kwargs)  # type: ignore[misc]
        return x.to(self.compute.stream(x.dtype, self.compute.dtype(x.dtype, x.device), fused=False))


class AnyDtypeLayerNorm:
    """torch's LayerNorm refuses an input that is wider than its weights."""

    def forward(self: Any, input: Tensor) -> Tensor:
        dtype = input.dtype if self.weight is None else torch.promote_types(input.dtype, self.weight.dtype)
        weight, bias = (None if x is None else x.to(dtype) for x in (self.weight, self.bias))
        return F.layer_norm(input.to(dtype), self.normalized_shape, weight, bias, self.eps).to(input.dtype)


# MERGED from anytune.nn.compute: Lets a module's own code run in 16 bits on weights that train in fp32.
class ComputesAsFrozen:
    """For our linear layers, which follow their weight's dtype where no precision is set."""

    # It is empty. As a buffer, it follows `model.to(dtype)` as the frozen weight would have.
    like_frozen: Tensor

    def stored_dtype(self) -> torch.dtype:
        return self.like_frozen.dtype


class CastsMasters:
    """For modules that our ops do not stand in for, such as experts. Gradients flow back through the cast."""

    # By name, the dtype that each master had while it was frozen.
    frozen_dtypes: dict[str, torch.dtype]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if self.compute.precision == torch.float32 or (first is not None and first.dtype == torch.float32):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        narrow = copy.copy(self)
        vars(narrow).update({name: getattr(self, name).to(dtype) for name, dtype in self.frozen_dtypes.items()})
        return super(CastsMasters, narrow).forward(*args, **kwargs)  # type: ignore[misc]


# MERGED from anytune.nn.compute: Lets code that knows nothing of `GradScale` run inside a stretch of fp16 ops.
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


def enter_scaled(x: Tensor, scale: GradScale, dtype: torch.dtype = torch.float32) -> Tensor:
    """For use inside a stretch. Its gradient comes out unscaled."""
    return _Enter.apply(x, scale, dtype) if x.requires_grad else x.to(dtype)


def leave_scaled(y: Tensor, scale: GradScale) -> Tensor:
    """In fp32, at the end of a stretch."""
    return _Leave.apply(y, scale)


def call_in(dtype: torch.dtype, scale: GradScale | None, module: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
    """The first output of a module that computes in `dtype`. With `scale`, the call is one stretch of fp16 ops."""
    # Where its weights are in fp32, or some are, autocast brings them to the input's dtype.
    with autocast_to(x.device, None if dtype == torch.float32 else dtype):
        if scale is None:
            y = module(x.to(dtype), *more)
        else:
            inputs = enter_scaled(x, scale, dtype), *(enter_scaled(each, scale, each.dtype) for each in more)
            trained = {
                name: enter_scaled(w, scale, w.dtype) for name, w in module.named_parameters() if w.requires_grad
            }
            y = torch.func.functional_call(module, trained, inputs)
    y = y[0] if isinstance(y, tuple) else y
    return y if scale is None else leave_scaled(y, scale)


def trainable_copy(value: Tensor | None, device: torch.device, held: nn.Parameter | None) -> nn.Parameter | None:
    """An fp32 parameter. It is `held` if that has the shape, since an optimiser may already have it."""
    if value is None:
        return None
    if held is None or held.shape != value.shape:
        return nn.Parameter(value.detach().to(device, torch.float32, copy=True).contiguous())
    held.data.copy_(value)
    return held
