"""How far a run has come. A checkpoint holds this, the weights, the optimiser, the memory plan and the reference.

There is no random state or place in the data to store: dropout, sampling, the rows and the learning rate follow from
the seed and the step's number.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

# A step's line of metrics.jsonl.
Metrics = dict[str, Any]

# The fields that state.json has under "tally".
_STORED = (
    "step",
    "applied",
    "tokens",
    "first_eval_loss",
    "first_eval",
    "last",
    "is_logged",
    "objective",
    "gained_at",
    "findings",
)


@dataclass(frozen=True)
class Best:
    """The weights with the best held-out figure so far, on the CPU. A worker keeps only its shards."""

    step: int
    # Their held-out figures, such as "eval_loss".
    figures: Mapping[str, Any]
    weights: Mapping[str, Tensor]


@dataclass(frozen=True)
class TrainState:
    """Frozen, so that Ctrl-C can never leave it changed in part."""

    # The number of the last step that was applied, and how many were.
    step: int = 0
    applied: int = 0
    tokens: int = 0
    first_eval_loss: float | None = None
    # The last applied step's metrics. They are logged once its evaluation, if it has one, is over.
    last: Metrics = field(default_factory=dict)
    is_logged: bool = True
    best: Best | None = None
    # The steps since that one, whose loss or gradient was not finite.
    skipped: tuple[Metrics, ...] = ()
    # False once a row that the last update was made on has turned out to have no finite loss.
    weights_are_good: bool = True
    # The objective's other held-out figures from before step 1.
    first_eval: Metrics = field(default_factory=dict)
    # The objective's own state after that last step.
    objective: Mapping[str, Any] = field(default_factory=dict)
    # The last step whose evaluation beat all before it.
    gained_at: int = 0
    # On rank 0, a classifier's findings with their "step": those of the best weights, or else the latest.
    findings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def logged_steps(self) -> int:
        return self.step if self.is_logged else self.step - 1

    @property
    def steps_run(self) -> int:
        return self.step + len(self.skipped)

    @property
    def steps_skipped(self) -> int:
        return self.steps_run - self.applied

    def after(self, metrics: Metrics, objective: Mapping[str, Any]) -> "TrainState":
        if "skipped" in metrics:
            return replace(self, skipped=(*self.skipped, metrics))
        tokens = self.tokens + metrics["tokens"]
        moved = {"step": metrics["step"], "applied": self.applied + 1, "tokens": tokens, "last": metrics}
        return replace(self, **moved, objective=objective, is_logged=False, skipped=(), weights_are_good=True)

    def to_json(self) -> dict[str, Any]:
        best = self.best and {"step": self.best.step, **self.best.figures}
        return {"tally": {name: getattr(self, name) for name in _STORED}, "best": best}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], best_weights: Mapping[str, Tensor]) -> "TrainState":
        figures = dict(stored["best"] or {})
        return cls(**stored["tally"], best=Best(figures.pop("step"), figures, best_weights) if figures else None)
