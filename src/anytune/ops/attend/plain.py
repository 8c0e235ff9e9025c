"""Attention from PyTorch's own ops, one row at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anytune.ops.attend.gathered import on_whole_rows
from anytune.ops.layout import Layout

# Queries per call wherever a mask or the scores must exist.
_TILE = 512


@dataclass(frozen=True)
class Scoring:
    scale: float
    # A token sees this many tokens, itself included.
    window: int | None = None
    # Scores become cap * tanh(score / cap).
    cap: float | None = None
    # For each query head, one more score in the softmax, whose value is zero.
    sinks: Tensor | None = None


def repeat_heads(heads: Tensor, count: int) -> Tensor:
    if heads.shape[1] == count:
        return heads
    return heads[:, :, None].expand(-1, -1, count // heads.shape[1], -1).flatten(1, 2)


def _row_by_row(attend: Callable[..., Iterator[Tensor]], q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """`attend` takes one row's [1, heads, tokens, head_dim], and yields its output piece by piece."""
    # With enable_gqa, some devices silently take the path whose memory is quadratic.
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    sizes = zip((q, k, v), (layout.lengths, layout.row_lengths, layout.row_lengths), strict=True)
    rows = zip(*(x.transpose(0, 1)[None].split(list(lengths), dim=2) for x, lengths in sizes), strict=True)
    return torch.cat([out[0].transpose(0, 1) for row in rows for out in attend(*row)])


def _tiles(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each tile of queries, with the keys and values that any of them sees."""
    shared = k.shape[2] - q.shape[2]
    for start in range(0, q.shape[2], _TILE):
        seen = slice(0 if window is None else max(shared + start - window + 1, 0), shared + start + _TILE)
        yield q[:, :, start : start + _TILE], k[:, :, seen], v[:, :, seen]


def _band(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """Which keys each query of a tile sees. The last key is the last query's own."""
    lag = k.shape[2] - q.shape[2]
    band = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril_(lag)
    return band if window is None else band.triu_(lag - window + 1)


@on_whole_rows
def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
        shared = k.shape[2] - q.shape[2]
        if (scoring.window is None or scoring.window >= k.shape[2]) and shared <= q.shape[2]:
            # is_causal pairs the first query with the first key, and a few idle queries cost less than a mask.
            whole = F.pad(q, (0, 0, shared, 0)) if shared else q
            out = F.scaled_dot_product_attention(whole, k, v, is_causal=True, scale=scoring.scale)
            yield out[:, :, shared:] if shared else out
        else:
            for tile in _tiles(q, k, v, scoring.window):
                yield F.scaled_dot_product_attention(*tile, _band(*tile[:2], scoring.window), scale=scoring.scale)

    return _row_by_row(attend, q, k, v, layout)


@on_whole_rows
def tiled_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """The reference, which runs anywhere. Backward recomputes each tile's scores, so memory stays linear."""

    def attend_tile(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        scores = (q.float() * scoring.scale) @ k.float().mT
        if scoring.cap is not None:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        scores = scores.masked_fill(~_band(q, k, scoring.window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(*q.shape[:3], 1)], dim=-1)
        return (scores.softmax(dim=-1)[..., : k.shape[2]] @ v.float()).to(q.dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
        for tile in _tiles(q, k, v, scoring.window):
            yield checkpoint(attend_tile, *tile, scoring.sinks, use_reentrant=False, preserve_rng_state=False)

    return _row_by_row(attend, q, k, v, layout)
