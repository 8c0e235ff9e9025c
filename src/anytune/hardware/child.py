"""Calls a self-test in a child process, so that a driver or compiler that aborts kills only the child.

One child serves a burst of calls, since starting it costs an import of torch. multiprocessing is no use here: it
would run the user's script again.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from anytune.errors import first_line

R = TypeVar("R")

_SECONDS_FOR_A_CALL = 900
_IDLE_SECONDS = 15
_START = "import sys; sys.path[:] = sys.argv[1:]; from anytune.hardware.child import serve; serve()"


class ChildUnavailableError(Exception):
    """The child did not start, or could not make the call at all."""


class ChildDiedError(Exception):
    """The child exited during a call."""

    def __init__(self, status: int, last_output: str) -> None:
        names = {-number.value: number.name for number in signal.Signals}
        cause = names.get(status, f"exit status {status}")
        super().__init__(f"{cause}: {last_output}" if last_output else cause)
        # A kill from outside, as when the system runs out of memory, says nothing about the call.
        self.was_killed = cause in ("SIGKILL", "SIGTERM", "SIGHUP")


class _Child:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        # Triton's interpreter would run in place of the compiler that a self-test is meant to test.
        variables = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, env=variables)

    def exchange(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        assert self.process.stdin is not None and self.process.stdout is not None
        request, logged = pickle.dumps((function, args)), os.fstat(self.log.fileno()).st_size
        watchdog = _start_timer(_SECONDS_FOR_A_CALL, self.process.kill)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            returned, value = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(logged)
            lines = self.log.read().decode("utf-8", "replace").strip().splitlines()
            raise ChildDiedError(status, lines[-1][:200] if lines else "") from None
        finally:
            watchdog.cancel()
        if not returned:
            raise ChildUnavailableError(value)
        return value

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:
            self.log.close()


_lock = threading.RLock()
_child: _Child | None = None
_idle: threading.Timer | None = None


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def call_in_child(function: Callable[..., R], *args: Any) -> R:
    """Return `function(*args)` from the child. `function` must be importable by name, and catch its own errors."""
    global _child, _idle
    with _lock:
        if _idle is not None:
            _idle.cancel()
        try:
            if _child is None or _child.parent != os.getpid():
                try:
                    _child = _Child()
                    _child.exchange(os.getpid, ())
                except (OSError, TypeError, ChildDiedError) as error:
                    raise ChildUnavailableError(first_line(error)) from error
            result = _child.exchange(function, args)
        except BaseException:
            dismiss_child()
            raise
        _idle = _start_timer(_IDLE_SECONDS, dismiss_child)
        return result


@atexit.register
def dismiss_child() -> None:
    """End the child to free its memory, on the device too. The next call starts another child."""
    global _child
    with _lock:
        if _child is not None and _child.parent == os.getpid():
            _child.close()
        _child = None


def serve() -> None:
    """The child's main loop, which answers the calls that arrive on stdin until the parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Whatever a library prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError):
        while request := pickle.load(sys.stdin.buffer):
            try:
                function, args = pickle.loads(request)
                reply = True, function(*args)
            except Exception as error:  # The parent decides what to do about it.
                reply = False, f"{type(error).__name__}: {first_line(error)}"
            pickle.dump(reply, replies)
            replies.flush()
