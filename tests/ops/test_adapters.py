"""The statistics of the dropout masks."""

import pytest
import torch

from anytune.ops.adapters import draw_key, kept_by

ROWS, WIDTH = 1024, 512
# Five standard deviations of a mean over one mask.
NOISE = 5 / (ROWS * WIDTH) ** 0.5


def standardised(key, rate):
    return (kept_by(key, ROWS, WIDTH, rate).float() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


@pytest.mark.parametrize("rate", [0.05, 0.5])
@pytest.mark.parametrize("key", [(0, 0), (1, -1), (123_456_789, -987_654_321)], ids=str)
def test_masks_are_independent_draws_at_the_rate(key, rate):
    key = torch.tensor(key, dtype=torch.int32)
    mask = standardised(key, rate)
    assert abs(mask.mean()) < NOISE
    others = [mask.roll(shift, (0, 1)) for shift in [(0, 1), (0, 2), (0, 16), (1, 0), (1, 1), (1, -1), (32, 0)]]
    others += [standardised(key + torch.tensor(change, dtype=torch.int32), rate) for change in [(1, 0), (0, 1)]]
    assert all(abs((mask * other).mean()) < NOISE for other in others)
    # Rows, columns and pairs of rows vary as much as those of independent values do.
    assert (mask.sum(1).var() / WIDTH).item() == pytest.approx(1, abs=0.25)
    assert (mask.sum(0).var() / ROWS).item() == pytest.approx(1, abs=0.3)
    pairs = (mask[1:] @ mask[1:].T).fill_diagonal_(0)
    assert (pairs.var() / WIDTH).item() == pytest.approx(1, abs=0.05) and pairs.max() < WIDTH / 2


def test_keys_follow_the_seed():
    def keys(seed):
        torch.manual_seed(seed)
        return [draw_key(torch.empty(0)).tolist() for _ in range(2)]

    assert keys(1) == keys(1) != keys(2) and keys(1)[0] != keys(1)[1]
