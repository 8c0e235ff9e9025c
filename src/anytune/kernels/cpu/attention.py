"""Wrappers of the C kernels for attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.build import as_dense, built_kernels, call, with_token_stride


def attention_tables(spans: Sequence[Sequence[range]], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernels' tiles of queries and spans of keys. `spans` has the keys that each segment sees, its own last."""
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
    cap: float,
    *rest: Tensor,
) -> None:
    """Call an attention kernel with work space for so many fp32 `matrices`, each of one head's keys."""
    (tokens, heads, dim), (keys, kv_heads, _), dtype = qkv[0].shape, qkv[1].shape, qkv[0].dtype
    padded = dim + -dim % built_kernels(dtype).attention_tile_size()
    work = empty(qkv[0], (matrices, keys, padded), torch.float32)
    inputs = [value for heads in qkv for value in with_token_stride(heads, dtype)]
    sizes = (len(tables[0]), tokens, keys, heads, kv_heads, dim, padded, window)
    call(name, dtype, work, *inputs, *tables, *sizes, float(scale), float(cap), *rest)


def attention_forward(
    qkv: Sequence[Tensor], tables: tuple[Tensor, Tensor], window: int, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator as [heads, tokens]. A cap of 0 means none."""
    q = qkv[0]
    out, log_totals = empty(q, q.shape), empty(q, (q.shape[1], len(q)), torch.float32)
    _attend("attention_forward", 2, qkv, tables, window, scale, cap, out, log_totals)
    return out, log_totals


def attention_backward(
    qkv: Sequence[Tensor],
    tables: tuple[Tensor, Tensor],
    window: int,
    scale: float,
    cap: float,
    out: Tensor,
    log_totals: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    grads, matrices = [empty(out, heads.shape) for heads in qkv], 2 + 2 * torch.get_num_threads()
    tensors = out, log_totals, as_dense(grad, out.dtype), *grads
    _attend("attention_backward", matrices, qkv, tables, window, scale, cap, *tensors)
    return grads
