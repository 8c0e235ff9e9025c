"""torch's flex attention, for devices that have Triton but no flash kernel, and for soft caps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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


@functools.lru_cache(maxsize=2)
def block_mask(layout: Layout, window: int | None) -> Any:
    """Built from each token's first visible key, since `create_block_mask` would build all of [tokens, tokens]."""
    from torch.nn.attention.flex_attention import BlockMask

    # Whole blocks, and at least two, so that one compiled form serves every length.
    blocks, device = max(-(-layout.tokens // _BLOCK), 2), layout.bounds.device
    tokens = torch.arange(blocks * _BLOCK, device=device)
    # The padding is one more row.
    first = layout.bounds[torch.bucketize(tokens, layout.bounds.long(), right=True) - 1].long()
    if window is not None:
        first = torch.maximum(first, tokens - window + 1)
    first_block, every_block = first[::_BLOCK] // _BLOCK, torch.arange(blocks, device=device)
    return BlockMask.from_kv_blocks(
        (every_block - first_block + 1).int()[None, None],
        ((first_block[:, None] + every_block) % blocks).int()[None, None],
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda batch, head, query, key: (key <= query) & (key >= first[query]),
    )


def flex_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    mask = block_mask(layout, scoring.window)
    padding = (0, 0, 0, mask.shape[-1] - layout.tokens)
    inputs = (F.pad(x.transpose(0, 1), padding).contiguous()[None] for x in (q, k, v))
    attend, score_mod = _compiled(), None if scoring.cap is None else _capping(scoring.cap)
    # Each dtype, head shape and gradient mode compiles twice, which soon passes torch's limit of 8.
    with torch._dynamo.config.patch(recompile_limit=128):
        out = attend(*inputs, mask, scoring.scale, score_mod)
    return out[0, :, : layout.tokens].transpose(0, 1)
