"""Each trainer in a process of its own, taking one step whenever it is told to."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_SECONDS_TO_EXIT = 30
_LAST_LINES = 24


@dataclass(frozen=True)
class Trainer:
    name: str
    # It answers through `benchmarks.turns`.
    module: str
    python: str = sys.executable


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    peak_bytes: int
    # The mean tokens in a completion, where the trainer samples.
    sampled: float | None = None


class RunnerError(Exception):
    pass


class Process:
    """A trainer's process, which reads lines and answers with lines of JSON."""

    def __init__(self, trainer: Trainer, *arguments: object) -> None:
        self.name, self._log = trainer.name, tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        self._process = subprocess.Popen(
            [trainer.python, "-m", trainer.module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            bufsize=0,
        )

    def send(self, line: str) -> None:
        with suppress(OSError):  # `receive` reports a dead process.
            self._process.stdin.write(line.encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode("utf-8", "replace").strip().splitlines()[-_LAST_LINES:]
        raise RunnerError("\n  ".join([f"{self.name} stopped with status {status}:", *last_words]))

    def close(self) -> None:
        self._process.stdin.close()
        try:
            self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


class Runner(Process):
    """Creating one loads the model and takes the warm-up step. `orders` is the dataclass that its module reads."""

    def __init__(self, trainer: Trainer, orders: Any) -> None:
        self.orders = orders
        self.steps: list[Step] = []
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "orders.json")
            file.write_text(json.dumps(dataclasses.asdict(orders)), encoding="utf-8")
            super().__init__(trainer, file)
            try:
                self.facts = self.receive()
                self.warm_up = Step(**self.receive())
            except BaseException:
                self.close()
                raise

    def step(self) -> float:
        """Take a step, and return its seconds."""
        self.send("")
        self.steps.append(Step(**self.receive()))
        return self.steps[-1].seconds
