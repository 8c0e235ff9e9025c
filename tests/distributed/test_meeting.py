"""Two ranks meet at a real store. Each is a thread here, with its own connection to it."""

import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from anytune.distributed.environment import Launch, find_launch
from anytune.training.processes import meeting
from anytune.training.processes.meeting import Meeting, join
from tests.distributed.launching import free_port


@pytest.fixture(autouse=True)
def first_meeting(monkeypatch):
    monkeypatch.setattr(meeting, "_meetings", itertools.repeat(0))
    monkeypatch.setattr(meeting, "_WAIT_SECONDS", 10)


def meet(first, second, meanwhile=lambda: None):
    """The follower comes early. Gives each one's store for torch.distributed."""
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(join, second, "")
        time.sleep(0.3)
        meanwhile()
        own = Meeting.of_launch(first, "")
        own.wait_for_all()
        seat, link = joining.result()
    link.close()
    own.close()
    return SimpleNamespace(leader=own.seat.store(), follower=seat.store())


@pytest.fixture
def under_torchrun(monkeypatch):
    agent = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port)}
    variables |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    monkeypatch.setattr(meeting, "_kept_store", meeting._kept_store.__wrapped__)
    yield lambda rank, count: find_launch(variables | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(count)})


def test_machines_meet_again_after_a_restart_that_only_one_has_counted(under_torchrun):
    meet(under_torchrun(0, 0), under_torchrun(1, 0)).leader.set("old", "1")
    stores = meet(under_torchrun(0, 0), under_torchrun(1, 1))
    stores.leader.set("new", "2")
    assert stores.follower.get("new") == b"2" and not stores.follower.check(["old"])


def test_a_follower_waits_for_the_successor_of_a_leader_that_died_early(under_torchrun):
    Meeting.of_launch(under_torchrun(0, 0), "").close()
    meet(under_torchrun(0, 1), under_torchrun(1, 1))


def test_a_follower_that_is_early_for_a_scripts_next_run_keeps_its_store():
    first = Launch("Slurm", 0, 2, 0, "127.0.0.1", free_port())
    second = replace(first, rank=1)
    earlier = [meet(first, second)]
    meet(first, second, meanwhile=lambda: (earlier.clear(), gc.collect()))
    meeting._kept_store.cache_clear()
