"""The verdict, on curves that were made to show one thing each."""

import math
import random
import shlex

import pytest

from anytune.planner.schedule import Schedule
from anytune.runs.report.inputs import History
from anytune.runs.report.page import write_report
from anytune.runs.report.verdict import verdict_on
from tests.runs.reports import Page, save_run, step

SCHEDULE = Schedule("cosine", 1e-3, 60, 2, 60, 16, None, None)


def falling(end, speed, start=3.0):
    """A curve over the share of the learning rate that has been spent."""
    return lambda spent: end + (start - end) * math.exp(-speed * spent)


def turning(spent):
    return falling(1, 12)(spent) + spent**2


def run_with(folder, trained, held_out=None, every=6, epochs=1, goal="loss", rate=1, seed=0, kept=None, accuracy=None):
    rates, draw, lines = [SCHEDULE.lr(n) for n in range(1, 61)], random.Random(seed), []
    curves = {name: x for name, x in {f"eval_{goal}": held_out, "eval_accuracy": accuracy}.items() if x}
    for number in range(1, 61):
        before, after = (sum(rates[:end]) / sum(rates) for end in (number - 1, number))
        figures = {name: curve(after) for name, curve in curves.items() if number % every == 0}
        lines.append(step(number, lr=rates[number - 1], **{goal: trained(before) * draw.gauss(1, 0.06)}, **figures))
    first = {name: curve(0) for name, curve in curves.items()}
    record = {"first_eval_loss": first.pop("eval_loss", None), "first_eval": first, "data": {"rows_held_out": 100}}
    record |= {
        "audit": {"tokens": 60 * 300 // epochs},
        "for_verdict": {"lr_ratio": rate, "code": ["--metrics", "a.py:f"]},
    }
    record["classifier"] = accuracy and {"step": 60, "confusion": [], "mistakes": []}
    record |= {"metrics": ["accuracy"] * bool(accuracy), "summary": {"status": "finished", "result_step": kept}}
    return save_run(folder, lines, **record, rollouts={"rewards": ["own"]} if goal == "reward" else None)


SLOW, FAST, FLAT, MEMORISING = falling(0.5, 1), falling(1, 12), falling(3, 0), falling(0.02, 9)
RISING = falling(0.9, 12, start=0.1)


@pytest.mark.parametrize(
    ("curves", "kind", "command"),
    [
        ({"trained": FAST, "held_out": FAST}, "good", "chat"),
        ({"trained": FAST, "held_out": FAST, "every": 60}, "good", "chat"),
        ({"trained": SLOW, "held_out": SLOW}, "undertrained", "--continue-from"),
        ({"trained": SLOW, "held_out": SLOW, "every": 60, "rate": 0.1}, "undertrained", "--lr auto"),
        ({"trained": falling(0.002, 9), "held_out": falling(0.15, 6), "epochs": 3}, "good", "chat"),
        ({"trained": SLOW}, "undertrained", "--continue-from"),
        ({"trained": FAST}, "unknown", "eval"),
        ({"trained": MEMORISING, "held_out": turning, "epochs": 9}, "overfitted", "--keep-best"),
        ({"trained": MEMORISING, "held_out": turning, "epochs": 9, "kept": 6}, "overfitted", "chat"),
        ({"trained": MEMORISING, "held_out": turning, "epochs": 9, "every": 60}, "overfitted", "--keep-best"),
        ({"trained": MEMORISING, "held_out": turning, "epochs": 9, "accuracy": RISING}, "good", "predict"),
        ({"trained": MEMORISING, "held_out": falling(3.3, 9), "accuracy": RISING}, "good", "predict"),
        ({"trained": MEMORISING, "held_out": falling(4, 9), "accuracy": falling(0.9, 0, 0.9)}, "no better", "--lr"),
        ({"trained": falling(0.1, 3), "held_out": falling(1.4, 9), "epochs": 6, "every": 60}, "unknown", "--keep-best"),
        ({"trained": (x := lambda spent: turning(spent) + 5 * spent**4), "held_out": x, "kept": 6}, "diverged", "--lr"),
        ({"trained": FLAT, "held_out": FLAT, "rate": 0.01}, "no better", "--lr auto"),
        ({"trained": falling(7, 9), "held_out": falling(7, 9)}, "no better", "--lr 0.00033"),
        ({"trained": FAST, "held_out": FAST, "accuracy": falling(0.13, 9, 0.12)}, "no better", "--continue-from"),
        (
            {"trained": falling(0, 9), "held_out": falling(0.8, 3), "accuracy": falling(0.2, 9, 0.3)},
            "no better",
            "train",
        ),
        ({"trained": RISING, "held_out": RISING, "goal": "reward"}, "good", "chat"),
        ({"trained": (x := falling(2, 0.4, 0.1)), "held_out": x, "goal": "reward"}, "undertrained", "--continue-from"),
    ],
)
def test_each_kind_of_run_is_told_from_the_others(tmp_path, curves, kind, command):
    for seed in range(5):
        verdict = verdict_on(History(run_with(tmp_path / str(seed), **curves, seed=seed)))
        assert (verdict.kind, command in verdict.command) == (kind, True), verdict


@pytest.mark.parametrize(("accuracy", "kind"), [(0.52, "no better"), (0.8, "good")])
def test_the_accuracy_of_preferences_must_beat_chance(tmp_path, accuracy, kind):
    history = History(run_with(tmp_path / "run", FLAT, FLAT, accuracy=falling(accuracy, 9, 0)))
    history.has_feedback = True
    assert verdict_on(history).kind == kind


def test_the_report_opens_with_the_verdict_and_its_command_is_quoted(tmp_path):
    folder = run_with(tmp_path / "it's $(a) run", SLOW, SLOW, accuracy=falling(0.5, 2, 0.05))
    verdict = verdict_on(History(folder))
    assert verdict.figures == "On 100 held-out rows, the accuracy went from 5% to 44%, and the loss from 3.00 to 1.42."
    assert shlex.split(verdict.command) == ["anytune", "train", "--continue-from", str(folder), "--metrics", "a.py:f"]
    write_report([folder], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert text.index(verdict.judgement) < text.index("Held-out loss")


def test_a_run_that_has_not_finished_has_none(tmp_path):
    assert verdict_on(History(save_run(tmp_path / "run", summary={"status": "interrupted"}))) is None
