"""Tables that tell the Triton attention kernel which tiles of keys each tile of queries visits, and the reverse.

Rows that share prefixes lie in the order of a walk through their tree. So the queries that see a key are one range,
from the key's own token to its `end`, and no key needs a copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int32]
# A job is one program's work, and a row of the table. Its fields are:
#   0     the tile that it computes
#   1, 2  the range of tiles that it visits without a mask
#   3, 4  the range of the table that lists the tiles that it visits with a mask
#   5     its slot of scratch memory, if it does only a part of its tile's work
#   6     the number of parts, in the job of the first part
JOB_FIELDS = 7
# A shared key is seen by every row, so its tile is cut into parts that run side by side, at most this many in all.
SLOTS = 32
# A part with fewer visits is not worth the extra sum.
_MIN_VISITS = 8


@dataclass(frozen=True)
class Visibility:
    """Which queries see each key. The first `cached` keys come from the prefix KV cache, and have no query."""

    # For each key: one past the last query that sees it, and its place in its row.
    ends: Numbers
    depths: Numbers
    cached: int
    window: int | None

    @classmethod
    def of(cls, spans: Sequence[Sequence[range]], window: int | None) -> "Visibility":
        """`spans` lists, for each segment, the ranges of keys that it sees, with its own range last."""
        cached, count = spans[0][-1].start, spans[-1][-1].stop
        ends, depths = np.zeros(count, np.int32), np.arange(count, dtype=np.int32)
        for *earlier, own in spans:
            shared = sum(map(len, earlier))
            depths[own.start : own.stop] += shared - own.start
            for keys in (slice(span.start, span.stop) for span in (*earlier, own)):
                if window is None:
                    ends[keys] = own.stop - cached
                else:
                    seeing = np.minimum(depths[keys] + (window - shared), len(own))
                    ends[keys] = np.where(seeing > 0, own.start - cached + seeing, ends[keys])
        return cls(ends, depths, cached, window)

    def marks(self) -> Numbers:
        """`ends` and `depths` in one array, as the kernel reads them."""
        return np.concatenate([self.ends, self.depths])

    def _pairs(self, queries: int, keys: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Two [query tiles, key tiles] tables: whether some query may see some key, and whether all see all."""
        ends = _in_tiles(self.ends, keys)
        first_key = np.arange(len(ends)) * keys - self.cached
        first_query = np.arange(0, len(self.ends) - self.cached, queries)[:, None]
        some = (first_key < first_query + queries) & (first_query < ends.max(1))
        every = (first_key + keys - 1 <= first_query) & (first_query + queries <= ends.min(1))
        if self.window is not None:
            deepest = _in_tiles(self.depths[self.cached :], queries).max(1, keepdims=True)
            every &= deepest - self.window < _in_tiles(self.depths, keys).min(1)
        return some, every

    def by_query(self, queries: int, keys: int) -> Numbers:
        """A job for each tile of queries."""
        return _table(*self._pairs(queries, keys), slots=0)

    def by_key(self, keys: int, queries: int, slots: int) -> Numbers:
        """A job for each tile of keys, and `slots` spare jobs for the tiles that are cut into parts."""
        some, every = self._pairs(queries, keys)
        return _table(some.T, every.T, slots)


def _in_tiles(values: Numbers, size: int) -> Numbers:
    return np.concatenate([values, np.zeros(-len(values) % size, np.int32)]).reshape(-1, size)


def _table(some: NDArray[np.bool_], every: NDArray[np.bool_], slots: int) -> Numbers:
    """The jobs and then their lists of visits. Long jobs come first so that none ends alone; spare ones are -1."""
    count, others = some.shape[0], np.arange(some.shape[1], dtype=np.int32)
    tiles, slot, parts = np.arange(count), np.full(count, -1), np.zeros(count, int)
    if slots:
        tiles, slot, parts, within = _cut(some, slots)
        some, every = some[tiles] & within, every[tiles] & within
    runs = others - np.maximum.accumulate(np.where(every, -1, others), axis=1)
    stop = runs.argmax(1) + 1
    start = stop - runs.max(1)
    listed = some & ((others < start[:, None]) | (others >= stop[:, None]))
    jobs = np.full((count + slots, JOB_FIELDS), -1)
    bounds = jobs.size + np.concatenate([[0], listed.sum(1).cumsum()])
    order = np.argsort(-some.sum(1), kind="stable")
    jobs[: len(tiles)] = np.stack([tiles, start, stop, bounds[:-1], bounds[1:], slot, parts], axis=1)[order]
    return np.concatenate([jobs.ravel(), listed.nonzero()[1]], dtype=np.int32)


def _cut(some: NDArray[np.bool_], slots: int) -> tuple[NDArray[Any], ...]:
    """Cut busy tiles into parts. Gives each job's tile, slot and number of parts, and a mask of its own visits."""
    visits = some.sum(1)
    most = max(2 * int(np.median(visits)), _MIN_VISITS)
    while (counts := np.maximum(-(-visits // most), 1))[counts > 1].sum() > slots:
        most += most // 4
    tiles = np.repeat(np.arange(len(some)), counts)
    part, is_cut = np.arange(len(tiles)) - (counts.cumsum() - counts)[tiles], counts[tiles] > 1
    within = (some.cumsum(1, dtype=np.int32) - 1)[tiles] // most == part[:, None]
    return tiles, np.where(is_cut, is_cut.cumsum() - 1, -1), np.where(is_cut & (part == 0), counts[tiles], 0), within
