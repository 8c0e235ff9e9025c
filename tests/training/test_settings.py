"""No setting is accepted and then ignored."""

import math

import pytest
import torch
from transformers import get_scheduler

import anytune
from anytune.planner.schedule import Schedule
from anytune.recipe.files import make_recipe
from anytune.recipe.schema import Recipe
from tests import tiny

CHANGES = {
    "quantize": "nf4",
    "eval_split": 0.2,
    "system": "Be brief.",
    "max_rows": 9,
    "chat_template": "vicuna",
    "train_on": "last",
    "max_length": 40,
    "rope_scaling": "linear:2",
    "method": "dora",
    "rslora": True,
    "modules_to_save": "norm",
    "rank": 3,
    "alpha": 1,
    "dropout": 0.3,
    "targets": "q_proj",
    "batch_size": 3,
    "epochs": 2,
    "max_steps": 4,
    "max_steps_per_epoch": 2,
    "seed": 1,
    "shuffle": False,
    "lr": 1e-3,
    "schedule": "linear",
    "warmup_ratio": 0.9,
    "warmup_steps": 2,
    "weight_decay": 1.0,
    "max_grad_norm": 0,
    "precision": "bf16",
}
# These choose files, hardware or speed, or have one value.
TESTED_ELSEWHERE = {
    *("model", "revision", "trust_remote_code", "data", "eval_data", "eval_every", "init_adapter", "optimizer"),
    *("device", "kernels", "tf32", "out", "overwrite", "memory_limit", "recompute", "share_prefix"),
    *("split", "subset", "columns", "template_args", "skip_bad_rows", "samples", "log_to"),
    *("resume", "save_every", "keep_checkpoints", "keep_best", "processes", "shard"),
    *("encoding", "long_text", "long_rows", "blank_answers", "alpaca_preamble", "eos_token", "classify"),
    "empty_system_turn",
    *("inherit", "share_system", "wandb_project", "wandb_entity", "wandb_name"),
    # They need a quantised base, and one with biases.
    *("init", "bias"),
}


def adapter(recipe, **keys):
    run = anytune.train(**recipe | {"overwrite": True, "batch_size": 2} | keys)
    return (run.path / "adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_each_learning_setting_changes_the_adapter(recipe):
    assert CHANGES.keys() | TESTED_ELSEWHERE == Recipe.model_fields.keys()
    plain = adapter(recipe)
    assert adapter(recipe) == plain
    assert [key for key, value in CHANGES.items() if adapter(recipe, **{key: value}) == plain] == []


def test_evaluation_changes_nothing_that_is_learned(recipe):
    assert adapter(recipe, dropout=0.3, eval_data=tiny.chats(3, seed=1), eval_every=1) == adapter(recipe, dropout=0.3)


def test_the_callers_autocast_and_random_state_are_neither_read_nor_changed(recipe):
    plain = adapter(recipe, dropout=0.3)
    state = torch.manual_seed(5).get_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert adapter(recipe, dropout=0.3) == plain
    assert torch.equal(torch.get_rng_state(), state)


def test_a_caller_that_has_turned_gradients_off_still_trains(recipe):
    plain = adapter(recipe)
    with torch.no_grad():
        assert adapter(recipe) == plain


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
    assert Schedule.of(make_recipe(None, {"batch_size": 4, **keys}), rows=11).steps == steps


def test_less_data_than_one_step_still_gives_an_update(recipe):
    assert anytune.train(**recipe | {"data": tiny.chats(1), "batch_size": 16}).steps == 1
