"""One step of generation as the layers see it: which tokens are new, and where each row's earlier ones are cached.

A layer's KV cache is [slots, 2, kv_heads, head_dim]. A token has the same slot in every layer, and rows that share a
prefix share its slots. A recurrent layer instead keeps a state for each row.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anytune.hardware.device import send
from anytune.images.spans import Spans
from anytune.nn.blocks import FlatContext
from anytune.ops.attend.choice import attend
from anytune.ops.attend.plain import Scoring
from anytune.ops.cached import cached_attention
from anytune.ops.image_layout import ImageLayout
from anytune.ops.layout import Layout, rounded_size


class Segment(NamedTuple):
    """The tokens of one row that a step computes."""

    # The slots of the row's tokens, up to the segment's end.
    slots: NDArray[np.int32]
    start: int
    # The length for which RoPE's frequencies are chosen.
    reach: int
    # The row's place among the recurrent states.
    place: int
    # All the images of the row.
    images: Spans = ()

    @property
    def tokens(self) -> int:
        return len(self.slots) - self.start


class _Prefill(NamedTuple):
    """Neighbouring segments that one call of training's attention can take."""

    tokens: slice
    layout: Layout
    # The slots of the cached prefix, and then of the segments.
    slots: Tensor


class History(NamedTuple):
    """Indices that put each row's last few cached inputs in front of its new ones, for a convolution."""

    # Into all rows' cached inputs followed by all new ones.
    joined: Tensor
    # For each joined input, its place in its row.
    offsets: Tensor
    # Into the joined inputs: the new ones, and each row's last few.
    new: Tensor
    last: Tensor


class Step:
    """Segments of prompts laid end to end, followed by one new token of each row that is being decoded."""

    def __init__(
        self, prefill: Sequence[Segment], decode: Sequence[Segment], device: torch.device, for_graphs: bool = False
    ) -> None:
        """With `for_graphs`, steps have fewer shapes and more padding, which the C kernel never reads."""
        self._segments, self._device = [*prefill, *decode], device
        self.layout = Layout(
            lengths := tuple(x.tokens for x in self._segments),
            self._sent(np.cumsum([0, *lengths], dtype=np.int32)),
            self._sent(np.concatenate([np.arange(x.start, len(x.slots)) for x in self._segments])),
            reaches=tuple(x.reach for x in self._segments),
            images=ImageLayout.of(
                [x.images for x in self._segments], [x.start for x in self._segments], lengths, device
            ),
        )
        self._prefill_tokens, self._prefills = 0, []
        self._histories: dict[int, History] = {}
        for run in _runs(prefill):
            layout = Layout.of([x.tokens for x in run], device, [x.start for x in run], [x.images for x in run])
            tokens = slice(self._prefill_tokens, self._prefill_tokens + layout.tokens)
            slots = np.concatenate([run[0].slots, *(x.slots[x.start :] for x in run[1:])], dtype=np.int64)
            self._prefills.append(_Prefill(tokens, layout, self._sent(slots)))
            self._prefill_tokens = tokens.stop
        self.only_decodes = not prefill
        if decode:
            longest = max(len(x.slots) for x in decode)
            width = max(1 << longest.bit_length(), 256) if for_graphs else rounded_size(longest)
            table = np.empty((len(decode), width), np.int32)
            for row, segment in zip(table, decode, strict=True):
                row[: len(segment.slots)], row[len(segment.slots) :] = segment.slots, segment.slots[-1]
            # The slots of each row that is being decoded, and their number.
            self.tables = self._sent(table), self._sent(np.array([len(x.slots) for x in decode], np.int32))

    def _sent(self, values: NDArray[np.integer]) -> Tensor:
        return send(torch.from_numpy(values), self._device)

    @functools.cached_property
    def places(self) -> Tensor:
        return self._sent(np.array([x.place for x in self._segments]))

    def history(self, count: int) -> History:
        if count not in self._histories:
            lengths, rows = self.layout.lengths, np.arange(len(self._segments))
            offsets = np.concatenate([np.arange(count + length) for length in lengths])
            is_new = offsets >= count
            joined = np.where(is_new, len(rows) * count + is_new.cumsum(), (~is_new).cumsum()) - 1
            last = (np.cumsum(lengths) + rows * count)[:, None] + np.arange(count)
            self._histories[count] = History(*map(self._sent, (joined, offsets, is_new.nonzero()[0], last.flatten())))
        return self._histories[count]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        """Store the new keys and values, and attend. A row may read what an earlier segment of this step stores."""
        outputs = []
        for tokens, layout, slots in self._prefills:
            cache.index_copy_(0, slots[layout.cached :], torch.stack([k[tokens], v[tokens]], dim=1))
            keys, values = cache.index_select(0, slots).unbind(1) if layout.cached else (k[tokens], v[tokens])
            outputs.append(attend(q[tokens], keys, values, layout, scoring))
        if (start := self._prefill_tokens) < q.shape[0]:
            q, k, v = (q[start:], k[start:], v[start:]) if start else (q, k, v)
            (table, lengths), window, cap = self.tables, scoring.window or 0, scoring.cap or 0.0
            outputs.append(cached_attention(q, k, v, cache, table, lengths, scoring.scale, window, cap, scoring.sinks))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Cut the segments wherever a row's cached tokens are not the start of the row before it, as a `Layout` needs."""
    runs = [[segment] for segment in segments[:1]]
    for above, segment in itertools.pairwise(segments):
        last = segment.start - 1
        if last >= 0 and not (last < len(above.slots) and above.slots[last] == segment.slots[last]):
            runs.append([])
        runs[-1].append(segment)
    return runs


class CachedContext(FlatContext):
    """The context of one layer in generation. Its caller updates all but the first two for each step."""

    # The layer's KV cache; or a recurrent layer's last inputs and then, for a delta net, its states.
    cache: Sequence[Tensor]
    # Whether int16 may keep a packed copy of the layer's weights.
    prepacks: bool
    step: Step
    query_scales: Tensor | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return self.kept(self.step.attend(q, k, v, self.cache[0], scoring).flatten(1))
