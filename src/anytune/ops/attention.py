"""Causal attention over a flat batch, with no padding and no [tokens, tokens] mask.

Queries are [tokens, heads, head_dim]; keys and values may have fewer heads. With a `window`, a token sees
that many tokens, itself included.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anytune.hardware.device import describe
from anytune.kernels import kernels_for
from anytune.ops.dispatch import Choice, Samples, agree, why_untrusted
from anytune.ops.layout import Layout

# Queries per call when a window needs a mask, which is then at most this by (window + this).
_WINDOW_TILE = 512


def attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    if window is not None and window >= layout.longest:
        window = None
    return choose_attention(q.device, q.dtype, q.shape[-1]).function(q, k, v, layout, scale, window)


@functools.cache
def choose_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> Choice:
    record = describe(device)
    if record.is_cpu:
        fast = Choice(c_attention, "C")
    elif not record.flash_attention:
        return Choice(sdpa_attention, "SDPA", f"torch has no flash attention for {record.name} here")
    elif dtype == torch.float32:
        return Choice(sdpa_attention, "SDPA", "flash attention takes only 16 bits")
    else:
        fast = Choice(varlen_attention, "flash varlen_attn")
    if reason := why_untrusted(lambda: matches_sdpa(fast.function, device, dtype, head_dim)):
        return Choice(sdpa_attention, "SDPA", f"{fast.backend} attention is off: {reason}")
    return fast


@torch.enable_grad()
def matches_sdpa(function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Compare output and gradients on uneven rows with grouped queries, with and without a window."""
    make, layout = Samples(device, dtype), Layout.of((37, 1, 9), device)
    joined, grad = make.normal(47, 8, head_dim).requires_grad_(), make.normal(47, 4, head_dim)

    def results(attend: Callable[..., Tensor], window: int | None) -> tuple[Tensor, ...]:
        out = attend(*joined.split([4, 2, 2], dim=1), layout, 0.1, window)
        return out, *torch.autograd.grad(out, joined, grad)

    return all(agree(results(function, window), results(sdpa_attention, window), dtype) for window in (None, 4))


def _repeat_heads(heads: Tensor, count: int) -> Tensor:
    if heads.shape[1] == count:
        return heads
    return heads[:, :, None].expand(-1, -1, count // heads.shape[1], -1).flatten(1, 2)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """The reference: torch's attention, one row at a time."""
    # With enable_gqa, some devices silently take the path whose memory is quadratic.
    k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    rows = zip(*(x.transpose(0, 1)[None].split(list(layout.lengths), dim=2) for x in (q, k, v)), strict=True)
    return torch.cat([out[0].transpose(0, 1) for row in rows for out in _sdpa_row(*row, scale=scale, window=window)])


def _sdpa_row(q: Tensor, k: Tensor, v: Tensor, *, scale: float, window: int | None) -> list[Tensor]:
    length = q.shape[2]
    if window is None or window >= length:
        return [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)]
    tiles = []
    for start in range(0, length, _WINDOW_TILE):
        end, first_key = min(start + _WINDOW_TILE, length), max(start - window + 1, 0)
        lag = start - first_key
        band = q.new_ones(end - start, end - first_key, dtype=torch.bool).tril_(lag).triu_(lag - window + 1)
        keys, values = k[:, :, first_key:end], v[:, :, first_key:end]
        tiles.append(F.scaled_dot_product_attention(q[:, :, start:end], keys, values, band, scale=scale))
    return tiles


@functools.cache
def _has_enable_gqa(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # The default is not causal. Both bounds are inclusive.
    options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
    if _has_enable_gqa(varlen_attn):
        options["enable_gqa"] = k.shape[1] != q.shape[1]
    else:
        k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    out = varlen_attn(q, k, v, layout.bounds, layout.bounds, layout.longest, layout.longest, **options)
    assert isinstance(out, Tensor)
    return out


def c_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    return _CAttention.apply(q, k, v, layout.bounds, window or layout.longest, scale)


class _CAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        out, log_totals = kernels_for(q.device).attention_forward(q, k, v, *options)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_totals = ctx.saved_tensors
        grads = kernels_for(q.device).attention_backward(q, k, v, *ctx.options, out, log_totals, grad)
        return *grads, None, None, None
