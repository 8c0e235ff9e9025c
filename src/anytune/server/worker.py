"""Runs the engines in one thread, for jobs that come from the event loop's thread."""

import asyncio
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress

from anytune.errors import first_line
from anytune.inference.engine.rows import Request, Row
from anytune.inference.engine.scheduler import Engine
from anytune.notices import notify

# While idle, the worker looks this often whether it should stop. On Windows, Ctrl-C also waits for that.
_IDLE_SECONDS = 0.2


class Job:
    """The completions of one HTTP request. Its handler reads the rows as they grow, so no events pile up for it."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.engine, self.requests = engine, requests
        # Empty until the worker has taken the job.
        self.rows: list[Row] = []
        self.failure = ""
        self._changed, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def wake(self) -> None:
        # The loop has closed if the server is stopping.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._changed.set)

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()


class Worker:
    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[tuple[Callable[[Job], None], Job]] = queue.SimpleQueue()
        self._job_of: dict[Row, Job] = {}

    def submit(self, job: Job) -> None:
        self._orders.put((self._start, job))

    def cancel(self, job: Job) -> None:
        """Free whatever the job still holds."""
        self._orders.put((self._end, job))

    def _start(self, job: Job) -> None:
        job.rows = list(map(job.engine.add, job.requests))
        self._job_of |= dict.fromkeys(job.rows, job)

    def _end(self, job: Job) -> None:
        for row in job.rows:
            job.engine.cancel(row)
            self._job_of.pop(row, None)
        job.wake()

    def run(self, goes_on: Callable[[], bool]) -> None:
        """Give each engine that has work a step in turn."""
        while goes_on():
            with suppress(queue.Empty):
                while True:
                    order, job = self._orders.get(block=not self._job_of, timeout=_IDLE_SECONDS)
                    order(job)
            for engine in dict.fromkeys(job.engine for job in self._job_of.values()):
                self._step(engine)

    def _step(self, engine: Engine) -> None:
        try:
            rows = engine.step()
        except Exception as error:  # Any model's own code may run here, and the server outlives a request.
            failure = f"{type(error).__name__}: {first_line(error)}"
            notify(f"generation failed, and so did the requests that this model had: {failure}.")
            for job in {job for job in self._job_of.values() if job.engine is engine}:
                job.failure = failure
                self._end(job)
            return
        for job in {self._job_of.pop(row) if row.is_done else self._job_of[row] for row in rows}:
            job.wake()
