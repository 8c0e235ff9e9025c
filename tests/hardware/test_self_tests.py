import os
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from anytune.hardware import child, memory, self_tests
from anytune.hardware.selection import named_device

pytestmark = pytest.mark.real_self_tests
CPU = torch.device("cpu")


def self_test(device, outcome, log):
    with open(log, "a", encoding="ascii") as file:  # noqa: PTH123
        print(os.getpid(), file=file)
    print("noise on stdout", flush=True)
    if outcome == "hang":
        time.sleep(60)
    if outcome == "abort":
        os.write(2, b"LLVM ERROR: cannot select\n")
        os.abort()
    if outcome in ("raise", "no memory"):
        raise RuntimeError("CUDA out of memory" if outcome == "no memory" else "no such kernel")
    return outcome == "pass"


@pytest.fixture
def ask(tmp_path):
    def ask(outcome):
        return self_tests.why_fails(outcome, self_test, CPU, outcome, str(tmp_path / "log"))

    ask.processes = lambda: list(map(int, (tmp_path / "log").read_bytes().split()))
    return ask


# Each failure ends a child, and the next one takes seconds to start.
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.full)])
def test_each_self_test_runs_once_and_in_a_child(ask, count):
    reasons = {"pass": "", "abort": "LLVM ERROR: cannot select", "wrong": "results differ", "raise": "no such kernel"}
    for suffix in ("", "'anytune doctor' tests it again)"):
        for outcome, reason in list(reasons.items())[:count]:
            failure = ask(outcome)
            assert reason in failure and failure.endswith(suffix) if reason else not failure
            assert ask(outcome) == failure
        # As in a later start.
        self_tests._saved_by_this_process.clear()
    assert len(ask.processes()) == count and os.getpid() not in ask.processes()
    assert ask.processes()[0] == ask.processes()[1]


def test_a_lack_of_memory_is_not_cached(ask, monkeypatch):
    monkeypatch.setattr(self_tests, "_attempt_in_child", self_tests.attempt)
    assert "out of memory" in ask("no memory")
    assert not list(self_tests.cache_folder().rglob("*.json"))


@pytest.mark.slow
def test_a_self_test_that_hangs_is_ended_and_not_cached(ask, monkeypatch):
    child.call_in_child(self_test, CPU, "pass", os.devnull)
    monkeypatch.setattr(child, "_SECONDS_FOR_A_CALL", 1)
    assert "ended the process" in ask("hang")
    assert not list(self_tests.cache_folder().rglob("*.json"))


def test_a_damaged_result_or_another_version_means_a_new_self_test(ask, monkeypatch):
    monkeypatch.setattr(self_tests, "_attempt_in_child", self_tests.attempt)
    ask("pass")
    next(self_tests.cache_folder().rglob("*.json")).write_bytes(b"{")
    ask("pass")
    monkeypatch.setattr(torch, "__version__", "99.0")
    self_tests._identity.cache_clear()
    assert not ask("pass") and len(ask.processes()) == 3


def test_without_a_child_or_a_cache_self_tests_still_run(ask, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(self_tests, "cache_folder", lambda: tmp_path / "file")
    with monkeypatch.context() as patch:
        patch.setattr(self_tests, "_attempt_in_child", self_tests.attempt)
        assert not ask("pass") and "self-tests run at each start" in capsys.readouterr().err
    monkeypatch.setattr("sys.executable", str(tmp_path / "no python"))
    assert "results differ" in ask("wrong") and ask.processes()[-1] == os.getpid()
    assert "self-tests run in this process" in capsys.readouterr().err


def clock(device, is_broken):
    return {"process": os.getpid(), "time": time.perf_counter_ns() // (not is_broken)}


def test_a_timing_is_made_in_the_child_and_stands_until_it_is_forgotten():
    first = self_tests.measured("clock", clock, CPU, False)
    # As in a later start.
    self_tests._measurements.clear()
    assert self_tests.measured("clock", clock, CPU, False) == first and first["process"] != os.getpid()
    self_tests.forget_results()
    assert self_tests.measured("clock", clock, CPU, False)["time"] > first["time"]
    assert self_tests.measured("clock", clock, CPU, True) is None
    assert len(list(self_tests.cache_folder().rglob("*.json"))) == 1 and not self_tests.consulted


def test_a_self_test_makes_its_card_the_current_one_before_it_touches_it(monkeypatch):
    calls = []
    monkeypatch.setattr("torch.accelerator.set_device_index", calls.append)
    monkeypatch.setattr("torch.empty", lambda *_, device: calls.append(str(device)))
    assert not self_tests._attempt_on(lambda _: True, torch.device("cuda", 2)).failure
    assert calls == [2, "cuda:2"]


def test_the_child_has_left_a_card_before_its_free_memory_is_read(monkeypatch):
    process = child.call_in_child(os.getpid)
    card = SimpleNamespace(memory_reserved=lambda _: 0, memory_allocated=lambda _: 0)
    card.mem_get_info = lambda _: (600 if psutil.pid_exists(process) else 1000, 1000)
    monkeypatch.setattr("torch.get_device_module", lambda _: card)
    assert memory.free_bytes(replace(named_device("h100"), present=True)) == 1000
