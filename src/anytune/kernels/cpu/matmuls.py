"""Wrappers of the C kernels that read stored weights."""

from typing import Any

import torch
from torch import Tensor

from anytune.kernels.cpu.calls import call

MOST_RANK = 64
_FP32, _BF16, _NF4, _INT8 = range(4)


def nf4_decode(
    out: Tensor,
    packed: Tensor,
    codes: Tensor,
    scales: Tensor,
    scale_codes: Tensor,
    group_scales: Tensor | None,
    offset: float,
    block: int,
) -> None:
    tensors = (out, packed, codes, scales, scale_codes, group_scales)
    call("decode_nf4", out.dtype, *tensors, float(offset), block, out.numel())


def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    call("decode_int8", out.dtype, out, packed, scales, *out.shape)


def matmul(
    out: Tensor,
    a: Tensor,
    b: Tensor | tuple[Any, ...],
    transposed: bool,
    alpha: float,
    accumulate: bool,
    update: tuple[Tensor, Tensor, float] | None = None,
) -> None:
    """`out (+)= alpha * a @ b` in fp32. Rows of `out` are dense, and no size is 0.

    `b` is fp32, bf16, or the arguments of a decode. Its rows are dense, or with `transposed` its columns.
    With an `update` of (low, up, scale) and a rank up to `MOST_RANK`, `scale * low @ up` joins `a @ b`.
    """
    (m, n), k = out.shape, a.shape[1]
    stored: tuple[Tensor | int | float | None, ...]
    if isinstance(b, Tensor):
        kind = _BF16 if b.dtype == torch.bfloat16 else _FP32
        stored = (kind, b.stride(int(transposed)), b, None, None, None, None, 0.0, 0)
    elif b[0].dtype == torch.int8:
        stored = (_INT8, k if transposed else n, b[0], None, b[1], None, None, 0.0, 0)
    else:
        stored = (_NF4, k if transposed else n, *b[:5], float(b[5]), b[6])
    low, up, scale = update or (None, None, 0.0)
    thin: tuple[Tensor | int | None, ...] = (None, 0, 0, None, 0, 0)
    if low is not None and up is not None:
        thin = (low, low.stride(0), up.shape[0], up, up.stride(int(by_columns := up.stride(1) != 1)), by_columns)
    operands = (out, out.stride(0), a, a.stride(0), a.stride(1))
    call("matmul", out.dtype, *operands, m, n, k, float(alpha), accumulate, transposed, *stored, *thin, float(scale))
