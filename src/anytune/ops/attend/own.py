"""Our own flash attention, in Triton for GPUs and in C for CPUs. Both read shared keys where they lie."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from anytune.kernels import cpu
from anytune.ops.attend.plain import Scoring
from anytune.ops.function import Function
from anytune.ops.layout import Layout


def triton_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    from anytune.kernels.triton.attention import Call

    table = functools.partial(layout.tables.get, scoring.window)
    call = Call(table, layout.tables.is_shared, float(scoring.scale), scoring.window, scoring.cap)
    return _TritonAttention.apply(q, k, v, scoring.sinks, call)


def _sinks_grad(sinks: Tensor, log_totals: Tensor, means: Tensor) -> Tensor:
    """A sink is a score whose value is zero. The last two are [heads, tokens]."""
    return -((sinks.float()[:, None] - log_totals).exp() * means).sum(1)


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
        return *grads, _sinks_grad(sinks, log_totals * math.log(2), means) if ctx.needs_input_grad[3] else None, None


@functools.lru_cache(maxsize=4)
def _c_tables(layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return cpu.attention_tables(layout.spans, dtype)


def c_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    options = _c_tables(layout, q.dtype), scoring.window or layout.longest, scoring.scale, scoring.cap or 0.0
    return _CAttention.apply(q, k, v, scoring.sinks, options)


class _CAttention(Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: tuple[Any, int, float, float]
    ) -> Tensor:
        out, log_totals = cpu.attention_forward((q, k, v), *options)
        if sinks is not None:
            # With the sinks in the totals and the output, the kernel's backward is right as it is.
            without, log_totals = log_totals, torch.logaddexp(log_totals, sinks.float()[:, None])
            out.mul_((without - log_totals).exp_().T[..., None])
        ctx.save_for_backward(q, k, v, sinks, out, log_totals)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, sinks, out, log_totals = ctx.saved_tensors
        (tables, window, scale, cap), sinks_grad = ctx.options, None
        if ctx.needs_input_grad[3]:
            sinks_grad = _sinks_grad(sinks, log_totals, torch.linalg.vecdot(out.float(), grad.float()).T)
        return *cpu.attention_backward(qkv, tables, window, scale, cap, out, log_totals, grad), sinks_grad, None
