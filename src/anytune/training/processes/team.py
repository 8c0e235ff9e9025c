"""The leader's hold on all processes: it calls a function in each, and ends them all when one is lost."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from anytune.distributed.environment import Launch
from anytune.errors import AnytuneError, InputError, TrainingError, first_line
from anytune.notices import notify, overhearing, stderr
from anytune.training.processes.follower import Reply
from anytune.training.processes.group import tells_of_another_process
from anytune.training.processes.links import End
from anytune.training.processes.meeting import Meeting
from anytune.training.processes.member import Member
from anytune.training.stopping import LostProcessError

# For the first cause to arrive after an echo of it, and for this process to leave a collective that cannot end.
_SECONDS_FOR_A_CAUSE, _SECONDS_OF_GRACE = 2, 40


class Team:
    def __init__(self, meeting: Meeting, stack: ExitStack) -> None:
        self.meeting, self.size, self.member = meeting, meeting.seat.size, Member(meeting.seat, stack, self.check)
        # What `anytune.train` returns, in every process.
        self.result: Any = ()
        # False once a call has been left halfway.
        self._is_in_step = True
        self._loss: AnytuneError | None = None
        self._is_idle, self._has_loss, self._deciding = threading.Event(), threading.Event(), threading.Lock()
        self._is_idle.set()
        self._said: set[str] = set()
        stack.enter_context(overhearing(self._said.add))

    def meet(self) -> None:
        if len(self.meeting.links) < self.size - 1:
            self.meeting.wait_for_all()
            for link in self.meeting.links.values():
                link.on_end = self._on_end
            if ended := [link.end for link in self.meeting.links.values() if link.end]:
                threading.Thread(target=self._on_end, args=(ended[0],), daemon=True).start()

    @property
    def is_at_hand(self) -> bool:
        return self._is_in_step and self._loss is None

    def check(self) -> None:
        if self._loss is not None:
            raise self._loss

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(member, *arguments)` in every process. The results are by rank."""
        return self.each_with(function, [arguments] * self.size)

    def each_with(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """With arguments by rank. The leader's own need not be picklable."""
        with self._calling():
            for rank, link in self.meeting.links.items():
                link.send((function, arguments[rank]))
            own = function(self.member, *arguments[0])
            replies = {rank: link.receive() for rank, link in self.meeting.links.items()}
            if any(isinstance(reply, End) for reply in replies.values()):
                self._has_loss.wait()
            self.check()
        self._pass_on(replies)
        return [own, *(reply.result for reply in replies.values())]

    def end(self, error: BaseException | None) -> None:
        for link in self.meeting.links.values():
            link.on_end = lambda _: None
            link.send(End(self.result) if error is None else End(error=self._loss or _for_followers(error)))
        # Only now do the others abort too, which this may wait for.
        if (error is not None or self._loss is not None) and hasattr(self.member, "group"):
            self.member.group.abort()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self.check()
        if not self._is_in_step:
            raise LostProcessError("The other processes were left in the middle of their work.")
        self._is_in_step = False
        self._is_idle.clear()
        try:
            yield
        except Exception as error:
            if tells_of_another_process(error):
                self._has_loss.wait(3 * _SECONDS_FOR_A_CAUSE)
            if self._loss is None or error is self._loss:
                raise
            raise self._loss from error
        finally:
            self._is_idle.set()
        self._is_in_step = True

    def _pass_on(self, replies: dict[int, Reply]) -> None:
        news: dict[str, list[str]] = {}
        for rank, reply in replies.items():
            for notice in dict.fromkeys(reply.notices):
                news.setdefault(notice, []).append(str(rank))
        for notice, ranks in news.items():
            if notice not in self._said:
                notify(f"in process {', '.join(ranks)}, {notice}")
        for rank, reply in replies.items():
            if reply.signal is not None:
                notify(f"process {rank} was sent {signal.Signals(reply.signal).name}.")
                signal.raise_signal(reply.signal)
                break

    def _on_end(self, _: End) -> None:
        """In the thread of that link."""
        if not self._deciding.acquire(blocking=False):
            return
        self._loss = self._first_cause()
        self._has_loss.set()
        for link in self.meeting.links.values():
            link.send(End(error=self._loss))
        for child in self.meeting.children.values():
            child.kill()
        group = getattr(self.member, "group", None)
        if group is not None:
            group.abort()
        # With its children dead, gloo fails by itself, and a notebook should keep its kernel.
        may_hang = self.meeting.seat.launcher or (group is not None and group.backend != "gloo")
        if may_hang and not self._is_idle.wait(_SECONDS_OF_GRACE):
            print(f"Error: {self._loss} --resume goes on from the last checkpoint.", file=stderr(), flush=True)
            os._exit(1)

    def _first_cause(self) -> AnytuneError:
        deadline = time.monotonic() + _SECONDS_FOR_A_CAUSE
        while True:
            ends = {rank: link.end for rank, link in self.meeting.links.items() if link.end is not None}
            rank, end = min(ends.items(), key=lambda entry: (entry[1].is_echo, entry[1].error is None))
            if not end.is_echo or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        who = f"Process {rank} of {self.size}, on {self.meeting.machines[rank][0]},"
        if end.error is None:
            return LostProcessError(f"{who} is gone: {self.meeting.fate_of(rank)}.")
        return (InputError if isinstance(end.error, InputError) else LostProcessError)(f"{who} failed. {end.error}")


@contextmanager
def team_of(size: int, launch: Launch | None = None, job: str = "") -> Iterator[Team]:
    """Its own children start at once, and import torch while the leader reads the data."""
    with ExitStack() as stack:
        if launch is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="anytune-", ignore_cleanup_errors=True))
        meeting = Meeting.of_children(size, Path(folder)) if launch is None else Meeting.of_launch(launch, job)
        stack.callback(meeting.close)
        team = Team(meeting, stack)
        try:
            if launch is not None:
                team.meet()
            yield team
        except BaseException as error:
            team.end(error)
            raise
        team.end(None)


def _for_followers(error: BaseException) -> BaseException:
    """One that can be pickled, and gives the same exit status."""
    if isinstance(error, (KeyboardInterrupt, SystemExit)):
        return error
    if isinstance(error, AnytuneError):
        return (InputError if isinstance(error, InputError) else TrainingError)(f"Process 0 stopped. {error}")
    return TrainingError(f"Process 0 failed. {type(error).__name__}: {first_line(error)}.")
