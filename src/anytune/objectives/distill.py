"""Distillation: the student learns a teacher's whole next-token distribution.

A row with an answer is trained on that answer, by the forward KL (Hinton et al., 2015). A prompt is trained on the
student's own sample, by the reverse KL (Agarwal et al., 2023). A `beta` gives all rows TRL's divergence of that beta.
"""

from collections.abc import Sequence

from anytune.data.batching import Limits
from anytune.data.encoder import Encoder
from anytune.data.examples import Example, Unit
from anytune.data.splits import Splits
from anytune.inference.passes import Loss, LossSums, Scores
from anytune.inference.scoring import Scorer
from anytune.inference.teacher import Teacher
from anytune.objectives.on_policy import OnPolicy, line_of
from anytune.planner.schedule import Schedule
from anytune.recipe.schema import Recipe

_FORWARD_KL, _REVERSE_KL = 0.0, 1.0


class Distill(OnPolicy):
    reads_logprobs = False

    def __init__(
        self, recipe: Recipe, splits: Splits | None, schedule: Schedule | None, encoder: Encoder, teacher: Teacher
    ) -> None:
        super().__init__(recipe, splits, schedule, encoder)
        self.teacher = teacher

    def prepare(self, units: Sequence[Unit], scorer: Scorer) -> Sequence[Unit]:
        def with_beta(row: Example, usual: float) -> Unit:
            return (row.with_extras(beta=usual if self.recipe.beta is None else self.recipe.beta),)

        # Held-out rows have no step, and so get the same draws in every evaluation.
        step = units[0][0].extras.get("step", 0) if units else 0
        rollouts = [x for (x,) in self.groups([unit for unit in units if unit[0].task], scorer, step, size=1)]
        if step:
            self.step_figures = self.figures_of(rollouts) if rollouts else {}
            self.rollout_lines = [line_of(rollout, step) for rollout in rollouts]
        answered = [with_beta(row, _FORWARD_KL) for (row,) in units if not row.task]
        return answered + [with_beta(rollout.row(), _REVERSE_KL) for rollout in rollouts]

    def on_share(self, units: Sequence[Unit], limits: Limits) -> Loss:
        return self.teacher.lesson(units, limits)

    def loss(self, scores: Scores) -> LossSums:
        raise AssertionError("the passes take their loss from `on_share`")
