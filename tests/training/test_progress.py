import io
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from anytune import progress
from anytune.hardware.selection import choose_device
from anytune.notices import notify
from anytune.progress import RowProgress, StepProgress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def display(monkeypatch):
    """A stand-in for a notebook's kernel."""
    display = MagicMock()
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object())))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    return display


def run_steps(clock, steps, done, last, seconds, **more):
    with StepProgress(steps, choose_device("cpu"), done) as bar:
        for step in range(done + 1, last + 1):
            clock.now += seconds
            bar.update({"step": step, "loss": 1.5, "tokens": 100, "seconds": seconds, **more})


def test_time_left_and_speed_after_a_resume(clock, capsys):
    run_steps(clock, 1000, done=900, last=907, seconds=2.0, margin=0.5, eval_accuracy=1.0)
    lines = [line.split("  ") for line in capsys.readouterr().err.splitlines()]
    assert [(x[0], x[2], x[4]) for x in lines] == [
        ("step 901/1000", "50 tokens/s", "0:03:18 left"),
        ("step 906/1000", "50 tokens/s", "0:03:08 left"),
        ("step 907/1000", "50 tokens/s", "0:03:06 left"),
    ]


def test_a_notebook_gets_one_output_that_is_updated_now_and_then(clock, display, capsys):
    run_steps(clock, 1000, done=0, last=1000, seconds=0.01, eval_loss=0.25)
    updates = display.return_value.update.call_args_list
    assert display.call_count == 1 and 10 < len(updates) < 25 and capsys.readouterr() == ("", "")
    assert updates[-1].args[0]["text/plain"].startswith("step 1000/1000  loss 1.5000  held-out 0.2500")
    assert '<progress value="1000" max="1000">' in updates[-1].args[0]["text/html"]


def test_rows_show_only_when_they_take_a_while_and_are_cleared(clock, display):
    with RowProgress(10, "answering", is_exact=True) as bar:
        bar.advance()
        assert not display.called
        clock.now += 4
        bar.advance()
    assert display.call_args.args[0]["text/plain"] == "answering  2/10 rows  0:00:16 left"
    assert display.return_value.update.call_args.args[0] == {"text/plain": ""}


def test_a_notice_under_a_terminals_bar_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with StepProgress(9, choose_device("cpu"), 4):
        notify("[/bold] :smile: \x1b[2J \u202eabc \ud800")
    shown = terminal.getvalue()
    assert "step 4/9" in shown and "Note: [/bold] :smile: \\x1b[2J \\u202eabc \\ud800" in shown
