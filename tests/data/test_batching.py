import itertools

from anytune.data.batching import step_rows, steps_per_epoch


def test_each_epoch_sees_every_row_in_an_order_of_its_own():
    steps = list(itertools.islice(step_rows(11, 4, steps_per_epoch(11, 4, None), seed=0), 6))
    first, second = (list(itertools.chain(*epoch)) for epoch in (steps[:3], steps[3:]))
    assert list(map(len, steps)) == [4, 4, 3] * 2
    assert sorted(first) == sorted(second) == list(range(11)) and first != second
    assert next(step_rows(11, 4, 3, seed=None)) == [0, 1, 2, 3]
