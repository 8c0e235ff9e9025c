"""How the processes of a job find each other: the leader starts them, or they meet at a launcher's store."""

import functools
import itertools
import pickle
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from anytune.distributed.environment import Launch
from anytune.errors import InputError, TrainingError, first_line
from anytune.hardware.collectives import machine
from anytune.notices import say
from anytune.training.processes.links import TOKEN_BYTES, Link, listen_for
from anytune.version import __version__

_WAIT_SECONDS, _QUIET_SECONDS = 600, 30
_LOOPBACK = "127.0.0.1"
# Ctrl-C reaches every process of a terminal, and is the leader's to answer.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from anytune.training.processes.follower import follow_parent; follow_parent()"
)
# A script may train several times.
_meetings = itertools.count()


@dataclass(frozen=True)
class Seat:
    """One process's place in the job."""

    rank: int
    size: int
    local_rank: int
    # Who started it; empty if the leader did.
    launcher: str
    store: Callable[[], dist.Store]


@dataclass(frozen=True)
class Greeting:
    rank: int
    machine: tuple[str, tuple[int, ...]]
    version: str
    # What its own command names as the run, by which other jobs' processes are told apart.
    job: str


@dataclass(frozen=True)
class Invitation:
    rank: int
    size: int
    port: int
    token: bytes
    store_file: Path

    @property
    def seat(self) -> Seat:
        return Seat(self.rank, self.size, self.rank, "", lambda: dist.FileStore(str(self.store_file), self.size))

    def accept(self) -> Link:
        link = Link.to(_LOOPBACK, self.port, self.token, _WAIT_SECONDS)
        link.send(Greeting(self.rank, machine(), __version__, ""))
        return link


class Meeting:
    """The leader's side."""

    def __init__(self, seat: Seat, server: socket.socket, token: bytes, job: str) -> None:
        self.seat, self._server, self._token, self._job = seat, server, token, job
        # By rank.
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        self.links: dict[int, Link] = {}
        self.machines = {0: machine()}
        self._withdraw: Callable[[], object] = lambda: None

    @classmethod
    def of_children(cls, size: int, folder: Path) -> "Meeting":
        """multiprocessing would run the user's script again in each."""
        server, token = listen_for(_LOOPBACK), secrets.token_bytes(TOKEN_BYTES)
        own, *others = (Invitation(x, size, server.getsockname()[1], token, folder / "store") for x in range(size))
        meeting = cls(own.seat, server, token, "")
        for invitation in others:
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            meeting.children[invitation.rank] = child
            assert child.stdin is not None
            with child.stdin:
                pickle.dump(invitation, child.stdin)
        return meeting

    @classmethod
    def of_launch(cls, launch: Launch, job: str) -> "Meeting":
        store, server, token = _store_at(launch), listen_for(launch.host), secrets.token_bytes(TOKEN_BYTES)
        store.set("leader", f"{server.getsockname()[1]} {token.hex()}")
        meeting = cls(_seat_at(launch, store, token), server, token, job)
        # torchrun keeps its store when it restarts the job, and each machine counts restarts in its own way.
        meeting._withdraw = lambda: store.delete_key("leader")
        return meeting

    def wait_for_all(self) -> None:
        started, has_told, greetings = time.monotonic(), False, []
        self._server.settimeout(0.2)
        while missing := [rank for rank in range(1, self.seat.size) if rank not in self.links]:
            waited, named = time.monotonic() - started, ", ".join(map(str, missing))
            if dead := [rank for rank in missing if rank in self.children and self.children[rank].poll() is not None]:
                raise TrainingError(f"Process {dead[0]} ended as it started ({self.fate_of(dead[0])}).")
            if waited > _WAIT_SECONDS:
                raise TrainingError(f"Process {named} did not come in {_WAIT_SECONDS} s. Start the command in each.")
            if waited > _QUIET_SECONDS and not has_told:
                say(f"waiting for process {named} of {self.seat.size}")
                has_told = True
            link = Link.accepted(self._server, self._token)
            if link is not None and isinstance(greeting := link.receive(_QUIET_SECONDS), Greeting):
                self.links[greeting.rank], self.machines[greeting.rank] = link, greeting.machine
                greetings.append(greeting)
        self._server.close()
        self._withdraw()
        self.links = dict(sorted(self.links.items()))
        for greeting in greetings:
            self._check(greeting)

    def fate_of(self, rank: int) -> str:
        """Of a process whose link has broken."""
        try:
            status = self.children[rank].wait(2)
        except (KeyError, subprocess.TimeoutExpired):
            return "it was killed, or its machine cannot be reached"
        if status == -9:
            return "it was killed, as the system does when memory runs out"
        return f"it was ended by signal {-status}" if status < 0 else f"its exit status is {status}"

    def close(self) -> None:
        self._server.close()
        for link in self.links.values():
            link.close()
        for child in self.children.values():
            child.kill()
            child.wait()

    def _check(self, greeting: Greeting) -> None:
        if greeting.version != __version__:
            raise InputError(
                f"Process {greeting.rank} has anytune {greeting.version}, and process 0 has {__version__}. "
                "Install the same on every machine."
            )
        if greeting.job != self._job:
            variable = "SLURM_STEP_NUM_TASKS" if self.seat.launcher == "Slurm" else "WORLD_SIZE"
            raise InputError(
                f"The {self.seat.size} processes that {self.seat.launcher} started train one run together, but process "
                f"0 was given {self._job} and process {greeting.rank} {greeting.job}. "
                f"For a run in each, unset {variable}."
            )


def join(launch: Launch, job: str) -> tuple[Seat, Link]:
    """A follower's side."""
    store = _store_at(launch)

    def call() -> tuple[Link, bytes]:
        port, text = store.get("leader").decode("ascii").split()
        return Link.to(launch.host, int(port), token := bytes.fromhex(text), _QUIET_SECONDS), token

    def call_patiently() -> tuple[Link, bytes]:
        """After a restart, the port may still be that of a leader which died before all had come."""
        deadline = time.monotonic() + _QUIET_SECONDS * launch.has_store
        while time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                return call()
            time.sleep(0.2)
        return call()

    try:
        link, token = call_patiently()
    except (RuntimeError, OSError) as error:
        raise TrainingError(
            f"Process {launch.rank} cannot reach process 0 on '{launch.host}': {first_line(error)}. "
            "Check that it has started, and that no firewall lies between the machines."
        ) from error
    link.send(Greeting(launch.rank, machine(), __version__, job))
    return _seat_at(launch, store, token), link


def _seat_at(launch: Launch, store: dist.Store, token: bytes) -> Seat:
    """Under its token, nothing is left from before a restart."""
    own = dist.PrefixStore(token.hex(), store)
    return Seat(launch.rank, launch.size, launch.local_rank, launch.launcher, lambda: own)


@functools.cache
def _kept_store(host: str, port: int, serves: bool) -> dist.Store:
    """Between a script's runs, the others may already be waiting at it for the next."""
    wait = timedelta(seconds=_WAIT_SECONDS)
    return dist.TCPStore(host, port, None, serves, wait, wait_for_workers=False, multi_tenant=True)


def _store_at(launch: Launch) -> dist.Store:
    try:
        store = _kept_store(launch.host, launch.port, launch.rank == 0 and not launch.has_store)
    except RuntimeError as error:
        raise TrainingError(
            f"Process {launch.rank} cannot use {launch.host}:{launch.port} to meet the others: {first_line(error)}. "
            "Check MASTER_ADDR and MASTER_PORT."
        ) from error
    return dist.PrefixStore(f"anytune/{next(_meetings)}", store)
