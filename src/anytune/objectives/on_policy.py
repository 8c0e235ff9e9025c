"""What GRPO and distillation share: the model completes a step's prompts, and is trained on what it wrote."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from anytune.data.encoder import Encoder
from anytune.data.examples import Unit
from anytune.data.splits import Splits
from anytune.inference.rollouts.player import Player, Rollout
from anytune.inference.sampling import Sampling
from anytune.inference.scoring import Scorer
from anytune.objectives.objective import Objective
from anytune.planner.schedule import Schedule
from anytune.recipe.schema import Recipe


class OnPolicy(Objective):
    def __init__(self, recipe: Recipe, splits: Splits | None, schedule: Schedule | None, encoder: Encoder) -> None:
        super().__init__(recipe, splits, schedule)
        self.player = Player(recipe, encoder, self.splits.cut_at)

    def steps(self, done: int) -> Iterator[list[Unit]]:
        """Each row has its step's number as its "step"."""
        for step, units in enumerate(super().steps(done), done + 1):
            yield [(row.with_extras(step=step),) for (row,) in units]

    def groups(self, prompts: Sequence[Unit], scorer: Scorer, step: int, size: int) -> list[list[Rollout]]:
        """So many rollouts of each prompt. Their draws depend only on the seed, the step, the row and the sample."""
        sampling = Sampling(self.recipe.temperature, seed=self.recipe.seed)
        groups = [
            [Rollout(prompt, sampling.for_sample(step, row, sample)) for sample in range(size)]
            for row, (prompt,) in enumerate(prompts)
        ]
        self.player.play([rollout for group in groups for rollout in group], scorer)
        return groups

    def record(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"rollouts": {}} if self.splits.has_prompts else {}

    def figures_of(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        figures = {
            "completion_tokens": fmean(x.sampled_tokens for x in rollouts),
            "cut_off": fmean(x.is_cut_off for x in rollouts),
        }
        calls = fmean(sum(len(turn.calls) for turn in x.turns) for x in rollouts)
        return figures | ({"tool_calls": calls} if self.recipe.tools else {})


def line_of(rollout: Rollout, step: int, reward: float | None = None, advantage: float | None = None) -> dict[str, Any]:
    """A line for `save_rollouts`."""
    tokens = {"prompt_ids": list(rollout.prompt.input_ids), "completion_ids": rollout.ids, "logprobs": rollout.logprobs}
    about = {"text": rollout.text, "cut_off": rollout.is_cut_off, "origin": rollout.prompt.origin}
    return {"step": step, **tokens, "reward": reward, "advantage": advantage, **about}
