"""Under transformers' Trainer and TRL's SFTTrainer, against an untouched PEFT model."""

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import anytune
from tests import oracle, tiny
from tests.data.labelling import dataset_of
from tests.tiers import full, grid, slow
from tests.tiny import own_code_calls, relative_error

SETTINGS = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 5e-3,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}


def rows(count, seed):
    examples = dataset_of(tiny.chats(count, seed), max_length=99).examples
    return Dataset.from_list([{"input_ids": x.input_ids, "labels": x.labels} for x in examples])


def trainer_for(kind, model, out, checkpointing=True, **settings):
    key = next(x for x in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, x))
    settings = SETTINGS | {key: checkpointing, "output_dir": str(out)} | settings
    data = {"train_dataset": rows(11, 0), "eval_dataset": rows(4, 1), "processing_class": tiny.tokenizer()}
    if kind == "Trainer":
        return Trainer(model, TrainingArguments(**settings), DataCollatorForSeq2Seq(tiny.tokenizer()), **data)
    return SFTTrainer(model, SFTConfig(**settings, max_length=99), **data)


def curves(trainer):
    history = trainer.state.log_history
    return [line[key] for key in ("loss", "grad_norm", "eval_loss") for line in history if key in line]


def assert_same_weights(model, expected):
    expected = oracle.trainable(expected)
    assert all(relative_error(x, expected[name]) < 1e-3 for name, x in oracle.trainable(model).items())


@pytest.fixture
def build(model_folder, tmp_path):
    adapter = oracle.save_adapter(model_folder(), tmp_path / "start")

    def build(route, nf4=False):
        if route == "add_lora":
            model, _ = anytune.load(model_folder(), quantize="nf4" if nf4 else "none", precision="fp32", device="cpu")
            return anytune.add_lora(model, init_adapter=adapter)
        model = oracle.adapted_model(model_folder(), adapter, nf4=nf4)
        return anytune.speed_up(model) if route == "speed_up" else model

    return build


@grid(
    route=["add_lora", "speed_up"],
    kind=["Trainer", "SFTTrainer"],
    slow=[("add_lora", "Trainer"), ("speed_up", "SFTTrainer")],
)
def test_training_evaluation_saving_and_resuming(build, model_folder, tmp_path, kind, route):
    untouched = trainer_for(kind, build("untouched", nf4=True), tmp_path / "untouched")
    fast = trainer_for(kind, build(route, nf4=True), tmp_path / "fast")
    untouched.train()
    with own_code_calls(fast.model, "self_attn", "mlp") as own_calls:
        fast.train()
    assert own_calls == [] and len(curves(fast)) == 10
    assert curves(fast) == pytest.approx(curves(untouched), rel=1e-4)
    print("losses", curves(fast)[:4], "untouched", curves(untouched)[:4])

    fast.save_model(tmp_path / "final")
    assert not [file for file in (tmp_path / "final").iterdir() if "model" in file.name and "adapter" not in file.name]
    assert_same_weights(oracle.adapted_model(model_folder(), tmp_path / "final"), untouched.model)

    resumed = trainer_for(kind, build(route, nf4=True), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "fast" / "checkpoint-2"))
    assert curves(resumed) == pytest.approx(curves(fast), rel=1e-6)
    assert_same_weights(resumed.model, fast.model)


def test_the_best_checkpoint_is_loaded_at_the_end(build, model_folder, tmp_path):
    # With the highest loss counted best, the best checkpoint is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for("Trainer", build("add_lora"), tmp_path, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert_same_weights(trainer.model, oracle.adapted_model(model_folder(), tmp_path / "checkpoint-2"))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [slow({"padding_free": True}, 1e-4), full({"packing": True}, 1e-4), full({"bf16": True}, 5e-2)],
    ids=["padding-free", "packing", "bf16 autocast"],
)
def test_sft_trainers_other_modes(build, tmp_path, settings, tolerance):
    results = []
    for route in ("untouched", "speed_up"):
        trainer = trainer_for("SFTTrainer", build(route), tmp_path / route, checkpointing=False, **settings)
        with own_code_calls(trainer.model, "self_attn") as own_calls:
            trainer.train()
        assert bool(own_calls) == (route == "untouched")
        results.append(curves(trainer))
    assert results[1] == pytest.approx(results[0], rel=tolerance)


@grid(kind=["Trainer", "SFTTrainer"], slow=["Trainer"])
def test_a_full_fine_tune(model_folder, tmp_path, kind):
    models = anytune.speed_up(oracle.base_model(model_folder())), oracle.base_model(model_folder())
    fast, untouched = (trainer_for(kind, model, tmp_path / str(id(model))) for model in models)
    fast.train()
    untouched.train()
    assert curves(fast) == pytest.approx(curves(untouched), rel=1e-4)


@pytest.mark.slow
def test_add_lora_on_a_bitsandbytes_base(model_folder, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(model_folder(), quantization_config=config, device_map={"": "cpu"})
    trainer = trainer_for("Trainer", anytune.add_lora(model), tmp_path)
    trainer.train()
    assert_same_weights(oracle.adapted_model(model_folder(), tmp_path / "checkpoint-4"), model)
