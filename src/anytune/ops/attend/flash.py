"""Flash attention: torch's, the flash-attn package's, and our own for CPUs."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anytune.kernels import cpu
from anytune.ops.attend.gathered import keeping_no_copies
from anytune.ops.attend.plain import Scoring, repeat_heads
from anytune.ops.function import Function
from anytune.ops.layout import Layout


def _window_size(scoring: Scoring) -> tuple[int, int]:
    """Tokens seen to the left and to the right, both without the token itself."""
    return -1 if scoring.window is None else scoring.window - 1, 0


@functools.cache
def _has_enable_gqa(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@keeping_no_copies
def _run_kernel(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, kernel: Callable[..., Any], options: dict[str, Any]
) -> Tensor:
    """With more keys than queries, these kernels pair a row's last query with its last key."""
    return kernel(q, k, v, layout.bounds, layout.key_bounds, max(layout.lengths), layout.longest, **options)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # Without a window size it is not causal.
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": _window_size(scoring)}
    if _has_enable_gqa(varlen_attn):
        options["enable_gqa"] = k.shape[1] != q.shape[1]
    else:
        k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    return _run_kernel(q, k, v, layout, varlen_attn, options)


def flash_attn_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    options: dict[str, Any] = {"softmax_scale": scoring.scale, "causal": True}
    if scoring.window is not None:
        options["window_size"] = _window_size(scoring)
    if scoring.cap is not None:
        options["softcap"] = scoring.cap
    return _run_kernel(q, k, v, layout, importlib.import_module("flash_attn").flash_attn_varlen_func, options)


@functools.lru_cache(maxsize=4)
def _tables(layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return cpu.attention_tables(layout.spans, dtype)


def c_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """It reads shared keys where they lie."""
    options = _tables(layout, q.dtype), scoring.window or layout.longest, scoring.scale, scoring.cap or 0.0
    return _CAttention.apply(q, k, v, options)


class _CAttention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, int, float, float]) -> Tensor:
        out, log_totals = cpu.attention_forward((q, k, v), *options)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, out, log_totals = ctx.saved_tensors
        tables, window, scale, cap = ctx.options
        return *cpu.attention_backward(qkv, tables, window, scale, cap, out, log_totals, grad), None
