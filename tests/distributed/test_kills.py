"""A job ends soon and says why when one of its processes dies, and loses nothing that was saved."""

import signal
import time

import psutil
import pytest

import anytune
from tests.distributed.launching import ALONE, assert_same_run, srun, started, torchrun, train_command, wait_for_step
from tests.resuming import record_of


@pytest.fixture
def long(keys):
    return keys | {"epochs": 20, "lr": 2e-4, "save_every": 5}


def workers_of(process, sign):
    return [child for child in process.children() if sign in " ".join(child.cmdline())]


def seconds_until_gone(processes):
    start = time.monotonic()
    while any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in processes):
        assert time.monotonic() - start < 60
        time.sleep(0.05)
    return time.monotonic() - start


def assert_resumes_in_one(keys, tmp_path):
    anytune.train(**keys, resume=True)
    (step,) = record_of(keys["out"])["resumed_at"]
    assert 10 <= step < 60
    unbroken = anytune.train(**keys | {"out": tmp_path / "unbroken"})
    assert_same_run(keys["out"], unbroken.path, f"resumed by one process after step {step} of 60")


@pytest.mark.parametrize(
    ("shard", "processes"),
    [pytest.param("none", 3, marks=pytest.mark.slow), pytest.param("fsdp", 2, marks=pytest.mark.full)],
)
def test_a_killed_worker_ends_the_job(long, tmp_path, shard, processes):
    with started(ALONE, train_command(**long, processes=processes, shard=shard), tmp_path) as (rank_0,):
        wait_for_step(rank_0, long["out"], 12)
        workers = workers_of(rank_0, "run_local_worker")
        workers[-1].kill()
        print(f"the job ended {seconds_until_gone([rank_0, *workers]):.1f} s after the kill")
        print(error := rank_0.err().splitlines()[-1])
        assert rank_0.wait() == 1 and "Traceback" not in rank_0.err() and not rank_0.out()
    assert error.startswith("Error: Rank ") and "it was killed" in error
    assert record_of(long["out"])["summary"]["status"] == "interrupted"
    assert_resumes_in_one(long, tmp_path)


@pytest.mark.full
def test_workers_do_not_outlive_a_killed_rank_0(long, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    long |= {"quantize": "nf4"}
    with started(ALONE, train_command(**long, processes=2, shard="fsdp"), tmp_path) as (rank_0,):
        wait_for_step(rank_0, long["out"], 12)
        (worker,) = workers_of(rank_0, "run_local_worker")
        assert list(tmp_path.glob("anytune-*"))
        rank_0.kill()
        seconds_until_gone([worker])
    assert not list(tmp_path.glob("anytune-*"))
    assert_resumes_in_one(long, tmp_path)


@pytest.mark.full
def test_workers_do_not_outlive_a_rank_0_that_is_killed_as_they_start(long, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with started(ALONE, train_command(**long, processes=2), tmp_path) as (rank_0,):
        while not (workers := workers_of(rank_0, "run_local_worker")):
            assert rank_0.poll() is None
            time.sleep(0.05)
        rank_0.kill()
        seconds_until_gone(workers)
    assert not list(tmp_path.glob("anytune-*"))


@pytest.mark.full
def test_a_worker_killed_on_one_node_ends_the_other_node(long, tmp_path):
    with started(torchrun(2, 1), train_command(**long, shard="fsdp"), tmp_path) as (first, second):
        wait_for_step(first, long["out"], 12)
        workers_of(second, "anytune")[0].kill()
        print(f"both nodes ended {seconds_until_gone([first, second]):.1f} s after the kill")
        assert first.wait() and second.wait() and "Error: Rank 1 of 2" in first.err()
    assert_resumes_in_one(long, tmp_path)


@pytest.mark.slow
def test_a_schedulers_warning_saves_and_ends_every_task(long, tmp_path):
    with started(srun(2), train_command(**long), tmp_path) as tasks:
        wait_for_step(tasks[0], long["out"], 12)
        for task in tasks:
            task.send_signal(signal.SIGUSR1)
        seconds_until_gone(tasks)
        assert [task.wait() for task in tasks] == [128 + signal.SIGUSR1] * 2
        assert not tasks[1].err() and not tasks[1].out()
    assert record_of(long["out"])["summary"]["reason"] == "SIGUSR1"
    assert_resumes_in_one(long, tmp_path)
