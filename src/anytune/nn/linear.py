"""Our linear layers: a weight and an optional LoRA or DoRA adapter."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.compute import Compute, trainable_copy
from anytune.nn.embedding import token_adapter_of
from anytune.nn.instances import must_be_called
from anytune.nn.sharders import weight_of
from anytune.notices import notify_once
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.autograd import is_scaled
from anytune.ops.grouped import Quantized
from anytune.ops.losses import LogitTransform, head_loss, rows_with_targets
from anytune.ops.matmul import Weight
from anytune.ops.projection import Joined, project, project_reference

# Lifts small probabilities clear of fp16's underflow. A head that trains sums over rows, and has no room for it.
_FP16_SCALE = 16.0


@dataclass
class LossRequest:
    head: object
    # The target of each position, so already shifted.
    labels: Tensor
    ignore_index: int
    transform: LogitTransform
    # The head fills these in.
    total: Tensor | None = None
    targets: int = 0

    def serve(self, hidden: Tensor, head: Joined) -> Tensor:
        """Compute the summed loss. The result stands in for the logits of one position."""
        rows, targets = rows_with_targets(self.labels.to(hidden.device), head.widths[0], self.ignore_index)
        scale = _FP16_SCALE if head.dtype == torch.float16 and not head.parameters else 1.0
        self.total = head_loss(hidden.flatten(0, -2).index_select(0, rows), head, targets, self.transform, scale)
        self.targets = len(targets)
        return hidden.new_zeros(*hidden.shape[:-2], 1, head.widths[0]) + _link_to(self.total)

    def total_behind(self, stand_in: Tensor) -> Tensor:
        """The summed loss, whose backward first passes what the head returned. Sharders hook that to gather it."""
        assert self.total is not None
        return self.total + _link_to(stand_in).to(self.total)


def _link_to(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, with a gradient of zero, but after `x` in the graph."""
    return x.flatten()[:0].sum()


open_request: ContextVar[LossRequest | None] = ContextVar("open_request", default=None)


@contextmanager
def requesting(request: LossRequest) -> Iterator[None]:
    token = open_request.set(request)
    try:
        yield
    finally:
        open_request.reset(token)


# MERGED from anytune.nn.linear: Our linear layers: a weight and an optional LoRA or DoRA adapter.
class FastLinear(nn.Module):
    """A module that our ops can stand in for, as long as `projection` can say what it computes."""

    compute = Compute()

    def projection(self) -> Projection | None:
        raise NotImplementedError

    def stored_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or (projection := self.projection()) is None:
            return super().forward(input, *args, **kwargs)
        if self.compute.reference:
            return project_reference(input, projection)
        joined = Joined([projection], self.compute.dtype(self.stored_dtype(), input.device))
        request = open_request.get()
        if request is not None and request.head is self and request.labels.shape == input.shape[:-1]:
            return request.serve(input, joined)
        return project(input, joined, input.dtype if is_scaled(input.dtype, joined.dtype) else joined.dtype)


class LoraMatrix(nn.Module):
    """Holds one matrix, so that its name in the state dict is PEFT's."""

    weight: Any

    def forward(self) -> Tensor:
        """A copy, since a sharder that holds this module apart frees the matrix again after the call."""
        return self.weight.clone()


class AdaptableLinear(FastLinear):
    """A base layer, which takes an adapter of ours. It also extends torch's Linear and GPT-2's Conv1D in place."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_A: LoraMatrix
    lora_B: LoraMatrix
    lora_magnitude_vector: nn.Parameter | None
    # The weight is [in, out], as in Conv1D.
    transposed = False

    @property
    def is_adapted(self) -> bool:
        return "lora_A" in self._modules

    def adapt(self, adapter: Adapter, device: torch.device) -> None:
        """Train fp32 copies of its tensors."""
        # Sharders keep hold of the modules, as optimisers do of the parameters.
        if not self.is_adapted:
            self.lora_A, self.lora_B = LoraMatrix(), LoraMatrix()
        for matrix, value in ((self.lora_A, adapter.a), (self.lora_B, adapter.b)):
            matrix.weight = trainable_copy(value, device, getattr(matrix, "weight", None))
        held = getattr(self, "lora_magnitude_vector", None)
        self.register_parameter("lora_magnitude_vector", trainable_copy(adapter.magnitude, device, held))
        self.lora_scale, self.lora_dropout = adapter.scale, adapter.dropout

    def remove_adapter(self) -> None:
        del self.lora_A, self.lora_B, self.lora_magnitude_vector

    def adapter(self) -> Adapter | None:
        return self._adapter_with(self.lora_A.weight, self.lora_B.weight) if self.is_adapted else None

    def _adapter_with(self, a: Tensor, b: Tensor) -> Adapter:
        return Adapter(a, b, self.lora_scale, self.lora_dropout if self.training else 0.0, self.lora_magnitude_vector)

    def stored_dtype(self) -> torch.dtype:
        return weight_of(self).dtype

    def base_weight(self) -> Weight:
        return self.weight.T if self.transposed else self.weight

    def projection(self) -> Projection:
        rows = None if (tokens := token_adapter_of(self)) is None else tokens.rows()
        return Projection(self.base_weight(), self.bias, self._adapter_of_call(), self.compute.buffers, rows)

    def _adapter_of_call(self) -> Adapter | None:
        if not self.is_adapted:
            return None
        a, b = (matrix() if must_be_called(matrix) else matrix.weight for matrix in (self.lora_A, self.lora_B))
        adapter = self._adapter_with(a, b)
        if a.dtype != torch.float32 and self.training:
            _tell_what_a_cast_loses(adapter, self.compute.precision)
        return adapter


def _tell_what_a_cast_loses(adapter: Adapter, precision: torch.dtype | None) -> None:
    """The matrices are cast for each matmul anyway, so a cast to the compute dtype loses nothing of them."""
    cast = f"something, such as FSDP's param_dtype or DeepSpeed's config, casts the fp32 adapter to {adapter.a.dtype}"
    if precision not in (None, adapter.a.dtype):
        notify_once(f"{cast}, which rounds it though the model computes in {precision}.")
    if adapter.magnitude is not None:
        notify_once(f"{cast}, which rounds away small changes of DoRA's magnitudes.")
    if adapter.a.dtype == torch.float16:
        notify_once(f"{cast}, in which its gradients underflow unless the loss is scaled.")


def join_storage(linears: list[AdaptableLinear]) -> None:
    """Lay dense weights side by side in one storage that the modules view, so that joining them is free."""
    weights = [linear.weight for linear in linears]
    if len({weight.dtype for weight in weights}) == 1 and weights[0].is_floating_point():
        rows = torch.cat([weight.data for weight in weights]).split([len(weight) for weight in weights])
        for weight, view in zip(weights, rows, strict=True):
            weight.data = view


# MERGED from anytune.nn.linear: Modules that hold quantised weights.
class HoldsScales(nn.Module):
    """Has all of a quantised weight but its bytes. Floats are held as integers, which `model.to(dtype)` skips."""

    # As the plan names it.
    kind: str
    scales: Tensor

    def _hold(self, weight: Quantized) -> None:
        self.kind, self._form = weight.kind, type(weight)
        self._settings = {x.name: getattr(weight, x.name) for x in dataclasses.fields(weight) if x.name != "packed"}
        if tables := self._settings.get("tables"):
            self._settings["tables"] = torch.cat(tables)
        self._tensors = {name: x.dtype for name, x in self._settings.items() if isinstance(x, Tensor)}
        for name, dtype in self._tensors.items():
            self.register_buffer(name, self._settings.pop(name).view(torch.int32 if dtype == torch.float32 else dtype))

    def around(self, packed: Tensor) -> Quantized:
        held: dict[str, Any] = {name: _viewed(getattr(self, name), dtype) for name, dtype in self._tensors.items()}
        if "tables" in held:
            held["tables"] = held["tables"].split_with_sizes((16, 256))
        return self._form(packed, **self._settings, **held)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class QuantizedLinear(HoldsScales, AdaptableLinear, nn.Linear):  # type: ignore[misc]
    def __init__(self, weight: Quantized, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.weight = nn.Parameter(weight.packed, requires_grad=False)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = weight.shape
        self._hold(weight)

    def stored_dtype(self) -> torch.dtype:
        return torch.float32

    def base_weight(self) -> Quantized:
        return self.around(self.weight)


class StackScales(HoldsScales):
    """For a stack of experts, whose own module has the bytes."""

    def __init__(self, weight: Quantized, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self._hold(weight)
