"""DPO's reference in two processes."""

import copy

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import anytune
from tests import tiny
from tests.sharding.ranks import on_two_ranks
from tests.sharding.test_trainer import arguments, as_on_gpus, needs_deepspeed
from tests.sharding.zero import AS_PLAIN_SGD, ZERO2, ZERO3_OF_ALL, deepspeed
from tests.toolkit.test_references import ROWS, assert_starts_at_its_reference

pytestmark = pytest.mark.full


def config_for(sharder, out):
    zero = {"zero2": ZERO2, "zero3": ZERO3_OF_ALL}.get(sharder)
    keys = {"deepspeed": deepspeed() and copy.deepcopy(zero | AS_PLAIN_SGD)} if zero else {"fsdp": True}
    return arguments(out, DPOConfig, **keys, bf16=False, max_steps=2, save_strategy="no")


def trainer_for(model, config):
    return DPOTrainer(
        model, args=config, train_dataset=Dataset.from_dict(ROWS["DPO"]), processing_class=tiny.tokenizer()
    )


@pytest.mark.parametrize("sharder", ["fsdp", *(pytest.param(x, marks=needs_deepspeed) for x in ("zero2", "zero3"))])
@on_two_ranks
def test_a_model_that_the_trainer_shards(files, tmp_path, sharder):
    model, _ = anytune.load(files["untied"].adapter, precision="fp32", device="cpu")
    with as_on_gpus():
        assert_starts_at_its_reference("DPO", trainer_for(model, config_for(sharder, tmp_path)))


@needs_deepspeed
@on_two_ranks
def test_a_partitioned_model_is_refused_unless_the_base_is_its_reference(files, tmp_path):
    own = files["untied"]
    with as_on_gpus(), pytest.raises(anytune.InputError, match="leave the sharding to the trainer"):
        config = config_for("zero3", tmp_path)
        trainer_for(anytune.load_adapter(AutoModelForCausalLM.from_pretrained(own.model), own.adapter), config)
    with as_on_gpus():
        config = config_for("zero3", tmp_path)
        model = anytune.add_lora(AutoModelForCausalLM.from_pretrained(own.model))
        assert_starts_at_its_reference("DPO", trainer_for(model, config))
