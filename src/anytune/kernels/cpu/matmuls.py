"""Wrappers of the C kernels that read or make stored weights: matmuls, decoders and the NF4 quantiser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.kernels.cpu.build import call, launch

# The highest rank of an adapter whose update `matmul` can add in the same pass.
MAX_RANK = 64
# How the C code numbers the formats of a stored weight.
_FP32, _BF16, _NF4, _INT8 = range(4)
_BLOCK, _GROUP = 64, 256


def nf4_decode(out: Tensor, parts: Sequence[tuple[Any, ...]]) -> None:
    flats = out.view(-1).split_with_sizes([part[0] for part in parts])
    for flat, (size, *tensors, offset, block) in zip(flats, parts, strict=True):
        call("decode_nf4", out.dtype, flat, *tensors, float(offset), block, size)


def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    call("decode_int8", out.dtype, out, packed, scales, *out.shape)


def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    call("decode_fp8", out.dtype, out, packed, levels, scales, run, *out.shape)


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

    `b` is fp32, bf16, or a quantised weight's `kernel_arguments`. Its rows are dense, or with `transposed` its columns.
    With an `update` of (low, up, scale) and a rank up to `MAX_RANK`, `scale * low @ up` joins `a @ b`.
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


def grouped_matmul(
    out: Tensor,
    a: Tensor,
    ends: Tensor,
    b: Tensor | tuple[Any, ...],
    transposed: bool,
    bias: Tensor | None,
    update: tuple[Tensor, Tensor] | None,
    int16: bool = False,
) -> None:
    """Multiply sorted rows by their own experts' matrices, in fp32.

    `b` is a contiguous stack in fp32 or bf16, or the `kernel_arguments` of a quantised stack in which each expert has
    whole blocks.
    """
    n, k, a = out.shape[1], a.shape[1], a.contiguous()
    stored: tuple[Tensor | int | float | None, ...]
    if isinstance(b, Tensor):
        stored = (_BF16 if b.dtype == torch.bfloat16 else _FP32, b, None, None, None, None, 0.0, 0, None)
    elif b[0].dtype == torch.int8:
        stored = (_INT8, b[0], None, b[1], None, None, 0.0, 0, None)
    else:
        # Experts that begin inside a group of NF4 scales need work space for those scales in fp32.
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


def quantize_values(build: torch.dtype, values: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """NF4's codes and block scales. `build` names the library that is called, and not the dtype of the values."""
    is_bf16, size = values.dtype == torch.bfloat16, len(values)
    values = (values if is_bf16 else values.float()).contiguous()
    packed, largest = values.new_empty((size + 1) // 2, dtype=torch.uint8), edges.new_empty(-(-size // _BLOCK))
    launch("nf4_quantize_values", build, values, is_bf16, edges, packed, largest, size)
    return packed, largest


def quantize_scales(build: torch.dtype, scales: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    size = len(scales)
    codes, largest = scales.new_empty(size, dtype=torch.uint8), edges.new_empty(-(-size // _GROUP))
    launch("nf4_quantize_scales", build, scales.float().contiguous(), edges, codes, largest, size)
    return codes, largest
