"""The update of `ops/adamw8bit.py`, a few blocks to a program."""

import math

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.common import STRIDE, mixed
from anytune.kernels.triton.launch import launch, tile_for

_BLOCK = 256
_FLOOR = tl.constexpr(1e-20)


@triton.jit
def adamw8bit_kernel(
    values_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    step_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    size: tl.tensor,
    lr: tl.tensor,
    rate1: tl.tensor,
    rate2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    shrink: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(skip_ptr) == 0:
        blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        present, is_block, step = at < size, blocks * BLOCK < size, tl.load(step_ptr)
        grad = tl.load(grad_ptr + at, mask=present, other=0.0)
        mean = tl.load(first_ptr + at, mask=present, other=0).to(tl.float32) * (1 / 127)
        mean = mean * mean * mean * tl.abs(mean) * tl.load(scales_ptr + 2 * blocks, mask=is_block, other=0.0)
        square = tl.load(second_ptr + at, mask=present, other=0).to(tl.float32) * (1 / 255)
        square *= square
        square *= square
        square = square * square * tl.load(scales_ptr + 2 * blocks + 1, mask=is_block, other=0.0)
        mean += (grad - mean) * rate1
        square += (grad * grad - square) * rate2

        step_size, correction = lr / (1 - tl.exp(step * log_beta1)), 1 / tl.sqrt(1 - tl.exp(step * log_beta2))
        values = tl.load(values_ptr + at, mask=present, other=0.0) * shrink
        tl.store(values_ptr + at, values - step_size * mean / (tl.sqrt(square) * correction + eps), mask=present)

        largest_mean = tl.maximum(tl.max(tl.abs(mean), axis=1), _FLOOR)[:, None]
        largest_square = tl.maximum(tl.max(square, axis=1), _FLOOR)[:, None]
        # Every thread must have read the old scales.
        tl.debug_barrier()
        tl.store(scales_ptr + 2 * blocks, largest_mean, mask=is_block)
        tl.store(scales_ptr + 2 * blocks + 1, largest_square, mask=is_block)
        bits = mixed(at.to(tl.int32) * STRIDE, 0) + step.to(tl.int32) * STRIDE
        dither = (((bits >> 16) & 0xFFFF).to(tl.float32) + 0.5) * (1 / 65536)
        first = tl.minimum((tl.sqrt(tl.sqrt(tl.abs(mean) / largest_mean)) * 127 + dither).to(tl.int32), 127)
        second = tl.minimum((tl.sqrt(tl.sqrt(tl.sqrt(square / largest_square))) * 255 + dither).to(tl.int32), 255)
        tl.store(first_ptr + at, tl.where(mean < 0, -first, first).to(tl.int8), mask=present)
        tl.store(second_ptr + at, second.to(tl.uint8), mask=present)


def adamw8bit_(
    values: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    scales: Tensor,
    step: Tensor,
    skip: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    size, tile = len(values), tile_for(values, 4 * _BLOCK)
    numbers = (lr, 1 - beta1, 1 - beta2, math.log(beta1), math.log(beta2), eps, 1 - lr * weight_decay)
    inputs = (values, grad, first, second, scales, step, skip, size, *map(float, numbers))
    launch(adamw8bit_kernel, (triton.cdiv(size, tile),), tile, *inputs, BLOCKS=tile // _BLOCK, BLOCK=_BLOCK)
