"""Calls the user's reward functions and tools, plain or async, and gives up on one that hangs."""

import asyncio
import concurrent.futures
import functools
import inspect
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from anytune.errors import UserCodeError, first_line

# What messages call a call, such as "reward 'f', on data.jsonl, line 3,", and the call itself.
UserCall = tuple[str, Callable[[], Any]]


class _Overdue(BaseException):
    """Not an Exception, so that a function which catches its own errors still ends."""


def results_of(calls: Sequence[UserCall], seconds: float) -> list[Any]:
    """Plain functions run in turn, and async ones all at once. Raises UserCodeError for the first that fails."""
    results: list[Any] = []
    try:
        for what, work in calls:
            with _explained(what, seconds):
                result = _call(work, seconds)
            results.append(_started(result) if inspect.isawaitable(result) else result)
        for index, (what, _) in enumerate(calls):
            if isinstance(results[index], concurrent.futures.Future):
                with _explained(what, seconds):
                    results[index] = _ended(results[index], seconds)
        return results
    finally:
        for future in (x for x in results if isinstance(x, concurrent.futures.Future)):
            future.cancel()


@contextmanager
def _explained(what: str, seconds: float) -> Iterator[None]:
    try:
        yield
    except _Overdue:
        raise UserCodeError(f"{what} did not return within {seconds:g} s. Mend it, or raise --call-timeout.") from None
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # The function is the user's program.
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})"
        raise UserCodeError(f"{what} raised {cause}.") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop lasts, since async clients belong to the first that they meet. A notebook's own is busy with us."""
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


def _started(awaitable: Awaitable[Any]) -> concurrent.futures.Future[Any]:
    async def awaited() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


def _ended(future: concurrent.futures.Future[Any], seconds: float) -> Any:
    if concurrent.futures.wait([future], seconds).not_done:
        # The function may have blocked the loop for good.
        _event_loop.cache_clear()
        raise _Overdue
    return future.result()


def _call(work: Callable[[], Any], seconds: float) -> Any:
    """A function stays in the main thread where that can be interrupted, since many set an alarm of their own."""
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        with _interrupted_after(seconds):
            return work()

    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return _ended(future, seconds)


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """A thread wakes a function that waits. A timer of CPU time stops one that holds the GIL, as a regex does."""
    deadline, is_over, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def check(*_: object) -> None:
        if not is_over.is_set() and time.monotonic() >= deadline:
            raise _Overdue

    def wake() -> None:
        while not is_over.wait(max(deadline - time.monotonic(), 0.1)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    with ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, check) or signal.SIG_DFL)
        undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        (waker := threading.Thread(target=wake, daemon=True)).start()
        undo.callback(waker.join)
        try:
            yield
            # A bare `except` may have swallowed the interruption.
            check()
        finally:
            is_over.set()
