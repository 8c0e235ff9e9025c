"""Wrappers of the C kernels that read stored weights."""

import torch
from torch import Tensor

from anytune.kernels.cpu.calls import call

MOST_RANK = 64


def nf4_decode(
    out: Tensor, packed: Tensor, codes: Tensor, scales: Tensor, scale_codes: Tensor, group_scales: Tensor, offset: float
) -> None:
    tensors = (out, packed, codes, scales, scale_codes, group_scales)
    call("nf4_decode", out.dtype, *tensors, float(offset), out.numel())


def matmul(
    out: Tensor,
    a: Tensor,
    b: Tensor | tuple[Tensor, Tensor, Tensor, Tensor, Tensor, float],
    transposed: bool,
    alpha: float,
    accumulate: bool,
    update: tuple[Tensor, Tensor, float] | None = None,
) -> None:
    """`out (+)= alpha * a @ b` in fp32. Rows of `out` are dense, and no size is 0.

    `b` is fp32, bf16, or the arguments of `nf4_decode`. Its rows are dense, or with `transposed` its columns.
    With an `update` of (low, up, scale) and a rank up to `MOST_RANK`, `scale * low @ up` joins `a @ b`.
    """
    (m, n), k = out.shape, a.shape[1]
    stored: tuple[Tensor | int | float | None, ...]
    if isinstance(b, Tensor):
        stored = (int(b.dtype == torch.bfloat16), b.stride(int(transposed)), b, None, None, None, None, 0.0)
    else:
        stored = (2, k if transposed else n, *b[:5], float(b[5]))
    low, up, scale = update or (None, None, 0.0)
    thin: tuple[Tensor | int | None, ...] = (None, 0, 0, None, 0, 0)
    if low is not None and up is not None:
        thin = (low, low.stride(0), up.shape[0], up, up.stride(int(by_columns := up.stride(1) != 1)), by_columns)
    operands = (out, out.stride(0), a, a.stride(0), a.stride(1))
    call("matmul", out.dtype, *operands, m, n, k, float(alpha), accumulate, transposed, *stored, *thin, float(scale))
