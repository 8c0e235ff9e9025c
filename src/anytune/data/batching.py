"""Which rows make each step, how a step is cut into micro-batches, and which rank computes each part of it.

Micro-batches and ranks take whole units. Sorted by their tokens, units are the leaves of their prefix tree in
order, and each adds to the tree only what it does not share with the unit before it. So a shared prefix is computed
once.
"""

import heapq
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from anytune.data.examples import IGNORED, Example, Unit
from anytune.images.spans import cut_outside, prefix_keys

# A padded micro-batch ends rather than take a row shorter than this fraction of its longest.
_LEAST_FILL = 0.7
# A step that would save less than this fraction of its tokens shares nothing, since gathering keys has a cost too.
_LEAST_SAVING = 0.05
# How deeply cached prefixes may nest. Each level is a recursion, and keeps its own copy of the keys before it.
_MOST_LEVELS = 16
# Only this many of the latest micro-batches still take units, which keeps a huge step from taking quadratic time.
_OPEN_BATCHES = 32
# Rounds of the binary search for the smallest load that every rank can stay under.
_SEARCH_ROUNDS = 24


def steps_per_epoch(rows: int, batch_size: int, limit: int | None) -> int:
    """A short last step counts, so that no row is left out."""
    return min(math.ceil(rows / batch_size), limit or rows)


def step_rows(
    rows: int, batch_size: int, per_epoch: int, seed: int | None, first_epoch: int = 0
) -> Iterator[list[int]]:
    """The row indices of every step, without end. With no seed, rows keep their order."""
    for epoch in itertools.count(first_epoch):
        order = list(range(rows))
        if seed is not None:
            random.Random(f"{seed}:{epoch}").shuffle(order)
        for step in range(per_epoch):
            yield order[step * batch_size : (step + 1) * batch_size]


@dataclass(frozen=True)
class Packing:
    """How a model allows rows to be put together in a micro-batch."""

    # "flat" (end to end), "padded" or "single" (one row in each forward pass).
    kind: str
    # Whether rows may share a prefix.
    shares: bool = False
    # Whether tokens after a row's last label can change its loss, as when RoPE depends on the row's length.
    whole_rows: bool = True
    # Whether a prefix may stay in a KV cache while other micro-batches continue it. Sharded passes cannot nest.
    caches_prefixes: bool = True


@dataclass(frozen=True)
class Limits:
    """The sizes of micro-batches, in tokens."""

    # The most tokens in a micro-batch. A larger unit goes alone.
    max_tokens: int
    # The longest shared prefix that may stay in a KV cache while the micro-batches that continue it run.
    max_cached_prefix: int = 0
    # What one pass over the weights costs. A prefix that saves less is computed again in each micro-batch.
    pass_cost: int = 0


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass, which computes each row's tokens from its start up to its end."""

    # The units whose last tokens are computed here. A cached prefix also has rows of units that end later.
    units: list[Unit] = field(default_factory=list)
    rows: list[Example] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    # If this micro-batch is a cached prefix, the micro-batches that go on from it.
    continuations: tuple["MicroBatch", ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.ends) - sum(self.starts)


def rows_apart(units: Sequence[Unit]) -> list[Unit]:
    """Each row of these units as a unit of its own."""
    return [(row,) for unit in units for row in unit]


def every_micro_batch(batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
    for batch in batches:
        yield batch
        yield from every_micro_batch(batch.continuations)


def _tokens_to_compute(row: Example, packing: Packing) -> list[int]:
    """A row's `prefix_keys` up to the token that predicts its last label, or all if the model needs whole rows."""
    keys = prefix_keys(row.input_ids, row.images)
    if packing.whole_rows:
        return keys
    return keys[: next((i for i in range(len(row) - 1, 0, -1) if row.labels[i] != IGNORED), 1)]


def _common_length(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _shared_with_previous(rows: Sequence[list[int]]) -> list[int]:
    return [0, *itertools.starmap(_common_length, itertools.pairwise(rows))]


class _Leaf:
    """A unit in the prefix tree. To other units it is one row of `size` tokens, of which only `stem` can be shared."""

    def __init__(self, unit: Unit, packing: Packing) -> None:
        pairs = [(_tokens_to_compute(row, packing), row) for row in unit]
        if packing.shares:
            pairs.sort(key=lambda pair: pair[0])
        tokens = [ids for ids, _ in pairs]
        self.unit, self.rows, self.ends = unit, [row for _, row in pairs], list(map(len, tokens))
        # How many tokens each row takes from the row before it in this unit.
        self.starts = _shared_with_previous(tokens) if packing.shares else [0] * len(unit)
        # The tokens that all rows start with.
        self.stem = tokens[0][: min(self.starts[1:])] if len(unit) > 1 else tokens[0]

    @property
    def size(self) -> int:
        return sum(self.ends) - sum(self.starts)

    def add_to(self, batch: MicroBatch, start: int) -> None:
        """Append the unit to `batch`. It shares its first `start` tokens with what comes before it."""
        batch.units.append(self.unit)
        batch.rows.extend(self.rows)
        batch.starts.extend([start, *self.starts[1:]])
        batch.ends.extend(self.ends)


class StepUnits:
    """The units of one step, in the order in which they are laid out."""

    def __init__(self, units: Sequence[Unit], packing: Packing) -> None:
        self.packing = packing
        self.leaves = [_Leaf(unit, packing) for unit in units]
        # How many tokens each unit takes from the unit before it.
        self.shared = [0] * len(units)
        if packing.shares and units:
            self._share_prefixes()
        if packing.kind != "single" and not any(self.shared):
            self.leaves.sort(key=lambda leaf: -leaf.size if packing.kind == "flat" else -max(leaf.ends))
        self._sizes = [leaf.size for leaf in self.leaves]

    def _share_prefixes(self) -> None:
        self.leaves.sort(key=lambda leaf: (leaf.stem, leaf.size))
        shared = _shared_with_previous([leaf.stem for leaf in self.leaves])
        saved = sum(shared) + sum(sum(leaf.starts) for leaf in self.leaves)
        if saved >= _LEAST_SAVING * sum(sum(leaf.ends) for leaf in self.leaves):
            self.shared = shared
            return
        for leaf in self.leaves:
            leaf.starts = [0] * len(leaf.rows)

    @property
    def row_tokens(self) -> int:
        """The tokens that would be computed if each row ran alone."""
        return sum(len(row) for leaf in self.leaves for row in leaf.rows)

    @property
    def longest_shared(self) -> int:
        """The longest prefix that two units share."""
        return max(self.shared)

    @property
    def shares_tokens(self) -> bool:
        return any(self.shared) or any(any(leaf.starts) for leaf in self.leaves)

    def without_long_units(self, max_tokens: int) -> tuple["StepUnits", list[Unit]]:
        """The units that fit in a micro-batch of this size, and the others. A lone row always counts as fitting."""

        def fits(leaf: _Leaf) -> bool:
            size = len(leaf.rows) * max(leaf.ends) if self.packing.kind == "padded" else leaf.size
            return len(leaf.rows) == 1 or size <= max_tokens

        if not (long_units := [leaf.unit for leaf in self.leaves if not fits(leaf)]):
            return self, []
        # The rest may share too little to go on sharing, and so grow.
        rest, more = StepUnits([x.unit for x in self.leaves if fits(x)], self.packing).without_long_units(max_tokens)
        return rest, long_units + more

    def micro_batches(self, limits: Limits) -> list[MicroBatch]:
        if self.packing.kind != "flat":
            return self._padded_batches(limits.max_tokens)
        limits = limits if self.packing.caches_prefixes else replace(limits, max_cached_prefix=0)
        return self._flat_batches(range(len(self.leaves)), 0, limits) if self.leaves else []

    def _padded_batches(self, max_tokens: int) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        width = 0
        for leaf in self.leaves:
            longest = max(map(len, leaf.rows))
            is_open = batches and self.packing.kind == "padded" and longest >= _LEAST_FILL * width
            if not is_open or (len(batches[-1].rows) + len(leaf.rows)) * width > max_tokens:
                batches.append(MicroBatch())
                width = longest
            leaf.add_to(batches[-1], 0)
        return batches

    def _flat_batches(self, subtree: range, start: int, limits: Limits, level: int = 0) -> list[MicroBatch]:
        """The micro-batches of a range of units whose first `start` tokens are in a KV cache."""
        prefixes, waiting = [], [subtree]
        loose: set[int] = set()
        while waiting:
            units = waiting.pop()
            sizes, shared = self._sizes[units.start : units.stop], self.shared[units.start + 1 : units.stop]
            size = sum(sizes) - sum(shared) - start
            if size <= max(limits.max_tokens, max(sizes) - start):
                loose.update(units)
                continue
            fork = min(shared)
            # An image's tokens may see each other, and so must run in one pass.
            images = self.leaves[units.start].rows[0].images
            prefix = cut_outside(images, min(fork, limits.max_cached_prefix)) - start
            # Unless it is cached, the prefix is computed again in each further micro-batch.
            repeats = min(math.ceil((size - prefix) / max(limits.max_tokens - prefix, 1)), len(units)) - 1
            if prefix > 0 and prefix * repeats > limits.pass_cost and level < _MOST_LEVELS:
                prefixes.append(self._cached_prefix(units, start, start + prefix, limits, level))
            else:
                cuts = [index for index in units[1:] if self.shared[index] == fork]
                waiting += itertools.starmap(range, itertools.pairwise([units.start, *cuts, units.stop]))
        return prefixes + self._first_fit(subtree, loose, start, limits.max_tokens)

    def _cached_prefix(self, units: range, start: int, end: int, limits: Limits, level: int) -> MicroBatch:
        """The micro-batch of the tokens from `start` to `end`, which all of these units share."""
        first_longer = next(index for index in units if self._sizes[index] > end)
        rows = [row for index in units for row in self.leaves[index].rows]
        return MicroBatch(
            units=[leaf.unit for leaf in self.leaves[units.start : first_longer]],
            rows=rows,
            starts=[start] + [end] * (len(rows) - 1),
            ends=[end] * len(rows),
            continuations=tuple(self._flat_batches(range(first_longer, units.stop), end, limits, level + 1)),
        )

    def _first_fit(self, subtree: range, loose: set[int], start: int, max_tokens: int) -> list[MicroBatch]:
        """Each loose unit joins the micro-batch that it shares most with, among those that have space for it."""
        batches: list[MicroBatch] = []
        # For the open micro-batches: their tokens, and what the next unit shares with their last one.
        tokens: dict[int, int] = {}
        shared: dict[int, int] = {}
        for index in subtree:
            oldest_open = len(batches) - _OPEN_BATCHES
            shared = {i: min(length, self.shared[index]) for i, length in shared.items() if i >= oldest_open}
            if index not in loose:
                continue
            size = self._sizes[index]
            fitting = [i for i, length in shared.items() if tokens[i] + size - length <= max(max_tokens, size - start)]
            if (chosen := max(fitting, key=shared.__getitem__, default=len(batches))) == len(batches):
                batches.append(MicroBatch())
                tokens[chosen], shared[chosen] = 0, start
            self.leaves[index].add_to(batches[chosen], shared[chosen])
            tokens[chosen] += size - shared[chosen]
            shared[chosen] = size
        return batches


@dataclass(frozen=True)
class Costs:
    """The time of a pair of tokens in attention, and of a label in the head, if a token in the layers takes 1."""

    pair: float = 0.0
    label: float = 0.0

    def of_tokens(self, count: int) -> float:
        return count + self.pair * count * count / 2


def share_out(units: Sequence[Unit], world_size: int, packing: Packing, costs: Costs) -> list[list[Unit]]:
    """The units of each rank, chosen so that the slowest rank has as little to do as can be.

    The cheapest share comes first, since rank 0 has other work too. A share may be empty.
    """
    if not units:
        return [[] for _ in range(world_size)]
    step = StepUnits(units, packing)
    alone = [
        sum(map(costs.of_tokens, leaf.ends))
        - sum(map(costs.of_tokens, leaf.starts))
        + costs.label * sum(row.label_count for row in leaf.rows)
        for leaf in step.leaves
    ]

    def cost(share: list[int]) -> float:
        common = (min(step.shared[above + 1 : below + 1]) for above, below in itertools.pairwise(share))
        return sum(alone[index] for index in share) - sum(map(costs.of_tokens, common))

    candidates = [_largest_first(alone, world_size)]
    if step.longest_shared:
        # Neighbours in a step's order share the most.
        candidates.insert(0, _consecutive_shares(alone, list(map(costs.of_tokens, step.shared)), world_size))
    best = min(candidates, key=lambda shares: max(map(cost, shares)))
    return [[step.leaves[index].unit for index in share] for share in sorted(best, key=cost)]


def _largest_first(costs: list[float], world_size: int) -> list[list[int]]:
    """Each unit, from the costliest down, goes to the rank with the least to do."""
    loads: list[tuple[float, list[int]]] = [(0.0, []) for _ in range(world_size)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        share.append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return [sorted(share) for _, share in loads]


def _consecutive_shares(costs: list[float], saved: list[float], world_size: int) -> list[list[int]]:
    """Each rank takes neighbouring units. `saved` is what a unit need not compute if it follows the one before it."""

    def shares_under(max_load: float) -> list[list[int]]:
        shares, load = [[0]], costs[0]
        for index in range(1, len(costs)):
            if (load := load + costs[index] - saved[index]) > max_load:
                shares.append([])
                load = costs[index]
            shares[-1].append(index)
        return shares

    low, high = max(costs), sum(costs) + 1
    for _ in range(_SEARCH_ROUNDS):
        middle = (low + high) / 2
        low, high = (low, middle) if len(shares_under(middle)) <= world_size else (middle, high)
    shares = shares_under(high)
    return shares + [[] for _ in range(world_size - len(shares))]
