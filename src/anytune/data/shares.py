"""Shares the rows of a step out among processes, so that the slowest has as little to do as can be."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from anytune.data.examples import Example
from anytune.data.grouping import Packing, StepRows

# Halvings of the search for the smallest share.
_ROUNDS = 24


@dataclass(frozen=True)
class Costs:
    """Of a pair of tokens in attention, and of a target in the head. A token costs 1 in the layers."""

    pair: float = 0.0
    target: float = 0.0

    def of_tokens(self, count: int) -> float:
        return count + self.pair * count * count / 2


def share_out(examples: Sequence[Example], processes: int, packing: Packing, costs: Costs) -> list[list[Example]]:
    """The costliest share comes last, since the first process has other work too. A share may be empty."""
    if not examples:
        return [[] for _ in range(processes)]
    step = StepRows(examples, packing)
    alone = [costs.of_tokens(end) + costs.target * x.target_count for x, end in zip(step.rows, step.ends, strict=True)]

    def cost(share: list[int]) -> float:
        common = (min(step.shared[above + 1 : below + 1]) for above, below in itertools.pairwise(share))
        return sum(alone[index] for index in share) - sum(map(costs.of_tokens, common))

    ways = [_largest_first(alone, processes)]
    if step.longest_shared:
        # Neighbours in a step's order share the most.
        ways.insert(0, _in_runs(alone, list(map(costs.of_tokens, step.shared)), processes))
    best = min(ways, key=lambda shares: max(map(cost, shares)))
    return [[step.rows[index] for index in share] for share in sorted(best, key=cost)]


def _largest_first(costs: list[float], processes: int) -> list[list[int]]:
    loads: list[tuple[float, list[int]]] = [(0.0, []) for _ in range(processes)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        share.append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return [sorted(share) for _, share in loads]


def _in_runs(costs: list[float], saved: list[float], processes: int) -> list[list[int]]:
    """`saved` is what each row need not compute if it follows the one before it."""

    def runs(most: float) -> list[list[int]]:
        shares, load = [[0]], costs[0]
        for index in range(1, len(costs)):
            if (load := load + costs[index] - saved[index]) > most:
                shares.append([])
                load = costs[index]
            shares[-1].append(index)
        return shares

    low, high = max(costs), sum(costs) + 1
    for _ in range(_ROUNDS):
        middle = (low + high) / 2
        low, high = (low, middle) if len(runs(middle)) <= processes else (middle, high)
    shares = runs(high)
    return shares + [[] for _ in range(processes - len(shares))]
