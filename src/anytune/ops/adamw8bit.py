"""AdamW's update with 8-bit moments: one byte for each value, and an fp32 scale for each block of 256.

A first moment is its block's largest magnitude times (code / 127)^4, with the code's sign, and a second moment is its
block's largest times (code / 255)^8. So steps are a few percent near the largest, and nine decades of gradients fit.
A second moment moves by far less than a step in one update, so codes are rounded stochastically. Each value's
threshold starts from a hash of its place and advances by the golden ratio, which drifts less than fresh draws do.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.self_tests import Samples, agree
from anytune.kernels.counter_hash import STRIDE, mixed
from anytune.ops.dispatch import with_kernel

BLOCK = 256
# The smallest scale, which keeps a block of zeros from giving NaN.
_FLOOR = 1e-20
# Values that the plain form updates at a time, which bounds its fp32 temporaries.
_PIECE = 1 << 20


def decoded(first: Tensor, second: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Both moments in fp32, [blocks, BLOCK]."""
    mean, square = _blocks(first).float() / 127, _blocks(second).float() / 255
    return mean.pow(3) * mean.abs() * scales[:, :1], square.pow(8) * scales[:, 1:]


def _blocks(values: Tensor) -> Tensor:
    return F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def _encoded(mean: Tensor, square: Tensor, bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = torch.stack([mean.abs().amax(1), square.amax(1)], 1).clamp_(min=_FLOOR)
    dither = (((bits >> 16) & 0xFFFF) + 0.5) / 65536
    first = ((mean.abs() / scales[:, :1]).sqrt_().sqrt_() * 127 + dither).floor_().clamp_(max=127) * mean.sign()
    second = ((square / scales[:, 1:]).sqrt_().sqrt_().sqrt_() * 255 + dither).floor_().clamp_(max=255)
    return first.flatten(), second.flatten(), scales


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    def of_parameter(size: int, step: int) -> tuple[Tensor, ...]:
        values, grad = (make.normal(size, dtype=torch.float32) for _ in range(2))
        codes = (make.integers(255, size) - 127).to(torch.int8), make.integers(256, size).to(torch.uint8)
        scales = make.normal(math.ceil(size / BLOCK), 2, dtype=torch.float32).abs()
        return values, grad, *codes, scales, values.new_full((), step)

    def example(sizes: Sequence[int], skip: float) -> tuple[Any, ...]:
        tensors = [of_parameter(size, 70 - 30 * index) for index, size in enumerate(sizes)]
        return tensors[0][0].new_full((), skip), tensors, 0.1, 0.8, 0.9, 0.1, 0.5

    return [example((4096, 2064, 5120), 0), example((5003, 4096), 0), example((4096, 16), 1)]


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Compare for the self-test, allowing that a value on the edge between two codes may take either."""
    return all(
        agree([a], [b], torch.float32) if a.is_floating_point() else (a.int() - b.int()).square().sum() <= len(a) / 500
        for a, b in zip(actual, expected, strict=True)
    )


@with_kernel(_examples, sized=False, agree=_agree)
def adamw8bit_(
    skip: Tensor,
    tensors: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """Update parameters and their moments, unless the fp32 number `skip` is other than 0.

    `tensors` has six for each parameter, all contiguous and on the device of `skip`: its fp32 values, its gradient, the
    moments' flat int8 and uint8 codes, their scales [blocks, 2], and the fp32 number of updates, this one included.
    """
    for values, grad, *state in tensors:
        _update(skip, (values.view(-1), grad.view(-1), *state), lr, beta1, beta2, eps, weight_decay)


def _update(
    skip: Tensor, tensors: Sequence[Tensor], lr: float, beta1: float, beta2: float, eps: float, weight_decay: float
) -> None:
    values, grad, first, second, scales, step = tensors
    step_size, correction = lr / (1 - beta1**step), (1 - beta2**step).rsqrt()
    for start in range(0, len(values), _PIECE):
        part, blocks = slice(start, start + _PIECE), slice(start // BLOCK, (start + _PIECE) // BLOCK)
        (mean, square), g = decoded(first[part], second[part], scales[blocks]), _blocks(grad[part])
        mean, square = mean.lerp_(g, 1 - beta1), square.lerp_(g * g, 1 - beta2)
        change = step_size * mean / (square.sqrt() * correction + eps)
        updated = _blocks(values[part]) * (1 - lr * weight_decay) - change
        places = torch.arange(start, start + g.numel(), device=g.device).int().view_as(g)
        codes = _encoded(mean, square, mixed(places * STRIDE, 0) + step.int() * STRIDE)
        olds = values[part], first[part], second[part], scales[blocks]
        for old, new in zip(olds, (updated.flatten(), *codes), strict=True):
            old.copy_(torch.where(skip != 0, old, new[: len(old)]))
