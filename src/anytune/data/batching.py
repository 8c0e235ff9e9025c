"""Which rows make each step, and how a step is cut into micro-batches."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch

from anytune.data.encoder import IGNORED, Example
from anytune.ops.layout import FlatBatch, Layout

# A padded micro-batch ends rather than take a row shorter than this share of its longest.
_LEAST_FILL = 0.7


def steps_per_epoch(rows: int, batch_size: int, limit: int | None) -> int:
    """A short last step counts: no row is left out."""
    return min(math.ceil(rows / batch_size), limit or rows)


def step_rows(rows: int, batch_size: int, per_epoch: int, seed: int | None) -> Iterator[list[int]]:
    """The row indices of every step, without end. With no seed, rows keep their order."""
    for epoch in itertools.count():
        order = list(range(rows))
        if seed is not None:
            random.Random(f"{seed}:{epoch}").shuffle(order)
        for step in range(per_epoch):
            yield order[step * batch_size : (step + 1) * batch_size]


def micro_batches(examples: Sequence[Example], token_budget: int, packing: str) -> list[list[Example]]:
    """Groups that each fit the budget. A row longer than the budget goes alone."""
    if packing == "single":
        return [[example] for example in examples]
    longest_first = sorted(examples, key=len, reverse=True)
    if packing == "padded":
        return _padded_groups(longest_first, token_budget)
    # Filling the emptiest group keeps them even, so that no small remainder pays for a pass over the weights.
    fewest = min(math.ceil(sum(map(len, examples)) / token_budget), len(examples))
    groups: list[list[Example]] = [[] for _ in range(fewest)]
    sizes = [0] * fewest
    for example in longest_first:
        emptiest = min(range(len(sizes)), key=sizes.__getitem__)
        if sizes[emptiest] and sizes[emptiest] + len(example) > token_budget:
            emptiest = len(groups)
            groups.append([])
            sizes.append(0)
        groups[emptiest].append(example)
        sizes[emptiest] += len(example)
    return groups


def _padded_groups(longest_first: list[Example], token_budget: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    for example in longest_first:
        width = len(groups[-1][0]) if groups else 0
        if groups and (len(groups[-1]) + 1) * width <= token_budget and len(example) >= _LEAST_FILL * width:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


def collate(examples: Sequence[Example], device: torch.device) -> FlatBatch:
    input_ids = torch.tensor([token for example in examples for token in example.input_ids])
    # Each row is shifted by itself, so that its last token never predicts the next row's first.
    successors = torch.tensor([label for example in examples for label in (*example.labels[1:], IGNORED)])
    positions = (successors != IGNORED).nonzero()[:, 0]
    layout = Layout.of([len(example) for example in examples], device)
    return FlatBatch(input_ids.to(device), layout, positions.to(device), successors[positions].to(device))
