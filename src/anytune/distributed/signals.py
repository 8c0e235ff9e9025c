"""Turns Ctrl-C and a scheduler's signals into a request to stop, which training meets between two steps."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, Self

from anytune.notices import notify

# Each operating system has only some of these.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
# A scheduler's kill may follow its warning within 30 s.
_PATIENCE_SECONDS = 5


class StopRequestedError(Exception):
    pass


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[dict[signal.Signals, Any]]:
    """Install `handler` for each stop signal, and yield the handlers that it replaces."""
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for name in _SIGNALS:
            number = getattr(signal, name, None)
            # None is a handler from outside Python, which could not be put back. nohup ignores a hang-up.
            before = number and signal.getsignal(number)
            if number and before is not None and not (name == "SIGHUP" and before == signal.SIG_IGN):
                replaced[number] = signal.signal(number, handler)
    try:
        yield replaced
    finally:
        for number, before in replaced.items():
            signal.signal(number, before)


class StopSignals:
    """Holds a stop signal back during its block. On leaving, the signal has its usual effect."""

    def __init__(self, can_give_up: Callable[[], bool]) -> None:
        """`can_give_up` says whether an exception at this moment would cost only the step that is under way."""
        self._can_give_up, self._presses = can_give_up, 0
        self.signal: signal.Signals | None = None
        self._since = 0.0
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._handlers = self._stack.enter_context(handling_stop_signals(self._note))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if self.signal is None or kind not in (None, StopRequestedError):
            return
        # The earlier handler may be a job launcher's, which queues the job again.
        if callable(handler := self._handlers[self.signal]):
            handler(self.signal, None)
        raise (KeyboardInterrupt() if self.signal == signal.SIGINT else SystemExit(128 + self.signal)) from None

    def check(self) -> None:
        if self.signal is not None:
            raise StopRequestedError("Ctrl-C" if self.signal == signal.SIGINT else self.signal.name)

    def check_if_overdue(self) -> None:
        """Like `check`, after some seconds of patience: for long work that a resume can do again."""
        if self._presses > 1 or time.monotonic() - self._since >= _PATIENCE_SECONDS:
            self.check()

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._presses += number == signal.SIGINT
        if number == signal.SIGINT and self._presses >= (2 if self._can_give_up() else 3):
            raise KeyboardInterrupt
        if self.signal is None:
            self.signal, self._since = signal.Signals(number), time.monotonic()
        # The signal may have come in the middle of another write.
        with suppress(RuntimeError):
            again = {1: " Press Ctrl-C again to give that step up.", 2: " Ctrl-C once more would lose it."}
            notify(f"stopping, once this step has ended and been saved.{again.get(self._presses, '')}")
