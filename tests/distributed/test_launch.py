"""Ranks connect at a real store and talk over real gloo groups. Each is a thread here."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from anytune.distributed import launch, watchdog, world
from anytune.distributed.environment import Launch
from anytune.distributed.watchdog import LostRankError, Watchdog
from anytune.errors import InputError, TrainingError
from tests.distributed.launching import free_port


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    loopback = next(name for name, own in psutil.net_if_addrs().items() if any(x.address == "127.0.0.1" for x in own))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(watchdog, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(watchdog.os, "_exit", lambda _: pytest.fail("a rank stayed blocked"))
    monkeypatch.setattr(launch, "_ARRIVAL_SECONDS", 10)
    monkeypatch.setattr(launch, "_tcp_store", launch._tcp_store.__wrapped__)


@pytest.fixture
def run():
    """Runs a program in each rank at one store, which lasts as torchrun's does. Gives each result or error."""
    agent = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    first = Launch("torchrun", 0, 3, 0, "127.0.0.1", agent.port, has_store=True)

    def in_each(program, jobs=("", "", "")):
        with ThreadPoolExecutor(3) as pool:
            ends = [
                pool.submit(launch.run_launched, replace(first, rank=i), job, program) for i, job in enumerate(jobs)
            ]
        return [end.exception() or end.result() for end in ends]

    yield in_each
    del agent


def test_collectives_carry_json_and_tensors_and_all_get_the_result_of_rank_0(run):
    seen = {}

    def program(world):
        rows = torch.full((world.rank % 2 + 2 * (world.rank == 0), 2), float(world.rank))
        tensors = [("a", torch.arange(6).view(2, 3).T), ("step", torch.tensor(1.5, dtype=torch.bfloat16))]
        seen[world.rank] = (
            world.broadcast({"from": world.rank}),
            world.scatter(["é", "\ud800", None] if world.is_rank_0 else ()),
            world.all_gather([world.rank] * world.rank),
            [(name, x.tolist()) for name, x in world.broadcast_tensors(tensors if world.is_rank_0 else ())],
            world.on_rank_0(lambda: world.request().tolist(), lambda: world.gather_rows(rows)),
        )
        return world.rank + 7

    assert run(program) == [7] * 3
    tensors, gathered = [("a", [[0, 3], [1, 4], [2, 5]]), ("step", 1.5)], [[0, 0], [0, 0], [1, 1]]
    for rank, own in enumerate(["é", "\ud800", None]):
        assert seen[rank] == ({"from": 0}, own, [[], [1], [2, 2]], tensors, gathered)


def test_a_script_trains_again_at_the_same_store_also_after_a_start_that_failed(run, monkeypatch):
    assert run(lambda world: world.all_gather(1)) == [[1] * 3] * 3
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_QUIET_SECONDS", 0.1)
        patch.setattr(launch, "_ARRIVAL_SECONDS", 0.5)
        assert all("Rank 2 did not come" in str(error) for error in run(pytest.fail, jobs=("", "")))
    assert run(lambda world: world.all_gather(2)) == [[2] * 3] * 3


def test_workers_that_wait_get_a_result_for_which_rank_0_did_not_need_them(run):
    assert run(lambda world: "finished before" if world.is_rank_0 else world.broadcast()) == ["finished before"] * 3


NCCL_ERROR = (
    "NCCL error in: NCCLUtils.cpp:77, invalid usage, NCCL version 2.27.5\n"
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
    "Last error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"
)


@pytest.mark.parametrize(
    ("rank", "error", "kind", "told"),
    [
        (0, InputError("No such file."), InputError, "No such file."),
        (0, SystemExit(143), SystemExit, "143"),
        (0, KeyboardInterrupt(), KeyboardInterrupt, ""),
        (2, InputError("No such model."), InputError, "failed. No such model."),
        (1, torch.OutOfMemoryError("a test's"), TrainingError, "failed. It ran out of memory"),
        (1, dist.DistBackendError(NCCL_ERROR), TrainingError, "2.27.5: Duplicate GPU detected"),
    ],
)
def test_the_error_of_one_rank_ends_all_of_them(run, monkeypatch, rank, error, kind, told):
    def program(world):
        if world.rank == rank:
            raise error
        world.all_gather(None)

    monkeypatch.setattr(world, "_SECONDS_FOR_A_CAUSE", 0.1)
    for end in run(program):
        assert isinstance(end, kind) and told in str(end) and (f"Rank {rank} of 3, on" in str(end)) == (rank > 0)


def test_ranks_that_were_given_different_runs_are_refused(run):
    for error in run(lambda world: world.broadcast(), jobs=("'out=a'", "'out=a'", "'out=b'")):
        assert isinstance(error, InputError) and "rank 2 'out=b'" in str(error) and "unset WORLD_SIZE" in str(error)


def test_rank_0_can_still_request_shards_after_its_own_work_has_failed(run):
    def program(world):
        try:
            world.on_rank_0(lambda: 1 / 0, lambda: world.gather_rows(torch.tensor([world.rank])))
        except ZeroDivisionError:
            return [world.can_request, world.request().tolist()]

    assert run(program) == [[True, [0, 1, 2]]] * 3


def groups_of(size):
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=10)), range(size)))


@pytest.mark.parametrize("fate", ["killed", "silent"])
def test_a_rank_that_is_gone_is_named_before_any_collective_is_aborted(fate):
    groups, aborted = groups_of(3), threading.Event()
    silences = timedelta(seconds=1), timedelta(seconds=10)
    first, second = (Watchdog(groups.pop(0), ["a", "b", "c"], x, lambda _: "no word") for x in silences)
    first.on_failure.append(aborted.set)
    if fate == "killed":
        groups.clear()
    with pytest.raises(LostRankError, match="Rank 2 of 3, on c, is gone: no word"):
        first.check(10)
    with pytest.raises(TrainingError, match="Rank 2 of 3" if fate == "killed" else "is gone"):
        second.check(10)
    assert aborted.wait(10)


def test_an_abort_that_does_not_end_holds_nothing_up(monkeypatch, capsys):
    """NCCL's may wait for the other ranks."""
    released, destroyed = threading.Event(), threading.Event()
    monkeypatch.setattr(world, "_SECONDS_TO_SHUT_DOWN", 0.05)
    monkeypatch.setattr(dist, "destroy_process_group", lambda _: destroyed.set())
    lost = SimpleNamespace(finish=lambda *_: None, error=LostRankError())
    counts = {"local_rank": 0, "ranks_on_machine": 1, "ranks_on_cores": 1}
    own = world.ConnectedWorld(groups_of(1)[0], lost, None, "", launcher="", **counts)
    own.device_group, own._backend, own._is_default = SimpleNamespace(abort=lambda: released.wait(10)), "nccl", True
    own.end()
    assert not destroyed.is_set() and "nccl does not shut down" in capsys.readouterr().err
    released.set()
    assert destroyed.wait(10)


def test_a_store_that_nobody_serves_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(launch, "_ARRIVAL_SECONDS", 0.05)
    with pytest.raises(TrainingError, match=r"Rank 1 cannot connect.*MASTER_ADDR"):
        launch.run_launched(Launch("Slurm", 1, 2, 1, "127.0.0.1", free_port()), "", pytest.fail)


WITHOUT_DISTRIBUTED = """
import sys

class AsIfBuiltWithout:
    def find_spec(self, name, *_):
        if name == "torch.distributed":
            # torch looks for this function to tell how it was built.
            for init in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(init, None)

sys.meta_path.insert(0, AsIfBuiltWithout())
# Only tests have these, and they import torch.distributed's names.
sys.modules.update(dict.fromkeys(["deepspeed", "accelerate", "peft"]))
import anytune
keys = dict(model=sys.argv[1], data=sys.argv[2], device="cpu", kernels="reference", max_steps=1, samples=0)
run = anytune.train(**keys, out=sys.argv[3])
anytune.save_adapter(anytune.load(run, device="cpu", kernels="reference")[0], sys.argv[3] + "-saved")
print(run.steps)
try:
    anytune.train(**keys, out=sys.argv[3] + "2", processes=2)
except anytune.InputError as error:
    print(error)
"""


@pytest.mark.slow
def test_one_process_trains_on_a_torch_without_distributed(recipe):
    paths = [str(recipe[key]) for key in ("model", "data", "out")]
    ended = subprocess.run([sys.executable, "-c", WITHOUT_DISTRIBUTED, *paths], capture_output=True, text=True)
    assert ended.stdout.startswith("1\nThis torch was built without torch.distributed"), ended.stderr[-3000:]
