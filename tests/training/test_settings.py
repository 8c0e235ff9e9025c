"""No setting is accepted and then ignored."""

import pytest
import torch

import anytune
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
    "min_steps": 7,
    "adam_beta1": 0.5,
    "adam_beta2": 0.5,
    "adam_epsilon": 1e-3,
    "precision": "bf16",
}
# One key of each kind is tried on every change.
_SLOW = {"system", "seed", "schedule", "weight_decay"}
# These choose files, hardware or speed, or have one value.
TESTED_ELSEWHERE = {
    *("model", "revision", "trust_remote_code", "data", "eval_data", "eval_every", "init_adapter", "optimizer"),
    *("device", "kernels", "tf32", "out", "overwrite", "memory_limit", "recompute", "share_prefix"),
    *("split", "subset", "columns", "template_args", "skip_bad_rows", "samples", "log_to"),
    *("resume", "save_every", "keep_checkpoints", "keep_best", "metrics", "patience", "processes", "shard"),
    *("encoding", "long_text", "long_rows", "blank_answers", "alpaca_preamble", "eos_token", "classify"),
    *("empty_system_turn", "processor_args", "train_vision", "fetch_images", "feature_cache"),
    *("inherit", "share_system", "wandb_project", "wandb_entity", "wandb_name"),
    # The tests against TRL give each of these a value of its own.
    *("objective", "beta", "simpo_gamma", "desirable_weight", "undesirable_weight"),
    *("reward", "reward_weights", "generations", "max_new_tokens", "temperature", "scale_rewards", "mask_cut_off"),
    *("iterations", "epsilon", "epsilon_high", "importance_sampling_level", "teacher", "teacher_quantize"),
    # The tests of rollouts and tools have these.
    *("tools", "max_tool_turns", "call_timeout", "save_rollouts"),
    # They need a quantised base, and one with biases.
    *("init", "bias"),
}


def adapter(recipe, **keys):
    run = anytune.train(**recipe | {"overwrite": True, "batch_size": 2} | keys)
    return (run.path / "adapter_model.safetensors").read_bytes()


@pytest.fixture
def plain(recipe, trained_once):
    """The adapter that the unchanged recipe gives."""
    if not trained_once:
        trained_once.append(adapter(recipe))
        assert adapter(recipe) == trained_once[0]
    return trained_once[0]


@pytest.fixture(scope="module")
def trained_once():
    return []


def test_every_recipe_key_has_a_test():
    assert CHANGES.keys() | TESTED_ELSEWHERE == Recipe.model_fields.keys()


@pytest.mark.parametrize(
    "key", [pytest.param(x, marks=pytest.mark.slow if x in _SLOW else pytest.mark.full) for x in CHANGES]
)
def test_each_learning_setting_changes_the_adapter(recipe, plain, key):
    assert adapter(recipe, **{key: CHANGES[key]}) != plain


def test_evaluation_and_the_callers_autocast_grad_mode_and_random_state_change_nothing(recipe):
    expected = adapter(recipe, dropout=0.3)
    state = torch.manual_seed(5).get_state()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert adapter(recipe, dropout=0.3, eval_data=tiny.chats(3, seed=1), eval_every=1) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_less_data_than_one_step_still_gives_an_update(recipe):
    assert anytune.train(**recipe | {"data": tiny.chats(1), "batch_size": 16}).steps == 1
