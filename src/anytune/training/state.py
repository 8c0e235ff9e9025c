"""All that training has come to, and how it goes into a checkpoint and comes back.

There is no random state or place in the data to store: dropout, the rows and the rate follow from the seed and the
step's number.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anytune.models.adapters.lora import Lora
from anytune.planner.footprint import state_bytes
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.checkpoints import BEST_FILE, OPTIMIZER_FILE, STATE_FILE, Checkpoint
from anytune.runs.folder import RunFolder
from anytune.runs.tensor_files import read_tensors, write_tensors
from anytune.training.stepper import Stepper, Stored

Metrics = dict[str, Any]


def checkpoint_bytes(lora: Lora, recipe: Recipe) -> int:
    """The weights in fp32, any best ones, and the optimiser's state."""
    sizes = [tensor.numel() for tensor in lora.trained_tensors().values()]
    return 4 * (1 + recipe.keep_best) * sum(sizes) + state_bytes(recipe.optimizer, sizes)


@dataclass(frozen=True)
class Tally:
    """The run up to the last step that was applied."""

    step: int = 0
    applied: int = 0
    tokens: int = 0
    first_eval_loss: float | None = None
    # That step's line of metrics. It is logged once its evaluation, if it has one, is over.
    last: Metrics = field(default_factory=dict)
    is_logged: bool = True

    @property
    def logged_steps(self) -> int:
        return self.step if self.is_logged else self.step - 1

    def after(self, metrics: Metrics) -> "Tally":
        tokens = self.tokens + metrics["tokens"]
        return replace(
            self, step=metrics["step"], applied=self.applied + 1, tokens=tokens, last=metrics, is_logged=False
        )


@dataclass(frozen=True)
class Best:
    """The weights with the lowest held-out loss so far, on the CPU."""

    step: int
    eval_loss: float
    weights: Stored


@dataclass
class State:
    stepper: Stepper
    lora: Lora
    tally: Tally = field(default_factory=Tally)
    best: Best | None = None
    # Of the processes before this one.
    earlier_seconds: float = 0.0

    def note_if_best(self, step: int, eval_loss: float) -> None:
        if self.best is None or eval_loss < self.best.eval_loss:
            self.best = Best(step, eval_loss, self.stepper.copy_of_weights())

    def write_result(self, folder: RunFolder, path: Path) -> None:
        folder.write_result(path, self.stepper.network.model, self.lora, self.stepper.sharded_weights())

    def save(self, folder: RunFolder, plan: Mapping[str, Any], seconds: float) -> None:
        best = self.best and {"step": self.best.step, "eval_loss": self.best.eval_loss}
        state = {"tally": dataclasses.asdict(self.tally), "seconds": seconds, "best": best, "plan": plan}
        self.stepper.compare_replicas()
        with folder.checkpoints.writing(self.tally.step) as path:
            self.write_result(folder, path)
            write_tensors(path / OPTIMIZER_FILE, self.stepper.moments())
            if self.best is not None:
                write_tensors(path / BEST_FILE, self.best.weights)
            atomic.write_json(path / STATE_FILE, state | {"loss_scale": self.stepper.scaling, "record": folder.record})

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the weights and the plan, which a job starts from."""
        state = checkpoint.state()
        self.tally, self.earlier_seconds = Tally(**state["tally"]), state["seconds"]
        self.stepper.restore(read_tensors(checkpoint.path / OPTIMIZER_FILE), state["loss_scale"])
        if state["best"]:
            self.best = Best(
                **state["best"], weights=self.stepper.copy_of_weights(read_tensors(checkpoint.path / BEST_FILE))
            )
