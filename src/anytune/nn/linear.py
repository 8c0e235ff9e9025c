"""Our linear layers: a dense or quantised weight, and an optional LoRA or DoRA adapter.

A layer that is a model's head can be asked for a loss or for log-probabilities instead of logits.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from anytune.internals import own_children
from anytune.nn.compute import AdapterSwitch, Compute, trainable_copy
from anytune.nn.embedding import token_adapter_of
from anytune.nn.instances import must_be_called
from anytune.nn.sharders import weight_of
from anytune.notices import notify_once
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.autograd import is_scaled
from anytune.ops.grouped import Quantized
from anytune.ops.layout import Layout
from anytune.ops.losses import LogitTransform, fp16_head_scale, head_logprobs, head_loss, labelled_positions
from anytune.ops.matmul import Weight
from anytune.ops.projection import Joined, project, project_reference

# The request that the current call of a model should answer.
open_request: ContextVar["HeadRequest | None"] = ContextVar("open_request", default=None)


class HeadRequest(ABC):
    """Has a model's head compute something in place of its logits.

    That happens inside the head's own forward, where sharders have gathered its weight.
    """

    # Set if the caller has laid its rows end to end itself. A fused decoder then uses it.
    layout: Layout | None = None
    # Set once the head has served the request.
    result: Tensor | None = None

    def __init__(self, head: nn.Module | None, shape: torch.Size) -> None:
        """`shape` is that of the head's input, without its width."""
        self.head, self.shape = head, shape

    @abstractmethod
    def compute(self, hidden: Tensor, head: Joined) -> Tensor:
        """The result, from the hidden states of all positions, [positions, width]."""

    def serve(self, hidden: Tensor, head: Joined) -> Tensor:
        """Compute the result, and return a stand-in for the logits of one position."""
        self.result = self.compute(hidden.flatten(0, -2), head)
        return hidden.new_zeros(*hidden.shape[:-2], 1, head.widths[0]) + _link_to(self.result)

    def result_behind(self, stand_in: Tensor) -> Tensor:
        """The result, whose backward first passes the stand-in. Sharders hook that tensor to gather weights."""
        assert self.result is not None
        return self.result + _link_to(stand_in).to(self.result)


class LossRequest(HeadRequest):
    """Asks for the summed cross-entropy. `labels` are already shifted: each is the token after its position."""

    # How many labels the sum has.
    label_count = 0

    def __init__(self, head: nn.Module, labels: Tensor, ignore_index: int, transform: LogitTransform) -> None:
        super().__init__(head, labels.shape)
        self._labels, self._ignore_index, self._transform = labels, ignore_index, transform

    def compute(self, hidden: Tensor, head: Joined) -> Tensor:
        positions, labels = labelled_positions(self._labels.to(hidden.device), head.widths[0], self._ignore_index)
        self.label_count = len(labels)
        return head_loss(hidden.index_select(0, positions), head, labels, self._transform, fp16_head_scale(head))


class LogprobRequest(HeadRequest):
    """Asks for the log-probability of each of `labels` after its flattened position."""

    def __init__(
        self, head: nn.Module | None, shape: torch.Size, positions: Tensor, labels: Tensor, transform: LogitTransform
    ) -> None:
        super().__init__(head, shape)
        self._positions, self._labels, self._transform = positions, labels, transform

    def compute(self, hidden: Tensor, head: Joined) -> Tensor:
        hidden = hidden.index_select(0, self._positions.to(hidden.device))
        return head_logprobs(hidden, head, self._labels.to(hidden.device), self._transform)


def _link_to(x: Tensor) -> Tensor:
    """Zero whatever `x` holds, with a gradient of zero, but after `x` in the graph."""
    return x.flatten()[:0].sum()


@contextmanager
def requesting(request: HeadRequest) -> Iterator[None]:
    token = open_request.set(request)
    try:
        yield
    finally:
        open_request.reset(token)


class FastLinear(nn.Module):
    """A linear layer that runs on our ops whenever `projection` can describe what it computes."""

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
        if request is not None and request.head is self and request.shape == input.shape[:-1]:
            return request.serve(input, joined)
        return project(input, joined, input.dtype if is_scaled(input.dtype, joined.dtype) else joined.dtype)


class LoraMatrix(nn.Module):
    """Holds A or B, so that its name in the state dict is PEFT's."""

    weight: Any

    def forward(self) -> Tensor:
        """A copy, since a sharder that holds this module apart frees the matrix again after the call."""
        return self.weight.clone()


class AdaptableLinear(AdapterSwitch, FastLinear):
    """A layer of the base model that can take our adapter. As a mixin, it extends torch's Linear and GPT-2's Conv1D."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_A: LoraMatrix
    lora_B: LoraMatrix
    lora_magnitude_vector: nn.Parameter | None
    # The weight is [in, out], as in Conv1D.
    transposed = False

    @property
    def is_adapted(self) -> bool:
        return "lora_A" in own_children(self)

    def adapt(self, adapter: Adapter, device: torch.device) -> None:
        """Train fp32 copies of the adapter's tensors."""
        # Sharders keep hold of the modules, as optimisers do of the parameters.
        if not self.is_adapted:
            self.lora_A, self.lora_B = LoraMatrix(), LoraMatrix()
        for matrix, value in ((self.lora_A, adapter.a), (self.lora_B, adapter.b)):
            matrix.weight = trainable_copy(value, device, getattr(matrix, "weight", None))
        existing = getattr(self, "lora_magnitude_vector", None)
        self.register_parameter("lora_magnitude_vector", trainable_copy(adapter.magnitude, device, existing))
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
        rows, compute = None if (tokens := token_adapter_of(self)) is None else tokens.rows(), self.compute
        return Projection(self.base_weight(), self.bias, self._adapter_of_call(), compute.buffers, rows, compute.int16)

    def _adapter_of_call(self) -> Adapter | None:
        if not (self.is_adapted and self.is_adapter_on):
            return None
        a, b = (matrix() if must_be_called(matrix) else matrix.weight for matrix in (self.lora_A, self.lora_B))
        adapter = self._adapter_with(a, b)
        if a.dtype != torch.float32 and self.training:
            _warn_about_cast(adapter, self.compute.precision)
        return adapter


def _warn_about_cast(adapter: Adapter, precision: torch.dtype | None) -> None:
    """Say what is lost when an adapter is not in fp32. A and B are cast to the compute dtype for each matmul anyway."""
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


class HoldsScales(nn.Module):
    """Holds a quantised weight's scales and settings. Floats are viewed as integers, which `model.to(dtype)` skips."""

    # The format, as the plan names it: "nf4", for instance.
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
        """The whole quantised weight, given its packed bytes."""
        tensors: dict[str, Any] = {name: _viewed(getattr(self, name), dtype) for name, dtype in self._tensors.items()}
        if "tables" in tensors:
            tensors["tables"] = tensors["tables"].split_with_sizes((16, 256))
        return self._form(packed, **self._settings, **tensors)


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
    """The scales of a quantised stack of experts. The experts' module holds the packed bytes."""

    def __init__(self, weight: Quantized, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self._hold(weight)
