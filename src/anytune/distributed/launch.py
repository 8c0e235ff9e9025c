"""Starts and connects the ranks of a job, and runs the same program in each.

Under torchrun or Slurm the processes are there already. Under `--processes`, the caller's own process is rank 0, and
torch's launcher starts the workers, which find it through a `FileStore`.
"""

import functools
import ipaddress
import json
import logging
import math
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from anytune.distributed.environment import Launch
from anytune.distributed.signals import handling_stop_signals
from anytune.distributed.watchdog import JobFinishedError, Watchdog
from anytune.distributed.world import ConnectedWorld
from anytune.errors import AnytuneError, InputError, TrainingError, first_line
from anytune.hardware.collectives import gloo_listening_at, machine, sharing_cores
from anytune.hardware.memory import is_out_of_memory
from anytune.notices import collecting_notes, say, stderr
from anytune.version import __version__

# What each rank runs. Rank 0's JSON result is every rank's.
Program = Callable[[ConnectedWorld], Any]

_ARRIVAL_SECONDS, _QUIET_SECONDS = 600, 30
# After this silence, a rank's machine has vanished. It is long, since a live rank may stall in swap or a debugger.
# A local rank has no limit: it cannot vanish, and Ctrl-Z may stop rank 0 for any time.
_SILENCE, _NO_LIMIT = timedelta(minutes=5), timedelta(days=20)
_LOOPBACK = "127.0.0.1"
_UNREACHABLE = "it was killed, or has been silent for minutes"
# A command, since a function as the launcher's entry point would run the user's script again in each worker.
# On Windows, Ctrl-C reaches the workers too, and it is rank 0's to answer.
_WORKER_COMMAND = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[6:]; "
    "from anytune.distributed.launch import run_local_worker; run_local_worker(*sys.argv[1:6])"
)


def run_launched(launch: Launch, job: str, program: Program) -> Any:
    """In each process that torchrun or Slurm has started. `job` is what this process's command names as the run."""
    _require_distributed()
    try:
        store = _tcp_store(launch.host, launch.port, is_server=launch.rank == 0 and not launch.has_store)
        # A script may train again, and torchrun keeps its store when it restarts a job, so each start has new keys.
        own = dist.PrefixStore(f"anytune/{store.add('anytune/starts', 0)}", store)
        try:
            details = {"job": job, **_route_to_store(launch.port)}
            ranks = _announce(own, launch.rank, launch.size, details, _ARRIVAL_SECONDS)
            world = _connect(own, launch.rank, ranks, lambda _: _UNREACHABLE, launch)
        finally:
            store.add("anytune/starts", launch.rank == 0)
    except RuntimeError as error:
        raise TrainingError(
            f"Rank {launch.rank} cannot connect to the others at {launch.host}:{launch.port}: {first_line(error)}. "
            "Check MASTER_ADDR and MASTER_PORT, and that no firewall lies between the machines."
        ) from error

    def checked_program(world: ConnectedWorld) -> Any:
        if world.is_rank_0:
            _check_same_job(ranks, launch.launcher)
        return program(world)

    return _run(world, checked_program)


def run_local(size: int, make_program: Callable[[], Program], worker_program: Program) -> Any:
    """Run a program here as rank 0. `make_program` runs while the workers start, which import theirs by its name."""
    _require_distributed()
    if dist.is_initialized():
        raise InputError("processes cannot be used after torch.distributed has been set up. Use torchrun instead.")
    with (
        tempfile.TemporaryDirectory(prefix="anytune-", ignore_cleanup_errors=True) as folder,
        _local_workers(size, store_file := str(Path(folder, "store")), worker_program) as workers,
    ):

        def check_workers() -> None:
            for rank, worker in workers.items():
                with suppress(psutil.TimeoutExpired):
                    worker.wait(0)
                    raise TrainingError(f"Rank {rank} of {size} ended as it started: {_why_gone(worker)}.")

        with collecting_notes() as earlier_notes:
            program = make_program()
        try:
            check_workers()
            ranks = _announce(store := dist.FileStore(store_file, -1), 0, size, {}, _ARRIVAL_SECONDS, check_workers)
            world = _connect(store, 0, ranks, lambda rank: _why_gone(workers[rank]))
        except RuntimeError as error:
            check_workers()
            raise TrainingError(f"The {size} processes cannot connect: {first_line(error)}.") from error
        # Once the workers are dead, gloo's collectives fail by themselves, and a notebook keeps its kernel.
        world.watchdog.on_failure.append(lambda: _kill(workers))
        world.notes = earlier_notes
        return _run(world, program)


def run_local_worker(rank: str, size: str, store_file: str, program_name: str, parent: str) -> None:
    """The main function of a worker that `run_local` has started. It lasts until rank 0 kills it, or dies."""

    def end_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(parent))
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        shutil.rmtree(Path(store_file).parent, ignore_errors=True)
        os._exit(1)

    (watcher := threading.Thread(target=end_with_parent, daemon=True)).start()
    # NCCL_DEBUG's lines go to stdout, which is rank 0's alone.
    with suppress(OSError):
        os.dup2(2, 1)
    program = pkgutil.resolve_name(program_name)
    ranks = _announce(store := dist.FileStore(store_file, -1), int(rank), int(size), {}, math.inf)
    world = _connect(store, int(rank), ranks, lambda _: "it was killed")
    # Rank 0 tells the user what goes wrong, and gets Ctrl-C itself.
    with suppress(AnytuneError, KeyboardInterrupt, SystemExit):
        _run(world, program, ignored_signals=("SIGINT", "SIGBREAK"))
    watcher.join()


def _run(world: ConnectedWorld, program: Program, ignored_signals: tuple[str, ...] = ()) -> Any:
    """Every rank returns rank 0's result, or raises the job's first error."""

    def forward(number: int, _frame: object) -> None:
        if signal.Signals(number).name not in ignored_signals:
            world.signals.append(number)

    with ExitStack() as stack:
        stack.enter_context(sharing_cores(world.ranks_on_cores))
        earlier_notes, world.notes = world.notes, stack.enter_context(collecting_notes(quiet=not world.is_rank_0))
        world.notes += earlier_notes
        if not world.is_rank_0:
            stack.enter_context(handling_stop_signals(forward))
        try:
            with ExitStack() if world.is_rank_0 else world.communicating():
                result = program(world)
        except BaseException as error:
            if not world.is_rank_0 and _is_a_bug(error):
                stderr().write("".join(traceback.format_exception(error)))
            world.end(error=error)
            if world.is_rank_0:
                raise
        else:
            world.end(result)
    if world.is_rank_0:
        return result
    if world.watchdog.error is not None:
        raise world.watchdog.error
    return world.watchdog.result


def _is_a_bug(error: BaseException) -> bool:
    is_expected = isinstance(error, (AnytuneError, JobFinishedError, dist.DistError)) or is_out_of_memory(error)
    return isinstance(error, Exception) and not is_expected and "gloo" not in str(error)


def _require_distributed() -> None:
    if not dist.is_available():
        raise InputError("This torch was built without torch.distributed, so it trains in one process only.")


def _announce(
    store: Any,
    rank: int,
    size: int,
    details: dict[str, str],
    most_seconds: float,
    check: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    """Put this rank's details in the store, and return every rank's once all are there."""
    host, cores = machine()
    keys, started, has_told = [f"rank/{other}" for other in range(size)], time.monotonic(), rank > 0
    store.set(keys[rank], json.dumps({"host": host, "cores": cores, "version": __version__, **details}))
    while not store.check(keys):
        check()
        if (waited := time.monotonic() - started) > (most_seconds if has_told else _QUIET_SECONDS):
            missing = ", ".join(str(other) for other, key in enumerate(keys) if not store.check([key]))
            if has_told:
                raise TrainingError(f"Rank {missing} did not come in {waited:.0f} s. Start the command for each rank.")
            say(f"waiting for rank {missing} of {size}")
            has_told = True
        time.sleep(0.05)
    return [json.loads(store.get(key)) for key in keys]


def _connect(
    store: Any, rank: int, ranks: list[dict[str, Any]], why_gone: Callable[[int], str], launch: Launch | None = None
) -> ConnectedWorld:
    own, size = ranks[rank], len(ranks)
    # The store's own machine may reach it on loopback, and must then listen where the other machines reach it.
    addresses = [own.get("address", _LOOPBACK), *(other.get("store_address", _LOOPBACK) for other in ranks)]
    address = next((x for x in addresses if not ipaddress.ip_address(x).is_loopback), addresses[0])
    with gloo_listening_at(address):
        heartbeats = dist.ProcessGroupGloo(dist.PrefixStore("heartbeats", store), rank, size, _SILENCE)
        cpu_group = dist.ProcessGroupGloo(dist.PrefixStore("cpu", store), rank, size, _NO_LIMIT)
    watchdog = Watchdog(heartbeats, [other["host"] for other in ranks], _SILENCE if launch else _NO_LIMIT, why_gone)
    watchdog.may_exit = launch is not None
    neighbours = [other["cores"] for other in ranks if other["host"] == own["host"]]
    return ConnectedWorld(
        cpu_group,
        watchdog,
        dist.PrefixStore("devices", store),
        address,
        launcher=launch.launcher if launch else "",
        local_rank=launch.local_rank if launch else rank,
        ranks_on_machine=len(neighbours),
        ranks_on_cores=neighbours.count(own["cores"]),
    )


@functools.cache
def _tcp_store(host: str, port: int, is_server: bool) -> Any:
    """Cached, since between a script's runs the other ranks may already be waiting at the store for the next."""
    wait = timedelta(seconds=_ARRIVAL_SECONDS)
    return dist.TCPStore(host, port, None, is_server, wait, wait_for_workers=False, multi_tenant=True)


def _route_to_store(port: int) -> dict[str, str]:
    """Both ends of this process's connection to the store, which are addresses that the machines can reach."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == port:
            own, theirs = (end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr))
            return {"address": own, "store_address": theirs}
    return {}


def _check_same_job(ranks: list[dict[str, Any]], launcher: str) -> None:
    for rank, other in enumerate(ranks):
        if other["version"] != __version__:
            raise InputError(
                f"Rank {rank} has anytune {other['version']}, and rank 0 has {__version__}. "
                "Install the same on every machine."
            )
        if other["job"] != ranks[0]["job"]:
            variable = "SLURM_STEP_NUM_TASKS" if launcher == "Slurm" else "WORLD_SIZE"
            raise InputError(
                f"The {len(ranks)} processes that {launcher} started train one run together, but rank 0 was given "
                f"{ranks[0]['job']} and rank {rank} {other['job']}. For a run in each, unset {variable}."
            )


@contextmanager
def _local_workers(size: int, store_file: str, program: Program) -> Iterator[dict[int, psutil.Process]]:
    """The workers' processes by rank. None outlives the block."""
    from torch.distributed.elastic import multiprocessing as launcher

    common = size, store_file, f"{program.__module__}:{program.__name__}", os.getpid(), *sys.path
    arguments = {index: ("-c", _WORKER_COMMAND, index + 1, *common) for index in range(size - 1)}
    variables: dict[int, dict[str, str]] = {index: {} for index in arguments}
    logs, log = launcher.DefaultLogsSpecs(log_dir=os.devnull), logging.getLogger(launcher.api.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        # In the main thread the launcher would take over the caller's signal handlers. In another it logs a warning.
        with ThreadPoolExecutor() as pool:
            starting = pool.submit(launcher.start_processes, "anytune", sys.executable, arguments, variables, logs)
            context = starting.result()
    finally:
        log.disabled = was_disabled
    workers = {index + 1: psutil.Process(pid) for index, pid in context.pids().items()}
    try:
        yield workers
    finally:
        _kill(workers)
        psutil.wait_procs(workers.values())
        context.close()


def _kill(workers: dict[int, psutil.Process]) -> None:
    for worker in workers.values():
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def _why_gone(worker: psutil.Process) -> str:
    try:
        status = worker.wait(2)
    except psutil.TimeoutExpired:
        return "it does not answer"
    if status == -9:
        return "it was killed, as the system does when memory runs out"
    return f"it was ended by signal {-status}" if status and status < 0 else f"its exit status is {status}"
