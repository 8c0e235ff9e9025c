"""Progress: a bar on a terminal, one output that is updated in a notebook, and plain lines in a log."""

import html
import importlib
import math
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from anytune.hardware.device import Device
from anytune.hardware.memory import peak_bytes
from anytune.notices import say, stderr


class _Lines:
    """Plain lines, for a log file or a pipe."""

    seconds_between_frames = 10.0

    def show(self, line: str, done: int) -> None:
        say(line)

    def close(self) -> None:
        """Lines need no closing."""


class _TerminalBar:
    seconds_between_frames = 0.1

    def __init__(self, total: int | None, transient: bool) -> None:
        columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        console = Console(file=stderr(), force_jupyter=False)
        self._bar = Progress(
            *columns, console=console, refresh_per_second=2, redirect_stdout=False, transient=transient
        )
        self._task = self._bar.add_task("", total=total)

    def show(self, line: str, done: int) -> None:
        self._bar.update(self._task, completed=done, description=line)
        self._bar.start()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class _NotebookBar:
    """A bar in a notebook output of its own, so that notes appear below the bar. It needs no widgets."""

    seconds_between_frames = 0.5

    def __init__(self, total: int | None, transient: bool) -> None:
        self._total, self._transient = total, transient
        self._output: Any = None

    def show(self, line: str, done: int) -> None:
        bar = f'<progress value="{done}" max="{self._total}"></progress> ' if self._total else ""
        self._send({"text/plain": line, "text/html": f'{bar}<samp style="white-space: pre">{html.escape(line)}</samp>'})

    def close(self) -> None:
        if self._transient and self._output is not None:
            self._send({"text/plain": ""})

    def _send(self, forms: dict[str, str]) -> None:
        if self._output is None:
            self._output = importlib.import_module("IPython.display").display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def _in_notebook() -> bool:
    # Jupyter's and Colab's shells have a kernel, and IPython in a terminal has none.
    return "IPython" in sys.modules and getattr(sys.modules["IPython"].get_ipython(), "kernel", None) is not None


class _Progress:
    """Picks the display for where the program runs. A `transient` bar is erased when the work ends."""

    def __init__(self, total: int | None, transient: bool) -> None:
        self._display: _NotebookBar | _TerminalBar | _Lines
        if _in_notebook():
            self._display = _NotebookBar(total, transient)
        else:
            self._display = _TerminalBar(total, transient) if stderr().isatty() else _Lines()
        self._started = self._last_frame = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._display.close()

    def _frame_is_due(self, now: float) -> bool:
        if is_due := now - self._last_frame >= self._display.seconds_between_frames:
            self._last_frame = now
        return is_due

    def _time_left(self, now: float, done: int, to_do: int) -> str:
        return f"{timedelta(seconds=round((now - self._started) / done * to_do))} left"


class RowProgress(_Progress):
    """Progress through rows, such as while tokenising. Nothing is shown for work that ends quickly."""

    _QUIET_SECONDS, _ROWS_FOR_AN_ESTIMATE = 0.5, 100

    def __init__(
        self, most_rows: int | None, doing: str = "tokenising", is_exact: bool = False, noun: str = "rows"
    ) -> None:
        """`is_exact` says that there will be exactly `most_rows` rows, so that the time left can be shown."""
        super().__init__(most_rows, transient=True)
        self._noun = noun
        self._doing, self._rows, self._total = doing, 0, most_rows if is_exact else None

    def advance(self) -> None:
        self._rows += 1
        now = time.monotonic()
        if now - self._started < self._QUIET_SECONDS or not self._frame_is_due(now):
            return
        if self._total is None:
            figures = f"{self._rows:,} rows  {self._rows / (now - self._started):,.0f} rows/s"
        else:
            figures = f"{self._rows:,}/{self._total:,} {self._noun}"
            # Rows end a batch at a time, so the first few say little of the rate.
            if self._rows >= min(self._total / 5, self._ROWS_FOR_AN_ESTIMATE):
                figures += f"  {self._time_left(now, self._rows, self._total - self._rows)}"
        self._display.show(f"{self._doing}  {figures}", self._rows)


class StepProgress(_Progress):
    """Progress through training: the step, the loss, speed, memory and the time left."""

    def __init__(self, steps: int, device: Device, done_steps: int = 0, metric_names: Sequence[str] = ()) -> None:
        """`done_steps` were trained before a resume, and so do not count for the speed and the time left."""
        super().__init__(steps, transient=False)
        self.steps, self.device, self._done_before = steps, device, done_steps
        self._tokens, self._seconds, self._metric_names = 0.0, 0.0, metric_names
        self._last_frame, self._held_out = -math.inf, ""
        self._unshown: Mapping[str, Any] | None = None

    def __enter__(self) -> Self:
        if not isinstance(self._display, _Lines):
            self._display.show(f"step {self._done_before}/{self.steps}", self._done_before)
        return self

    def __exit__(self, *_: object) -> None:
        if self._unshown is not None:
            self._show(self._unshown)
        super().__exit__()

    def update(self, metrics: Mapping[str, Any]) -> None:
        """Take in a step's line of metrics.jsonl. A reward is shown in place of the loss, which then says little."""
        self._tokens += metrics["tokens"]
        self._seconds += metrics["seconds"]
        self._unshown, held_out = metrics, held_out_summary(metrics, self._metric_names)
        # A line for each evaluation would fill a notebook.
        stays_in_bar = isinstance(self._display, _NotebookBar)
        if held_out and stays_in_bar:
            self._held_out = f"  held-out {held_out.removeprefix('loss ')}"
        if self._frame_is_due(time.monotonic()) or metrics["step"] == self.steps:
            self._show(metrics)
        if held_out and not stays_in_bar:
            say(f"step {metrics['step']}/{self.steps}  held-out {held_out}")

    def _show(self, metrics: Mapping[str, Any]) -> None:
        step, self._unshown = metrics["step"], None
        summary = "skipped" if metrics["loss"] is None else _summary(metrics)
        left = self._time_left(time.monotonic(), step - self._done_before, self.steps - step)
        line = (
            f"step {step}/{self.steps}  {summary}{self._held_out}  "
            f"{self._tokens / self._seconds:,.0f} tokens/s  {peak_bytes(self.device) / 2**30:.1f} GiB  {left}"
        )
        self._display.show(line, step)


def held_out_summary(metrics: Mapping[str, Any], metric_names: Sequence[str] = ()) -> str:
    """The chief held-out figures in a line of metrics; "" if it has none."""
    return _summary(
        {key.removeprefix("eval_"): x for key, x in metrics.items() if key.startswith("eval_")}, metric_names
    )


def _summary(metrics: Mapping[str, Any], metric_names: Sequence[str] = ()) -> str:
    forms = {"loss": ".4f"} if metrics.get("reward") is None else {"reward": ".3f"}
    if metrics.get(next(iter(forms))) is None:
        return ""
    forms |= dict.fromkeys(metric_names, ".3f") | {"accuracy": ".0%", "completion_tokens": ",.0f"}
    shown = {key: format(metrics[key], form) for key, form in forms.items() if metrics.get(key) is not None}
    return ", ".join(f"{'length' if key == 'completion_tokens' else key} {text}" for key, text in shown.items())
