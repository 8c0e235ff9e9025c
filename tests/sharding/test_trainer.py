"""Under transformers' Trainer in two processes, against one process of plain transformers and PEFT."""

import copy
import importlib.util
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig, SFTTrainer

import anytune
from tests import oracle, tiny
from tests.sharding.common import (
    LEARNING_RATE,
    assert_learned_the_same,
    assert_ran_fused,
    assert_refused,
    fused_ops,
    plain,
    saved_weights,
    steps,
    trained_alone,
    was_told,
    weights,
)
from tests.sharding.ranks import on_two_ranks
from tests.sharding.zero import AS_PLAIN_SGD, ZERO2, ZERO3_OF_ALL, deepspeed

pytestmark = pytest.mark.full
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
_BATCHES = [batch for step in steps() for batch in step]


@contextmanager
def as_on_gpus():
    """accelerate turns FSDP and DeepSpeed on only where it finds accelerators."""
    with (
        mock.patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_GPU)),
        mock.patch.object(PartialState, "set_device", lambda state: setattr(state, "device", torch.device("cpu"))),
        mock.patch.dict(os.environ),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def arguments(out, kind=TrainingArguments, **settings):
    own = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "max_steps": 3, "save_steps": 2}
    own |= {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    # torch cannot restore a sharded optimiser that has no state.
    own |= {"optim_args": "momentum=1e-20"}
    own |= {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return kind(str(out), remove_unused_columns=False, **own | settings)


def trained(model, settings, **options):
    trainer = Trainer(model, settings, data_collator=lambda one: dict(one[0]), train_dataset=_BATCHES)
    with fused_ops() as calls:
        trainer.train(**options)
    assert_ran_fused(calls)
    return trainer, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def loaded(route, files):
    if route == "peft":
        return anytune.speed_up(oracle.adapted_model(*files))
    if route == "nf4":
        model, _ = anytune.load(files.model, quantize="nf4", precision="fp32", device="cpu")
    else:
        model = AutoModelForCausalLM.from_pretrained(files.model)
    return anytune.speed_up(model) if route == "full" else anytune.add_lora(model, init_adapter=files.adapter)


def assert_trains_saves_and_resumes(route, files, out, is_sharded, **settings):
    expected = trained_alone(plain(route, files))
    for name, options in (("first", {}), ("resumed", {"resume_from_checkpoint": str(out / "first" / "checkpoint-2")})):
        with as_on_gpus():
            chosen = arguments(out / name, **copy.deepcopy(settings))
            trainer, losses = trained(model := loaded(route, files), chosen, **options)
            assert is_sharded(model)
            trainer.save_model(out / name / "final")
        dist.barrier()
        if route == "full":
            learned = weights(oracle.base_model(out / name / "final"))
        else:
            learned = saved_weights(files, out / name / "final")
            assert saved_weights(files, out / "first" / "checkpoint-2").keys() == learned.keys()
        assert_learned_the_same(losses, learned, expected)


def has_dtensors(model):
    return all(isinstance(x, DTensor) for x in model.model.parameters())


@pytest.mark.parametrize(
    ("route", "kind", "config"),
    [
        ("add_lora", "tied", {}),
        ("nf4", "untied", {"activation_checkpointing": True}),
        ("add_lora", "untied", {"cpu_ram_efficient_loading": True}),
        ("peft", "untied", {}),
        ("full", "tied", {}),
    ],
)
@on_two_ranks
def test_fsdp(files, tmp_path, route, kind, config):
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        assert_trains_saves_and_resumes(route, files[kind], tmp_path, has_dtensors, fsdp=True, fsdp_config=config)


@needs_deepspeed
@pytest.mark.parametrize(
    ("route", "gathers"), [("add_lora", False), ("add_lora", True), ("peft", False), ("full", True)]
)
@on_two_ranks
def test_zero3(files, tmp_path, route, gathers):
    """The arguments come first, so the model is partitioned as it loads."""

    def is_partitioned(model):
        return all(x.ds_tensor.numel() < x.ds_numel for x in model.parameters())

    deepspeed()
    config = copy.deepcopy(ZERO3_OF_ALL) | AS_PLAIN_SGD
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = gathers
    assert_trains_saves_and_resumes(route, files["untied"], tmp_path, is_partitioned, deepspeed=config)
    assert was_told("when DeepSpeed next saves") == (route == "add_lora" and not gathers and dist.get_rank() == 0)


@needs_deepspeed
@on_two_ranks
def test_load_has_to_come_before_the_arguments_of_zero3(files, tmp_path):
    deepspeed()
    model = loaded("nf4", own := files["tied"])
    with as_on_gpus():
        settings = arguments(tmp_path, deepspeed=copy.deepcopy(ZERO3_OF_ALL) | AS_PLAIN_SGD)
        assert_refused("before TrainingArguments", anytune.load, own.model)
        trainer, losses = trained(model, settings)
        trainer.save_model(tmp_path / "final")
    assert_learned_the_same(losses, saved_weights(own, tmp_path / "final"), trained_alone(plain("nf4", own)))


@needs_deepspeed
@on_two_ranks
def test_zero2(files, tmp_path):
    def has_masters(model):
        return all(hasattr(x, "_hp_mapping") for x in oracle.trainable(model).values())

    deepspeed()
    config = ZERO2 | AS_PLAIN_SGD
    assert_trains_saves_and_resumes("add_lora", files["tied"], tmp_path, has_masters, deepspeed=config)


@pytest.mark.parametrize("sharder", ["fsdp", pytest.param("deepspeed", marks=needs_deepspeed)])
@on_two_ranks
def test_sft_trainer(files, tmp_path, sharder):
    """It calls the decoder, and reads the head's weight, itself."""
    own = files["untied"]
    chosen = True if sharder == "fsdp" else deepspeed() and copy.deepcopy(ZERO3_OF_ALL | AS_PLAIN_SGD)
    with as_on_gpus():
        keys = {sharder: chosen, "bf16": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
        settings, rows = (
            arguments(tmp_path, SFTConfig, **keys),
            Dataset.from_dict({"input_ids": [[i] for i in range(6)]}),
        )

        def collate(one):
            batch = _BATCHES[one[0]["input_ids"][0]]
            return {"attention_mask": torch.ones_like(batch["input_ids"])} | batch

        trainer = SFTTrainer(loaded("add_lora", own), settings, collate, rows, processing_class=tiny.tokenizer())
        with tiny.own_code_calls(trainer.model, "self_attn", "layers.0") as calls:
            trainer.train()
        trainer.save_model(tmp_path / "final")
    dist.barrier()
    assert {*calls} == {"model.layers.0"}, calls
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert_learned_the_same(losses, saved_weights(own, tmp_path / "final"), trained_alone(plain("peft", own)))
