import os
import pkgutil
import signal
import threading

import pytest

import anytune
from anytune.distributed import signals
from anytune.progress import StepProgress
from anytune.training.stepper import Stepper
from tests import tiny
from tests.resuming import before_step, checkpoints_in, outcome_of, record_of, stop_after

NAMES = [name for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK") if hasattr(signal, name)]


def sending(*numbers):
    return lambda _: [signal.raise_signal(number) for number in numbers]


@pytest.fixture(scope="module")
def unbroken():
    return []


@pytest.fixture
def whole(recipe, tmp_path, unbroken):
    if not unbroken:
        unbroken.append(outcome_of(anytune.train(**recipe | {"out": tmp_path / "whole"}).path))
    return unbroken[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_signal_ends_the_step_saves_and_exits(recipe, command, whole, name):
    number = getattr(signal, name)
    handler = signal.getsignal(number)
    with before_step(2, sending(number)):
        stopped = command("train", **recipe)
    assert (stopped.code, stopped.out) == (128 + number, "") and "--resume goes on after step 2" in stopped.err
    assert checkpoints_in(recipe["out"]) == ["step-000002"] and signal.getsignal(number) == handler
    summary = record_of(recipe["out"])["summary"]
    assert (summary["status"], summary["reason"]) == ("interrupted", name.replace("SIGINT", "Ctrl-C"))
    assert summary["result_step"] == 2 and (recipe["out"] / "report.html").exists()
    assert command("train", "--resume", **recipe).code == 0 and outcome_of(recipe["out"]) == whole


def test_a_scheduler_that_signals_twice_does_not_cut_the_step_short(recipe):
    with before_step(2, sending(signal.SIGTERM, signal.SIGTERM, signal.SIGINT)), pytest.raises(SystemExit):
        anytune.train(**recipe)
    assert checkpoints_in(recipe["out"]) == ["step-000002"]


def test_a_second_ctrl_c_gives_the_step_up_and_saves_the_one_before(recipe, whole):
    def press_twice_in_forward(stepper):
        stepper.network.model.model.layers[1].register_forward_pre_hook(lambda *_: twice(None) and None)

    twice = sending(signal.SIGINT, signal.SIGINT)
    with before_step(2, press_twice_in_forward), pytest.raises(KeyboardInterrupt):
        anytune.train(**recipe)
    assert checkpoints_in(recipe["out"]) == ["step-000001"]
    assert outcome_of(anytune.train(**recipe, resume=True).path) == whole


@pytest.mark.parametrize("place", ["stepper.Stepper._update", "recorder.Recorder._save"])
def test_a_second_ctrl_c_waits_for_an_update_or_a_save(recipe, monkeypatch, place):
    def pressing(*args):
        signal.raise_signal(signal.SIGINT)
        return real(*args)

    def press(_):
        monkeypatch.setattr(place, pressing)
        signal.raise_signal(signal.SIGINT)

    real = pkgutil.resolve_name(place := f"anytune.training.{place}")
    with before_step(2, press), pytest.raises(KeyboardInterrupt):
        anytune.train(**recipe)
    assert checkpoints_in(recipe["out"]) == ["step-000002"]


def test_a_stop_keeps_a_checkpoint_from_which_a_step_has_been_made(recipe):
    stop_after(2, **recipe, save_every=1, keep_checkpoints=1)
    assert checkpoints_in(recipe["out"]) == ["step-000001", "step-000002"]


def test_weights_that_an_update_was_changing_are_not_saved(recipe, whole, monkeypatch):
    def interrupted(self, *args):
        results = update(self, *args)
        if self.last_update_begun == 3:
            raise KeyboardInterrupt
        return results

    update = Stepper._update
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "_update", interrupted)
        anytune.train(**recipe, save_every=1)
    assert checkpoints_in(recipe["out"])[-1] == "step-000002" and not (recipe["out"] / "adapter_config.json").exists()
    assert outcome_of(anytune.train(**recipe, resume=True).path) == whole


def test_a_signal_in_the_last_step_lets_the_run_finish_and_then_counts(recipe, whole):
    with before_step(3, sending(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        anytune.train(**recipe)
    assert outcome_of(recipe["out"]) == whole


def test_a_launchers_own_handler_is_called_after_the_save(recipe):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(checkpoints_in(recipe["out"])))
    try:
        with before_step(1, sending(signal.SIGTERM)), pytest.raises(SystemExit):
            anytune.train(**recipe)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [["step-000001"]]


@pytest.mark.parametrize("step", [2, 3])
def test_a_long_evaluation_is_put_off_until_the_resume(recipe, tmp_path, monkeypatch, step):
    keys = recipe | {"eval_data": tiny.chats(3, seed=1), "eval_every": 2, "keep_best": True}
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    with before_step(step, sending(signal.SIGTERM)), pytest.raises(SystemExit):
        anytune.train(**keys)
    assert checkpoints_in(keys["out"]) == [f"step-00000{step}"]
    assert len(tiny.read_jsonl(keys["out"] / "metrics.jsonl")) == step - 1
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(whole.path)


def test_a_fault_that_is_not_in_the_weights_still_saves(recipe, whole, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(StepProgress, "update", lambda _, metrics: 1 / (metrics["step"] - 2))
        anytune.train(**recipe)
    assert checkpoints_in(recipe["out"]) == ["step-000002"]
    assert outcome_of(anytune.train(**recipe, resume=True).path) == whole


def test_a_terminal_that_has_gone_does_not_end_the_run(recipe, whole, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb", buffering=0) as raw:
        gone = type("Gone", (), {"write": lambda _, text: raw.write(text.encode()), "flush": raw.flush})()
        with before_step(2, lambda _: monkeypatch.setattr("sys.stderr", gone)):
            gone.isatty = lambda: False
            anytune.train(**recipe)
    assert outcome_of(recipe["out"]) == whole


def test_it_trains_in_a_thread_which_can_take_no_signal(recipe, whole):
    thread = threading.Thread(target=anytune.train, kwargs=recipe)
    thread.start()
    thread.join()
    assert outcome_of(recipe["out"]) == whole


def test_a_logger_is_closed_only_after_the_save(recipe, monkeypatch):
    seen = []
    monkeypatch.setattr("anytune.training.loggers.Loggers.close", lambda *_: seen.extend(checkpoints_in(recipe["out"])))
    stop_after(2, **recipe)
    assert seen == ["step-000002"]
