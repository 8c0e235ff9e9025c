import itertools

from anytune.data.batching import step_rows, steps_per_epoch
from anytune.data.dataset import fingerprint, hold_out
from anytune.data.examples import Example


def example(*input_ids):
    return Example("", list(input_ids), list(input_ids))


def test_each_epoch_sees_every_row_in_an_order_of_its_own():
    steps = list(itertools.islice(step_rows(11, 4, steps_per_epoch(11, 4, None), seed=0), 6))
    first, second = (list(itertools.chain(*epoch)) for epoch in (steps[:3], steps[3:]))
    assert list(map(len, steps)) == [4, 4, 3] * 2
    assert sorted(first) == sorted(second) == list(range(11)) and first != second
    assert next(step_rows(11, 4, 3, seed=None)) == [0, 1, 2, 3]


def test_the_held_out_rows_depend_on_content_alone_and_copies_stay_together():
    rows = [example(index % 20, 1) for index in range(40)]
    training, held = hold_out(rows, 0.25)
    assert (len(training), len(held)) == (30, 10)
    assert not any(row in training for row in held)
    assert hold_out(rows[::-1], 0.25)[1] == held[::-1]


def test_the_fingerprint_sees_tokens_labels_order_and_boundaries():
    variants = [
        [example(1, 2), example(3)],
        [example(1), example(2, 3)],
        [example(3), example(1, 2)],
        [Example("", [1, 2], [-100, 2]), example(3)],
    ]
    assert len(set(map(fingerprint, variants))) == len(variants)
