"""Linear layers whose frozen weight is quantised."""

import torch
from torch import Tensor, nn

from anytune.nn.linear import AdaptableLinear
from anytune.ops.int8 import Int8Weight
from anytune.ops.matmul import QuantizedWeight
from anytune.ops.nf4 import NF4Weight


class QuantizedLinear(AdaptableLinear, nn.Linear):  # type: ignore[misc]
    """Its floats are held as integers, which `model.to(dtype)` does not round."""

    # As the plan names it.
    kind: str

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.weight = nn.Parameter(weight.packed, requires_grad=False)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = weight.shape

    def stored_dtype(self) -> torch.dtype:
        return torch.float32


class NF4Linear(QuantizedLinear):
    """Also for the other 4-bit forms that a checkpoint may have."""

    scales: Tensor
    group_scale_bits: Tensor | None
    code_bits: Tensor | None
    scale_code_bits: Tensor

    def __init__(self, weight: NF4Weight, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        self.kind, self.block, self.offset = weight.kind, weight.block, weight.offset
        self.register_buffer("scales", _bits(weight.scales) if weight.group_scales is None else weight.scales)
        self.register_buffer("group_scale_bits", _bits(weight.group_scales))
        for name, table in zip(("code_bits", "scale_code_bits"), weight.tables or (None, None), strict=True):
            self.register_buffer(name, _bits(table))

    def base_weight(self) -> NF4Weight:
        groups = None if self.group_scale_bits is None else _floats(self.group_scale_bits)
        scales = _floats(self.scales) if groups is None else self.scales
        tables = None if self.code_bits is None else (_floats(self.code_bits), _floats(self.scale_code_bits))
        shape = (self.out_features, self.in_features)
        return NF4Weight(self.weight, scales, groups, self.offset, shape, self.block, tables, self.kind)


class Int8Linear(QuantizedLinear):
    kind = "int8"
    scale_bits: Tensor

    def __init__(self, weight: Int8Weight, bias: nn.Parameter | None) -> None:
        super().__init__(weight, bias)
        self.register_buffer("scale_bits", _bits(weight.scales))

    def base_weight(self) -> Int8Weight:
        return Int8Weight(self.weight, _floats(self.scale_bits), (self.out_features, self.in_features))


def quantized_linear(weight: QuantizedWeight, bias: nn.Parameter | None) -> QuantizedLinear:
    return NF4Linear(weight, bias) if isinstance(weight, NF4Weight) else Int8Linear(weight, bias)


def _bits(floats: Tensor | None) -> Tensor | None:
    return None if floats is None else floats.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)
