"""What the trainer needs from an objective: a source of steps, and a loss."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from anytune.data.examples import Unit
from anytune.inference.passes import Loss


class Objective(Loss, Protocol):
    """Every rank builds the objective, but only rank 0 has its data. The others are sent each step's units."""

    @property
    def held_out(self) -> Sequence[Unit]:
        """The units that an evaluation scores with the same loss."""
        ...

    def steps(self, done: int) -> Iterator[list[Unit]]:
        """The units of each step that follows step number `done`. Only rank 0 calls this."""
        ...
