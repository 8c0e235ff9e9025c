"""LoftQ's start: the adapter is the best low-rank match to what quantising a weight has lost.

It is one round, in which the quantised weight stays as it is. So the adapter loads on any copy of that base.
"""

import torch
from torch import Tensor

from anytune.ops.matmul import multiply
from anytune.ops.weights import PackedWeight

# The error is close to noise, whose singular values lie so near one another that they part slowly.
_ITERATIONS, _SPARE_DIRECTIONS = 8, 16


@torch.no_grad()
def loftq_start(
    original: Tensor, stored: PackedWeight, usual_a: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A and B, on the CPU, whose product is the match. A's rows keep `usual_a`'s lengths, to suit the usual rate."""
    error = stored.decode_into(torch.empty(stored.shape, dtype=torch.float32, device=stored.device))
    error.neg_().add_(original.to(error.device))

    def times(matrix: Tensor, thin: Tensor) -> Tensor:
        """Only this runs on the device, since not every one has QR or SVD."""
        return multiply(matrix.new_empty(len(matrix), thin.shape[1]), matrix, thin.contiguous().to(matrix)).cpu()

    count = min(len(usual_a) + _SPARE_DIRECTIONS, *error.shape)
    basis = torch.randn(error.shape[1], count, dtype=torch.float32, generator=generator)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(times(error.T, times(error, basis))).Q
    left, values, right = torch.linalg.svd(times(error, basis), full_matrices=False)

    # A rank above the weight's own leaves rows that start as usual.
    rank, a, b = min(len(usual_a), count), usual_a.clone(), usual_a.new_zeros(len(error), len(usual_a))
    lengths = usual_a[:rank].norm(dim=1)
    a[:rank] = (right @ basis.T)[:rank] * lengths[:, None]
    b[:, :rank] = (left * values)[:, :rank] / lengths
    return a, b
