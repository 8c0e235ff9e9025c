"""Runs rows through the fused layers. A step has one token of each row that is decoding, and some of the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anytune.hardware.device import describe, send
from anytune.images.spans import prefix_keys
from anytune.inference.engine.rows import Row
from anytune.inference.engine.slots import Slots
from anytune.model_types import CausalLM
from anytune.models.families import is_recurrent, known_family
from anytune.models.fused.decoding import CachedDecoder
from anytune.models.rotary import frequencies_key
from anytune.models.vision import features_of
from anytune.nn.kv_cache import Segment, Step
from anytune.ops.layout import rounded_size
from anytune.ops.losses import LogitTransform
from anytune.planner.generation import GenerationPlan

# A row takes this many slots at a time, so that its keys lie in runs.
_RUN = 16


@dataclass
class _Cached:
    """A running row's part of the cache."""

    # It has room for the longest that the row can get, and the first `held` are the row's.
    slots: NDArray[np.int32]
    held: int
    # The row's place among the recurrent states.
    place: int
    # How many of the row's tokens are in the cache.
    computed: int = 0


class FusedRunner:
    def __init__(self, model: CausalLM, transform: LogitTransform, plan: GenerationPlan) -> None:
        # The last slot and the last place are the filler's.
        self._decoder = CachedDecoder(model, transform, plan.cache_tokens + 1, plan.rows + 1, plan.prepacks)
        self._plan, self._slots, self._places = plan, Slots(plan.cache_tokens), list(range(plan.rows))
        self._tree_of, self._shares = frequencies_key(model.get_decoder().config), not is_recurrent(model.get_decoder())
        self._has_blocks = known_family(model.get_decoder()).images_both_ways != "none"
        self._rounds = describe(self._decoder.device).compiles_each_shape
        self._cached: dict[Row, _Cached] = {}
        # By digest, the features of the images that running rows have yet to get past.
        self._model, self._features = model, dict[str, Tensor]()

    def admit(self, row: Row) -> bool:
        """Give the row slots for its tokens, if the running rows can then still grow for a while."""
        tokens = row.tokens
        # A row computes its last token itself, for the logits.
        shared = prefix_keys(tokens, row.request.images)[:-1] if self._shares else []
        spare = len(tokens) - len(shared) + _RUN * len(self._cached)
        if (found := self._slots.share(self._tree_of(len(tokens)), shared, spare)) is None:
            return False
        slots = np.empty(len(row.request.prompt) + row.request.max_new_tokens, np.int32)
        slots[: len(found)] = found
        self._cached[row] = cached = _Cached(slots, len(found), self._places.pop())
        self._decoder.forget(cached.place)
        return self.grow(row)

    def grow(self, row: Row) -> bool:
        """Give the row a slot for each of its tokens, if there are enough."""
        cached = self._cached[row]
        if (needed := len(row.tokens) - cached.held) > 0:
            if needed > self._slots.available:
                return False
            # Near the cache's end, a slot that is taken early might be missed by another row.
            spare = _RUN - 1 if self._slots.available >= needed + 2 * _RUN * len(self._cached) else 0
            end = min(cached.held + needed + spare, len(cached.slots))
            cached.slots[cached.held : end] = [self._slots.take() for _ in range(cached.held, end)]
            cached.held = end
        return True

    def release(self, row: Row) -> None:
        cached = self._cached.pop(row)
        self._slots.release(cached.slots[: cached.held].tolist())
        self._places.append(cached.place)

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        """The rows whose last token this step has reached, and the logits after it."""
        prefill, decode = self._segments(rows)
        ids = [token for row, x in (*prefill.items(), *decode.items()) for token in row.tokens[x.start : len(x.slots)]]
        segments, owners = list(prefill.values()), list[Row | None](prefill)
        if self._rounds and prefill and (spare := rounded_size(len(ids)) - len(ids)):
            segments.insert(0, Segment(np.full(spare, self._plan.cache_tokens, np.int32), 0, 1, self._plan.rows))
            ids[:0], owners[:0] = ids[:1] * spare, [None]
        device, keep = self._decoder.device, None
        step = Step(segments, list(decode.values()), device, self._decoder.graphs.are_possible)
        end, ready, ends = 0, [], []
        for owner, length in zip([*owners, *decode], step.layout.lengths, strict=True):
            end += length
            if owner is not None and self._cached[owner].computed == len(owner.tokens):
                ready.append(owner)
                ends.append(end - 1)
        if prefill:
            # The layers cannot end with no token at all.
            keep = send(torch.tensor(ends or [0], device="cpu"), device)
        features = features_of(self._model, step.layout.images, self._features)
        if self._features:
            ahead = {x.image.digest for row in rows for x in row.request.images if x.end > self._cached[row].computed}
            self._features = {digest: x for digest, x in self._features.items() if digest in ahead}
        logits = self._decoder.logits(send(torch.tensor(ids, device="cpu"), device), step, keep, features)
        return ready, logits[: len(ready)]

    def _segments(self, rows: Sequence[Row]) -> tuple[dict[Row, Segment], dict[Row, Segment]]:
        """What this step computes of prompts, and of rows that lack only their last token."""
        prefill, decode, left = {}, {}, self._plan.step_tokens
        for row in rows:
            cached, length, images = self._cached[row], len(row.tokens), row.request.images
            # Of the rows that share a token, the first to get there computes it.
            while cached.computed < length - 1 and self._slots.is_filled(int(cached.slots[cached.computed])):
                cached.computed += 1
            if (start := cached.computed) == length - 1:
                cached.computed = length
                decode[row] = Segment(cached.slots[:length], start, length, cached.place, images)
            elif left > 0:
                end = min(length, start + left)
                # Tokens that see each other have to be computed in one step.
                blocks = (run for span in images if self._has_blocks for run in span.placeholders)
                cached.computed = end = next((run.stop for run in blocks if end in run[1:]), end)
                prefill[row] = Segment(cached.slots[:end], start, length, cached.place, images)
                self._slots.fill(cached.slots[start:end].tolist())
                left -= end - start
        return prefill, decode
