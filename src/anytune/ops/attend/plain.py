"""Attention from PyTorch's own ops, and shared prefixes for back ends that know only whole rows."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, Literal, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anytune.internals import has_saved_tensor_hooks
from anytune.ops.attend.kept import KeptAttention
from anytune.ops.attend.rows import row_batches
from anytune.ops.autograd import Function
from anytune.ops.layout import Layout

P = ParamSpec("P")
Attention = Callable[Concatenate[Tensor, Tensor, Tensor, Layout, P], Tensor]
# Whether an image's tokens see its later ones, and if so, whether a sliding window still hides its earliest.
BothWays = Literal["", "within the window", "beyond the window"]

# Gathered keys are kept for backward while there are at most this many for each token. Beyond that, attention reruns.
MAX_KEPT_COPIES = 2
# Queries per call wherever a mask or the scores must exist.
_TILE = 512


@dataclass(frozen=True)
class Scoring:
    """How attention turns the products of queries and keys into weights."""

    scale: float
    # A token sees this many tokens, itself included.
    window: int | None = None
    # Scores become cap * tanh(score / cap).
    cap: float | None = None
    # For each query head, one more score in the softmax, whose value is zero.
    sinks: Tensor | None = None
    # Set in a recomputed layer that keeps attention's output.
    kept: KeptAttention | None = None
    both_ways: BothWays = ""

    def once(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`kernel(q, k, v)`, which the replay of a layer that keeps its result does not run again."""
        return kernel(q, k, v) if self.kept is None else self.kept(kernel, q, k, v)


def rerun_if_copies_are_many(attend: Attention[P]) -> Attention[P]:
    """For attention that gives each row its own copy of a shared prefix. Backward repeats it, rather than keep many."""

    @functools.wraps(attend)
    def call(q: Tensor, k: Tensor, v: Tensor, layout: Layout, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(q, k, v, layout, *args, **kwargs)

        if len(layout.shared) < 2 or sum(layout.row_lengths) <= MAX_KEPT_COPIES * layout.tokens:
            return run(q, k, v)
        return checkpoint(run, q, k, v, use_reentrant=False, preserve_rng_state=False)

    return call


def whole_rows(k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each row's own copy of the keys and values that it sees. Its queries are then the last tokens of those keys.

    Merging two calls would need no copy, but flash attention's log-sum-exp carries no gradient.
    """
    return (k, v) if len(layout.shared) < 2 else _Gather.apply(layout.key_index, k, v)


def keeping_no_copies(attend: Attention[P]) -> Attention[P]:
    """Gives `whole_rows` to a kernel that saves the very tensors it is given. Backward gathers them again."""

    @functools.wraps(attend)
    def call(q: Tensor, k: Tensor, v: Tensor, layout: Layout, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if len(layout.shared) < 2:
            return attend(q, k, v, layout, *args, **kwargs)
        copies = _Gather.apply(layout.key_index, k, v)
        # A recomputed layer keeps nothing anyway, and our hooks would hide the saved tensors from its own.
        if has_saved_tensor_hooks():
            return attend(q, copies[0], copies[1], layout, *args, **kwargs)
        sources = [(weakref.ref(copy), source.detach()) for copy, source in zip(copies, (k, v), strict=True)]

        def pack(x: Tensor) -> tuple[Tensor, bool]:
            return next(((source, True) for copy, source in sources if copy() is x), (x.detach(), False))

        def unpack(packed: tuple[Tensor, bool]) -> Tensor:
            kept, is_source = packed
            return kept.index_select(0, layout.key_index) if is_source else kept

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return attend(q, copies[0], copies[1], layout, *args, **kwargs)

    return call


class _Gather(Function):
    """`index_select`, but the copies' gradients are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, index: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        ctx.index, ctx.shape = index, k.shape
        return k.index_select(0, index), v.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sums = (x.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, x.float()) for x in grads)
        return None, *(total.to(grads[0].dtype) for total in sums)


def repeat_heads(heads: Tensor, count: int) -> Tensor:
    if heads.shape[1] == count:
        return heads
    return heads[:, :, None].expand(-1, -1, count // heads.shape[1], -1).flatten(1, 2)


def _in_batches(attend: Callable[..., Iterator[Tensor]], q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Run `attend` on padded batches of rows. It takes [rows, heads, tokens, head_dim], and yields pieces of tokens."""
    batches = row_batches(layout)
    q, (k, v) = q.index_select(0, batches.queries), _Gather.apply(batches.keys, k, v)

    def split(x: Tensor, shapes: list[tuple[int, int]]) -> Iterator[Tensor]:
        # With enable_gqa, some devices silently take the path whose memory is quadratic.
        parts = repeat_heads(x, q.shape[1]).split([rows * tokens for rows, tokens in shapes])
        return (part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True))

    outputs = []
    for qkv in zip(split(q, batches.query_shapes), *(split(x, batches.key_shapes) for x in (k, v)), strict=True):
        pieces = [piece.transpose(1, 2) for piece in attend(*qkv)]
        outputs.append((pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).flatten(0, 1))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, batches.places)


def _tiles(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each tile of queries, with the keys and values that any of them sees."""
    shared = k.shape[2] - q.shape[2]
    for start in range(0, q.shape[2], _TILE):
        seen = slice(0 if window is None else max(shared + start - window + 1, 0), shared + start + _TILE)
        yield q[:, :, start : start + _TILE], k[:, :, seen], v[:, :, seen]


def _band(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """The mask of the keys that each query of a tile sees. The last key is the last query's own."""
    lag = k.shape[2] - q.shape[2]
    band = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril_(lag)
    return band if window is None else band.triu_(lag - window + 1)


@rerun_if_copies_are_many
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

    return _in_batches(attend, q, k, v, layout)


@rerun_if_copies_are_many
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

    return _in_batches(attend, q, k, v, layout)
