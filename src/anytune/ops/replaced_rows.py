"""A few trained rows in place of a weight's own, with no copy of that weight and no gradient for the whole of it.

The weight is multiplied as it is, and a thin matmul adds the difference that the rows make.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.ops.matmul import multiply


@dataclass(frozen=True)
class ReplacedRows:
    ids: Tensor  # [rows], each once
    values: Tensor  # [rows, in]

    def _difference(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return (self.values - weight.index_select(0, self.ids)).to(dtype)

    def correct_output(self, y: Tensor, x: Tensor, weight: Tensor) -> None:
        y.index_add_(1, self.ids, multiply(x.new_empty(len(x), len(self.ids)), x, self._difference(weight, x.dtype).T))

    def correct_input_grad(self, x_grad: Tensor, grad: Tensor, weight: Tensor) -> None:
        multiply(x_grad, grad.index_select(1, self.ids), self._difference(weight, grad.dtype), x_grad)

    def values_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        """In fp32, since this sum over tokens would overflow fp16 long before any other gradient."""
        out = x.new_empty(self.values.shape, dtype=torch.float32)
        return multiply(out, grad.index_select(1, self.ids).float().T, x.float())
