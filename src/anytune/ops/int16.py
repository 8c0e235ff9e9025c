"""The arithmetic of `precision: int16` in plain PyTorch: an fp32 matmul whose products are of 16-bit integers.

The summed dimension is cut into blocks. Each block of a row of the activations, and of a column of the weight, is
scaled by its Euclidean norm and rounded. By Cauchy-Schwarz, the sum of a block's products then fits 32 bits.
"""

import torch
from torch import Tensor

_BLOCK = 576
_NORM, _LARGEST = 46_000, 32_767


def _rounded(rows: Tensor) -> Tensor:
    """Each row at the nearest multiples of its own step."""
    step = torch.maximum(rows.norm(dim=1, keepdim=True) / _NORM, rows.abs().amax(1, keepdim=True) / _LARGEST)
    return torch.where(step == 0, rows, (rows / step).round() * step)


def int16_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32, for activations `a` and a dense weight `b`."""
    out = a.new_zeros(len(a), b.shape[1], dtype=torch.float64)
    for left, right in zip(a.split(_BLOCK, 1), b.split(_BLOCK), strict=True):
        out += _rounded(left.double()) @ _rounded(right.T.double()).T
    return out.float()
