"""Says what a finished run's figures show: before and after, whether it is under- or overfitted, and what to try next.

A reward is turned into a cost, so that less is better on every curve here.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from anytune.hardware.host import shell_line
from anytune.notices import count
from anytune.runs.record import RECIPE_FILE
from anytune.runs.report.inputs import History, Values

Kind = Literal["good", "undertrained", "overfitted", "no better", "unknown"]

# A loss has not changed unless it has moved by this share of itself.
_LEAST_CHANGE = 0.02
# A curve is still falling if the second half of the learning made this share of its whole fall, or took this share off
# a loss that is not yet small. The halves are those of the summed learning rate, since any curve is flat where that
# has decayed.
_OF_THE_FALL, _OF_THE_LOSS, _SMALL_LOSS = 0.2, 0.25, 0.1
# A held-out loss has turned once it is this far above its lowest: by a share of that, and in nats.
_RISE, _LEAST_RISE = 0.1, 0.02
# Another rate is the first thing to try if the run's was so many times off `auto`.
_RATE_IS_OFF = 2.5
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    figures: str
    judgement: str
    command: str

    def __str__(self) -> str:
        return f"{self.figures}\n{self.judgement}\nNext: {self.command}"


def verdict_on(history: History) -> Verdict | None:
    """None unless the run has finished."""
    if history.summary.status != "finished" or not len(history.curve(history.goal)[0]):
        return None
    run = _Run(history)
    kind, judgement, command = run.judged() if run.has_held_out else run.judged_by_training()
    return Verdict(kind, run.figures(), judgement, shell_line(["anytune", *command]))


class _Run:
    def __init__(self, history: History) -> None:
        self.history, self.goal, self.folder = history, history.goal, str(history.folder)
        self.sign = -1 if self.goal == "reward" else 1
        self.trained, self.held_out = self._cost(self.goal), self._cost(f"eval_{self.goal}")
        self.has_held_out = self._has_ends(self.goal)
        self.metric = next(filter(self._has_ends, history.record.metrics), None)
        self.rows = history.record.data.rows_held_out or 0
        tenth = math.ceil(len(self.trained[1]) / 10)
        self.trained_ends = float(self.trained[1][0]), float(self.trained[1][-tenth:].mean())

    def _cost(self, column: str) -> tuple[Values, Values]:
        steps, values = self.history.curve(column)
        return steps, self.sign * values

    def _has_ends(self, name: str) -> bool:
        steps = self.history.curve(f"eval_{name}")[0]
        return len(steps) > 1 and steps[0] == 0

    def _ends(self, name: str) -> tuple[float, float]:
        """A held-out figure before training, and in the result."""
        steps, values = self.history.curve(f"eval_{name}")
        return float(values[0]), float(values[self.history.result_in(steps)])

    def figures(self) -> str:
        def change(name: str, ends: tuple[float, ...]) -> str:
            return "from {} to {}".format(*(f"{x:.0%}" if name == "accuracy" else f"{x:#.3g}" for x in ends))

        if not self.has_held_out:
            return (
                f"The training {self.goal} went {change(self.goal, tuple(self.sign * x for x in self.trained_ends))}."
            )
        goal = change(self.goal, self._ends(self.goal))
        what = (
            f"{self.metric} went {change(self.metric, self._ends(self.metric))}, and the {self.goal} {goal}"
            if self.metric
            else f"{self.goal} went {goal}"
        )
        return f"On {count(self.rows, 'held-out row')}, the {what}."

    def judged_by_training(self) -> tuple[Kind, str, list[str]]:
        lack = "No rows were held out, so nothing shows how it does on new ones"
        if self._is_training_unfinished():
            return "undertrained", f"That was still improving, so the run looks undertrained. {lack}.", self._more()
        return "unknown", f"{lack}.", ["eval", self.folder, "--data", "held_out.jsonl"]

    def judged(self) -> tuple[Kind, str, list[str]]:
        if cause := self._overfitting():
            if (step := self.history.earlier_result) is not None and self._gained(self.metric or self.goal):
                kept = f"Later steps overfitted, since {cause}, and the result is that of step {step:,}"
                return "overfitted", f"{kept}. More rows would help more than more steps.", self._use()
            command = self._again("--keep-best") if self.history.earlier_result is None else self._lower_rate()
            return "overfitted", f"The run looks overfitted, since {cause}. More rows would help most.", command
        if not self._gained(self.goal):
            is_worse = self.trained_ends[1] > self.trained_ends[0] and self.held_out[1][-1] > self.held_out[1][0]
            command = self._lower_rate() if is_worse and self._rate_ratio() > 1 / _RATE_IS_OFF else self._more()
            return "no better", f"By that {self.goal}, the result is no better than what it started from.", command
        if (is_unfinished := self._is_unfinished()) and not self._is_nearly_perfect():
            return "undertrained", f"The {self.goal} was still improving, so the run looks undertrained.", self._more()
        if self.metric and not (self._gained(self.metric) or self._is_nearly_perfect()):
            return (
                "no better",
                f"By {self.metric}, these rows do not show the result to be better than its start.",
                self._more(),
            )
        if self._is_nearly_perfect():
            return "good", "The result gets nearly all of them right, with no sign of overfitting.", self._use()
        if is_unfinished is None:
            return "unknown", "So few steps do not show whether more would help.", self._more()
        return "good", "That has levelled off, with no sign of overfitting.", self._use()

    def _noise(self, name: str, first: float, second: float) -> float:
        """The least difference between two values of a held-out figure that means anything."""
        if name == "loss" or not (0 <= first <= 1 and 0 <= second <= 1):
            return _LEAST_CHANGE * abs(first)
        # The standard error of a share.
        return math.sqrt((share := (first + second) / 2) * (1 - share) / max(self.rows, 1))

    def _gained(self, name: str) -> bool:
        first, last = self._ends(name)
        return (first - last if name == "loss" else last - first) > self._noise(name, first, last)

    def _is_nearly_perfect(self) -> bool:
        name = self.metric or next(iter(self.history.rewards), "")
        is_share = name in ("accuracy", "f1", "exact", "number", "json") and (
            self.metric or len(self.history.rewards) == 1
        )
        return bool(is_share) and _NEARLY_ALL <= self._ends(self.metric or self.goal)[1] <= 1

    def _overfitting(self) -> str:
        """The evidence that the model has fitted its training rows at the cost of others; "" if there is none."""
        (steps, costs), (start, end) = self.held_out, self.trained_ends
        if end > start - _LEAST_CHANGE * abs(start) or self._is_nearly_perfect():
            return ""
        if self.metric:
            # A classifier's loss rises as it grows surer of its few mistakes, which calibration undoes.
            values = self.history.curve(f"eval_{self.metric}")[1]
            if self._gained(self.metric) and values.max() - values[-1] <= 2 * self._noise(
                self.metric, values.max(), values[-1]
            ):
                return ""
        lowest, last = float(costs.min()), float(costs[-1])
        least = max(_RISE * abs(lowest), _LEAST_RISE, 2 * self._noise(self.goal, self.sign * lowest, self.sign * last))
        if last - lowest > least:
            turn = steps[costs.argmin()]
            return f"the held-out {self.goal} got worse after step {turn:,.0f} as the training {self.goal} got better"
        repeats = self.history.total("tokens") > 1.5 * (self.history.record.audit.tokens or math.inf)
        if self.goal == "loss" and repeats and last > 2 * end + _LEAST_RISE and start - end > 2 * (costs[0] - last):
            return f"the loss on its training rows fell much further, to {end:#.3g}"
        return ""

    def _learned_by(self, steps: Values) -> Values:
        """For each step, the share of the summed learning rate that had been spent by its end."""
        known, rates = self.history.curve("lr")
        return (
            np.interp(steps, [0, *known], [0, *np.cumsum(rates) / rates.sum()])
            if rates.sum() > 0
            else steps / steps[-1]
        )

    def _is_unfinished(self) -> bool | None:
        """Whether the run was still learning at its end; None if it was too short to tell."""
        steps, costs = self.held_out
        if len(steps) < 4:
            return self._is_training_unfinished()
        middle = float(np.interp(0.5, self._learned_by(steps), costs))
        return self._falls(
            costs[0], middle, costs[-1], self._noise(self.goal, self.sign * middle, self.sign * costs[-1])
        )

    def _is_training_unfinished(self) -> bool | None:
        steps, costs = self.trained
        # A step's loss is taken before its update.
        learned = self._learned_by(steps - 1)
        middle, late = costs[abs(learned - 0.5) <= 0.2], costs[learned >= 0.85]
        if min(len(middle), len(late)) < 2:
            return None
        # Neighbouring steps differ by their rows far more than by what was learned between them.
        deviation = float(np.median(np.abs(np.diff(costs[learned >= 0.3]))))
        return self._falls(
            costs[0], middle.mean(), late.mean(), 2 * deviation * math.sqrt(1 / len(middle) + 1 / len(late))
        )

    def _falls(self, first: float, middle: float, last: float, noise: float) -> bool:
        is_steep = middle - last > _OF_THE_FALL * (first - last)
        return bool(
            middle - last > noise and (is_steep or (last > _SMALL_LOSS and middle - last > _OF_THE_LOSS * middle))
        )

    def _rate_ratio(self) -> float:
        return rates.used / rates.auto if (rates := self.history.record.rates) else 1.0

    def _again(self, *flags: str) -> list[str]:
        return ["train", str(self.history.folder / RECIPE_FILE), *flags, "--out", f"{self.folder}-again"]

    def _more(self) -> list[str]:
        faster = ["--lr", "auto"] * (self._rate_ratio() <= 1 / _RATE_IS_OFF)
        return ["train", "--continue-from", self.folder, *faster]

    def _lower_rate(self) -> list[str]:
        used = self.history.curve("lr")[1].max(initial=0)
        return self._again("--lr", "auto" if self._rate_ratio() >= _RATE_IS_OFF or not used else f"{used / 3:.2g}")

    def _use(self) -> list[str]:
        if self.history.record.classifier:
            return ["predict", self.folder, "--data", "new.csv", "--out", "answers.csv"]
        return ["chat", self.folder]
