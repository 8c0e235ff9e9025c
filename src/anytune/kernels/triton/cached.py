"""Token mixers that go on from a cache. Each has a program for each row and head, and is bound by memory."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels.triton.common import load_row
from anytune.kernels.triton.launch import launch, tile_for


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    return scores


@triton.jit(do_not_specialize=["table_stride"])
def cached_attention_kernel(
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    lengths_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    dim: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, to_value = tl.arange(0, DIM), kv_heads * dim
    q = load_row(q_ptr + row * q_stride + head * dim, columns, 1, dim) * scale
    own_key = load_row(k_ptr + row * k_stride + head // group * dim, columns, 1, dim)
    sums = load_row(v_ptr + row * v_stride + head // group * dim, columns, 1, dim)
    table_ptr += row * table_stride
    cache_ptr += head // group * dim
    last = tl.load(lengths_ptr + row) - 1
    # One program of a group stores the new key and value. None reads them back, so none has to wait for it.
    own_ptr = cache_ptr + tl.load(table_ptr + last).to(tl.int64) * 2 * to_value + columns
    stores = columns < tl.where(head % group == 0, dim, 0)
    tl.store(own_ptr, own_key, mask=stores)
    tl.store(own_ptr + to_value, sums, mask=stores)

    most = _capped(tl.sum(q * own_key), cap, CAPPED)
    total = tl.full([], 1.0, tl.float32)
    for first in range(tl.where(window > 0, tl.maximum(last + 1 - window, 0), 0), last, KEYS):
        places = first + tl.arange(0, KEYS)
        # Places past the end read the key before the new one again, and get no weight.
        slots = tl.load(table_ptr + tl.minimum(places, last - 1)).to(tl.int64)
        keys_ptr = cache_ptr + slots[:, None] * 2 * to_value + columns[None, :]
        keys = tl.load(keys_ptr, mask=columns[None, :] < dim, other=0.0).to(tl.float32)
        values = tl.load(keys_ptr + to_value, mask=columns[None, :] < dim, other=0.0).to(tl.float32)
        scores = tl.where(places < last, _capped(tl.sum(keys * q[None, :], 1), cap, CAPPED), float("-inf"))
        highest = tl.maximum(most, tl.max(scores))
        weights, decay = tl.exp(scores - highest), tl.exp(most - highest)
        sums = sums * decay + tl.sum(weights[:, None] * values, 0)
        total = total * decay + tl.sum(weights)
        most = highest
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks_ptr + head).to(tl.float32) - most)
    tl.store(out_ptr + (row * tl.num_programs(1) + head) * dim + columns, sums / total, mask=columns < dim)


def _with_token_strides(*tensors: Tensor) -> list[Tensor | int]:
    """Each of [tokens, heads, dim] with dense heads, followed by its first stride."""
    dense = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in tensors)
    return [value for x in dense for value in (x, x.stride(0))]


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
    (rows, heads, dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
    width = triton.next_power_of_2(dim)
    keys = max(tile_for(q, 64 * width) // width, 1)
    tensors = *_with_token_strides(q, k, v), cache, out, table, table.stride(0), lengths, q if sinks is None else sinks
    numbers = kv_heads, heads // kv_heads, dim, window, float(scale), float(cap)
    constants = {"CAPPED": bool(cap), "HAS_SINKS": sinks is not None, "KEYS": keys, "DIM": width}
    launch(cached_attention_kernel, (rows, heads), keys * width, *tensors, *numbers, **constants)
    return out


@triton.jit
def cached_delta_rule_kernel(
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    states_ptr: tl.tensor,
    places_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    states_ptr += ((tl.load(places_ptr + row) * heads + head) * key_dim + keys[:, None]) * value_dim + values[None, :]
    inside = (keys[:, None] < key_dim) & (values[None, :] < value_dim)
    state = tl.load(states_ptr, mask=inside, other=0.0)
    first = tl.load(bounds_ptr + row).to(tl.int64)
    for step in range(tl.load(bounds_ptr + row + 1) - first):
        token = first + step
        q = load_row(q_ptr + token * q_stride + head // group * key_dim, keys, 1, key_dim)
        k = load_row(k_ptr + token * k_stride + head // group * key_dim, keys, 1, key_dim)
        v = load_row(v_ptr + token * v_stride + head * value_dim, values, 1, value_dim)
        q *= scale * tl.rsqrt(tl.sum(q * q) + eps)
        k *= tl.rsqrt(tl.sum(k * k) + eps)
        place = token * heads + head
        state *= tl.exp(tl.load(g_ptr + place))
        state += k[:, None] * (tl.load(beta_ptr + place) * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(out_ptr + place * value_dim + values, tl.sum(state * q[:, None], 0), mask=values < value_dim)
    # Threads that hold copies of one element must all read it before any writes it.
    tl.debug_barrier()
    tl.store(states_ptr, state, mask=inside)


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
    (_, key_heads, key_dim), (_, heads, value_dim), out = q.shape, v.shape, v.new_empty(v.shape)
    keys, values = triton.next_power_of_2(key_dim), min(triton.next_power_of_2(value_dim), 32)
    tensors = *_with_token_strides(q, k, v), g.contiguous(), beta.contiguous(), states, places, bounds, out
    numbers = heads // key_heads, key_dim, value_dim, key_dim**-0.5, float(eps)
    grid = len(lengths), heads, triton.cdiv(value_dim, values)
    launch(cached_delta_rule_kernel, grid, keys * values, *tensors, *numbers, KEYS=keys, VALUES=values)
    return out
