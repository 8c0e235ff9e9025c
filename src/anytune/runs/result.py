"""What `anytune.train` returns. `import anytune` loads this module, so it imports little."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# It gets each line of metrics, and returns True to stop the run.
OnStep = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Run:
    """A finished run, as `anytune.train` returns it. `PeftModel.from_pretrained` and the commands take its path."""

    path: Path
    # Optimiser steps taken.
    steps: int
    # The mean loss over the last step's trained tokens.
    loss: float
    # The held-out loss of the result, if there were held-out rows.
    eval_loss: float | None
    # For GRPO: the last step's mean reward, and the result's on any held-out prompts.
    reward: float | None = None
    eval_reward: float | None = None
    # All held-out figures of the result, such as "loss" and "accuracy".
    metrics: Mapping[str, float | None] = field(default_factory=dict, compare=False)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, one for each step."""
        from anytune.runs.record import METRICS_FILE, parse_step

        with (self.path / METRICS_FILE).open("rb") as file:
            return list(filter(None, map(parse_step, file)))

    @property
    def verdict(self) -> str:
        """What the figures say of the run, and the command to try next. Empty if the run was stopped."""
        from anytune.runs.report.inputs import History
        from anytune.runs.report.verdict import verdict_on

        return str(verdict_on(History(self.path)) or "")

    def _repr_html_(self) -> str:
        """A notebook shows the verdict and the curves."""
        from anytune.runs.report.page import notebook_output

        return notebook_output(self.path)

    def __fspath__(self) -> str:
        return str(self.path)
