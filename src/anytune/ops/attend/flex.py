"""torch's flex attention, for devices that have Triton but no flash kernel, and for soft caps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.ops.attend.gathered import on_whole_rows
from anytune.ops.attend.plain import Scoring
from anytune.ops.layout import Layout

_BLOCK = 128


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, score_mod: Any) -> Any:
        return flex_attention(q, k, v, score_mod, mask, scale, enable_gqa=True)

    # Uncompiled, it builds every score. With fullgraph, torch raises rather than fall back to that.
    return torch.compile(attend, fullgraph=True)


@functools.cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


# For two batches, each with and without a window.
@functools.lru_cache(maxsize=4)
def block_mask(layout: Layout, window: int | None) -> Any:
    """Built from each query's first and last key, since `create_block_mask` would build [queries, keys]."""
    from torch.nn.attention.flex_attention import BlockMask

    # Whole blocks, and at least two, so that one compiled form serves every length.
    query_blocks, key_blocks = (max(-(-size // _BLOCK), 2) for size in (layout.tokens, sum(layout.row_lengths)))
    device = layout.bounds.device
    # A padding query repeats the last one.
    queries = torch.arange(query_blocks * _BLOCK, device=device).clamp(max=layout.tokens - 1)
    rows = torch.bucketize(queries, layout.bounds.long(), right=True)
    last = queries + (layout.key_bounds - layout.bounds)[rows]
    first = layout.key_bounds[rows - 1].long()
    if window is not None:
        first = torch.maximum(first, last - window + 1)
    first_block, last_block = first[::_BLOCK] // _BLOCK, last[_BLOCK - 1 :: _BLOCK] // _BLOCK
    return BlockMask.from_kv_blocks(
        (last_block - first_block + 1).int()[None, None],
        ((first_block[:, None] + torch.arange(key_blocks, device=device)) % key_blocks).int()[None, None],
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda batch, head, query, key: (key <= last[query]) & (key >= first[query]),
        seq_lengths=(query_blocks * _BLOCK, key_blocks * _BLOCK),
    )


@on_whole_rows
def flex_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    mask = block_mask(layout, scoring.window)
    sizes = zip((q, k, v), (mask.shape[-2], mask.shape[-1], mask.shape[-1]), strict=True)
    inputs = (F.pad(x.transpose(0, 1), (0, 0, 0, size - len(x))).contiguous()[None] for x, size in sizes)
    attend, score_mod = _compiled(), None if scoring.cap is None else _capping(scoring.cap)
    # Each dtype, head shape and gradient mode compiles twice, which soon passes torch's limit of 8.
    with torch._dynamo.config.patch(recompile_limit=128):
        out = attend(*inputs, mask, scoring.scale, score_mod)
    return out[0, :, : layout.tokens].transpose(0, 1)
