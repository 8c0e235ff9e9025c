"""The way out of a back end that, as NCCL may, waits for the other processes even to abort."""

import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from anytune.errors import TrainingError
from anytune.hardware.selection import named_device
from anytune.training.processes import group
from anytune.training.processes.follower import follow
from anytune.training.processes.links import TOKEN_BYTES, End, Link, listen_for
from anytune.training.processes.meeting import Meeting, Seat
from anytune.training.processes.team import Team


@pytest.fixture
def team():
    """Of two, with the follower's end of their link."""
    token = bytes(TOKEN_BYTES)
    with ExitStack() as stack:
        server = listen_for("127.0.0.1")
        meeting = Meeting(Seat(0, 2, 0, "", dist.HashStore), server, token, "")
        stack.callback(meeting.close)
        theirs = Link.to("127.0.0.1", server.getsockname()[1], token, 5)
        stack.callback(theirs.close)
        meeting.links[1] = Link.accepted(server, token)
        yield Team(meeting, stack), theirs


def test_the_others_are_told_of_a_stop_before_process_0_aborts(team):
    (leader, theirs), heard = team, []
    leader.member.group = SimpleNamespace(abort=lambda: heard.append(theirs.receive(5)))
    leader.end(SystemExit(143))
    assert isinstance(heard[0], End) and heard[0].error.code == 143


def test_an_abort_that_does_not_end_holds_nothing_up(monkeypatch, capsys):
    calls, released = [], threading.Event()
    monkeypatch.setattr(group, "_SECONDS_FOR_AN_ABORT", 0.05)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(dist, "destroy_process_group", lambda _: calls.append("destroy"))
    own = group.Group(Seat(0, 2, 0, "", dist.HashStore), named_device("h100"), "127.0.0.1")
    own.handle = SimpleNamespace(abort=lambda: (released.wait(5), calls.append("aborted")))
    own.abort(), own.abort(), own.close()
    assert not calls and "nccl does not shut down" in capsys.readouterr().err
    released.set()
    monkeypatch.setattr(group, "_SECONDS_FOR_AN_ABORT", 5)
    own.abort(), own.close()
    assert calls == ["aborted", "destroy"]


def fail_as_nccl_does(_member):
    raise dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:77, invalid usage, NCCL version 2.27.5\n"
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
        "Last error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"
    )


def test_a_follower_gives_the_cause_that_nccl_puts_last(team):
    leader, theirs = team
    link = leader.meeting.links[1]
    link.on_end = link.send
    link.send((fail_as_nccl_does, ()))
    with pytest.raises(TrainingError, match=r"invalid usage.*: Duplicate GPU detected"):
        follow(Seat(1, 2, 1, "", dist.HashStore), theirs)
