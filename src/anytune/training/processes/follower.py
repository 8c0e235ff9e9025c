"""A process that does what the leader asks. It reads only the model, and writes nothing."""

import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from anytune.errors import AnytuneError, InputError, TrainingError
from anytune.hardware.memory import is_out_of_memory
from anytune.models.loading.source import quiet_transformers
from anytune.notices import overhearing, say, stderr
from anytune.training.processes.group import cause_of, tells_of_another_process
from anytune.training.processes.links import End, Link
from anytune.training.processes.meeting import Invitation, Seat
from anytune.training.processes.member import Member
from anytune.training.stopping import handling_stop_signals

# For the leader's word on why a collective failed, and then for this process's own work to end.
_SECONDS_FOR_A_REASON, _SECONDS_OF_GRACE = 5, 3


@dataclass(frozen=True)
class Reply:
    result: Any
    notices: list[str]
    # One that asks the job to stop.
    signal: int | None


class _Follower:
    def __init__(self, seat: Seat, link: Link, stack: ExitStack) -> None:
        self._seat, self._link, self._member = seat, link, Member(seat, stack, self._check, link.own_address)
        self._is_idle, self._signals = threading.Event(), list[int]()
        self._is_idle.set()
        link.on_end = self._leave_soon

    def serve(self) -> Any:
        with handling_stop_signals(lambda number, _: self._signals.append(number)):
            while not isinstance(order := self._link.receive(), End):
                self._link.send(self._obey(*order))
                del order
        if order.result is None:
            # The link's thread may come to it only once the group is being closed, which would wait for the others.
            self._abort()
            raise self._error(order)
        return order.result

    def _obey(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Reply:
        notices: list[str] = []
        try:
            with self._busy(), overhearing(notices.append, silences=True):
                result = function(self._member, *arguments)
        except Exception as error:
            raise self._tell_leader(error) from error
        # Ctrl-C reaches the leader too, unless it was pressed at another machine's launcher.
        asked = [signal.SIGTERM if x == signal.SIGINT else x for x in self._signals if self._is_ours(x)]
        self._signals.clear()
        return Reply(result, notices, next(iter(asked), None))

    def _is_ours(self, number: int) -> bool:
        return bool(self._seat.launcher) or signal.Signals(number).name not in ("SIGINT", "SIGBREAK")

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_idle.clear()
        try:
            self._check()
            yield
        finally:
            self._is_idle.set()

    def _check(self) -> None:
        if self._link.end is not None:
            raise self._error(self._link.end)

    def _abort(self) -> None:
        if hasattr(self._member, "group"):
            self._member.group.abort()

    def _tell_leader(self, error: Exception) -> BaseException:
        is_echo = tells_of_another_process(error)
        if is_out_of_memory(error):
            message = f"It ran out of memory ({cause_of(error)}). Try a lower --memory-limit or --max-length."
        else:
            message = str(error) if isinstance(error, AnytuneError) else f"{type(error).__name__}: {cause_of(error)}."
        own = (InputError if isinstance(error, InputError) else TrainingError)(message)
        if self._link.end is None:
            if not (is_echo or isinstance(error, AnytuneError) or is_out_of_memory(error)):
                say("".join(traceback.format_exception(error)).rstrip())
            self._link.send(End(error=own, is_echo=is_echo))
        self._abort()
        end = self._link.receive(_SECONDS_FOR_A_REASON)
        return self._error(end) if isinstance(end, End) and end.error else own if end is None else self._error(End())

    @staticmethod
    def _error(end: End) -> BaseException:
        return end.error or TrainingError("Process 0 was killed, or its machine cannot be reached.")

    def _leave_soon(self, end: End) -> None:
        """It may be in a collective that will never end."""
        if end.result is not None:
            return
        self._abort()
        if not self._is_idle.wait(_SECONDS_OF_GRACE):
            if self._seat.launcher:
                print(f"Error: {self._error(end) or 'stopped'}", file=stderr(), flush=True)
            os._exit(1)


def follow(seat: Seat, link: Link) -> Any:
    """Until the leader ends. Returns its result, or raises its error."""
    with ExitStack() as stack, quiet_transformers(), torch.inference_mode(False), torch.enable_grad():
        stack.callback(link.close)
        return _Follower(seat, link, stack).serve()


def follow_parent() -> None:
    """The main function of a process that the leader has started. The leader tells the user what goes wrong."""
    invitation: Invitation = pickle.load(sys.stdin.buffer)
    # NCCL_DEBUG's lines go to stdout, which is the leader's alone.
    with suppress(OSError):
        os.dup2(2, 1)
    link = None
    try:
        follow(invitation.seat, link := invitation.accept())
    except (AnytuneError, OSError, KeyboardInterrupt, SystemExit):
        if link is None or link.end == End():
            # A leader that was killed could not.
            shutil.rmtree(invitation.store_file.parent, ignore_errors=True)
        os._exit(1)
