"""Our linear layers: a weight and an optional LoRA adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.compute import Compute
from anytune.nn.head import open_request
from anytune.nn.token_rows import token_adapter_of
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


class LoraMatrix(nn.Module):
    """Holds one matrix, so that its name in the state dict is PEFT's."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class AdaptableLinear(FastLinear):
    """A base layer, which takes an adapter of ours. It also extends torch's Linear and GPT-2's Conv1D in place."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_A: LoraMatrix
    lora_B: LoraMatrix
    # The weight is [in, out], as in Conv1D.
    transposed = False

    @property
    def is_adapted(self) -> bool:
        return "lora_A" in self._modules

    def adapt(self, a: Tensor, b: Tensor, scale: float, dropout: float, device: torch.device) -> None:
        """Train fp32 copies of A [rank, in] and B [out, rank]."""
        if self.is_adapted and (self.lora_A.weight.shape, self.lora_B.weight.shape) == (a.shape, b.shape):
            # An optimiser may already hold these parameters.
            self.lora_A.weight.data.copy_(a)
            self.lora_B.weight.data.copy_(b)
        else:
            self.lora_A, self.lora_B = (
                LoraMatrix(matrix.detach().to(device, torch.float32, copy=True).contiguous()) for matrix in (a, b)
            )
        self.lora_scale, self.lora_dropout = scale, dropout

    def remove_adapter(self) -> None:
        del self.lora_A, self.lora_B

    def stored_dtype(self) -> torch.dtype:
        return self.weight.dtype

    def base_weight(self) -> Weight:
        return self.weight.T if self.transposed else self.weight

    def projection(self) -> Projection:
        adapter = None
        if self.is_adapted:
            dropout = self.lora_dropout if self.training else 0.0
            adapter = Adapter(self.lora_A.weight, self.lora_B.weight, self.lora_scale, dropout)
        rows = None if (tokens := token_adapter_of(self)) is None else tokens.rows()
        return Projection(self.base_weight(), self.bias, adapter, self.compute.buffers, rows)


def join_storage(linears: list[AdaptableLinear]) -> None:
    """Lay dense weights side by side in one storage that the modules view, so that joining them is free."""
    weights = [linear.weight for linear in linears]
    if len({weight.dtype for weight in weights}) == 1 and weights[0].is_floating_point():
        rows = torch.cat([weight.data for weight in weights]).split([len(weight) for weight in weights])
        for weight, view in zip(weights, rows, strict=True):
            weight.data = view
