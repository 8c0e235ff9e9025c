"""Wrappers of the C kernels that go on from a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.kernels.cpu.library import as_dense, launch, with_token_stride


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    dtype, (rows, heads, dim), kv_heads = cache.dtype, q.shape, k.shape[1]
    inputs = *with_token_stride(q, dtype), *with_token_stride(k, dtype), *with_token_stride(v, dtype)
    out, sinks = cache.new_empty(rows, heads, dim), None if sinks is None else as_dense(sinks, torch.float32)
    sizes = rows, table.stride(0), kv_heads, heads // kv_heads, dim, window
    launch("cached_attention", dtype, *inputs, cache, out, table, lengths, sinks, *sizes, float(scale), float(cap))
    return out


def cached_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    places: Tensor,
    bounds: Tensor,
    lengths: Sequence[int],
    eps: float,
) -> Tensor:
    out, inputs = v.new_empty(v.shape), [value for x in (q, k, v) for value in with_token_stride(x, v.dtype)]
    gates = as_dense(g, torch.float32), as_dense(beta, torch.float32)
    sizes = len(lengths), q.shape[1], v.shape[1], q.shape[2], v.shape[2]
    launch("cached_delta_rule", v.dtype, *inputs, *gates, states, places, bounds, out, *sizes, float(eps))
    return out
