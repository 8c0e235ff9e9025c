"""The reference of TRL's preference trainers is the policy as it was before step 1."""

import copy
import math

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import anytune
from tests import oracle, tiny
from tests.tiers import full, grid, slow
from tests.tiny import relative_error
from tests.toolkit.common import token_ids
from tests.toolkit.test_trainers import trainer_for

SETTINGS = {"max_steps": 2, "learning_rate": 1e-2, "logging_steps": 1, "per_device_train_batch_size": 4}
SETTINGS |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
PROMPTS = [f"the ship {word}" for word in tiny.WORDS[:4]]
ROWS = {
    "DPO": {"prompt": PROMPTS, "chosen": [" sails north at dawn"] * 4, "rejected": [" over cold water"] * 4},
    "KTO": {"prompt": PROMPTS, "completion": [f" {x} water" for x in tiny.WORDS[:4]], "label": [True, False] * 2},
}
# A metric, and its value while the policy is its reference.
AT_START = {"DPO": ("loss", math.log(2)), "KTO": ("loss", 0.5), "GRPO": ("kl", 0), "RLOO": ("kl", 0)}


def lengths(completions, **_):
    return [float(len(text)) for text in completions]


@pytest.fixture
def trainer(tmp_path):
    def make(kind, model, given=None, **settings):
        given = {"train_dataset": Dataset.from_dict(ROWS.get(kind, {"prompt": PROMPTS}))} | (given or {})
        if kind not in ROWS:
            given["reward_funcs"] = lengths
            settings = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4} | settings
        config = getattr(trl, f"{kind}Config")(str(tmp_path / kind), **SETTINGS | settings)
        return getattr(trl, f"{kind}Trainer")(model, args=config, processing_class=tiny.tokenizer(), **given)

    return make


@pytest.fixture
def adapter(model_folder, tmp_path):
    return oracle.save_adapter(model_folder(), tmp_path / "sft")


@pytest.fixture
def load(model_folder):
    return lambda name=None, **keys: anytune.load(name or model_folder(), precision="fp32", device="cpu", **keys)[0]


def assert_starts_at_its_reference(kind, trainer):
    trainer.train()
    name, value = AT_START[kind]
    first, second = (line[name] for line in trainer.state.log_history[:2])
    assert first == pytest.approx(value, abs=1e-5) and second != pytest.approx(value, abs=1e-5)


@grid(kind=AT_START, quick=["DPO"], slow=["KTO", "GRPO", "RLOO"])
def test_each_trainer_after_sft_on_nf4_with_dropout(trainer, load, adapter, kind):
    model = anytune.add_lora(load(quantize="nf4"), init_adapter=adapter, dropout=0.3)
    before = model.eval()(token_ids(1, 9)).logits
    assert_starts_at_its_reference(kind, made := trainer(kind, model, disable_dropout=True))
    assert relative_error(made.ref_model(token_ids(1, 9)).logits, before) < 1e-5
    assert relative_error(model.eval()(token_ids(1, 9)).logits, before) > 1e-3


@grid(
    route=[
        "int8",
        "rope",
        "load",
        "load_adapter",
        "bitsandbytes",
        "whole",
        "SFTTrainer",
        "speed_up",
        "peft",
        "peft_config",
    ],
    slow=["load_adapter", "whole", "peft"],
)
def test_each_way_to_a_policy(trainer, load, adapter, model_folder, tmp_path, route):
    def after_sft(model):
        trainer_for("SFTTrainer", model, tmp_path / "out", max_steps=2, save_strategy="no").train()
        return model

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = {
        "int8": lambda: anytune.add_lora(load(quantize="int8")),
        "rope": lambda: anytune.add_lora(load(rope_scaling={"rope_type": "linear", "factor": 4.0})),
        "load": lambda: load(adapter),
        "load_adapter": lambda: anytune.load_adapter(oracle.base_model(model_folder()), adapter),
        "bitsandbytes": lambda: anytune.load_adapter(
            AutoModelForCausalLM.from_pretrained(model_folder(), quantization_config=nf4, device_map={"": "cpu"}),
            adapter,
        ),
        "whole": lambda: after_sft(anytune.add_lora(load(), method="dora", modules_to_save="lm_head")),
        "SFTTrainer": lambda: after_sft(anytune.add_lora(load(quantize="nf4"))),
        "speed_up": lambda: after_sft(anytune.speed_up(oracle.base_model(model_folder()))),
        "peft": lambda: anytune.speed_up(oracle.adapted_model(model_folder(), adapter)),
        "peft_config": lambda: load(quantize="nf4"),
    }[route]()
    given = {"peft_config": LoraConfig(target_modules=["q_proj"])} if route == "peft_config" else {}
    assert_starts_at_its_reference("DPO", trainer("DPO", model, given))


@pytest.mark.parametrize("settings", [slow({"precompute_ref_log_probs": True}), full({"bf16": True})], ids=str)
def test_other_settings(trainer, load, adapter, settings):
    assert_starts_at_its_reference("DPO", trainer("DPO", load(adapter, quantize="nf4"), **settings))


@pytest.mark.full
def test_fp16_under_trls_default_bf16_autocast(trainer, adapter):
    model, _ = anytune.load(adapter, precision="fp16", device="cpu")
    assert trainer("DPO", model, bf16=True, max_steps=1).train().training_loss == pytest.approx(math.log(2), abs=2e-3)


@pytest.mark.slow
def test_resuming_keeps_the_reference_of_step_1(trainer, load, adapter, tmp_path):
    whole, resumed = (trainer("DPO", load(adapter), save_strategy="steps", save_steps=1) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "DPO" / "checkpoint-1"))
    assert resumed.state.log_history[1]["loss"] == pytest.approx(whole.state.log_history[1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_the_whole_curve_is_that_of_peft(trainer, load, adapter, model_folder):
    curves = []
    for model in (load(adapter, quantize="nf4"), oracle.adapted_model(model_folder(), adapter, nf4=True)):
        (made := trainer("DPO", model, max_steps=3)).train()
        curves.append([line["loss"] for line in made.state.log_history[:3]])
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)


def test_the_reference_holds_no_second_base(trainer, load, adapter):
    model = load(adapter, quantize="nf4")
    theirs = dict(trainer("DPO", model).ref_model.named_parameters())
    assert all((x.data_ptr() == theirs[name].data_ptr()) != x.requires_grad for name, x in model.named_parameters())


@pytest.mark.slow
def test_a_given_reference_stays(trainer, load, adapter):
    model = load(adapter, quantize="nf4")
    assert_starts_at_its_reference("DPO", trainer("DPO", model, {"ref_model": copy.deepcopy(model)}))
    made = trainer("DPO", load(adapter), {"ref_model": load()})
    assert not any("lora" in name for name, _ in made.ref_model.named_parameters())


@pytest.mark.slow
def test_a_synced_reference_leaves_the_base_alone(trainer, load, adapter):
    model, synced = load(adapter), {"sync_ref_model": True, "ref_model_sync_steps": 1}
    base = {name: x.clone() for name, x in model.named_parameters() if not x.requires_grad}
    assert_starts_at_its_reference("DPO", trainer("DPO", model, **synced))
    assert all(torch.equal(model.get_parameter(name), x) for name, x in base.items())
    with pytest.raises(anytune.InputError, match="cannot average quantised weights"):
        trainer("DPO", load(adapter, quantize="nf4"), **synced)


@pytest.mark.full
def test_an_adapter_on_the_head_is_refused_and_its_merged_export_trains(trainer, load, recipe, tmp_path):
    run = anytune.train(**recipe, targets=["q_proj", "lm_head"], max_steps=2)
    with pytest.raises(anytune.InputError, match="would leave out the adapter on 'lm_head'"):
        trainer_for("SFTTrainer", load(run.path), tmp_path / "out")
    merged = anytune.export(run.path, to="merged", out=tmp_path / "merged")
    assert_starts_at_its_reference("DPO", trainer("DPO", anytune.add_lora(load(merged))))


@pytest.mark.slow
def test_vllm_is_refused_since_it_would_sample_from_the_base(trainer, load, adapter, monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: None)
    with pytest.raises(anytune.InputError, match="use_vllm=False"):
        trainer("GRPO", load(adapter), use_vllm=True)


@pytest.mark.slow
def test_a_frozen_model_evaluates_and_does_not_train(trainer, load):
    made = trainer("DPO", load(quantize="nf4"), {"eval_dataset": Dataset.from_dict(ROWS["DPO"])})
    assert made.evaluate()["eval_loss"] == pytest.approx(math.log(2))
    with pytest.raises(anytune.InputError, match=r"Call anytune\.add_lora"):
        made.train()


@pytest.mark.slow
def test_pefts_adapter_does_not_train_on_top_of_a_loaded_one(trainer, load):
    made = trainer(
        "DPO", anytune.add_lora(load(), targets="v_proj"), {"peft_config": LoraConfig(target_modules=["q_proj"])}
    )
    with pytest.raises(anytune.InputError, match="which PEFT would not save"):
        made.train()


@pytest.mark.slow
def test_an_adapter_with_token_rows_is_refused(trainer, load, model_folder, tmp_path):
    rows = {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}}
    model = load(oracle.save_adapter(model_folder(), tmp_path / "rows", **rows))
    with pytest.raises(anytune.InputError, match="rows that the adapter has for single tokens"):
        trainer("DPO", model)


@pytest.mark.parametrize("precomputes", [slow(False), full(True)])
def test_an_adapter_that_is_loaded_after_the_reference_was_taken_is_refused(trainer, load, adapter, precomputes):
    made = trainer("DPO", model := anytune.add_lora(load()), precompute_ref_log_probs=precomputes)
    anytune.load_adapter(model, adapter)
    with pytest.raises(anytune.InputError, match="before making the trainer"):
        made.train()
