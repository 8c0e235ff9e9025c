"""However a step is cut or shared out, units stay whole, and each label sees just its own row's earlier tokens."""

import itertools
import random
from collections import Counter

import pytest
import torch

from anytune.data.batching import (
    Costs,
    Limits,
    Packing,
    StepUnits,
    every_micro_batch,
    share_out,
    step_rows,
    steps_per_epoch,
)
from anytune.data.collating import collate
from anytune.data.examples import Example, Units
from tests.tiny import random_tree

CPU = torch.device("cpu")
SHARING, WHOLE_ROWS = Packing("flat", shares=True, whole_rows=False), Packing("flat", shares=True)
PACKINGS = [SHARING, WHOLE_ROWS, Packing("flat"), Packing("padded"), Packing("single")]


def random_units(draw):
    """The rows of a random tree after a common prefix, in units of one to three. Some rows are only that prefix."""
    prefix = draw.choices(range(9), k=draw.choice([2, 6]))
    rows = [Example(x.origin, prefix + x.input_ids, prefix + x.labels) for x in random_tree(draw)]
    # The last token of a row is not computed, so these end with the prefix.
    rows += [Example(f"short {index}", [*prefix, index], [*prefix, index]) for index in range(draw.choice([0, 2]))]
    units = []
    while rows:
        units.append(tuple(rows.pop() for _ in range(min(draw.randint(1, 3), len(rows)))))
    return units


def random_limits(draw):
    return Limits(draw.choice([1, 9, 30, 70, 999]), draw.choice([0, 5, 999]), draw.choice([0, 10]))


def step_of(rows, packing):
    return StepUnits(Units(rows), packing)


def test_each_epoch_sees_every_row_in_an_order_of_its_own():
    steps = list(itertools.islice(step_rows(11, 4, steps_per_epoch(11, 4, None), seed=0), 6))
    first, second = (list(itertools.chain(*epoch)) for epoch in (steps[:3], steps[3:]))
    assert list(map(len, steps)) == [4, 4, 3] * 2
    assert sorted(first) == sorted(second) == list(range(11)) and first != second
    assert next(step_rows(11, 4, 3, seed=None)) == [0, 1, 2, 3]


def predictions(collated, cached=()):
    """Each label with the tokens that the layout lets its position see, and how often it counts."""
    batch = collated.tensors
    keys = [*cached, *batch.input_ids.tolist()]
    assert batch.layout.cached == len(cached)
    contexts = []
    for spans in batch.layout.spans:
        row = [keys[index] for span in spans for index in span]
        contexts += [tuple(row[: end + 1]) for end in range(len(row) - len(spans[-1]), len(row))]
    assert [len(context) - 1 for context in contexts] == batch.layout.positions.tolist()
    counts = [1] * len(batch.labels) if batch.label_counts is None else batch.label_counts.tolist()
    found = Counter()
    for position, label, count in zip(batch.label_positions.tolist(), batch.labels.tolist(), counts, strict=True):
        found[contexts[position], label] += count
    return sum((predictions(later, keys) for later in collated.continuations), found)


def expected_predictions(rows):
    return Counter((tuple(x.input_ids[:i]), x.labels[i]) for x in rows for i in range(1, len(x)) if x.labels[i] != -100)


def most_live(batches):
    return max(batch.tokens + (most_live(batch.continuations) if batch.continuations else 0) for batch in batches)


def tree_size(rows):
    return len({tuple(x.input_ids[:end]) for x in rows for end in range(1, len(x)) if max(x.labels[end:]) >= 0})


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_random_trees(packing):
    draw = random.Random(0)
    for _ in range(300):
        rows = random_tree(draw)
        limits = random_limits(draw)
        batches = step_of(rows, packing).micro_batches(limits)
        assert sum((predictions(collate(batch, packing, CPU)) for batch in batches), Counter()) == expected_predictions(
            rows
        )
        # What the planner counts on.
        assert most_live(batches) <= max(limits.max_tokens + limits.max_cached_prefix, *map(len, rows))
        assert all(batch.tokens <= max(limits.max_tokens, *map(len, rows)) for batch in every_micro_batch(batches))
        if packing.kind == "padded":
            assert all(len(x.rows) == 1 or len(x.rows) * max(x.ends) <= limits.max_tokens for x in batches)


def test_a_tree_of_any_size_is_computed_once_when_passes_are_free():
    draw = random.Random(1)
    for _ in range(300):
        rows = random_tree(draw)
        if (step := step_of(rows, SHARING)).longest_shared:
            for tokens in (1, 999):
                assert sum(
                    x.tokens for x in every_micro_batch(step.micro_batches(Limits(tokens, max_cached_prefix=999)))
                ) == tree_size(rows)


def chats_after(prefix, count, length):
    rows = [[7] * prefix + [10 + index] * length for index in range(count)]
    return step_of([Example("", row, [-100] * prefix + row[prefix:]) for row in rows], SHARING)


def test_a_long_prefix_is_cached_and_a_short_one_repeated():
    limits = Limits(100, max_cached_prefix=999, pass_cost=24)
    (prefix,) = chats_after(500, 8, 26).micro_batches(limits)
    assert [x.tokens for x in (prefix, *prefix.continuations)] == [500, 100, 100]
    assert [x.tokens for x in chats_after(6, 4, 46).micro_batches(limits)] == [96, 96]


def test_a_slight_saving_is_not_taken():
    assert chats_after(2, 8, 100).longest_shared == 0


def test_a_chain_of_a_thousand_forks_needs_no_deep_recursion():
    rows = [Example("", row := [1] * length + [2, 3], row) for length in range(1200)]
    for limits in (Limits(2000), Limits(1, max_cached_prefix=2000)):
        batches = step_of(rows, SHARING).micro_batches(limits)
        assert sum(len(batch.rows) for batch in every_micro_batch(batches) if not batch.continuations) == len(rows)


def labels_by_unit(batch, earlier=()):
    """Each unit that ends in this batch or a continuation, with the labels that its rows are handed there."""
    chain = [*earlier, batch]
    for unit in batch.source.units:
        pieces = [link.by_row(link.tensors.labels, unit) for link in chain]
        yield unit, [torch.cat(of_row).tolist() for of_row in zip(*pieces, strict=True)]
    for later in batch.continuations:
        yield from labels_by_unit(later, chain)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_each_unit_ends_whole_in_one_micro_batch_with_all_its_labels(packing):
    draw = random.Random(2)
    for _ in range(150):
        units, limits = random_units(draw), random_limits(draw)
        batches = [collate(batch, packing, CPU) for batch in StepUnits(units, packing).micro_batches(limits)]
        found = [pair for batch in batches for pair in labels_by_unit(batch)]
        assert sorted(id(unit) for unit, _ in found) == sorted(map(id, units))
        for unit, labels in found:
            assert labels == [[label for label in row.labels[1:] if label != -100] for row in unit]
        assert sum(map(predictions, batches), Counter()) == expected_predictions(itertools.chain(*units))
        largest = max(sum(map(len, unit)) for unit in units)
        assert all(x.tokens <= max(limits.max_tokens, largest) for x in every_micro_batch([x.source for x in batches]))


def test_the_rows_of_a_unit_share_their_prompt_however_small_the_limit():
    pair = tuple(Example("", [7] * 50 + answer, [-100] * 50 + answer) for answer in ([1, 2, 3], [4, 5]))
    (batch,) = StepUnits([pair], WHOLE_ROWS).micro_batches(Limits(1, max_cached_prefix=999))
    assert batch.tokens == 55 and batch.units == [pair]


def row(*runs):
    tokens = [token for token, length in runs for _ in range(length)]
    return Example(str(runs), tokens, tokens)


def computed(share):
    return sum(batch.tokens for batch in StepUnits(share, WHOLE_ROWS).micro_batches(Limits(10**6)))


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_every_unit_goes_whole_to_just_one_rank(packing):
    draw = random.Random(0)
    for make in [random_units, lambda draw: Units(random_tree(draw))] * 100:
        units, world_size = list(make(draw)), draw.randint(2, 5)
        shares = share_out(units, world_size, packing, Costs(draw.random() / 100, draw.random()))
        assert len(shares) == world_size
        assert sorted(id(unit) for share in shares for unit in share) == sorted(map(id, units))


def test_shares_are_even_in_tokens_and_not_in_rows():
    rows = [row((index, length)) for index, length in enumerate([90, 30, 30, 20, 10, 50, 40])]
    assert [computed(share) for share in share_out(Units(rows), 3, WHOLE_ROWS, Costs())] == [90, 90, 90]


def test_a_long_row_counts_for_its_attention_too():
    rows = [row((0, 100)), *(row((index, 10)) for index in range(1, 15))]
    assert sorted(map(len, share_out(Units(rows), 2, WHOLE_ROWS, Costs()))) == [3, 12]
    assert sorted(map(len, share_out(Units(rows), 2, WHOLE_ROWS, Costs(pair=0.02)))) == [1, 14]


def test_rows_that_share_a_prefix_stay_together():
    rows = [row((system, 200), (10 + index, 5)) for index in range(4) for system in range(3)]
    assert [computed(share) for share in share_out(Units(rows), 3, WHOLE_ROWS, Costs())] == [220, 220, 220]


def test_one_prefix_for_all_does_not_leave_a_rank_idle():
    rows = [row((0, 200), (10 + index, 50)) for index in range(8)]
    assert [computed(share) for share in share_out(Units(rows), 2, WHOLE_ROWS, Costs())] == [400, 400]


def test_rank_0_is_the_one_without_rows():
    assert [len(share) for share in share_out(Units([row((0, 3))]), 3, WHOLE_ROWS, Costs())] == [0, 0, 1]
