"""Keeps fp16 gradients in range when the caller's loop has no loss scale, or a poor one.

A stretch of fp16 ops lies between fp32 tensors. In backward, its gradient is scaled on the way in and unscaled on
the way out. So an fp32 gradient is always the true one, with any factor that the caller put on the loss, and no
state outlives the stretch.
"""

import torch
from torch import Tensor

# With this norm, sums over tokens stay far below 65,504, and a large batch's values stay normal numbers.
_NORM = 64.0
# Without a ceiling, we would undo each halving by a GradScaler, and it could never cure an overflow.
_MOST = 2.0**24


def is_scaled(outer: torch.dtype, compute: torch.dtype) -> bool:
    return outer == torch.float32 and compute == torch.float16


class GradScale:
    """The factor of one stretch. It stays on the device, and is a power of two so that it rounds nothing."""

    def __init__(self) -> None:
        self._factor: Tensor | None = None

    def narrow(self, grad: Tensor, compute: torch.dtype) -> Tensor:
        if is_scaled(grad.dtype, compute):
            self._factor = torch.exp2(torch.log2(_NORM / torch.linalg.vector_norm(grad)).floor()).clamp(max=_MOST)
            grad = grad * self._factor
        return grad.to(compute)

    def restore(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        return (grad if self._factor is None else grad.float() / self._factor).to(dtype)
