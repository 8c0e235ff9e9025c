"""Whole runs on a device that is not the CPU, where a stray tensor of the host's raises and each wait is counted."""

import json
from unittest.mock import Mock

import pytest
import torch

import anytune
from anytune.data import collating
from anytune.hardware import self_tests
from anytune.hardware.device import describe
from anytune.inference import passes, scoring
from anytune.inference.scoring import NextTokenLoss
from tests import pretend_device, tiny
from tests.families import FUSED, NEWER
from tests.parity.compare import prepare
from tests.preferences import OBJECTIVES, rows_for
from tests.rollouts import prompts, vowels
from tests.tiers import grid

pytestmark = pytest.mark.pretend
STEPS = 2
# A model's config, and the keys of its run.
CASES = {
    "llama": ({}, {}),
    "qlora": ({}, {"quantize": "nf4", "method": "dora", "optimizer": "adamw8bit"}),
    "int8": ({}, {"quantize": "int8", "system": " ".join(tiny.WORDS * 2)}),
    "full": ({}, {"method": "full", "rank": None, "alpha": None}),
    "gemma3": (FUSED["gemma3"], {}),
    "experts": (NEWER["qwen3_moe"], {}),
    "hybrid": (NEWER["qwen3_5"], {}),
    "gpt2": ({"family": "gpt2", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {}),
}


@pytest.fixture
def train(recipe, model_folder, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", tiny.chats(2, seed=1))

    def run(case="llama", **more):
        config, keys = CASES[case]
        keys = recipe | {"model": model_folder(**config), "eval_data": held_out, "max_steps": STEPS} | keys | more
        keys |= {"batch_size": 2, "out": tmp_path / keys["device"].partition(":")[0]}
        pretend_device.waits.clear()
        return anytune.train(**{key: value for key, value in keys.items() if value is not None})

    return run


def waits_in(function, device):
    """Only a device with pinned memory can be sent a tensor, or skip an update, without a wait."""
    unavoidable = () if describe(device).has_torch_allocator else ("send", "_update")
    return [wait for wait in pretend_device.waits if function in wait and wait[-1] not in unavoidable]


@grid(kind=["gemma3", "qwen3_vl", "idefics3"], train_vision=[False, True], slow=[0, 3])
def test_images_train_and_generate_as_on_the_cpu(image_recipe, seeing_folder, device, tmp_path, kind, train_vision):
    results = []
    for where in (str(device), "cpu"):
        keys = {"model": seeing_folder(kind), "device": where, "out": tmp_path / where.partition(":")[0], "epochs": 2}
        run = anytune.train(**image_recipe | keys | {"lr": 1e-3}, train_vision=train_vision)
        rows = anytune.predict(
            run.path, data=image_recipe["data"], max_new_tokens=3, temperature=0, device=where, precision="fp32"
        )
        results.append(([x["loss"] for x in run.history], [x["prediction"] for x in rows]))
    assert results[0] == (pytest.approx(results[1][0], abs=1e-4), results[1][1])


def test_a_tower_on_a_device_has_no_c_attention(image_recipe, device):
    # The pretended device's memory is the host's, so C code would get away with reading it.
    model = prepare(image_recipe, device=str(device)).stepper.network.model
    assert model.model.vision_model.config._attn_implementation == "sdpa"


@grid(case=CASES, quick=["llama"], slow=["qlora", "hybrid"])
def test_training_evaluation_and_generation_give_the_cpus_results(train, command, device, tmp_path, case):
    results = []
    for where in (str(device), "cpu"):
        self_tests.consulted.clear()
        run, answers = train(case, device=where), tmp_path / f"answers{len(results)}.jsonl"
        keys = {"device": where, "precision": "fp32", "max_new_tokens": 3, "predictions": answers}
        outcome = command("eval", run.path, "--generate", data=tmp_path / "held_out.jsonl", **keys)
        assert outcome.code == 0, outcome.err
        # A stray tensor in a kernel or a fused layer would only make a self-test fail, and a fallback run.
        assert not any(self_tests.consulted.values()), self_tests.consulted
        plan = json.loads((run.path / "run.json").read_bytes())["plan"]
        results.append((plan["layers"]["value"], answers.read_bytes(), [run.loss, run.eval_loss]))
    (*found, losses), (*expected, expected_losses) = results
    assert found == expected and losses == pytest.approx(expected_losses, abs=1e-4)


@grid(case=["llama", "qlora", "full", "gemma3", "hybrid"], quick=["llama"])
def test_the_host_waits_once_for_a_step_and_once_for_an_evaluation(train, device, monkeypatch, case):
    means, evaluate = scoring.Evaluator.means, Mock()
    monkeypatch.setattr(scoring.Evaluator, "means", lambda *args: evaluate() and means(*args))
    train(case, dropout=None if case == "full" else 0.1)
    in_steps, in_evaluations = (
        [x[-1] for x in waits_in(name, device) if "attempt" not in x] for name in ("step", "means")
    )
    assert in_steps == ["step"] * STEPS and in_evaluations == ["of_share"] * evaluate.call_count != []


@grid(objective=OBJECTIVES, quick=["dpo"], slow=["orpo", "kto"])
def test_a_preference_step_gives_the_cpus_result_and_waits_once(train, device, objective):
    keys = {"objective": objective, "data": rows_for(objective, 4), "eval_data": rows_for(objective, 2, seed=1)}
    expected, found = train(device="cpu", **keys), train(**keys)
    assert [found.loss, found.eval_loss] == pytest.approx([expected.loss, expected.eval_loss], abs=1e-4, rel=1e-4)
    assert [x[-1] for x in waits_in("step", device) if "attempt" not in x] == ["step"] * STEPS


@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_step_on_rollouts_gives_the_cpus_result(train, model_folder, objective):
    own = (
        {"reward": [vowels], "generations": 3, "beta": 0.1}
        if objective == "grpo"
        else {"teacher": model_folder("qwen2")}
    )
    keys = own | {"data": prompts(4), "eval_data": prompts(2, seed=1), "max_new_tokens": 5}
    runs = train(device="cpu", **keys), train(**keys)
    expected, found = ([run.loss, run.reward, *run.metrics.values()] for run in runs)
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_stray_tensor_is_caught(train, monkeypatch):
    monkeypatch.setattr(collating, "send", lambda tensor, device: tensor)
    with pytest.raises(RuntimeError, match="same device"):
        train()


def test_a_wait_is_caught(train, device, monkeypatch):
    def loss(self, scores):
        total, count = scores.cross_entropy()
        return passes.LossSums(total if torch.isfinite(total) else total * 0, count)

    monkeypatch.setattr(NextTokenLoss, "loss", loss)
    train()
    assert sum(wait[-1] == "_run" for wait in waits_in("step", device)) >= STEPS
