"""int16 in other people's loops."""

import copy

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl.trainer import utils

import anytune
from anytune.models import trl_head
from tests import oracle
from tests.int16 import on_x86, time_int16_at, whole_gradient
from tests.tiers import tiered
from tests.tiny import own_code_calls, relative_error
from tests.toolkit.common import batch
from tests.toolkit.test_trainers import trainer_for

pytestmark = on_x86


@pytest.fixture
def peft_model(model_folder, tmp_path):
    def build(**config):
        return oracle.adapted_model(
            model_folder(**config), oracle.save_adapter(model_folder(**config), tmp_path / "start")
        )

    return build


def gradient(model):
    model.train().zero_grad()
    model(**batch()).loss.backward()
    return whole_gradient(model)


def test_speed_up_computes_in_int16_only_when_asked(peft_model, monkeypatch):
    time_int16_at(monkeypatch, 2.0)
    model = peft_model()
    expected, exact = gradient(model), gradient(anytune.speed_up(model))
    with own_code_calls(model, "self_attn", "mlp") as own_calls:
        rounded = gradient(anytune.speed_up(model, "int16"))
    assert relative_error(exact, expected) < 1e-5 < relative_error(rounded, expected) < 2e-3 and not own_calls
    assert torch.equal(gradient(copy.deepcopy(anytune.speed_up(model))), rounded)
    assert torch.equal(gradient(anytune.speed_up(model, "fp32")), exact)
    assert torch.equal(gradient(anytune.speed_up(model, "auto")), rounded)


def test_load_takes_int16_by_default_and_add_lora_keeps_it(model_folder, tmp_path, monkeypatch):
    time_int16_at(monkeypatch, 2.0)
    adapter = oracle.save_adapter(model_folder(), tmp_path)
    auto, int16, fp32 = (
        gradient(anytune.add_lora(anytune.load(model_folder(), device="cpu", **keys)[0], init_adapter=adapter))
        for keys in ({}, {"precision": "int16"}, {"precision": "fp32"})
    )
    assert torch.equal(auto, int16) and 1e-5 < relative_error(auto, fp32) < 2e-3


def test_weights_that_train_are_multiplied_exactly(model_folder):
    models = (anytune.speed_up(oracle.base_model(model_folder()), name) for name in ("int16", "fp32"))
    assert torch.equal(*map(gradient, models))


@pytest.mark.slow
def test_a_weight_that_changes_in_place_is_read_anew(peft_model):
    fast, untouched, ids = anytune.speed_up(peft_model(), "int16"), peft_model(), batch()["input_ids"]
    with torch.inference_mode():
        before = fast(ids).logits
    for model in (fast, untouched):
        model.merge_adapter()
        model.get_output_embeddings().weight.data[:, :5] *= 50
    assert relative_error(before, untouched(ids).logits) > 0.5
    assert relative_error(fast(ids).logits, untouched(ids).logits) < 1e-3


@pytest.mark.slow
def test_a_bitsandbytes_base(model_folder, tmp_path):
    config, adapter = BitsAndBytesConfig(load_in_4bit=True), oracle.save_adapter(model_folder(), tmp_path)

    def gradient_in(name):
        base = AutoModelForCausalLM.from_pretrained(model_folder(), quantization_config=config, device_map={"": "cpu"})
        return gradient(anytune.speed_up(PeftModel.from_pretrained(base, adapter, is_trainable=True), name))

    assert 1e-5 < relative_error(gradient_in("int16"), gradient_in("fp32")) < 2e-3


def test_a_new_adapters_policy_is_its_reference_to_the_bit(model_folder):
    model = anytune.add_lora(anytune.load(model_folder(), precision="int16", device="cpu")[0]).train()
    rows = batch()["input_ids"].tolist()
    policy, reference = (torch.cat(anytune.logprobs(model, rows, rows, adapter=x)) for x in ("current", "none"))
    assert policy.requires_grad and torch.equal(policy, reference)


@pytest.fixture
def trl_head_calls(monkeypatch):
    calls, apply = [], utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(utils._ChunkedLogProbFunction, "apply", lambda *args: calls.append(1) or apply(*args))
    return calls


def logged(trainer):
    keys = [prefix + key for prefix in ("", "eval_") for key in ("loss", "grad_norm", "entropy", "mean_token_accuracy")]
    return [line[key] for key in keys for line in trainer.state.log_history if key in line]


CASES = {
    "plain": ({}, {}),
    "padding-free": ({}, {"padding_free": True}),
    "weighted by token": ({}, {"loss_type": "dft"}),
    "scaled logits": ({"family": "granite", "logits_scaling": 4.0, "attention_multiplier": 0.25}, {}),
    "soft cap": ({"family": "gemma2"}, {}),
}


@pytest.mark.parametrize("case", tiered(CASES, slow=["plain"]))
def test_sft_trainer_logs_and_learns_the_same_with_its_head_in_int16(peft_model, tmp_path, trl_head_calls, case):
    config, settings = CASES[case]
    untouched = trainer_for("SFTTrainer", peft_model(**config), tmp_path / "untouched", **settings)
    untouched.train()
    fast = trainer_for("SFTTrainer", anytune.speed_up(peft_model(**config), "int16"), tmp_path / "fast", **settings)
    trl_head_calls.clear()
    fast.train()
    assert bool(trl_head_calls) == (case == "soft cap")
    assert len(logged(fast)) == 22 and logged(fast) == pytest.approx(logged(untouched), rel=1e-3)
    prompt = {"input_ids": batch()["input_ids"][:1], "max_new_tokens": 3}
    assert torch.equal(fast.model.eval().generate(**prompt), untouched.model.eval().generate(**prompt))


@pytest.mark.slow
def test_our_head_gives_what_trls_gives(peft_model, tmp_path, trl_head_calls):
    trainers = (
        trainer_for("SFTTrainer", anytune.speed_up(peft_model(), name), tmp_path, checkpointing=False)
        for name in ("int16", "fp32")
    )
    fast, exact = (trainer.model.train() for trainer in trainers)
    inputs = batch(side="left")
    inputs["labels"][0, 5:9] = exact(input_ids=inputs["input_ids"][:1]).logits.argmax(-1)[0, 4:8]
    trl_head_calls.clear()
    found, expected = (model(**inputs, fused_lm_head=True) for model in (fast, exact))
    assert len(trl_head_calls) == 1 and type(found) is type(expected) and found.keys() == expected.keys()
    assert found.is_top1.sum() >= 4
    torch.testing.assert_close(dict(found), dict(expected), atol=5e-3, rtol=0)
    weights = torch.randn(found.log_probs.shape, generator=torch.Generator().manual_seed(0))
    for output in (found, expected):
        (output.log_probs * weights).sum().backward()
    assert relative_error(whole_gradient(fast), whole_gradient(exact)) < 2e-3

    unlabelled = fast(**inputs | {"labels": torch.full_like(inputs["labels"], -100)}, fused_lm_head=True)
    fast.zero_grad()
    unlabelled.loss.backward()
    assert unlabelled.loss == 0 and not whole_gradient(fast).any()


@pytest.mark.slow
def test_trls_head_stays_if_ours_differs_from_it(peft_model, tmp_path, trl_head_calls, monkeypatch, capsys):
    score = trl_head._score
    monkeypatch.setattr(trl_head, "_score", lambda hidden, *args: score(hidden * 1.01, *args))
    model = trainer_for("SFTTrainer", anytune.speed_up(peft_model(), "int16"), tmp_path).model
    trl_head_calls.clear()
    model(**batch(), fused_lm_head=True)
    assert trl_head_calls and "TRL's own head runs" in capsys.readouterr().err
