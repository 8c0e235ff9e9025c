"""Other trainers' keys, flags and files."""

import pytest

import anytune
from anytune import InputError
from anytune.recipe import synonyms
from anytune.recipe.schema import Recipe, flag
from tests.tiers import grid

OURS = {
    "r": "rank",
    "lora_alpha": "alpha",
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "output_dir": "out",
    "max_seq_length": "max_length",
    "target_modules": "targets",
}
LLAMA_FACTORY = """\
model_name_or_path: bases/harbour
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 6
dataset: tides
cutoff_len: 640
learning_rate: 3.0e-4
warmup_ratio: 0.2
neftune_noise_alpha: 5
"""


@grid(theirs=OURS, quick=["r", "per_device_train_batch_size"])
def test_their_key_suggests_ours_in_a_file_a_keyword_a_flag_and_an_edit(resolve, command, theirs):
    ours = OURS[theirs]
    with pytest.raises(InputError, match=f"'{theirs}'. Did you mean '{ours}'"):
        resolve(f"model: a/b\n{theirs}: 3")
    with pytest.raises(InputError, match=f"'{theirs}'. Did you mean '{ours}'"):
        anytune.train(**{theirs: 3})
    for arguments in ([flag(theirs), "3"], [f"--{theirs}=3"], [f"{theirs}=3"]):
        outcome = command("train", *arguments)
        assert outcome.code == 2 and outcome.err.count("\n") == 1 and flag(ours) in outcome.err.partition(". ")[2]


def test_all_unknown_keys_are_told_at_once_even_if_they_are_axolotls(resolve):
    with pytest.raises(InputError) as refusal:
        resolve("data: a.jsonl\nlora_r: 4\nmicro_batch_size: 2\nlogging_steps: 1")
    first, second, third = str(refusal.value).splitlines()
    assert "'rank'" in first and "times the accumulation steps" in second and "leave it out" in third


def test_a_flag_is_not_suggested_to_a_command_that_lacks_it(command):
    outcome = command("doctor", "--learning-rate", "1")
    assert outcome.code == 2 and "--lr" not in outcome.err


def test_each_synonym_is_foreign_and_leads_to_a_key():
    assert synonyms._THEIRS.keys() <= Recipe.model_fields.keys()
    assert not (synonyms._OURS.keys() | synonyms._NEEDLESS) & Recipe.model_fields.keys()


def test_a_recipe_of_llama_factory_is_refused_with_the_keys_that_match(resolve):
    with pytest.raises(InputError, match="is a recipe of LLaMA-Factory") as refusal:
        resolve(LLAMA_FACTORY)
    lines = {" ".join(line.split()) for line in str(refusal.value).splitlines()}
    assert {"model_name_or_path -> model", "lora_rank -> rank", "cutoff_len -> max_length"} <= lines
    assert {"warmup_ratio -> warmup_ratio", "These have no match: neftune_noise_alpha."} <= lines


def test_a_config_of_deepspeed_is_named(resolve):
    with pytest.raises(InputError, match="is a config of DeepSpeed"):
        resolve('{"zero_optimization": {"stage": 3}}')


def test_a_needless_flag_is_called_so(command):
    outcome = command("train", "--logging_steps", "4")
    assert outcome.code == 2 and "leave it out" in outcome.err and "--long-text" not in outcome.err
