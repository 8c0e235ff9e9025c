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


@dataclass(frozen=True)
class Trainer:
    name: str
    # Run with a JSON file as its argument. It answers through `benchmarks.turns`.
    module: str
    python: str = sys.executable


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    peak_bytes: int


class RunnerError(Exception):
    pass


class Runner:
    """Creating one loads the model and takes the warm-up step. `orders` is the dataclass that its module reads."""

    def __init__(self, trainer: Trainer, orders: Any) -> None:
        self.name, self.orders = trainer.name, orders
        self.steps: list[Step] = []
        self._folder = tempfile.TemporaryDirectory()
        file, self._log = Path(self._folder.name, "orders.json"), Path(self._folder.name, "log")
        file.write_text(json.dumps(dataclasses.asdict(orders)), encoding="utf-8")
        paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [trainer.python, "-m", trainer.module, file],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                bufsize=0,
            )
        try:
            self.facts = self._receive()
            self.warm_up = Step(**self._receive())
        except BaseException:
            self.close()
            raise

    def step(self) -> float:
        """Take a step, and return its seconds."""
        with suppress(OSError):  # A dead process is reported below.
            self._process.stdin.write(b"\n")
        self.steps.append(Step(**self._receive()))
        return self.steps[-1].seconds

    def _receive(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        last_words = self._log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-12:]
        raise RunnerError("\n  ".join([f"{self.name} stopped with status {status}:", *last_words]))

    def close(self) -> None:
        self._process.stdin.close()
        try:
            self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
