"""The dtypes in which a model computes, and the mixins that make its own modules follow them.

A model's modules share one `Compute`, and tell the ops which dtype to use. Weights that train are kept in fp32.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from anytune.ops.autograd import Function, GradScale, is_scaled
from anytune.ops.matmul import DecodeBuffers

_in_own_layers = ContextVar("in_own_layers", default=False)
# Only asked whether a backward pass is running.
_tracker = ModuleTracker()


@dataclass
class Compute:
    """One model's precision, and the choices that go with it."""

    # The dtype of matmuls. None follows the caller: autocast's dtype if that is on, else the weights'.
    precision: torch.dtype | None = None
    # Whether fp32 may take over if fp16 overflows in forward.
    may_upcast: bool = False
    # Whether every op runs its plain PyTorch reference.
    reference: bool = False
    # Whether fp32 matmuls with frozen weights are made of scaled 16-bit integers.
    int16: bool = False
    # In a user's own loop, fp16 ops scale their own gradients. That needs fp32 activations between the ops,
    # which a model's own layers may not accept.
    scales_gradients: bool = False
    own_layers_take_fp32: bool = True
    # Whether the residual stream is too large for fp16, and so is in fp32 beside fp16 matmuls.
    large_stream: bool = False
    # Set only by our own trainer. In a user's loop, torch's allocator reuses the memory instead.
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

    @contextmanager
    def without_int16(self) -> Iterator[None]:
        """For self-tests on a loaded model, whose fp32 tolerance has no room for int16's rounding."""
        before, self.int16 = self.int16, False
        try:
            yield
        finally:
            self.int16 = before

    def dtype(self, stored: torch.dtype, device: torch.device) -> torch.dtype:
        """The dtype of matmuls with weights that are stored in `stored`."""
        if self.precision is not None:
            return self.precision
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        # Checkpointing runs layers again during backward.
        is_inside = _in_own_layers.get() or _tracker.is_bw
        return self._from_autocast if self._from_autocast and is_inside else stored

    def stream(self, embedded: torch.dtype, dtype: torch.dtype, fused: bool) -> torch.dtype:
        """The dtype of the residual stream. As under autocast, an fp32 embedding keeps it in fp32."""
        wants_fp32 = self.large_stream or (self.scales_gradients and torch.is_grad_enabled())
        upcasts = wants_fp32 and dtype == torch.float16 and (fused or self.own_layers_take_fp32)
        return torch.float32 if embedded == torch.float32 or upcasts else dtype

    def runs_in_fp32(self, embedded: torch.dtype, dtype: torch.dtype) -> bool:
        """Whether a model's own code, between our linear layers, sees nothing but fp32."""
        stream = self.stream(embedded, dtype, fused=False)
        return dtype == torch.float32 or (is_scaled(stream, dtype) and self.own_layers_take_fp32)

    @contextmanager
    def around_own_layers(self, embedded: torch.dtype, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
        """Turn autocast on only if the caller wants it, or if the model's own code will meet tensors of two dtypes."""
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
    """Autocast to `dtype`, or no autocast for None."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class StreamEmbedding:
    """Starts the residual stream in its planned dtype, whatever the embedding is stored in."""

    compute: Compute

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        embedding = self
        if self.compute.precision == torch.float32 != self.weight.dtype and hasattr(self, "embed_scale"):
            # The embedding would round its scale and the product to 16 bits, so a copy of it gets the rows in fp32.
            (ids,), embedding = (*args, *kwargs.values()), copy.copy(self)
            rows = F.embedding(ids.flatten(), self.weight, self.padding_idx).float()
            vars(embedding).update(weight=rows, padding_idx=None)
            args, kwargs = (torch.arange(len(rows), device=ids.device).view(ids.shape),), {}
        x: Tensor = super(StreamEmbedding, embedding).forward(*args, **kwargs)  # type: ignore[misc]
        return x.to(self.compute.stream(x.dtype, self.compute.dtype(x.dtype, x.device), fused=False))


class AnyDtypeLayerNorm:
    """A LayerNorm that accepts an input in a wider dtype than its weights, which torch's refuses."""

    def forward(self: Any, input: Tensor) -> Tensor:
        dtype = input.dtype if self.weight is None else torch.promote_types(input.dtype, self.weight.dtype)
        weight, bias = (None if x is None else x.to(dtype) for x in (self.weight, self.bias))
        return F.layer_norm(input.to(dtype), self.normalized_shape, weight, bias, self.eps).to(input.dtype)


def trainable_copy(value: Tensor | None, device: torch.device, existing: nn.Parameter | None) -> nn.Parameter | None:
    """`value` as an fp32 parameter. An `existing` one of that shape is reused, since an optimiser may hold it."""
    if value is None:
        return None
    if existing is None or existing.shape != value.shape:
        return nn.Parameter(value.detach().to(device, torch.float32, copy=True).contiguous())
    existing.data.copy_(value)
    return existing


class AdapterSwitch:
    """A mixin for each module that holds a part of an adapter. While the switch is off, the base runs alone."""

    is_adapter_on = True


class ComputesAsFrozen:
    """Keeps a linear layer computing in its former dtype, where no precision is set, once its weight trains in fp32."""

    # An empty buffer, which follows `model.to(dtype)` as the frozen weight would have.
    like_frozen: Tensor

    def stored_dtype(self) -> torch.dtype:
        return self.like_frozen.dtype


class CastsMasters:
    """Runs a module's own code on 16-bit casts of its fp32 master weights. Gradients flow back through the cast."""

    # By name, the dtype that each master had while it was frozen.
    frozen_dtypes: dict[str, torch.dtype]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if self.compute.precision == torch.float32 or (first is not None and first.dtype == torch.float32):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        cast = copy.copy(self)
        vars(cast).update({name: getattr(self, name).to(dtype) for name, dtype in self.frozen_dtypes.items()})
        return super(CastsMasters, cast).forward(*args, **kwargs)  # type: ignore[misc]


class _EnterScaled(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: GradScale, dtype: torch.dtype) -> Tensor:
        ctx.scale, ctx.dtype = scale, x.dtype
        return x.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.scale.restore(grad, ctx.dtype), None, None


class _LeaveScaled(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scale: GradScale) -> Tensor:
        ctx.scale = scale
        return y.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.scale.narrow(grad, torch.float16), None


def enter_scaled(x: Tensor, scale: GradScale, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring `x` into a region of fp16 ops whose gradients are multiplied by `scale`. Its own gradient is not."""
    return _EnterScaled.apply(x, scale, dtype) if x.requires_grad else x.to(dtype)


def leave_scaled(y: Tensor, scale: GradScale) -> Tensor:
    """End such a region, and return `y` in fp32."""
    return _LeaveScaled.apply(y, scale)


def call_in(dtype: torch.dtype, scale: GradScale | None, module: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
    """The first output of a module that computes in `dtype`. With `scale`, the call is one scaled region."""
    # If any of the module's weights are in fp32, autocast brings them to the input's dtype.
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
