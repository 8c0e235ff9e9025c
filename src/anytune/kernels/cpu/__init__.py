"""Kernels for CPUs, in C. These wrappers hand them tensors in the layout that they expect."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.build import built_kernels

NAME = "C"
MOST_RANK = 64
_NUMBERS = (int, float, bool)


def _call(name: str, dtype: torch.dtype, *args: Tensor | int | float | None) -> None:
    values = [x if type(x) in _NUMBERS else 0 if x is None else x.data_ptr() for x in args]  # type: ignore[union-attr]
    function = getattr(built_kernels(dtype), name)
    if function.argtypes is None:
        # Pointers and sizes are both 64 bits.
        function.argtypes = [ctypes.c_float if type(x) is float else ctypes.c_int64 for x in (0, *values)]
    function(torch.get_num_threads(), *values)


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous()


def _has_dense_tokens(heads: Tensor) -> bool:
    return heads[:1].is_contiguous()


def _with_token_stride(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """[tokens, heads, dim] and its first stride: a slice of a joined projection needs no copy."""
    heads = heads.to(dtype) if _has_dense_tokens(heads) else _dense(heads, dtype)
    return heads, heads.stride(0)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty(x, x.shape)
    _call("rms_norm_forward", x.dtype, x.contiguous(), _dense(weight, x.dtype), out, *x.shape, float(eps))
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor, skip: Tensor | None) -> Tensor:
    out = empty(x, x.shape)
    inputs = [None if tensor is None else _dense(tensor, x.dtype) for tensor in (x, weight, grad, skip)]
    _call("rms_norm_backward", x.dtype, *inputs, out, *x.shape, float(eps))
    return out


def rope_rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    tokens, heads, head_dim = x.shape
    result = out if _has_dense_tokens(out) else out.new_empty(out.shape)
    tensors = (*_with_token_stride(x, out.dtype), result, result.stride(0))
    angles = (_dense(cos, torch.float32), _dense(sin, torch.float32))
    _call("rope_rotate", out.dtype, *tensors, *angles, tokens, heads, head_dim // 2, -1.0 if inverse else 1.0)
    if result is not out:
        out.copy_(result)


def gated_forward(gate_up: Tensor, gelu: bool) -> Tensor:
    out = empty(gate_up, (len(gate_up), gate_up.shape[1] // 2))
    _call("gated_forward", out.dtype, gate_up.contiguous(), out, *out.shape, gelu)
    return out


def gated_backward(gate_up: Tensor, grad: Tensor, gelu: bool) -> Tensor:
    out = empty(gate_up, gate_up.shape)
    _call("gated_backward", out.dtype, gate_up.contiguous(), _dense(grad, out.dtype), out, *grad.shape, gelu)
    return out


def cross_entropy_(logits: Tensor, targets: Tensor, scale: float, cap: float, grad_scale: float) -> Tensor:
    rows, width = logits.shape
    if rows and not 0 <= targets.min() <= targets.max() < width:
        raise IndexError(f"a target lies outside the vocabulary of {width}")
    dense, losses = logits.contiguous(), torch.empty(rows, dtype=torch.float32)
    factors = (float(scale), float(cap), float(grad_scale))
    _call("cross_entropy", dense.dtype, dense, _dense(targets, torch.int64), losses, rows, width, *factors)
    if dense is not logits:
        logits.copy_(dense)
    return losses


def nf4_decode(
    out: Tensor, packed: Tensor, codes: Tensor, scales: Tensor, scale_codes: Tensor, group_scales: Tensor, offset: float
) -> None:
    tensors = (out, packed, codes, scales, scale_codes, group_scales)
    _call("nf4_decode", out.dtype, *tensors, float(offset), out.numel())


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
    _call("matmul", out.dtype, *operands, m, n, k, float(alpha), accumulate, transposed, *stored, *thin, float(scale))


def attention_tables(spans: Sequence[Sequence[range]], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernels' tiles of queries and spans of keys, from the keys that each segment sees, its own last."""
    size = built_kernels(dtype).attention_tile_size()
    tiles, token, first_span = [], 0, 0
    for *earlier, own in spans:
        start = sum(map(len, earlier))
        tiles += [(token + i, start + i, min(size, len(own) - i), first_span) for i in range(0, len(own), size)]
        token, first_span = token + len(own), first_span + len(earlier) + 1
    ends = [(span.start, span.stop) for seen in spans for span in seen]
    return torch.tensor(tiles, dtype=torch.int32, device="cpu"), torch.tensor(ends, dtype=torch.int32, device="cpu")


def _attend(
    name: str,
    matrices: int,
    qkv: Sequence[Tensor],
    tables: tuple[Tensor, Tensor],
    window: int,
    scale: float,
    *rest: Tensor,
) -> None:
    (tokens, heads, dim), (keys, kv_heads, _), dtype = qkv[0].shape, qkv[1].shape, qkv[0].dtype
    padded = dim + -dim % built_kernels(dtype).attention_tile_size()
    work = empty(qkv[0], (matrices, keys, padded), torch.float32)
    inputs = [value for heads in qkv for value in _with_token_stride(heads, dtype)]
    sizes = (len(tables[0]), tokens, keys, heads, kv_heads, dim, padded, window)
    _call(name, dtype, work, *inputs, *tables, *sizes, float(scale), *rest)


def attention_forward(
    qkv: Sequence[Tensor], tables: tuple[Tensor, Tensor], window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator as [heads, tokens]."""
    q = qkv[0]
    out, log_totals = empty(q, q.shape), empty(q, (q.shape[1], len(q)), torch.float32)
    _attend("attention_forward", 2, qkv, tables, window, scale, out, log_totals)
    return out, log_totals


def attention_backward(
    qkv: Sequence[Tensor],
    tables: tuple[Tensor, Tensor],
    window: int,
    scale: float,
    out: Tensor,
    log_totals: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    grads, matrices = [empty(out, heads.shape) for heads in qkv], 2 + 2 * torch.get_num_threads()
    _attend(
        "attention_backward", matrices, qkv, tables, window, scale, out, log_totals, _dense(grad, out.dtype), *grads
    )
    return grads
