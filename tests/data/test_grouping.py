"""However a step is cut, each target is counted once and sees just its own row's earlier tokens."""

import random
from collections import Counter

import pytest
import torch

from anytune.data.batching import Limits, Packing, StepRows, every_micro_batch
from anytune.data.collating import collate
from anytune.data.examples import Example
from tests.tiny import random_tree

CPU = torch.device("cpu")
SHARING = Packing("flat", shares=True, whole_rows=False)


def predictions(collated, held=()):
    """Each target with the tokens that the layout lets its position see, and how often it counts."""
    batch = collated.tensors
    keys = [*held, *batch.input_ids.tolist()]
    assert batch.layout.held == len(held)
    contexts = []
    for spans in batch.layout.spans:
        row = [keys[index] for span in spans for index in span]
        contexts += [tuple(row[: end + 1]) for end in range(len(row) - len(spans[-1]), len(row))]
    assert [len(context) - 1 for context in contexts] == batch.layout.positions.tolist()
    counts = [1] * len(batch.labels) if batch.label_counts is None else batch.label_counts.tolist()
    found = Counter()
    for position, target, count in zip(batch.label_positions.tolist(), batch.labels.tolist(), counts, strict=True):
        found[contexts[position], target] += count
    return sum((predictions(later, keys) for later in collated.continuations), found)


def most_live(groups):
    return max(group.tokens + (most_live(group.continuations) if group.continuations else 0) for group in groups)


def tree_size(rows):
    return len({tuple(x.input_ids[:end]) for x in rows for end in range(1, len(x)) if max(x.labels[end:]) >= 0})


@pytest.mark.parametrize("packing", [SHARING, Packing("flat"), Packing("padded"), Packing("single")], ids=str)
def test_random_trees(packing):
    draw = random.Random(0)
    for _ in range(300):
        rows = random_tree(draw)
        limits = Limits(draw.choice([1, 9, 30, 70, 999]), draw.choice([0, 5, 999]), draw.choice([0, 10]))
        groups = StepRows(rows, packing).groups(limits)
        expected = Counter(
            (tuple(x.input_ids[:i]), x.labels[i]) for x in rows for i in range(1, len(x)) if x.labels[i] != -100
        )
        assert sum((predictions(collate(group, CPU)) for group in groups), Counter()) == expected
        # What the planner counts on.
        assert most_live(groups) <= max(limits.tokens + limits.held, *map(len, rows))
        assert all(group.tokens <= max(limits.tokens, *map(len, rows)) for group in every_micro_batch(groups))
        if packing.kind == "padded":
            assert all(len(x.rows) == 1 or len(x.rows) * max(x.ends) <= limits.tokens for x in groups)


def test_a_tree_of_any_size_is_computed_once_when_passes_are_free():
    draw = random.Random(1)
    for _ in range(300):
        rows = random_tree(draw)
        if (step := StepRows(rows, SHARING)).longest_shared:
            for tokens in (1, 999):
                assert sum(x.tokens for x in every_micro_batch(step.groups(Limits(tokens, held=999)))) == tree_size(
                    rows
                )


def chats_after(prefix, count, length):
    rows = [[7] * prefix + [10 + index] * length for index in range(count)]
    return StepRows([Example("", row, [-100] * prefix + row[prefix:]) for row in rows], SHARING)


def test_a_long_prefix_is_held_and_a_short_one_repeated():
    limits = Limits(100, held=999, pass_cost=24)
    (trunk,) = chats_after(500, 8, 26).groups(limits)
    assert [x.tokens for x in (trunk, *trunk.continuations)] == [500, 100, 100]
    assert [x.tokens for x in chats_after(6, 4, 46).groups(limits)] == [96, 96]


def test_a_slight_saving_is_not_taken():
    assert chats_after(2, 8, 100).longest_shared == 0


def test_a_chain_of_a_thousand_forks_needs_no_deep_recursion():
    rows = [Example("", row := [1] * length + [2, 3], row) for length in range(1200)]
    for limits in (Limits(2000), Limits(1, held=2000)):
        groups = StepRows(rows, SHARING).groups(limits)
        assert sum(len(group.rows) for group in every_micro_batch(groups) if not group.continuations) == len(rows)
