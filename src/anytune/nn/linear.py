"""Our linear layers: a frozen weight, dense or NF4, and an optional LoRA adapter."""

import torch
from torch import Tensor, nn

from anytune.ops.lora_linear import Adapter, Projection, lora_linear, lora_linear_reference
from anytune.ops.nf4 import NF4Weight


def _frozen(tensor: Tensor) -> nn.Parameter:
    # A parameter is kept as it is, so that a tied head stays tied.
    parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
    parameter.requires_grad = False
    return parameter


class LoraMatrix(nn.Module):
    """Holds one matrix, so that its name in the state dict is PEFT's."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class Linear(nn.Linear):
    """Computes in its input's dtype, whatever the weight is stored in."""

    lora_A: LoraMatrix | None
    lora_B: LoraMatrix | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> None:
        """`transposed` says that the weight is [in, out], as in GPT-2's Conv1D."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape[::-1] if transposed else weight.shape
        self.transposed = transposed
        self.weight = _frozen(weight)
        self.register_parameter("bias", None if bias is None else _frozen(bias))
        self.lora_A = self.lora_B = None
        self.lora_scale = self.lora_dropout = 0.0
        self.use_reference = False

    def adapt(self, a: Tensor, b: Tensor, scale: float, dropout: float) -> None:
        """Add trainable fp32 copies of A [rank, in] and B [out, rank]."""
        self.lora_A, self.lora_B = (
            LoraMatrix(matrix.to(self.weight.device, torch.float32, copy=True).contiguous()) for matrix in (a, b)
        )
        self.lora_scale, self.lora_dropout = scale, dropout

    def base_weight(self) -> Tensor | NF4Weight:
        return self.weight.T if self.transposed else self.weight

    def projection(self) -> Projection:
        adapter = None
        if self.lora_A is not None and self.lora_B is not None:
            dropout = self.lora_dropout if self.training else 0.0
            adapter = Adapter(self.lora_A.weight, self.lora_B.weight, self.lora_scale, dropout)
        return Projection(self.base_weight(), self.bias, adapter)

    def forward(self, input: Tensor) -> Tensor:
        return (lora_linear_reference if self.use_reference else lora_linear)(input, self.projection())


class NF4Linear(Linear):
    scales: Tensor
    group_scale_bits: Tensor

    def __init__(self, weight: NF4Weight, bias: Tensor | None = None) -> None:
        super().__init__(weight.packed, bias)
        self.out_features, self.in_features = weight.shape
        self.offset = weight.offset
        self.register_buffer("scales", weight.scales)
        # Held as integers, which `model.to(dtype)` does not round.
        self.register_buffer("group_scale_bits", weight.group_scales.view(torch.int32))

    def base_weight(self) -> NF4Weight:
        shape = (self.out_features, self.in_features)
        return NF4Weight(self.weight, self.scales, self.group_scale_bits.view(torch.float32), self.offset, shape)


def join_storage(linears: list[Linear]) -> None:
    """Lay dense weights side by side in one storage that the modules view, so that joining them is free."""
    weights = [linear.weight for linear in linears]
    if len({weight.dtype for weight in weights}) == 1 and weights[0].is_floating_point():
        rows = torch.cat([weight.data for weight in weights]).split([len(weight) for weight in weights])
        for weight, view in zip(weights, rows, strict=True):
            weight.data = view
