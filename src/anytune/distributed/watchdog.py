"""Tells every rank how the job has ended, even while its main thread waits in a collective that cannot finish.

A thread in each worker trades a heartbeat with a thread in rank 0, over a gloo group that nothing else uses. A worker's
heartbeat carries its error, if it has one. Rank 0's carries the job's outcome, which is the last message.
"""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from anytune.errors import AnytuneError, InputError, TrainingError, first_line
from anytune.hardware.memory import is_out_of_memory
from anytune.notices import stderr

_HEARTBEAT_SECONDS = 0.25
# How long a main thread may stay blocked after a failure before its process ends. Rank 0 has work to save.
_RANK_0_GRACE_SECONDS, _WORKER_GRACE_SECONDS = 40, 3


class LostRankError(TrainingError):
    """Another rank of the job has died or failed."""


class JobFinishedError(Exception):
    """Releases a worker that waits for rank 0, when rank 0 has its result already."""


_ERRORS = {kind.__name__: kind for kind in (InputError, TrainingError, KeyboardInterrupt, SystemExit)}


class Watchdog:
    def __init__(self, group: Any, hosts: Sequence[str], silence: timedelta, why_gone: Callable[[int], str]) -> None:
        """`hosts` has each rank's machine. A rank that is silent for longer than `silence` counts as gone."""
        self.rank = group.rank()
        # Whether to end the process if its main thread stays blocked after a failure.
        self.may_exit = True
        # Called in the watchdog's thread after a failure, to break any collective that the main thread waits in.
        self.on_failure: list[Callable[[], object]] = []
        self.error: BaseException | None = None
        self.result: Any = None
        self._group, self._hosts, self._silence, self._why_gone = group, hosts, silence, why_gone
        self._last_message: dict[str, Any] | None = None
        self._has_outcome, self._is_unblocked, self._all_know = threading.Event(), threading.Event(), threading.Event()
        self._is_unblocked.set()
        threading.Thread(target=self._watch, daemon=True).start()

    def check(self, wait_seconds: float = 0) -> None:
        """Raise if the job has ended."""
        if self._has_outcome.wait(wait_seconds):
            raise self.error or JobFinishedError

    @contextmanager
    def may_block(self) -> Iterator[None]:
        """Around work that might never return after a failure."""
        is_outermost = self._is_unblocked.is_set()
        self._is_unblocked.clear()
        try:
            yield
        finally:
            if is_outermost:
                self._is_unblocked.set()

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        """Pass on how this rank's program has ended, and wait until the job's outcome is known to all."""
        if error is not None:
            self._last_message = self._last_message or _describe(error, "Rank 0 stopped. " * (self.rank == 0))
        elif self.rank == 0:
            self._last_message = self._last_message or {"result": result}
        # On Windows, only a wait with a limit lets Ctrl-C through.
        while not self._all_know.wait(1):
            pass

    def _watch(self) -> None:
        try:
            self._hear_rank_0() if self.rank else self._hear_workers()
        finally:
            del self._group
            self._all_know.set()
        if self.error is None:
            return
        # Only now, since NCCL's abort waits until the other ranks abort too.
        for act in self.on_failure:
            act()
        if not self._is_unblocked.wait(_WORKER_GRACE_SECONDS if self.rank else _RANK_0_GRACE_SECONDS) and self.may_exit:
            advice = "" if self.rank else " --resume goes on from the last checkpoint."
            print(f"Error: {str(self.error) or 'Rank 0 stopped.'}{advice}", file=stderr(), flush=True)
            os._exit(1)

    def _hear_workers(self) -> None:
        uninformed = list(range(1, len(self._hosts)))
        while uninformed:
            self._has_outcome.wait(_HEARTBEAT_SECONDS)
            uninformed = [rank for rank in uninformed if not self._trade_with(rank)]

    def _trade_with(self, rank: int) -> bool:
        """Returns whether this was the last heartbeat of that worker."""
        try:
            if report := self._receive(rank):
                kind = InputError if report["error"] == InputError.__name__ else LostRankError
                self._lose(rank, kind, f"failed. {report['message']}")
            self._send(rank, message := self._last_message)
        except RuntimeError:
            self._lose(rank, LostRankError, f"is gone: {self._why_gone(rank)}.")
            return True
        return message is not None

    def _lose(self, rank: int, kind: type[AnytuneError], what: str) -> None:
        if self._last_message is None:
            self.error = kind(f"Rank {rank} of {len(self._hosts)}, on {self._hosts[rank]}, {what}")
            self._last_message = _describe(self.error)
            self._has_outcome.set()

    def _hear_rank_0(self) -> None:
        outcome = None
        while outcome is None:
            self._has_outcome.wait(_HEARTBEAT_SECONDS)
            try:
                self._send(0, self._last_message)
                outcome = self._receive(0)
            except RuntimeError:
                outcome = _describe(TrainingError(f"Rank 0, on {self._hosts[0]}, is gone: {self._why_gone(0)}."))
        if "error" in outcome:
            self.error = _ERRORS[outcome["error"]](outcome["message"])
        self.result = outcome.get("result")
        self._has_outcome.set()

    def _send(self, rank: int, message: Any) -> None:
        content = torch.frombuffer(bytearray(json.dumps(message), "ascii"), dtype=torch.uint8)
        for tensor in (torch.tensor([len(content)], device="cpu"), content):
            self._group.send([tensor], rank, 0).wait(self._silence)

    def _receive(self, rank: int) -> Any:
        self._group.recv([length := torch.zeros(1, dtype=torch.int64, device="cpu")], rank, 0).wait(self._silence)
        content = bytearray(int(length))
        self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], rank, 0).wait(self._silence)
        return json.loads(content)


def _describe(error: BaseException, prefix: str = "") -> dict[str, Any]:
    """An error as JSON, from which another rank raises one with the same exit status."""
    if isinstance(error, (KeyboardInterrupt, SystemExit)):
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else ""
        return {"error": "SystemExit" if isinstance(error, SystemExit) else "KeyboardInterrupt", "message": code}
    if isinstance(error, AnytuneError):
        message = str(error)
    elif is_out_of_memory(error):
        message = f"It ran out of memory ({first_line(error)}). Try a lower --memory-limit or --max-length."
    else:
        # NCCL's first line only says where it failed.
        last = str(error).partition("Last error:")[2].strip().splitlines()[:1]
        message = ": ".join([type(error).__name__, first_line(error), *last]).rstrip(". ") + "."
    return {"error": "InputError" if isinstance(error, InputError) else "TrainingError", "message": prefix + message}
