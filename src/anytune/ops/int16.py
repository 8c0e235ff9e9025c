"""The arithmetic of `precision: int16` in plain PyTorch: an fp32 matmul whose products are of 16-bit integers.

The summed dimension is cut into slices. Each slice of a row of the activations, and of a column of the weight, is
scaled by its Euclidean norm and rounded. By Cauchy-Schwarz, the sum of a slice's products then fits 32 bits.

Two things are done before that, and both depend on the weight alone:

- A column whose mean is clearly not zero is centred, and the mean's share of the product is added in fp32. GPT-2's head
  has columns that are almost constant, and the constant cancels in the gradient while its rounding errors would not.
- Each channel, or row of the weight, is divided by its own size, and the activations are multiplied by it. A huge
  activation that meets tiny weights then no longer coarsens the steps of all the others.
"""

import math

import torch
from torch import Tensor

_DEPTH, _DEPTH_MULTIPLE = 576, 32
_NORM, _LARGEST = 46_000, 32_767
_LEAST_SCALE = 2.0**-30
# In standard errors. Centring on a chance mean would only make tiny channels larger.
_CLEAR_MEAN = 6


def _centres(b: Tensor) -> Tensor:
    sums = b.sum(0, dtype=torch.float64)
    is_clear = sums.abs() > _CLEAR_MEAN * torch.linalg.vector_norm(b, dim=0, dtype=torch.float64)
    return torch.where(is_clear, sums / len(b), 0).float()


def _channel_scales(b: Tensor) -> Tensor:
    """The norm of each row, with the largest as 1. Each column counts relative to its largest magnitude, if finite."""
    norms = (b / b.abs().amax(0)).nan_to_num_(0).norm(dim=1)
    return (norms / norms.amax()).nan_to_num_(0).clamp_(min=_LEAST_SCALE)


def _rounded(rows: Tensor) -> Tensor:
    """Each row at the nearest multiples of its own step. A row with an inf or a NaN becomes all NaN."""
    step = torch.maximum(rows.norm(dim=1, keepdim=True) / _NORM, rows.abs().amax(1, keepdim=True) / _LARGEST)
    return torch.where(step == 0, rows, (rows / step).round() * step)


def int16_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32, for activations `a` and a dense weight `b`."""
    (k, n), out = b.shape, a.new_zeros(len(a), b.shape[1], dtype=torch.float64)
    if k * n:
        depth = math.ceil(k / math.ceil(k / _DEPTH) / _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE
        b = b - (centres := _centres(b))
        out += a.sum(1, keepdim=True, dtype=torch.float64) * centres
        scales = _channel_scales(b).double()
        for left, right, own in zip(a.split(depth, 1), b.split(depth), scales.split(depth), strict=True):
            out += _rounded(left * own) @ _rounded(right.T / own).T
    return out.float()
