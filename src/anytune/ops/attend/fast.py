"""The fast attention back ends: our own in Triton and in C, torch's and flash-attn's flash attention, and flex.

Our own kernels read shared prefixes in place. The others get a copy of the prefix's keys for each row.
"""

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.internals import recompile_limit
from anytune.kernels.cpu import attention as c_kernel
from anytune.ops.attend.plain import Scoring, keeping_no_copies, repeat_heads, rerun_if_copies_are_many, whole_rows
from anytune.ops.autograd import Function
from anytune.ops.layout import Layout

_FLEX_BLOCK = 128


def triton_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    from anytune.kernels.triton.attention import Call

    table = functools.partial(layout.tables.get, scoring.window)
    call = Call(table, layout.tables.is_shared, float(scoring.scale), scoring.window, scoring.cap)
    return scoring.once(lambda *qkv: _TritonAttention.apply(*qkv, scoring.sinks, call), q, k, v)


def _sinks_grad(sinks: Tensor, log2_totals: Tensor, means: Tensor) -> Tensor:
    """The gradient of the sinks, which are scores whose value is zero. The other two are [heads, tokens]."""
    return -((sinks.float()[:, None] - log2_totals * math.log(2)).exp() * means).sum(1)


class _TritonAttention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Any) -> Tensor:
        from anytune.kernels.triton.attention import attention_forward

        out, log_totals = attention_forward((q, k, v), sinks, call)
        ctx.save_for_backward(q, k, v, sinks, out, log_totals)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from anytune.kernels.triton.attention import attention_backward

        *qkv, sinks, out, log_totals = ctx.saved_tensors
        grads, means = attention_backward(qkv, out, log_totals, grad, ctx.call)
        return *grads, _sinks_grad(sinks, log_totals, means) if ctx.needs_input_grad[3] else None, None


@functools.lru_cache(maxsize=4)
def _c_tables(layout: Layout, heads: int, kv_heads: int) -> tuple[Tensor, Tensor]:
    return c_kernel.attention_tables(layout.spans, heads, kv_heads)


def c_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    tables = _c_tables(layout, q.shape[1], k.shape[1])
    call = c_kernel.Call(tables, scoring.window or layout.longest, scoring.scale, scoring.cap or 0.0)
    return scoring.once(lambda *qkv: _CAttention.apply(*qkv, scoring.sinks, call), q, k, v)


def c_full_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention in which each token sees all of its row. The heads are [rows, tokens, heads, head_dim]."""
    rows, tokens, heads, _ = q.shape
    spans = [[range(row * tokens, (row + 1) * tokens)] for row in range(rows)]
    call = c_kernel.Call(c_kernel.attention_tables(spans, heads, k.shape[2], is_causal=False), 2 * tokens, scale, 0.0)
    return _CAttention.apply(*(x.flatten(0, 1) for x in (q, k, v)), None, call).unflatten(0, (rows, tokens))


class _CAttention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: c_kernel.Call) -> Tensor:
        out, log_totals = c_kernel.attention_forward((q, k, v), call)
        if sinks is not None:
            # With the sinks in the totals and the output, the kernel's backward is right as it is.
            without, log_totals = log_totals, torch.logaddexp2(log_totals, sinks.float()[:, None] / math.log(2))
            out.mul_((without - log_totals).exp2_().T[..., None])
        ctx.save_for_backward(q, k, v, sinks, out, log_totals)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, sinks, out, log_totals = ctx.saved_tensors
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            sinks_grad = _sinks_grad(sinks, log_totals, torch.linalg.vecdot(out.float(), grad.float()).T)
        return *c_kernel.attention_backward(qkv, out, log_totals, grad, ctx.call), sinks_grad, None


def _window_size(scoring: Scoring) -> tuple[int, int]:
    """The window as flash attention takes it: tokens seen to the left and to the right of the token itself."""
    return -1 if scoring.window is None else scoring.window - 1, 0


@functools.cache
def has_enable_gqa() -> bool:
    """Whether `varlen_attn` takes grouped heads, which not every supported release of torch does."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@keeping_no_copies
def _run_flash(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, /, scoring: Scoring, kernel: Callable[..., Any], **options: Any
) -> Tensor:
    """Call a flash kernel. With more keys than queries, it pairs a row's last query with the row's last key."""
    rows = layout.bounds, layout.key_bounds, max(layout.lengths), layout.longest
    return scoring.once(lambda *qkv: kernel(*qkv, *rows, **options), q, k, v)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # Without a window size, varlen_attn is not causal.
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": _window_size(scoring)}
    if has_enable_gqa():
        options["enable_gqa"] = k.shape[1] != q.shape[1]
    else:
        k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])

    def kernel(*args: Any, **options: Any) -> Any:
        out: Any = varlen_attn(*args, **options)
        if isinstance(out.grad_fn, torch.autograd.function.FunctionCtx):
            # Autograd would launch twice to fill in gradients of two outputs that torch's backward never reads.
            out.grad_fn.set_materialize_grads(False)
        return out

    return _run_flash(q, k, v, layout, scoring, kernel, **options)


def flash_attn_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    options: dict[str, Any] = {"softmax_scale": scoring.scale, "causal": True}
    if scoring.window is not None:
        options["window_size"] = _window_size(scoring)
    if scoring.cap is not None:
        options["softcap"] = scoring.cap
    return _run_flash(q, k, v, layout, scoring, importlib.import_module("flash_attn").flash_attn_varlen_func, **options)


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, score_mod: Any) -> Any:
        return flex_attention(q, k, v, score_mod, mask, scale, enable_gqa=True)

    # Uncompiled, flex attention builds every score. With fullgraph, torch raises rather than fall back to that.
    return torch.compile(attend, fullgraph=True)


@functools.cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


# The cache holds two batches, each with and without a window.
@functools.lru_cache(maxsize=4)
def block_mask(layout: Layout, window: int | None) -> Any:
    """Flex attention's mask, from each query's first and last key. `create_block_mask` would build every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    # Both sizes are padded to whole blocks, at least two, so that one compiled form serves every length.
    query_blocks, key_blocks = (max(-(-size // _FLEX_BLOCK), 2) for size in (layout.tokens, sum(layout.row_lengths)))
    device = layout.bounds.device
    # A padding query repeats the last one.
    queries = torch.arange(query_blocks * _FLEX_BLOCK, device=device).clamp(max=layout.tokens - 1)
    rows = torch.bucketize(queries, layout.bounds.long(), right=True)
    last = queries + (layout.key_bounds - layout.bounds)[rows]
    first = layout.key_bounds[rows - 1].long()
    if window is not None:
        first = torch.maximum(first, last - window + 1)
    first_block, last_block = first[::_FLEX_BLOCK] // _FLEX_BLOCK, last[_FLEX_BLOCK - 1 :: _FLEX_BLOCK] // _FLEX_BLOCK
    return BlockMask.from_kv_blocks(
        (last_block - first_block + 1).int()[None, None],
        ((first_block[:, None] + torch.arange(key_blocks, device=device)) % key_blocks).int()[None, None],
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=lambda batch, head, query, key: (key <= last[query]) & (key >= first[query]),
        seq_lengths=(query_blocks * _FLEX_BLOCK, key_blocks * _FLEX_BLOCK),
    )


@rerun_if_copies_are_many
def flex_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """torch's flex attention, for devices that have Triton but no flash kernel, and for soft caps in fp32."""
    mask, (k, v) = block_mask(layout, scoring.window), whole_rows(k, v, layout)
    sizes = zip((q, k, v), (mask.shape[-2], mask.shape[-1], mask.shape[-1]), strict=True)
    inputs = (F.pad(x.transpose(0, 1), (0, 0, 0, size - len(x))).contiguous()[None] for x, size in sizes)
    attend, score_mod = _compiled_flex(), None if scoring.cap is None else _capping(scoring.cap)
    # Each dtype, head shape and gradient mode compiles twice, which soon passes torch's limit of 8.
    with recompile_limit(128):
        out = attend(*inputs, mask, scoring.scale, score_mod)
    return out[0, :, : layout.tokens].transpose(0, 1)
