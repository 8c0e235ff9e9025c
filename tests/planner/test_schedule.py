"""The number of steps, and each step's learning rate."""

import math

import pytest
import torch
from transformers import get_scheduler

from anytune.planner.schedule import Schedule
from anytune.recipe.files import make_recipe


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant"])
def test_after_warm_up_the_rate_follows_transformers_schedule(kind):
    ours = Schedule.of(make_recipe(None, {"schedule": kind, "max_steps": 100, "warmup_ratio": 0.07, "lr": 1}), 10)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    (theirs,) = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, 7, 100).lr_lambdas
    assert [ours.lr(step) for step in range(1, 8)] == [step / 7 for step in range(1, 8)]
    assert all(math.isclose(ours.lr(step), theirs(step - 1)) for step in range(8, 101))


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({}, 3), ({"epochs": 2}, 6), ({"epochs": 9, "max_steps": 7}, 7), ({"epochs": 2, "max_steps_per_epoch": 2}, 4)],
)
def test_how_many_steps(keys, steps):
    assert Schedule.of(make_recipe(None, {"batch_size": 4, "lr": 1, **keys}), rows=11).steps == steps
