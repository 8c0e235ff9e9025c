import pytest
import torch

from anytune.models.adapters.token_rows import TokenTable

SIZE, WIDTH = 5000, 64
SPECIAL = [2500, 2501]


def weight(deviation=0.1):
    return torch.randn(SIZE, WIDTH, generator=torch.Generator().manual_seed(0)) * deviation


@pytest.mark.parametrize("deviation", [0.02, 0.15])
def test_no_row_of_a_random_model_counts(deviation):
    assert TokenTable(weight(deviation), initial_deviation=0.02).untrained(range(SIZE)) == {}


def test_rows_near_zero_count_except_for_padding():
    rows = weight()
    rows[SPECIAL[0]], rows[SPECIAL[1]] = 0, 1e-21
    assert TokenTable(rows).untrained([7, *SPECIAL]) == dict.fromkeys(SPECIAL, "near zero")
    assert TokenTable(rows, padding_id=SPECIAL[0]).untrained(SPECIAL) == {SPECIAL[1]: "near zero"}


@pytest.mark.parametrize("unused", [[0, 1], [2504, 2505], [SIZE - 2, SIZE - 1]], ids=["first", "beside", "last"])
def test_near_copies_of_unused_rows_count_until_tuning_has_moved_them(unused):
    rows = weight()
    # As far as the chat tokens of SmolLM2 are from its unused rows: in the base, and at the least once tuned.
    rows[SPECIAL] = rows[9] + rows[SPECIAL] * torch.tensor([[0.03], [0.14]])
    rows[unused], rows[9] = rows[9].clone(), -rows[9]
    assert TokenTable(rows).untrained(SPECIAL) == {SPECIAL[0]: "a near copy of unused rows"}


def test_a_copy_of_one_trained_row_does_not_count():
    rows = weight()
    rows[SPECIAL[0]] = rows[0]
    assert TokenTable(rows).untrained(SPECIAL) == {}


def test_a_row_that_kept_its_random_start_counts():
    rows = weight()
    rows[SPECIAL[0]] *= 0.2
    assert TokenTable(rows, initial_deviation=0.02).untrained(SPECIAL) == {SPECIAL[0]: "still at its random start"}


def test_starts_differ_and_ignore_the_global_seed():
    table = TokenTable(weight() + 1)
    first, second, like = table.start(1), table.start(2), table.start(1, like=5)
    torch.manual_seed(123)
    assert torch.equal(table.start(1), first)
    assert 0.3 < (first - second).norm() < 0.8 and (first - 1).norm() < 0.6
    assert 0 < (like - table.rows([5])[0]).norm() < 0.12
