"""Says what a finished run's figures show: before and after, whether it is under- or overfitted, and what to try next.

A reward is turned into a cost, so that less is better on every curve here.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from anytune.hardware.host import shell_line
from anytune.notices import count
from anytune.recipe.functions import BUILT_IN_METRICS, BUILT_IN_REWARDS
from anytune.runs.record import RECIPE_FILE
from anytune.runs.report.inputs import History, Values
from anytune.runs.report.plots import smoothed

Kind = Literal["good", "undertrained", "overfitted", "diverged", "no better", "unknown"]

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
# Training rows have little left to teach once their loss is this share of the held-out loss.
_FITTED = 0.2
# With fewer, the slope is taken from the training curve.
_LEAST_EVALUATIONS = 4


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
        self.settings = history.record.for_verdict
        self.repeats = history.total("tokens") > 1.5 * (history.record.audit.tokens or math.inf)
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
        has_gained = self._gained(self.goal) or (self.metric is not None and self._gained(self.metric))
        trained = smoothed(self.trained[1])
        is_back_up = self.trained_ends[1] - trained.min() > (trained[0] - trained.min()) / 2
        if has_gained and is_back_up and self._has_turned(self.held_out[1]):
            return "diverged", f"Both the training and the held-out {self.goal} got worse again.", self._lower_rate()
        if cause := self._overfitting():
            if (step := self.history.earlier_result) is not None and has_gained:
                kept = f"Later steps overfitted, since {cause}, and the result is that of step {step:,}"
                return "overfitted", f"{kept}. More rows would help more than more steps.", self._use()
            command = self._lower_rate() if self.settings.keeps_best else self._again("--keep-best")
            return "overfitted", f"The run looks overfitted, since {cause}. More rows would help most.", command
        if not has_gained:
            is_worse = self.held_out[1][-1] > self.held_out[1][0] and self.settings.lr_ratio > 1 / _RATE_IS_OFF
            command = self._lower_rate() if is_worse else self._more()
            return "no better", "These rows do not show the result to be better than its start.", command
        return self._judged_by_slope()

    def _judged_by_slope(self) -> tuple[Kind, str, list[str]]:
        if self._is_nearly_perfect():
            return "good", "The result gets nearly all of them right.", self._use()
        if self.metric and not self._gained(self.metric):
            return "no better", f"By {self.metric}, these rows do not show the result to be better.", self._more()
        has_curve = len(self.held_out[0]) >= _LEAST_EVALUATIONS
        is_unfinished = self._is_unfinished() if has_curve else self._is_training_unfinished()
        # On rows that it has seen before, a model also improves by memorising.
        if (
            is_unfinished
            and not has_curve
            and self.repeats
            and self.held_out[1][-1] > self._above(self.trained_ends[1])
        ):
            return (
                "unknown",
                "So few evaluations do not show whether the last steps helped.",
                self._again("--keep-best"),
            )
        if is_unfinished and self.goal == "loss" and self.trained_ends[1] < _FITTED * self.held_out[1][-1]:
            return (
                "good",
                "It has learned its training rows, so more rows would help more than more steps.",
                self._use(),
            )
        if is_unfinished:
            curve = f"{'held-out' if has_curve else 'training'} {self.goal}"
            return "undertrained", f"The {curve} was still improving, so the run looks undertrained.", self._more()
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
        if name == "accuracy" and self.history.has_feedback:
            # Against a reference all pairs start as ties, and any update breaks half of those the right way.
            first = first or 0.5
        return (first - last if name == "loss" else last - first) > self._noise(name, first, last)

    def _is_nearly_perfect(self) -> bool:
        names = [self.metric] if self.metric else self.history.rewards
        is_share = len(names) == 1 and names[0] in (*BUILT_IN_METRICS, *BUILT_IN_REWARDS)
        return is_share and _NEARLY_ALL <= self._ends(self.metric or self.goal)[1] <= 1

    def _above(self, cost: float) -> float:
        """The least cost that is clearly worse than this one."""
        return cost + max(_RISE * abs(cost), _LEAST_RISE, 2 * self._noise(self.goal, abs(cost), abs(cost)))

    def _has_turned(self, costs: Values) -> bool:
        return bool(costs[-1] > self._above(costs.min()))

    def _overfitting(self) -> str:
        """The evidence that the model has fitted its training rows at the cost of others; "" if there is none."""
        (steps, costs), (start, end) = self.held_out, self.trained_ends
        if end > start - _LEAST_CHANGE * abs(start) or self._is_nearly_perfect():
            return ""
        if self.metric and (self.history.record.classifier or self._gained(self.metric)):
            # A classifier's loss rises as it grows surer of its few mistakes, which calibration undoes.
            best, last = (values := self.history.curve(f"eval_{self.metric}")[1]).max(), values[-1]
            if best - last <= 2 * self._noise(self.metric, best, last):
                return ""
        if self._has_turned(costs):
            turn = f"after step {steps[costs.argmin()]:,.0f} " * bool(costs.argmin())
            return f"the held-out {self.goal} got worse {turn}as the training {self.goal} got better"
        is_far_above = costs[-1] > 2 * end + _LEAST_RISE and start - end > 2 * (costs[0] - costs[-1])
        if self.goal == "loss" and self.repeats and is_far_above:
            return f"the loss on its training rows fell much further, to {end:#.3g}"
        return ""

    def _learned_by(self, steps: Values) -> Values:
        """For each step, the share of the summed learning rate that had been spent by its end."""
        known, rates = self.history.curve("lr")
        return np.interp(steps, [0, *known], [0, *np.cumsum(rates) / (rates.sum() or 1)])

    def _is_unfinished(self) -> bool:
        steps, costs = self.held_out
        middle = float(np.interp(0.5, self._learned_by(steps), costs))
        return self._falls(costs[0], middle, costs[-1], self._noise(self.goal, abs(middle), abs(costs[-1])))

    def _is_training_unfinished(self) -> bool | None:
        """None if the run was too short to tell."""
        steps, costs = self.trained
        # A step's loss is taken before its update.
        learned = self._learned_by(steps - 1)
        middle, late = costs[abs(learned - 0.5) <= 0.2], costs[learned >= 0.85]
        if min(len(middle), len(late)) < 2:
            return None
        # Neighbouring steps differ by their rows far more than by what was learned between them.
        deviation = float(np.median(np.abs(np.diff(costs[learned >= 0.3]))))
        noise = 2 * deviation * math.sqrt(1 / len(middle) + 1 / len(late))
        return self._falls(costs[0], middle.mean(), late.mean(), noise)

    def _falls(self, first: float, middle: float, last: float, noise: float) -> bool:
        is_steep = middle - last > _OF_THE_FALL * (first - last)
        return bool(
            middle - last > noise and (is_steep or (last > _SMALL_LOSS and middle - last > _OF_THE_LOSS * middle))
        )

    def _again(self, *flags: str) -> list[str]:
        rollouts = ["--save-rollouts", f"{self.folder}-again.jsonl"] * self.settings.saves_rollouts
        recipe = str(self.history.folder / RECIPE_FILE)
        return ["train", recipe, *flags, *self.settings.code, *rollouts, "--out", f"{self.folder}-again"]

    def _more(self) -> list[str]:
        faster = ["--lr", "auto"] * (self.settings.lr_ratio <= 1 / _RATE_IS_OFF)
        return ["train", "--continue-from", self.folder, *faster, *self.settings.code]

    def _lower_rate(self) -> list[str]:
        used = self.history.curve("lr")[1].max(initial=0)
        return self._again("--lr", "auto" if self.settings.lr_ratio >= _RATE_IS_OFF or not used else f"{used / 3:.2g}")

    def _use(self) -> list[str]:
        if self.history.record.classifier:
            return ["predict", self.folder, "--data", "new.csv", "--out", "answers.csv"]
        return ["chat", self.folder]
