"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from anytune.hardware.device import Device
from anytune.hardware.memory import peak_bytes
from anytune.notices import say

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 10, 0.5


def _new_bar(transient: bool = False) -> Progress:
    columns, console = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)), Console(stderr=True)
    return Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, transient=transient)


class RowProgress:
    """Of preparing the data. It shows nothing unless that takes a while."""

    def __init__(self, most_rows: int | None) -> None:
        self._most_rows, self._rows = most_rows, 0
        self._started = self._last_line = time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self) -> None:
        self._rows += 1
        now = time.monotonic()
        if now - self._last_line < (_SECONDS_BETWEEN_FRAMES if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES):
            return
        self._last_line = now
        line = f"tokenising  {self._rows:,} rows  {self._rows / (now - self._started):,.0f} rows/s"
        if not sys.stderr.isatty():
            say(line)
            return
        if self._bar is None:
            self._bar = _new_bar(transient=True)
            self._bar.add_task(line, total=self._most_rows)
            self._bar.start()
        self._bar.update(TaskID(0), completed=self._rows, description=line)


class StepProgress:
    def __init__(self, steps: int, device: Device) -> None:
        self.steps, self.device = steps, device
        self._tokens = self._seconds = 0.0
        self._started, self._last_line = time.monotonic(), -float("inf")
        self._bar = None
        if sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task(f"step 0/{steps}", total=steps)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, metrics: Mapping[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self._tokens += metrics["tokens"]
        self._seconds += metrics["seconds"]
        left = timedelta(seconds=round((now - self._started) / step * (self.steps - step)))
        loss = "skipped" if metrics["loss"] is None else f"loss {metrics['loss']:.4f}"
        line = (
            f"step {step}/{self.steps}  {loss}  {self._tokens / self._seconds:,.0f} tokens/s  "
            f"{peak_bytes(self.device) / 2**30:.1f} GiB  {left} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=line)
        elif step == self.steps or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(line)
        if metrics.get("eval_loss") is not None:
            say(f"step {step}/{self.steps}  held-out loss {metrics['eval_loss']:.4f}")
