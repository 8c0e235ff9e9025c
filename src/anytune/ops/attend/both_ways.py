"""Attention in which the tokens of an image also see its later tokens, as Gemma's do.

Any causal back end runs first, and only the images' queries are computed again. They are few, and a kernel that knew
of them would be needed for each back end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from anytune.hardware.device import FOR_ANY_SHAPE
from anytune.ops.attend.plain import Scoring, repeat_heads
from anytune.ops.image_layout import Block
from anytune.ops.layout import Layout


def with_images_both_ways(causal: Tensor, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """`causal`, attention's output, with that of each image's placeholders replaced."""
    if layout.images is None or not layout.images.blocks:
        return causal
    assert scoring.cap is None and scoring.sinks is None
    outputs = [_attend(block, q, k, v, layout, scoring) for block in layout.images.blocks]
    return causal.index_copy(0, layout.images.places, torch.cat(outputs).to(causal))


@sdpa_kernel(FOR_ANY_SHAPE)
def _attend(block: Block, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    run, queries, window = block.run, block.computed, scoring.window or layout.longest
    # The earliest key that any of the queries sees.
    first = max(queries.start - window + 1, 0)
    first = min(first, run.start) if scoring.both_ways == "beyond the window" else first
    pieces, position = [], 0
    for span in layout.spans[block.segment]:
        if seen := span[max(first - position, 0) : max(run.stop - position, 0)]:
            pieces.append(slice(seen.start, seen.stop))
        position += len(span)
    keys, values = (repeat_heads(torch.cat([x[piece] for piece in pieces]), q.shape[1]) for x in (k, v))
    mask = None
    if first <= queries.stop - 1 - window:
        own, theirs = (
            torch.arange(x, y, device=q.device) for x, y in ((queries.start, queries.stop), (first, run.stop))
        )
        mask = theirs > own[:, None] - window
        mask = mask | (theirs >= run.start) if scoring.both_ways == "beyond the window" else mask
    q, k, v = (x.transpose(0, 1)[None] for x in (q.narrow(0, block.first_token, len(queries)), keys, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scoring.scale)[0].transpose(0, 1)
