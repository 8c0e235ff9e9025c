"""Flash attention: torch's, and the flash-attn package's."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from anytune.ops.attend.gathered import keeping_no_copies
from anytune.ops.attend.plain import Scoring, repeat_heads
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
