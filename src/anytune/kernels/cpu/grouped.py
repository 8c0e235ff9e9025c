"""Wrappers of the C kernels that multiply rows by their own experts' matrices, in fp32."""

from typing import Any

import torch
from torch import Tensor

from anytune.kernels.cpu.calls import call

_FP32, _BF16, _NF4, _INT8 = range(4)
_GROUP = 256


def grouped_matmul(
    out: Tensor,
    a: Tensor,
    ends: Tensor,
    b: Tensor | tuple[Any, ...],
    transposed: bool,
    bias: Tensor | None,
    update: tuple[Tensor, Tensor] | None,
) -> None:
    """`b` is a contiguous stack in fp32 or bf16, or the arguments of a decode in which each expert has whole blocks."""
    n, k, a = out.shape[1], a.shape[1], a.contiguous()
    stored: tuple[Tensor | int | float | None, ...]
    if isinstance(b, Tensor):
        stored = (_BF16 if b.dtype == torch.bfloat16 else _FP32, b, None, None, None, None, 0.0, 0, None)
    elif b[0].dtype == torch.int8:
        stored = (_INT8, b[0], None, b[1], None, None, 0.0, 0, None)
    else:
        shares_groups = b[4] is not None and n * k % (b[6] * _GROUP)
        stored = (_NF4, *b[:5], float(b[5]), b[6], out.new_empty(len(b[2])) if shares_groups else None)
    thin: tuple[Tensor | int | None, ...] = (None, 0, None, 0)
    if update:
        low, up = update
        by_columns = up.mT.is_contiguous()
        thin = (low.contiguous(), low.shape[1], up if by_columns else up.contiguous(), by_columns)
    bias = None if bias is None else bias.contiguous()
    call("grouped_matmul", out.dtype, ends, len(ends), out, a, n, k, transposed, *stored, bias, *thin)


def grouped_outer(out: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
    call("grouped_outer", out.dtype, ends, len(ends), out, a.contiguous(), b.contiguous(), *out.shape[1:])
