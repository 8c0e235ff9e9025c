"""What the trainer needs from an objective: a source of steps, and a loss."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from anytune.data.examples import Unit
from anytune.data.splits import Splits
from anytune.inference.passes import Loss
from anytune.objectives.sft import SFT
from anytune.planner.schedule import Schedule


class Objective(Loss, Protocol):
    """Every rank builds the objective, but only rank 0 has its data. The others are sent each step's units."""

    @property
    def held_out(self) -> Sequence[Unit]:
        """The units that an evaluation scores with the same loss."""
        ...

    def steps(self, done: int) -> Iterator[list[Unit]]:
        """The units of each step that follows step number `done`. Only rank 0 calls this.

        The trainer takes a step's units before it makes the update of the step before, to lay them out meanwhile.
        """
        ...


def make_objective(splits: Splits | None = None, schedule: Schedule | None = None) -> Objective:
    """The objective of a run. A worker passes no data."""
    return SFT(splits, schedule)
