"""Cuts the rows of a step into micro-batches, so that each token which they share is computed once.

Sorted by their tokens, rows are the leaves of their prefix tree in order, and each adds to the tree just what it
does not share with the row before it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anytune.data.examples import IGNORED, Example

# A padded micro-batch ends rather than take a row shorter than this share of its longest.
_LEAST_FILL = 0.7
# A step that would save less of its tokens than this shares nothing, since gathering keys has a cost too.
_LEAST_SAVING = 0.05
# Prefixes held inside one another. Each level is a recursion, and keeps its own copy of the keys before it.
_MOST_LEVELS = 16
# Groups that still take rows, which keeps a huge step from taking quadratic time.
_OPEN = 32


@dataclass(frozen=True)
class Packing:
    """What a model allows."""

    # "flat", "padded" or "single".
    kind: str
    shares: bool = False
    # Whether tokens after a row's last target can change its loss, as when RoPE depends on the row's length.
    whole_rows: bool = True
    # Whether a prefix's backward may wait for the micro-batches that continue it. Sharded passes cannot nest.
    holds: bool = True


@dataclass(frozen=True)
class Budget:
    # The size of a micro-batch. A longer row goes alone.
    tokens: int
    # So many tokens of a shared prefix may stay in memory while the micro-batches that continue it run.
    held: int = 0
    # What a pass over the weights costs, in tokens. A prefix that saves less is computed again in each micro-batch.
    pass_cost: int = 0


@dataclass(frozen=True)
class Group:
    """One micro-batch. It computes each row's tokens from `starts` up to `ends`."""

    rows: list[Example]
    starts: list[int]
    ends: list[int]
    continuations: tuple["Group", ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.ends) - sum(self.starts)


def every_group(groups: Sequence[Group]) -> Iterator[Group]:
    for group in groups:
        yield group
        yield from every_group(group.continuations)


def _tokens_read(row: Example) -> int:
    """Up to the one that predicts the last target."""
    return next((index for index in range(len(row) - 1, 0, -1) if row.labels[index] != IGNORED), 1)


def _common_length(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class StepRows:
    """The rows of one step, in the order in which they are laid out."""

    def __init__(self, examples: Sequence[Example], packing: Packing) -> None:
        self.packing = packing
        rows = [(x.input_ids if packing.whole_rows else x.input_ids[: _tokens_read(x)], x) for x in examples]
        # How many tokens each row has in common with the one before it.
        self.shared = [0] * len(rows)
        if packing.shares and rows:
            rows.sort(key=lambda row: row[0])
            shared = [0, *(_common_length(above[0], below[0]) for above, below in itertools.pairwise(rows))]
            if sum(shared) >= _LEAST_SAVING * sum(len(tokens) for tokens, _ in rows):
                self.shared = shared
        if packing.kind != "single" and not any(self.shared):
            rows.sort(key=lambda row: -len(row[0]))
        self.rows, self.ends = [row for _, row in rows], [len(tokens) for tokens, _ in rows]

    @property
    def row_tokens(self) -> int:
        """As if each row ran alone."""
        return sum(map(len, self.rows))

    @property
    def longest_shared(self) -> int:
        return max(self.shared)

    def groups(self, budget: Budget) -> list[Group]:
        if self.packing.kind == "flat":
            budget = budget if self.packing.holds else replace(budget, held=0)
            return self._flat_groups(range(len(self.rows)), 0, budget) if self.rows else []
        groups: list[list[Example]] = []
        for row in self.rows:
            width = len(groups[-1][0]) if groups and self.packing.kind == "padded" else math.inf
            if len(row) >= _LEAST_FILL * width and (len(groups[-1]) + 1) * width <= budget.tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        return [Group(rows, [0] * len(rows), list(map(len, rows))) for rows in groups]

    def _flat_groups(self, subtree: range, start: int, budget: Budget, level: int = 0) -> list[Group]:
        """For rows whose first `start` tokens are held."""
        trunks, waiting = [], [subtree]
        loose: set[int] = set()
        while waiting:
            rows = waiting.pop()
            ends, shared = self.ends[rows.start : rows.stop], self.shared[rows.start + 1 : rows.stop]
            size = sum(ends) - sum(shared) - start
            if size <= max(budget.tokens, max(ends) - start):
                loose.update(rows)
                continue
            fork = min(shared)
            cuts = [index for index in rows[1:] if self.shared[index] == fork]
            trunk = min(fork, budget.held) - start
            # Unless it is held, the trunk is computed again in each further micro-batch.
            repeats = min(math.ceil((size - trunk) / max(budget.tokens - trunk, 1)), len(rows)) - 1
            if trunk > 0 and trunk * repeats > budget.pass_cost and level < _MOST_LEVELS:
                trunks.append(self._trunk(rows, start, start + trunk, budget, level))
            else:
                waiting += itertools.starmap(range, itertools.pairwise([rows.start, *cuts, rows.stop]))
        return trunks + self._first_fit(subtree, loose, start, budget.tokens)

    def _trunk(self, rows: range, start: int, end: int, budget: Budget, level: int) -> Group:
        longer = range(next(index for index in rows if self.ends[index] > end), rows.stop)
        starts = [start] + [end] * (len(rows) - 1)
        continuations = tuple(self._flat_groups(longer, end, budget, level + 1))
        return Group(self.rows[rows.start : rows.stop], starts, [end] * len(rows), continuations)

    def _first_fit(self, subtree: range, loose: set[int], start: int, most: int) -> list[Group]:
        """Each loose row joins the group that it shares most with, among those that have room for it."""
        groups: list[Group] = []
        # For the last few groups: their tokens, and what the next row shares with their last one.
        sizes: dict[int, int] = {}
        shared: dict[int, int] = {}
        for index in subtree:
            shared = {i: min(length, self.shared[index]) for i, length in shared.items() if len(groups) - i <= _OPEN}
            if index not in loose:
                continue
            end = self.ends[index]
            with_room = [i for i, length in shared.items() if sizes[i] + end - length <= max(most, end - start)]
            if (chosen := max(with_room, key=shared.__getitem__, default=len(groups))) == len(groups):
                groups.append(Group([], [], []))
                sizes[chosen], shared[chosen] = 0, start
            groups[chosen].rows.append(self.rows[index])
            groups[chosen].starts.append(shared[chosen])
            groups[chosen].ends.append(end)
            sizes[chosen] += end - shared[chosen]
            shared[chosen] = end
        return groups
