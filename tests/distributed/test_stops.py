"""What process 0 does when a run is cut short. Only it is patched here, and its worker is an ordinary one."""

import signal
import time

import psutil
import pytest

import anytune
from anytune.training import stopping
from anytune.training.processes.group import Group
from anytune.training.processes.leader import Leader
from anytune.training.processes.worker import Worker
from tests import tiny
from tests.distributed.launching import assert_same_run
from tests.resuming import record_of

pytestmark = pytest.mark.slow


def test_a_sum_that_was_aborted_is_not_applied_and_the_step_before_it_is_saved(keys, tmp_path, monkeypatch):
    """An aborted NCCL collective raises nothing, and leaves anything in its tensors."""
    sum_each, calls = Group.sum_each, []

    def aborted_in_step_3(group, tensors):
        calls.append("sum")
        if calls.count("sum") < 3:
            sum_each(group, tensors)
            return
        (worker,) = (x for x in psutil.Process().children() if "follow_parent" in " ".join(x.cmdline()))
        worker.kill()
        deadline = time.monotonic() + 30
        while "abort" not in calls and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(Group, "sum_each", aborted_in_step_3)
    monkeypatch.setattr(Group, "abort", lambda _: calls.append("abort"))
    with pytest.raises(anytune.TrainingError, match="Process 1 of 2"):
        anytune.train(**keys, processes=2)
    anytune.train(**keys, resume=True)
    assert record_of(keys["out"]).get("resumed_at") == [2]
    assert_same_run(keys["out"], anytune.train(**keys | {"out": tmp_path / "unbroken"}).path)


def test_a_signal_puts_a_long_evaluation_off(keys, tmp_path, monkeypatch):
    on_each, evaluated = Leader._on_each, []

    def signalled_in_evaluation(leader, method, arguments):
        if method is Worker.loss_of_share and leader.last_update_begun:
            evaluated.extend(row for (share,) in arguments for row in share)
            signal.raise_signal(signal.SIGTERM)
        return on_each(leader, method, arguments)

    monkeypatch.setattr(Leader, "_on_each", signalled_in_evaluation)
    monkeypatch.setattr(stopping, "_PATIENCE_SECONDS", 0)
    keys |= {"eval_data": tiny.write_jsonl(tmp_path / "long.jsonl", tiny.chats(40, seed=1)), "eval_every": 1}
    with pytest.raises(SystemExit):
        anytune.train(**keys, processes=2)
    assert 0 < len(evaluated) < 20
    summary = record_of(keys["out"])["summary"]
    assert summary["steps"] == 1
    alone = anytune.train(**keys | {"out": tmp_path / "alone", "max_steps": 1, "epochs": 1})
    assert summary["first_eval_loss"] == pytest.approx(record_of(alone.path)["first_eval_loss"], abs=1e-5)
