"""Our linear layers: a weight and an optional LoRA or DoRA adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.compute import Compute
from anytune.nn.head import open_request
from anytune.nn.instances import must_be_called
from anytune.nn.sharders import weight_of
from anytune.nn.token_rows import token_adapter_of
from anytune.notices import notify_once
from anytune.ops.fp16_scale import is_scaled
from anytune.ops.projection import Adapter, Joined, Projection, project, project_reference
from anytune.ops.weights import Weight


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


def trainable_copy(value: Tensor | None, device: torch.device, held: nn.Parameter | None) -> nn.Parameter | None:
    """An fp32 parameter. It is `held` if that has the shape, since an optimiser may already have it."""
    if value is None:
        return None
    if held is None or held.shape != value.shape:
        return nn.Parameter(value.detach().to(device, torch.float32, copy=True).contiguous())
    held.data.copy_(value)
    return held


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
