"""Each trainer in a process of its own, taking one step whenever it is told to."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

from anytune.hardware.device import wait_for
from anytune.hardware.memory import peak_bytes
from anytune.hardware.precision import planned_arithmetic
from anytune.models.quiet import quiet_transformers
from anytune.training import job
from anytune.training.loop import run_steps
from benchmarks.workload import Workload

# A trainer calls this with each step's loss, and it returns when the next step may start.
EndStep = Callable[[float], None]
Trainer = Callable[[job.Job, EndStep], None]


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    peak_bytes: int


class RunnerError(Exception):
    pass


def train_anytune(checked: job.Job, end_step: EndStep) -> None:
    with planned_arithmetic(checked.device):
        stepper, _, schedule, _ = job.prepare(checked)
        for metrics in run_steps(stepper, checked.splits, schedule):
            end_step(metrics["loss"])


def _serve(trainer: Trainer, workload: Workload, pipe: Connection) -> None:
    started = time.perf_counter()

    def end_step(loss: float) -> None:
        nonlocal started
        wait_for(checked.device.torch_device)
        pipe.send(Step(time.perf_counter() - started, loss, peak_bytes(checked.device)))
        pipe.recv()
        started = time.perf_counter()

    with tempfile.TemporaryDirectory() as out, quiet_transformers():
        try:
            checked = workload.checked_job(out)
            trainer(checked, end_step)
        except EOFError:
            pass  # The race is over.
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")


class Runner:
    """Creating one loads the model and takes the warm-up step."""

    def __init__(self, name: str, trainer: Trainer, workload: Workload) -> None:
        self.name, self.steps = name, []
        context = multiprocessing.get_context("spawn")
        self._pipe, child = context.Pipe()
        self._process = context.Process(target=_serve, args=(trainer, workload, child), daemon=True)
        self._process.start()
        child.close()
        self.warm_up = self._receive()

    def step(self) -> None:
        self._pipe.send(None)
        self.steps.append(self._receive())

    def _receive(self) -> Step:
        try:
            result = self._pipe.recv()
        except EOFError:
            result = "its process died"
        if not isinstance(result, Step):
            raise RunnerError(f"{self.name} failed: {result}")
        return result

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pipe.close()
        self._process.join()
