"""The update of `ops/adamw8bit.py`, for all tensors in one launch and a few blocks to a program.

A table has a row for each parameter: the addresses of its six tensors, its size, and the number of its first program.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from anytune.hardware.device import send
from anytune.kernels.triton.common import STRIDE, mixed
from anytune.kernels.triton.launch import launch, tile_for

_BLOCK = 256
_FLOOR = tl.constexpr(1e-20)
_SIZE, _FIRST_PROGRAM, _FIELDS = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)


@triton.jit
def _own_row(table_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The last row whose first program is not after this one, found by bisection."""
    low = tl.zeros([], tl.int32)
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        has_started = tl.load(table_ptr + middle * _FIELDS + _FIRST_PROGRAM) <= tl.program_id(0)
        low, high = tl.where(has_started, middle, low), tl.where(has_started, high, middle)
    return table_ptr + low * _FIELDS


@triton.jit
def _pointer(field_ptr: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(field_ptr).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["count"])
def adamw8bit_kernel(
    skip_ptr: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.tensor,
    lr: tl.tensor,
    rate1: tl.tensor,
    rate2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    shrink: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    if tl.load(skip_ptr) == 0:
        row = _own_row(table_ptr, count)
        values_ptr, grad_ptr = _pointer(row, tl.float32, ALIGNED), _pointer(row + 1, tl.float32, ALIGNED)
        first_ptr, second_ptr = _pointer(row + 2, tl.int8, ALIGNED), _pointer(row + 3, tl.uint8, ALIGNED)
        scales_ptr, step = _pointer(row + 4, tl.float32, False), tl.load(_pointer(row + 5, tl.float32, False))
        size = tl.load(row + _SIZE)
        if ALIGNED:
            size = tl.multiple_of(size, 16)
        blocks = (tl.program_id(0) - tl.load(row + _FIRST_PROGRAM)) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        present, is_block = at < size, blocks * BLOCK < size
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
    skip: Tensor,
    tensors: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    tile, programs, rows = tile_for(skip, 4 * _BLOCK), 0, []
    for own in tensors:
        rows.append([*map(Tensor.data_ptr, own), size := own[0].numel(), programs])
        programs += -(-size // tile)
    # An address may have its top bit set.
    table = np.array(rows, dtype=np.uint64)
    # Wide loads need whole vectors of the values, the gradient and the codes.
    is_aligned = not (table[:, [0, 1, 2, 3, _SIZE.value]] % 16).any()
    numbers = (lr, 1 - beta1, 1 - beta2, math.log(beta1), math.log(beta2), eps, 1 - lr * weight_decay)
    inputs = skip, send(torch.from_numpy(table.view(np.int64)), skip.device), len(rows), *map(float, numbers)
    launch(adamw8bit_kernel, (programs,), tile, *inputs, BLOCKS=tile // _BLOCK, BLOCK=_BLOCK, ALIGNED=is_aligned)
