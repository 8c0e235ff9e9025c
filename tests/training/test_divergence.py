import json

import pytest
import safetensors.torch
import torch

import anytune
from tests import tiny
from tests.resuming import before_step, checkpoints_in, record_of, stop_after
from tests.training.test_overflow import RARE, overflowing

GOOD, BAD = {"text": "the ship sails"}, {"text": f"the {RARE} ship"}


@pytest.fixture
def keys(recipe, tmp_path):
    """Two good steps, and then one bad row in each."""
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [GOOD] * 4 + [GOOD, BAD] * 4)
    return recipe | {"data": data, "batch_size": 2, "shuffle": False}


def weights_in(folder):
    return safetensors.torch.load((folder / "adapter_model.safetensors").read_bytes())


@pytest.mark.parametrize("family", ["llama", "helium"])
def test_the_first_bad_layer_and_the_rows_are_named_and_the_good_state_is_kept(keys, tmp_path, family, capsys):
    keys |= {"model": overflowing(tmp_path / "model", family, always=False), "precision": "fp16"}
    with pytest.raises(anytune.TrainingError) as stop:
        anytune.train(**keys)
    told = str(stop.value)
    assert "The first bad layer is 'model.layers.0.mlp.down_proj'. It happens in 3 of 6 rows" in told
    assert [f"line {line}" in told for line in range(5, 11)] == [False, True] * 3
    last_good = keys["out"] / "checkpoints/step-000002"
    assert f"the last good state is '{last_good}'" in capsys.readouterr().err
    assert record_of(keys["out"])["summary"]["reason"] == told
    lines = (keys["out"] / "metrics.jsonl").read_text("ascii").splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["loss"] is None for line in lines] == [0, 0, 1, 1, 1]
    assert all(x.isfinite().all() and x.any() for x in weights_in(last_good).values())

    # The advice can be followed without starting again.
    assert "Try --precision fp32" in told
    assert anytune.train(**keys | {"precision": "fp32"}, resume=True).steps == 6
    assert [line["step"] for line in tiny.read_jsonl(keys["out"] / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def test_a_bad_embedding(keys, tmp_path):
    model, (rare,) = tiny.model(), tiny.tokenizer()(RARE)["input_ids"]
    model.model.embed_tokens.weight.data[rare] = torch.nan
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(anytune.TrainingError, match=r"first bad layer is 'model\.embed_tokens'. It happens in 3 of 6"):
        anytune.train(**keys | {"model": tmp_path / "model"})


def test_a_gradient_that_alone_is_bad_is_traced_in_backwards_order(keys):
    def spoil(stepper):
        # It passes on to every layer below.
        stepper.network.model.model.layers[0].register_forward_hook(
            lambda *x: x[2].register_hook(lambda grad: grad * torch.inf) and None if x[2].requires_grad else None
        )

    with before_step(2, spoil), pytest.raises(anytune.TrainingError, match="its gradient is not finite") as stop:
        anytune.train(**keys)
    assert "'model.layers.0.mlp.down_proj', in backward" in str(stop.value)


def test_a_head_that_is_bad(keys):
    def spoil(stepper):
        stepper.network.model.lm_head.weight.data[7] = torch.nan

    with before_step(1, spoil), pytest.raises(anytune.TrainingError, match="first bad layer is 'lm_head'"):
        anytune.train(**keys)


@pytest.mark.parametrize("steps", [3, 6])
def test_the_weights_that_an_update_ruined_are_not_the_last_good_state(keys, monkeypatch, capsys, steps):
    monkeypatch.setattr("anytune.planner.schedule.Schedule.lr", lambda _, step: 1e30 if step == 3 else 1e-3)
    with pytest.raises(anytune.TrainingError, match=r"first bad layer is 'model\.layers\.0\..*Try a lower --lr"):
        anytune.train(**keys, save_every=1, keep_checkpoints=1, max_steps=steps)
    assert (
        checkpoints_in(keys["out"]) == ["step-000002", "step-000003.diverged"]
        and "step-000002'" in capsys.readouterr().err
    )
    assert max(x.abs().max() for x in weights_in(keys["out"] / "checkpoints/step-000002").values()) < 1
    assert not (keys["out"] / "adapter_config.json").exists()


def test_with_keep_best_a_diverged_run_still_gives_its_best_state(keys, monkeypatch):
    monkeypatch.setattr("anytune.planner.schedule.Schedule.lr", lambda _, step: 1e30 if step == 3 else 1e-3)
    with pytest.raises(anytune.TrainingError):
        anytune.train(**keys, eval_data=[GOOD], keep_best=True)
    summary = record_of(keys["out"])["summary"]
    assert (summary["status"], summary["result_step"]) == ("failed", 2)
    assert max(x.abs().max() for x in weights_in(keys["out"]).values()) < 1


def test_a_resume_that_fails_in_its_own_precision_costs_no_checkpoint(keys, tmp_path, command):
    keys |= {"model": overflowing(tmp_path / "model"), "save_every": 2}
    del keys["shuffle"]
    stop_after(4, **keys)
    saved = {name: x for name, x in tiny.files_in(keys["out"]).items() if name.suffix == ".safetensors"}
    for _ in range(2):
        outcome = command("train", "--resume", **keys | {"precision": "fp16"})
        assert outcome.code == 1 and "stays as it was" in outcome.err
    assert saved.items() <= tiny.files_in(keys["out"]).items()
    assert "resuming after step 4" in command("train", "--resume", **keys).err


@pytest.mark.parametrize(("every", "code", "told"), [(2, 1, "after 5 steps could not"), (12, 0, "5 of 60 steps were")])
def test_skips_that_are_not_in_a_row(keys, tmp_path, command, every, code, told):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [GOOD] * (every - 1) + [BAD])
    keys |= {"model": overflowing(tmp_path / "model", always=False), "precision": "fp16", "data": data, "batch_size": 1}
    del keys["shuffle"]
    outcome = command("train", "--no-shuffle", **keys, max_steps=60)
    assert outcome.code == code and told in outcome.err


def test_a_stop_does_not_save_weights_that_a_skipped_step_has_shown_to_be_ruined(keys, monkeypatch):
    monkeypatch.setattr("anytune.planner.schedule.Schedule.lr", lambda _, step: 1e30 if step == 3 else 1e-3)
    stop_after(4, **keys, save_every=2)
    assert checkpoints_in(keys["out"]) == ["step-000002"] and not (keys["out"] / "adapter_config.json").exists()
