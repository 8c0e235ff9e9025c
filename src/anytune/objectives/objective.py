"""What the trainer needs from an objective: a source of steps, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anytune.data.examples import Unit, Units
from anytune.data.splits import Splits
from anytune.distributed.world import World
from anytune.inference.metrics import TaskMetrics
from anytune.inference.passes import LossSums, Scores
from anytune.inference.scoring import Evaluator, Scorer
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.switch import remember_start
from anytune.objectives.reference import Reference, can_go_back
from anytune.planner.schedule import Schedule
from anytune.recipe.objectives import OBJECTIVES
from anytune.recipe.schema import Recipe


class Objective(ABC):
    """Every rank builds the objective, but only rank 0 has its data. The others are sent each step's units.

    An objective is the `Loss` of its passes.
    """

    metrics: tuple[str, ...] = ()
    reads_logprobs = True
    # Whether `prepare` runs the model, and so has to wait for the update of the step before.
    prepares_with_model = True
    # What an evaluation in training measures beside the objective's own figures.
    task_metrics: TaskMetrics | None = None

    def __init__(self, recipe: Recipe, splits: Splits | None = None, schedule: Schedule | None = None) -> None:
        self.recipe, self.splits, self._schedule = recipe, splits or Splits(()), schedule
        self.reference = Reference(is_used=OBJECTIVES[recipe.objective].has_reference)
        self.goal = OBJECTIVES[recipe.objective].goal
        # On rank 0, the JSON that a checkpoint stores after the latest step. It is replaced, and never changed.
        self.state: Mapping[str, Any] = {}
        # What `prepare` found out about the latest step, for its line of metrics.
        self.step_figures: Mapping[str, float] = {}
        # The lines for `save_rollouts` that have not been written yet.
        self.rollout_lines: list[dict[str, Any]] = []

    @property
    def metric_names(self) -> list[str]:
        return self.task_metrics.names if self.task_metrics else []

    @property
    def followed(self) -> str:
        """The held-out figure that `keep_best` and `patience` follow."""
        return next(iter(self.recipe.metric_names), self.goal)

    def needs_start(self, start: Lora) -> bool:
        """Whether the model will be switched back to the adapter from before step 1, so that all ranks must have it."""
        return self.reference.is_used and can_go_back(start)

    def begin_at(self, model: CausalLM, start: Lora) -> None:
        """Take the adapter from before step 1, whatever values the model has by now."""
        self.reference.is_ahead = self.reference.is_used and not can_go_back(start)
        if self.needs_start(start):
            remember_start(model, start)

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

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """The held-out figures, on every rank. Several sources each have a loss too."""
        sources, size = self.splits.held_out_by_source, self.splits.unit_size
        if not (names := evaluator.world.broadcast(list(sources))):
            return self.figures(evaluator.means(self, self.held_out, self.prepare))
        found = [evaluator.sums(self, Units(sources.get(name, ()), size), self.prepare) for name in names]
        terms = sum(terms for terms, _ in found)
        means = {key: sum(sums[key] for _, sums in found) / terms for key in found[0][1]}
        return self.figures(means) | {
            f"loss/{name}": sums["loss"] / terms for name, (terms, sums) in zip(names, found, strict=True)
        }

    def record(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The objective's own fields of run.json, given its `state` after the last step."""
        return {}

    def is_spent(self, world: World) -> bool:
        """Whether further steps would teach nothing. Every rank calls this."""
        return False

    def conclude(self) -> None:  # noqa: B027 (most objectives have nothing to say)
        """On rank 0, after the last step: raise if the run has learned nothing, or note why it ended early."""
