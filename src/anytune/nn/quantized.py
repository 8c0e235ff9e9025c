"""Modules that hold quantised weights."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.linear import AdaptableLinear
from anytune.ops.stacks import Quantized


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


class Packing(HoldsScales):
    """For a stack of experts, whose own module has the bytes."""

    def __init__(self, weight: Quantized, is_turned: bool) -> None:
        super().__init__()
        self.is_turned = is_turned
        self._hold(weight)
