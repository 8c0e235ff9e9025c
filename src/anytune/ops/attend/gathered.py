"""Shared prefixes for back ends that know only whole rows: each row gets its own copy of the keys that it sees.

Its queries are then the last tokens of those keys. Merging two calls would need no copy, but flash attention's
log-sum-exp carries no gradient.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anytune.ops.function import Function
from anytune.ops.layout import Layout

P = ParamSpec("P")
Attention = Callable[Concatenate[Tensor, Tensor, Tensor, Layout, P], Tensor]

# Up to this many copies for each token are kept for backward. Beyond it, attention runs again there.
MOST_KEPT = 2


def on_whole_rows(attend: Attention[P]) -> Attention[P]:
    @functools.wraps(attend)
    def call(q: Tensor, k: Tensor, v: Tensor, layout: Layout, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        def gathered(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = _Gather.apply(layout.key_index, k, v)
            return attend(q, k, v, layout, *args, **kwargs)

        if len(layout.shared) < 2:
            return attend(q, k, v, layout, *args, **kwargs)
        if sum(layout.row_lengths) <= MOST_KEPT * layout.tokens:
            return gathered(q, k, v)
        return checkpoint(gathered, q, k, v, use_reentrant=False, preserve_rng_state=False)

    return call


def keeping_no_copies(attend: Attention[P]) -> Attention[P]:
    """`on_whole_rows` for a kernel that saves the very keys and values it is handed. Backward gathers them again."""

    @functools.wraps(attend)
    def call(q: Tensor, k: Tensor, v: Tensor, layout: Layout, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if len(layout.shared) < 2:
            return attend(q, k, v, layout, *args, **kwargs)
        copies = _Gather.apply(layout.key_index, k, v)
        # A recomputed layer keeps nothing anyway, and our hooks would hide from it what is saved.
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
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
