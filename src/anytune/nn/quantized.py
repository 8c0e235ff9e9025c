"""Linear layers whose frozen weight is quantised."""

import torch
from torch import Tensor, nn

from anytune.nn.linear import AdaptableLinear
from anytune.ops.nf4 import NF4Weight


class QuantizedLinear(AdaptableLinear, nn.Linear):  # type: ignore[misc]
    # As the plan names it.
    kind: str


class NF4Linear(QuantizedLinear):
    kind = "nf4"
    scales: Tensor
    group_scale_bits: Tensor

    def __init__(self, weight: NF4Weight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.weight = nn.Parameter(weight.packed, requires_grad=False)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = weight.shape
        self.offset = weight.offset
        self.register_buffer("scales", weight.scales)
        # Held as integers, which `model.to(dtype)` does not round.
        self.register_buffer("group_scale_bits", weight.group_scales.view(torch.int32))

    def stored_dtype(self) -> torch.dtype:
        return torch.float32

    def base_weight(self) -> NF4Weight:
        shape = (self.out_features, self.in_features)
        return NF4Weight(self.weight, self.scales, self.group_scale_bits.view(torch.float32), self.offset, shape)
