"""Pads a flat batch's rows into a few batches, for attention that takes [rows, heads, tokens, head_dim]."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.hardware.device import describe, send
from anytune.ops.layout import Layout, rounded_size

# A batch has at most this many times the queries and the keys of its rows, before its length is rounded.
MOST_PADDING = 1.25
# The most pairs of a query and a key in a batch of several rows. Some back ends make a score or a mask for each.
MOST_PAIRS = 1 << 22
_LAG_STEP = 16


@dataclass(frozen=True)
class RowBatches:
    """Batches in which a row's keys start at the first place, and its queries at the batch's own later place.

    A row's padding repeats its own nearest token. No real query sees a padded key, which lies after it.
    """

    # For each batch, its numbers of rows and of queries in a row, and the same for keys.
    query_shapes: list[tuple[int, int]]
    key_shapes: list[tuple[int, int]]
    # Indices of the queries and of the keys that fill the batches end to end.
    queries: Tensor
    keys: Tensor
    # Where each token's query lies in those batches.
    places: Tensor


@functools.lru_cache(maxsize=4)
def row_batches(layout: Layout) -> RowBatches:
    lengths, ends, device = layout.lengths, layout.row_lengths, layout.bounds.device
    shared = layout.shared or (0,) * len(lengths)
    first_query = [0, *itertools.accumulate(lengths)]
    query_shapes, key_shapes, queries, keys, places, filled = [], [], [], [], {}, 0
    for rows in _alike(shared, ends):
        lag, end = min(shared[row] for row in rows), max(ends[row] for row in rows)
        if describe(device).sdpa_compiles_each_shape:
            lag -= lag % _LAG_STEP
            end = lag + rounded_size(end - lag)
        query_shapes.append((len(rows), end - lag))
        key_shapes.append((len(rows), end))
        for row in rows:
            seen = torch.cat([torch.arange(span.start, span.stop) for span in layout.spans[row]])
            keys.append(seen[torch.arange(end).clamp_(max=ends[row] - 1)])
            queries.append((torch.arange(lag, end) - shared[row]).clamp_(0, lengths[row] - 1) + first_query[row])
            places[row] = torch.arange(lengths[row]) + filled + shared[row] - lag
            filled += end - lag
    indices = (send(torch.cat(parts), device) for parts in (queries, keys, [places[row] for row in sorted(places)]))
    return RowBatches(query_shapes, key_shapes, *indices)


def _alike(starts: Sequence[int], ends: Sequence[int]) -> list[list[int]]:
    """The rows in batches, each row in the first that it suits. A row's queries reach from its start to its end."""

    def suit(rows: list[int]) -> bool:
        keys = ends[rows[0]]
        queries, all_keys = len(rows) * (keys - min(starts[row] for row in rows)), sum(ends[row] for row in rows)
        return (
            queries <= MOST_PADDING * (all_keys - sum(starts[row] for row in rows))
            and len(rows) * keys <= MOST_PADDING * all_keys
            and queries * keys <= MOST_PAIRS
        )

    batches: list[list[int]] = []
    for row in sorted((row for row, end in enumerate(ends) if end > starts[row]), key=lambda row: -ends[row]):
        # Only the latest batches have rows of a like length.
        if (batch := next((batch for batch in batches[-4:] if suit([*batch, row])), None)) is None:
            batches.append(batch := [])
        batch.append(row)
    return batches
