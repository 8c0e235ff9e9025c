"""What the trainer needs from an objective: a source of steps, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from anytune.data.examples import Unit
from anytune.data.splits import Splits
from anytune.inference.passes import LossSums, Scores
from anytune.inference.scoring import Scorer
from anytune.objectives.reference import Reference
from anytune.planner.schedule import Schedule
from anytune.recipe.objectives import OBJECTIVES
from anytune.recipe.schema import Recipe


class Objective(ABC):
    """Every rank builds the objective, but only rank 0 has its data. The others are sent each step's units.

    An objective is the `Loss` of its passes.
    """

    metrics: tuple[str, ...] = ()
    reads_logprobs = True

    def __init__(self, recipe: Recipe, splits: Splits | None = None, schedule: Schedule | None = None) -> None:
        self.recipe, self.splits, self._schedule = recipe, splits or Splits(()), schedule
        self.reference = Reference(is_used=OBJECTIVES[recipe.objective].has_reference)

    @property
    def held_out(self) -> Sequence[Unit]:
        """The units that an evaluation scores with the same loss."""
        return self.splits.held_out_units

    def steps(self, done: int) -> Iterator[list[Unit]]:
        """The units of each step that follows step number `done`. Only rank 0 calls this.

        The trainer takes a step's units before it makes the update of the step before.
        """
        assert self._schedule, "only rank 0 has the rows"
        units = self.splits.training_units
        return ([units[index] for index in indices] for indices in self._schedule.rows(len(units), done))

    def score_reference(self, units: Sequence[Unit], scorer: Scorer) -> None:
        """Have the reference score all that `prepare` will ask it about. Every rank calls this."""
        self.reference.score(units, scorer)

    def prepare(self, units: Sequence[Unit], scorer: Scorer) -> Sequence[Unit]:
        """A step's units, with the `extras` that the loss needs and no micro-batch alone could give.

        Every rank calls this, the workers with no units.
        """
        self.score_reference(units, scorer)
        return self.reference.attached_to(units)

    @abstractmethod
    def loss(self, scores: Scores) -> LossSums: ...

    def figures(self, means: Mapping[str, float]) -> dict[str, float]:
        """What is logged, from the means of `metrics` over the loss's terms."""
        return dict(means)
