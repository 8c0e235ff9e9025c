"""How one model computes. Its modules share one `Compute`, and tell the ops which dtype to use."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.ops.fp16_scale import is_scaled
from anytune.ops.weights import DecodeBuffers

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
