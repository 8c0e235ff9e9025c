"""What rank 0 does when a run is cut short. Only it is patched here, and its worker is an ordinary one."""

import signal
from contextlib import suppress

import psutil
import pytest

import anytune
from anytune.distributed import signals
from anytune.distributed.world import ConnectedWorld
from anytune.inference.scoring import Evaluator
from anytune.training.stepper import Stepper
from tests import tiny
from tests.distributed.launching import assert_same_run
from tests.resuming import before_step, checkpoints_in, record_of

pytestmark = pytest.mark.slow


def test_a_sum_that_was_aborted_is_not_applied_and_the_step_before_it_is_saved(keys, tmp_path, monkeypatch):
    """An aborted NCCL collective raises nothing, and leaves anything in its tensors."""
    real_sum, calls = ConnectedWorld.sum_, []

    def aborted_in_step_3(world, tensors):
        calls.append(len(tensors))
        # The first sum tests the connection.
        if len(calls) < 4:
            real_sum(world, tensors)
            return
        (worker,) = (x for x in psutil.Process().children() if "run_local_worker" in " ".join(x.cmdline()))
        worker.kill()
        with suppress(anytune.TrainingError):
            world.watchdog.check(30)

    monkeypatch.setattr(ConnectedWorld, "sum_", aborted_in_step_3)
    with pytest.raises(anytune.TrainingError, match="Rank 1 of 2"):
        anytune.train(**keys, processes=2)
    anytune.train(**keys, resume=True)
    assert record_of(keys["out"]).get("resumed_at") == [2]
    assert_same_run(keys["out"], anytune.train(**keys | {"out": tmp_path / "unbroken"}).path)


def test_a_worker_with_another_tower_than_rank_0_is_refused(image_recipe, monkeypatch):
    monkeypatch.setattr("anytune.training.ranks.vision_fingerprint", lambda source: "of another machine's copy")
    with pytest.raises(anytune.InputError, match="other weights or another config than that of rank 0"):
        anytune.train(**image_recipe | {"device": "cpu"}, processes=2)


def test_a_signal_puts_a_long_evaluation_off(keys, tmp_path, monkeypatch):
    lay_out, evaluated = Evaluator.lay_out, []

    def signalled_in_evaluation(evaluator, units):
        evaluated.extend(units)
        signal.raise_signal(signal.SIGTERM)
        return lay_out(evaluator, units)

    def patch(_):
        monkeypatch.setattr(Evaluator, "lay_out", signalled_in_evaluation)

    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    keys |= {"eval_data": tiny.write_jsonl(tmp_path / "long.jsonl", tiny.chats(40, seed=1)), "eval_every": 1}
    with before_step(1, patch), pytest.raises(SystemExit):
        anytune.train(**keys, processes=2)
    monkeypatch.setattr(Evaluator, "lay_out", lay_out)
    assert 0 < len(evaluated) < 10
    summary = record_of(keys["out"])["summary"]
    assert summary["steps"] == 1
    alone = anytune.train(**keys | {"out": tmp_path / "alone", "max_steps": 1, "epochs": 1})
    assert summary["first_eval_loss"] == pytest.approx(record_of(alone.path)["first_eval_loss"], abs=1e-5)


def test_a_worker_that_dies_just_after_an_update_does_not_cost_that_step(keys, monkeypatch):
    update = Stepper._update

    def killing(stepper, *args):
        results = update(stepper, *args)
        if stepper.last_update_begun == 2:
            next(x for x in psutil.Process().children() if "run_local_worker" in " ".join(x.cmdline())).kill()
            with suppress(anytune.TrainingError):
                stepper.world.watchdog.check(30)
        return results

    monkeypatch.setattr(Stepper, "_update", killing)
    with pytest.raises(anytune.TrainingError, match=r"Rank 1 of 2.*it was killed"):
        anytune.train(**keys, processes=2)
    assert checkpoints_in(keys["out"]) == ["step-000002"]
