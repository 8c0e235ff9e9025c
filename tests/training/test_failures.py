import json

import pytest
import torch

import anytune
from anytune.models.network import Network
from anytune.training.stepper import Stepper
from tests import tiny
from tests.parity.compare import prepare


def status_of(out):
    return json.loads((out / "run.json").read_bytes())["summary"]["status"]


def spoil(monkeypatch, calls):
    """Make the loss of these micro-batches, counted from 1, NaN."""
    summed_loss, count = Network.summed_loss, iter(range(1, 999))
    monkeypatch.setattr(Network, "summed_loss", lambda *x: summed_loss(*x) * (torch.nan if next(count) in calls else 1))


def test_a_step_that_is_not_finite_is_neither_applied_nor_logged_as_a_number(recipe, monkeypatch, capsys):
    spoil(monkeypatch, [2])
    run = anytune.train(**recipe)
    first, skipped, last = tiny.read_jsonl(run.path / "metrics.jsonl")
    assert (skipped["loss"], skipped["grad_norm"], skipped["skipped"]) == (None, None, "its loss is not finite")
    assert run.steps == 2 and first["loss"] > 0 and last["loss"] > 0
    assert "step 2 was skipped: its loss is not finite" in capsys.readouterr().err


def test_three_such_steps_end_the_run_with_exit_1_and_no_adapter(recipe, monkeypatch, command):
    spoil(monkeypatch, range(2, 99))
    outcome = command("train", **recipe, epochs=3)
    assert outcome.code == 1 and "3 steps in a row" in outcome.err and outcome.out == ""
    assert status_of(recipe["out"]) == "failed" and not (recipe["out"] / "adapter_config.json").exists()


def test_an_fp16_overflow_in_backward_runs_the_step_again_at_a_lower_scale(recipe, capsys):
    calm, overflowing = prepare(recipe, precision="fp16"), prepare(recipe, precision="fp16")
    overflowing.stepper.loss_scale = 2.0**20
    expected, actual = (x.step(1, x.steps[0], 1e-3) for x in (calm, overflowing))
    assert actual.loss == expected.loss and actual.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)
    assert overflowing.stepper.loss_scale < 2.0**16
    assert "overflowed fp16 in backward" in capsys.readouterr().err


NO_MEMORY = [
    torch.OutOfMemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 489684992 bytes."),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
]


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), *((x, anytune.TrainingError) for x in NO_MEMORY)]
)
def test_an_interrupted_run_keeps_what_it_has_learned(recipe, monkeypatch, tmp_path, failure, raised):
    keys = recipe | {"schedule": "constant"}
    expected = anytune.train(**keys | {"out": tmp_path / "two steps"}, max_steps=2).path
    step = Stepper.step

    def failing(self, number, *args):
        if number == 3:
            raise failure
        return step(self, number, *args)

    monkeypatch.setattr(Stepper, "step", failing)
    with pytest.raises(raised):
        anytune.train(**keys)
    assert status_of(recipe["out"]) == "interrupted"
    assert len({(out / "adapter_model.safetensors").read_bytes() for out in (expected, recipe["out"])}) == 1


def test_no_success_unless_the_weights_moved(recipe):
    with pytest.raises(anytune.TrainingError, match="changed no weight"):
        anytune.train(**recipe | {"lr": 1e-60})


def test_eval_and_chat_explain_a_lack_of_memory(recipe, command, monkeypatch):
    monkeypatch.setattr("anytune.inference.trained_model.load_model", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    for outcome in (
        command("eval", recipe["model"], data=recipe["data"]),
        command("chat", recipe["model"], prompt="a"),
    ):
        assert outcome.code == 1 and "ran out of memory" in outcome.err


def test_a_last_update_that_diverges_is_no_success(recipe):
    with pytest.raises(anytune.TrainingError, match="diverged"):
        anytune.train(**recipe | {"lr": 1e30}, max_steps=1)
    assert not (recipe["out"] / "adapter_config.json").exists()
