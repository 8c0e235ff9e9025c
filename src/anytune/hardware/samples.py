"""Inputs for trials, and the comparison of their results."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Relative error allowed between two right implementations: a few roundings of the dtype.
_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_WIDE_TOLERANCE = 1e-4


class Samples:
    """Seeded random tensors. They leave torch's global random state alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, dtype or self.dtype)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu").to(self.device)


def agree(actual: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype) -> bool:
    """Whether each tensor is within rounding of its reference. NaN never agrees."""
    tolerance = _TOLERANCE.get(dtype, _WIDE_TOLERANCE)
    return all(
        a.shape == b.shape and (a.to(b.device).float() - b.float()).norm() <= tolerance * b.float().norm()
        for a, b in zip(actual, expected, strict=True)
    )
