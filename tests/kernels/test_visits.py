"""The tables of visits, against a mask that is written out key by key."""

import random

import numpy as np
import pytest
import torch

from anytune.kernels.visits import JOB_FIELDS, SLOTS, Visibility
from anytune.ops.layout import Layout


def random_layout(seed):
    draw, lengths, shared = random.Random(seed), [], []
    for _ in range(draw.randint(1, 12)):
        before = shared[-1] + lengths[-1] if lengths else draw.choice([0, 0, 21])
        shared.append(draw.choice([0, min(before, 5), min(before, 5), draw.randint(0, before), before]))
        lengths.append(draw.choice([1, 8, draw.randint(1, 90)]))
    return Layout.of(lengths, torch.device("cpu"), shared)


def written_out(layout, window):
    mask = np.zeros((layout.tokens, layout.cached + layout.tokens), bool)
    for spans in layout.spans:
        keys = [key for span in spans for key in span]
        for place in range(len(keys) - len(spans[-1]), len(keys)):
            mask[keys[place] - layout.cached, keys[: place + 1][-(window or len(keys)) :]] = True
    return mask


def followed(table, count, mask, own, visited):
    """How often a kernel would add each pair, and its jobs."""
    times, jobs = np.zeros(mask.shape, int), table[: count * JOB_FIELDS].reshape(count, -1)
    for tile, start, stop, first, last, _, _ in jobs[jobs[:, 0] >= 0]:
        rows = slice(tile * own, (tile + 1) * own)
        assert times[rows, start * visited : stop * visited].size == own * visited * (stop - start)
        times[rows, start * visited : stop * visited] += 1
        for columns in (slice(other * visited, (other + 1) * visited) for other in table[first:last]):
            times[rows, columns] += mask[rows, columns]
    return times, jobs


@pytest.mark.parametrize("window", [None, 1, 30])
def test_each_pair_that_is_seen_is_added_once_and_no_other(window):
    cuts = 0
    for layout in map(random_layout, range(40)):
        visibility, expected = Visibility.of(layout.spans, window), written_out(layout, window)
        queries, keys = np.arange(layout.tokens)[:, None], np.arange(expected.shape[1])
        mask = (keys - layout.cached <= queries) & (queries < visibility.ends)
        mask &= visibility.depths[layout.cached :, None] - visibility.depths < (window or np.inf)
        assert np.array_equal(followed(visibility.by_query(8, 4), -(-len(queries) // 8), mask, 8, 4)[0], expected)
        times, jobs = followed(visibility.by_key(8, 4, SLOTS), -(-len(keys) // 8) + SLOTS, mask.T, 8, 4)
        assert np.array_equal(times, expected.T)
        for tile, *_, slot, parts in jobs[jobs[:, -1] > 0]:
            assert sorted(jobs[jobs[:, 0] == tile, -2]) == list(range(slot, slot + parts)) and slot + parts <= SLOTS
            cuts += 1
    assert cuts or window == 1
