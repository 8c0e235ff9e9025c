"""Runs a test's body in two real processes, joined by gloo on the loopback address.

Starting them takes longer than most tests, so one pair serves until a test fails in it.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from anytune import notices
from anytune.hardware import self_tests

RANKS = 2
_SECONDS_FOR_A_TEST = 300


def on_two_ranks(body):
    """Run a test's body in both processes, each of which has to pass. The test's arguments are pickled."""

    @functools.wraps(body)
    def test(pair, **arguments):
        pair.run(body.__module__, body.__name__, arguments)

    own = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([inspect.Parameter("pair", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own])
    test.body = body
    return test


class Pair:
    def __init__(self, cache):
        self._cache, self._workers = cache, {}

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._store.port, self._cache, theirs))
            process.start()
            theirs.close()
            self._workers[ours] = process

    def stop(self):
        while self._workers:
            pipe, process = self._workers.popitem()
            process.kill()
            process.join()
            pipe.close()

    def run(self, *call):
        if not self._workers:
            self._start()
        waiting = list(self._workers)
        try:
            for pipe in waiting:
                pipe.send(call)
            while waiting:
                if not (ready := wait(waiting, _SECONDS_FOR_A_TEST)):
                    pytest.fail("a process hangs")
                failure, said = ready[0].recv()
                print(said, end="")
                if failure:
                    pytest.fail(failure, pytrace=False)
                waiting.remove(ready[0])
        except BaseException:
            # The other process may be stuck in a collective.
            self.stop()
            raise


# In each process: what anytune has told during this test, and what the test has reported.
told, _reported = [], []


def report(line):
    """For `pytest -rP`."""
    if dist.get_rank() == 0:
        _reported.append(f"{line}\n")


def _serve(rank, port, cache, pipe):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    disable_progress_bar()
    self_tests.cache_folder, self_tests._attempt_in_child = lambda: cache, self_tests.attempt
    notices.stderr = lambda: SimpleNamespace(write=lambda line: told.append(line.removesuffix("\n")))
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    while True:
        module, name, arguments = pipe.recv()
        notices.notify_once.cache_clear()
        told.clear()
        _reported.clear()
        try:
            getattr(importlib.import_module(module), name).body(**arguments)
            failure = ""
        except BaseException:
            failure = f"Process {rank}: {traceback.format_exc()}\nIt had been told: {told}"
        pipe.send((failure, "".join(_reported)))
