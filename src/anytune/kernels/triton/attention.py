"""Flash attention on a flat batch, with grouped heads, shared prefixes, a window, a soft cap and sinks.

`kernels/visits.py` says which tiles a program visits. No sum is atomic, so the bits are the same on each run.
Scores are base-2 logarithms. The first `cached` keys come from the prefix KV cache, and have no queries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anytune.kernels import visits
from anytune.kernels.triton.launch import Tiling, attention_tilings, launch, launch_tiled

_FIELDS = tl.constexpr(visits.JOB_FIELDS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# These arguments change with each batch, and Triton would compile again whenever one is 1 or a multiple of 16.
_COUNTS = ["tokens", "cached", "window"]


@triton.jit
def _places(ptr: tl.tensor, start: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    return ptr + start.to(tl.int64) * stride + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, PADDED)[None, :])


@triton.jit
def _inside(
    start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    return (start + tl.arange(0, ROWS)[:, None] < count) & (tl.arange(0, PADDED)[None, :] < DIM)


@triton.jit
def _load(
    ptr: tl.tensor,
    start: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    CHECKED: tl.constexpr,
) -> tl.tensor:
    places = _places(ptr, start, stride, ROWS, PADDED)
    if CHECKED or DIM != PADDED:
        values = tl.load(places, mask=_inside(start, count, ROWS, DIM, PADDED), other=0.0)
    else:
        values = tl.load(places)
    return values


@triton.jit
def _store(
    ptr: tl.tensor, start: tl.tensor, stride: tl.tensor, count: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    ROWS: tl.constexpr = values.shape[0]
    PADDED: tl.constexpr = values.shape[1]
    tl.store(_places(ptr, start, stride, ROWS, PADDED), values, mask=_inside(start, count, ROWS, DIM, PADDED))


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores of these products, and the soft cap's slope at each."""
    if CAPPED:
        bent = 2 * tl.sigmoid(products * (2 * scale / cap)) - 1
        scores, slope = bent * (cap * _LOG2_E), 1 - bent * bent
    else:
        scores, slope = products * (scale * _LOG2_E), 1.0
    return scores, slope


@triton.jit
def _sees(
    queries: tl.tensor,
    keys: tl.tensor,
    marks_ptr: tl.tensor,
    tokens: tl.tensor,
    cached: tl.tensor,
    window: tl.tensor,
    WINDOWED: tl.constexpr,
) -> tl.tensor:
    """The mask of which query sees which key. One of `queries` and `keys` is a column, and the other a row."""
    count = cached + tokens
    seen = (keys - cached <= queries) & (queries < tl.load(marks_ptr + keys, mask=keys < count, other=0))
    if WINDOWED:
        depth = tl.load(marks_ptr + count + cached + queries, mask=queries < tokens, other=0)
        seen &= depth - window < tl.load(marks_ptr + count + keys, mask=keys < count, other=0)
    return seen


@triton.jit(do_not_specialize=_COUNTS)
def attention_forward_kernel(
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    marks_ptr: tl.tensor,
    tokens: tl.tensor,
    cached: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
) -> None:
    head, job = tl.program_id(0) % HEADS, table_ptr + tl.program_id(0) // HEADS * _FIELDS
    first = tl.load(job) * OWN
    queries = first + tl.arange(0, OWN)
    k_ptr, v_ptr = k_ptr + head // GROUP * DIM, v_ptr + head // GROUP * DIM
    q = _load(q_ptr + head * DIM, first, q_stride, tokens, OWN, DIM, PADDED, True)
    # `largest` does not start at minus infinity, since a query may see nothing of its first tile.
    largest, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    if SINKS:
        largest, total = total + tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E, total + 1
    mixed = tl.zeros([OWN, PADDED], tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(job + 1 + 2 * MASKED), tl.load(job + 2 + 2 * MASKED)):
            start = (tl.load(table_ptr + visit) if MASKED else visit) * VISITED
            k = _load(k_ptr, start, k_stride, cached + tokens, VISITED, DIM, PADDED, MASKED)
            v = _load(v_ptr, start, v_stride, cached + tokens, VISITED, DIM, PADDED, MASKED)
            scores = _scores(tl.dot(q, tl.trans(k)), scale, cap, CAPPED)[0]
            if MASKED:
                keys = start + tl.arange(0, VISITED)
                seen = _sees(queries[:, None], keys[None, :], marks_ptr, tokens, cached, window, WINDOWED)
                scores = tl.where(seen, scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, axis=1))
            weights, fading = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, total = new_largest, total * fading + tl.sum(weights, axis=1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None])
    total = tl.where(queries < tokens, total, 1.0)
    _store(out_ptr + head * DIM, first, HEADS * DIM, tokens, mixed * (1 / total)[:, None], DIM)
    tl.store(log_totals_ptr + head.to(tl.int64) * tokens + queries, largest + tl.log2(total), mask=queries < tokens)


@triton.jit(do_not_specialize=_COUNTS)
def attention_queries_backward_kernel(
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    marks_ptr: tl.tensor,
    tokens: tl.tensor,
    cached: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    table_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    means_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_grad_ptr: tl.tensor,
    q_grad_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
) -> None:
    """The queries' gradient. It also stores `means`: for each query, the weighted mean of its weights' gradients."""
    head, job = tl.program_id(0) % HEADS, table_ptr + tl.program_id(0) // HEADS * _FIELDS
    first = tl.load(job) * OWN
    queries = first + tl.arange(0, OWN)
    k_ptr, v_ptr = k_ptr + head // GROUP * DIM, v_ptr + head // GROUP * DIM
    q = _load(q_ptr + head * DIM, first, q_stride, tokens, OWN, DIM, PADDED, True)
    grad = _load(grad_ptr + head * DIM, first, HEADS * DIM, tokens, OWN, DIM, PADDED, True)
    out = _load(out_ptr + head * DIM, first, HEADS * DIM, tokens, OWN, DIM, PADDED, True)
    means, at = tl.sum(out.to(tl.float32) * grad.to(tl.float32), axis=1), head.to(tl.int64) * tokens + queries
    tl.store(means_ptr + at, means, mask=queries < tokens)
    log_totals = tl.load(log_totals_ptr + at, mask=queries < tokens, other=0.0)
    q_grad = tl.zeros([OWN, PADDED], tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(job + 1 + 2 * MASKED), tl.load(job + 2 + 2 * MASKED)):
            start = (tl.load(table_ptr + visit) if MASKED else visit) * VISITED
            k = _load(k_ptr, start, k_stride, cached + tokens, VISITED, DIM, PADDED, MASKED)
            v = _load(v_ptr, start, v_stride, cached + tokens, VISITED, DIM, PADDED, MASKED)
            scores, slope = _scores(tl.dot(q, tl.trans(k)), scale, cap, CAPPED)
            weight_grads = tl.dot(grad, tl.trans(v))
            if MASKED:
                keys = start + tl.arange(0, VISITED)
                seen = _sees(queries[:, None], keys[None, :], marks_ptr, tokens, cached, window, WINDOWED)
                scores = tl.where(seen, scores, float("-inf"))
            score_grads = tl.exp2(scores - log_totals[:, None]) * (weight_grads - means[:, None]) * slope
            q_grad = tl.dot(score_grads.to(k.dtype), k, q_grad)
    _store(q_grad_ptr + head * DIM, first, q_grad_stride, tokens, q_grad * scale, DIM)


@triton.jit(do_not_specialize=_COUNTS)
def attention_keys_backward_kernel(
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    marks_ptr: tl.tensor,
    tokens: tl.tensor,
    cached: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    table_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    means_ptr: tl.tensor,
    kv_grad_ptr: tl.tensor,
    kv_grad_stride: tl.tensor,
    parts_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    OWN: tl.constexpr,
    VISITED: tl.constexpr,
) -> None:
    """The gradients of keys and values. A row of `kv_grad` or `parts` has a token's keys, and then its values."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    kv_head, job = tl.program_id(0) % KV_HEADS, table_ptr + tl.program_id(0) // KV_HEADS * _FIELDS
    first = tl.load(job) * OWN
    if first < 0:
        return
    keys = first + tl.arange(0, OWN)
    k = _load(k_ptr + kv_head * DIM, first, k_stride, cached + tokens, OWN, DIM, PADDED, True)
    v = _load(v_ptr + kv_head * DIM, first, v_stride, cached + tokens, OWN, DIM, PADDED, True)
    k_grad, v_grad = tl.zeros([OWN, PADDED], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    for MASKED in tl.static_range(2):
        # One loop over the tiles and the heads of the group keeps the pipeline full.
        for step in range(tl.load(job + 1 + 2 * MASKED) * GROUP, tl.load(job + 2 + 2 * MASKED) * GROUP):
            start = (tl.load(table_ptr + step // GROUP) if MASKED else step // GROUP) * VISITED
            head, queries = kv_head * GROUP + step % GROUP, start + tl.arange(0, VISITED)
            q = _load(q_ptr + head * DIM, start, q_stride, tokens, VISITED, DIM, PADDED, MASKED)
            grad = _load(grad_ptr + head * DIM, start, HEADS * DIM, tokens, VISITED, DIM, PADDED, MASKED)
            at = head.to(tl.int64) * tokens + (tl.minimum(queries, tokens - 1) if MASKED else queries)
            log_totals, means = tl.load(log_totals_ptr + at), tl.load(means_ptr + at)
            scores, slope = _scores(tl.dot(k, tl.trans(q)), scale, cap, CAPPED)
            weight_grads = tl.dot(v, tl.trans(grad))
            if MASKED:
                seen = _sees(queries[None, :], keys[:, None], marks_ptr, tokens, cached, window, WINDOWED)
                scores = tl.where(seen, scores, float("-inf"))
            weights = tl.exp2(scores - log_totals[None, :])
            v_grad = tl.dot(weights.to(grad.dtype), grad, v_grad)
            k_grad = tl.dot((weights * (weight_grads - means[None, :]) * slope).to(q.dtype), q, k_grad)
    slot = tl.load(job + 5) * OWN
    if slot < 0:
        _store(kv_grad_ptr + kv_head * DIM, first, kv_grad_stride, cached + tokens, k_grad * scale, DIM)
        _store(kv_grad_ptr + (KV_HEADS + kv_head) * DIM, first, kv_grad_stride, cached + tokens, v_grad, DIM)
    else:
        _store(parts_ptr + kv_head * DIM, slot, 2 * KV_HEADS * DIM, slot + OWN, k_grad * scale, DIM)
        _store(parts_ptr + (KV_HEADS + kv_head) * DIM, slot, 2 * KV_HEADS * DIM, slot + OWN, v_grad, DIM)


@triton.jit(do_not_specialize=["count"])
def attention_parts_kernel(
    parts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    kv_grad_ptr: tl.tensor,
    kv_grad_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the parts of each tile of keys that was cut."""
    job = table_ptr + tl.program_id(0) * _FIELDS
    parts = tl.load(job + 6)
    if parts > 0:
        rows, columns = tl.arange(0, OWN)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        keys, slot, total = tl.load(job) * OWN + rows, tl.load(job + 5), tl.zeros([OWN, COLUMNS], tl.float32)
        for part in range(slot, slot + parts):
            total += tl.load(parts_ptr + (part * OWN + rows) * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        inside = (keys < count) & (columns < WIDTH)
        tl.store(kv_grad_ptr + keys.to(tl.int64) * kv_grad_stride + columns, total, mask=inside)


@dataclass(frozen=True)
class Call:
    """The settings that the forward and the backward of one attention call share."""

    # Calls a method of `visits.Visibility` by name, and returns its table on the device.
    table: Callable[..., Tensor]
    is_shared: bool
    scale: float
    window: int | None
    cap: float | None

    def launch(
        self, kernel: Any, programs: int, tiling: Tiling, qkv: Sequence[Tensor], *rest: Any, **more: Any
    ) -> None:
        (tokens, heads, dim), (keys, kv_heads, _) = qkv[0].shape, qkv[1].shape
        inputs: list[Any] = [value for x in qkv for value in (x, x.stride(0))]
        inputs += [self.table("marks"), tokens, keys - tokens, self.window or 0, self.scale, float(self.cap or 0)]
        more |= {"HEADS": heads, "GROUP": heads // kv_heads, "DIM": dim, "PADDED": _padded(dim)}
        more |= {"WINDOWED": self.window is not None, "CAPPED": self.cap is not None}
        launch_tiled(kernel, (programs,), tiling, *inputs, *rest, **more, OWN=tiling.own, VISITED=tiling.visited)


def _padded(dim: int) -> int:
    return max(1 << (dim - 1).bit_length(), 16)


def _with_dense_tokens(qkv: Sequence[Tensor]) -> list[Tensor]:
    return [x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in qkv]


def attention_forward(qkv: Sequence[Tensor], sinks: Tensor | None, call: Call) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's denominator as [heads, tokens]."""
    q, _, _ = qkv = _with_dense_tokens(qkv)
    (tokens, heads, dim), out = q.shape, q.new_empty(q.shape)
    tiling, log_totals = attention_tilings(q, _padded(dim))[0], q.new_empty((heads, tokens), dtype=torch.float32)
    rest = call.table("by_query", tiling.own, tiling.visited), out, log_totals, out if sinks is None else sinks
    call.launch(attention_forward_kernel, -(-tokens // tiling.own) * heads, tiling, qkv, *rest, SINKS=sinks is not None)
    return out, log_totals


def attention_backward(
    qkv: Sequence[Tensor], out: Tensor, log_totals: Tensor, grad: Tensor, call: Call
) -> tuple[list[Tensor], Tensor]:
    """The gradients of q, k and v, and `means` as [heads, tokens].

    Without cached keys, the three gradients lie side by side in one tensor.
    """
    q, k, _ = qkv = _with_dense_tokens(qkv)
    (tokens, heads, dim), (keys, kv_heads, _), means = q.shape, k.shape, torch.empty_like(log_totals)
    if keys == tokens:
        q_grad, kv_grad = q.new_empty(tokens, heads + 2 * kv_heads, dim).split_with_sizes([heads, 2 * kv_heads], 1)
    else:
        q_grad, kv_grad = q.new_empty(q.shape), q.new_empty(keys, 2 * kv_heads, dim)
    _, query_tiling, key_tiling = attention_tilings(q, _padded(dim))
    shared = grad.contiguous(), log_totals, means

    table, jobs = call.table("by_query", query_tiling.own, query_tiling.visited), -(-tokens // query_tiling.own)
    rest = table, *shared, out, q_grad, q_grad.stride(0)
    call.launch(attention_queries_backward_kernel, jobs * heads, query_tiling, qkv, *rest)

    slots, width, own = visits.SLOTS * call.is_shared, 2 * kv_heads * dim, key_tiling.own
    table, jobs = call.table("by_key", own, key_tiling.visited, slots), -(-keys // own) + slots
    parts, results = q.new_empty((max(slots * own, 1), width), dtype=torch.float32), (kv_grad, kv_grad.stride(0))
    call.launch(attention_keys_backward_kernel, jobs * kv_heads, key_tiling, qkv, table, *shared, *results, parts)
    if slots:
        grid, sizes = (jobs, -(-width // 32)), {"WIDTH": width, "OWN": own, "COLUMNS": 32}
        launch(attention_parts_kernel, grid, own * 32, parts, table, *results, keys, **sizes)
    return [q_grad, *kv_grad.split_with_sizes([kv_heads, kv_heads], 1)], means
