"""Cross-entropy and its gradient in one launch, one program per row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.common import load_row
from anytune.kernels.triton.launch import launch, tile_for


@triton.jit
def _transform(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw * scale
    if CAPPED:
        # tanh, in a form that every back end and the interpreter have.
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits


@triton.jit
def cross_entropy_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    targets_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    grad_scale: tl.tensor,
    CAPPED: tl.constexpr,
    WRITE_GRAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * row_stride
    target = tl.load(targets_ptr + row)
    largest = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        logits = _transform(load_row(logits_ptr, columns, stride, width), scale, cap, CAPPED)
        logits = tl.where(columns < width, logits, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    log_total = largest + tl.log(total)
    chosen = _transform(tl.load(logits_ptr + target * stride).to(tl.float32), scale, cap, CAPPED)
    tl.store(losses_ptr + row, log_total - chosen)
    if WRITE_GRAD:
        # Every thread must have read the target's logit before another overwrites it.
        tl.debug_barrier()
        for start in range(0, width, TILE):
            columns = start + tl.arange(0, TILE)
            logits = _transform(load_row(logits_ptr, columns, stride, width), scale, cap, CAPPED)
            grad = (tl.exp(logits - log_total) - tl.where(columns == target, 1.0, 0.0)) * (scale * grad_scale)
            if CAPPED:
                grad *= 1 - (logits / cap) * (logits / cap)
            tl.store(logits_ptr + columns.to(tl.int64) * stride, grad, mask=columns < width)


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    rows, width = logits.shape
    losses, tile = logits.new_empty(rows, dtype=torch.float32), tile_for(logits, width)
    # Triton would compile an integer argument as an integer.
    factors = (float(scale), float(cap), float(grad_scale))
    inputs = (logits, *logits.stride(), targets.contiguous(), losses, width, *factors)
    launch(cross_entropy_kernel, (rows,), tile, *inputs, CAPPED=cap != 0, WRITE_GRAD=grad_scale != 0, TILE=tile)
    return losses
