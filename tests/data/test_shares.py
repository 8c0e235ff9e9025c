import random
from collections import Counter

import pytest

from anytune.data.batching import Costs, Limits, Packing, StepRows, share_out_rows
from anytune.data.examples import Example
from tests import tiny

SHARING = Packing("flat", shares=True)


def row(*runs):
    tokens = [token for token, length in runs for _ in range(length)]
    return Example(str(runs), tokens, tokens)


def computed(share):
    return sum(group.tokens for group in StepRows(share, SHARING).groups(Limits(10**6)))


@pytest.mark.parametrize("packing", [SHARING, Packing("flat", True, False), Packing("padded"), Packing("single")])
def test_every_row_goes_to_just_one_process(packing):
    draw = random.Random(0)
    for _ in range(100):
        rows, processes = tiny.random_tree(draw), draw.randint(2, 5)
        shares = share_out_rows(rows, processes, packing, Costs(draw.random() / 100, draw.random()))
        assert len(shares) == processes
        assert Counter(x.origin for share in shares for x in share) == Counter(x.origin for x in rows)


def test_shares_are_even_in_tokens_and_not_in_rows():
    rows = [row((index, length)) for index, length in enumerate([90, 30, 30, 20, 10, 50, 40])]
    assert [computed(share) for share in share_out_rows(rows, 3, SHARING, Costs())] == [90, 90, 90]


def test_a_long_row_counts_for_its_attention_too():
    rows = [row((0, 100)), *(row((index, 10)) for index in range(1, 15))]
    assert sorted(map(len, share_out_rows(rows, 2, SHARING, Costs()))) == [3, 12]
    assert sorted(map(len, share_out_rows(rows, 2, SHARING, Costs(pair=0.02)))) == [1, 14]


def test_rows_that_share_a_prefix_stay_together():
    rows = [row((system, 200), (10 + index, 5)) for index in range(4) for system in range(3)]
    assert [computed(share) for share in share_out_rows(rows, 3, SHARING, Costs())] == [220, 220, 220]


def test_one_prefix_for_all_does_not_leave_a_process_idle():
    rows = [row((0, 200), (10 + index, 50)) for index in range(8)]
    assert [computed(share) for share in share_out_rows(rows, 2, SHARING, Costs())] == [400, 400]


def test_the_first_process_is_the_one_without_rows():
    assert [len(share) for share in share_out_rows([row((0, 3))], 3, SHARING, Costs())] == [0, 0, 1]
