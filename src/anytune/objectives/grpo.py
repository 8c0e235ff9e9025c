"""Group relative policy optimisation (Shao et al., 2024), as TRL defines it.

Each prompt gets a group of completions. One that earns more than its group's mean is made likelier, and one that earns
less is made less likely. The loss is summed over the tokens, and divided by all of the step's completion tokens.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from anytune.data.encoder import Encoder
from anytune.data.examples import Example, Unit, labels_in
from anytune.data.splits import Splits
from anytune.distributed.world import World
from anytune.errors import InputError, TrainingError
from anytune.hardware.device import send
from anytune.images.spans import by_digest
from anytune.inference.passes import LossSums, Scores
from anytune.inference.rollouts.player import Rollout
from anytune.inference.rollouts.rewards import Rewards, Scored
from anytune.inference.sampling import GREEDY
from anytune.inference.scoring import Evaluator, Scorer
from anytune.models.adapters.lora import Lora
from anytune.notices import abridged, count, notify
from anytune.objectives.on_policy import OnPolicy, line_of
from anytune.planner.schedule import Schedule
from anytune.recipe.schema import Recipe
from anytune.runs.report.thumbnails import thumbnails_of

# A run ends once no group's rewards have differed for so many batches, which hold at least so many prompts.
_FLAT_BATCHES, _FLAT_PROMPTS = 20, 128
# The report shows a best and a worst completion from about so many steps.
_STEPS_SHOWN, _CHARACTERS_SHOWN = 6, 1200


def advantages(rewards: Sequence[float | None], scales: bool) -> list[float]:
    """Of one group. A completion that no reward applies to has none, and is left out of the others'."""
    known = [x for x in rewards if x is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, divisor = fmean(known), stdev(known) + 1e-4 if scales else 1
    return [0.0 if x is None else (x - mean) / divisor for x in rewards]


class GRPO(OnPolicy):
    """Each completion is a unit of its own, since its advantage is known before the passes."""

    def __init__(self, recipe: Recipe, splits: Splits | None, schedule: Schedule | None, encoder: Encoder) -> None:
        super().__init__(recipe, splits, schedule, encoder)
        self.metrics = ("kl",) * bool(recipe.beta) + ("clipped",) * (recipe.iterations > 1)
        self.rewards = Rewards(recipe, self.splits.task_columns)
        # "batch" is the latest one, while steps are still to be made on it. "flat" counts batches and their prompts.
        self.state = {"step": 0, "batch": None, "flat": [0, 0], "has_learned": False, "shown": []}
        self._steps = schedule.steps if schedule else 0
        if splits is not None:
            if not recipe.reward:
                raise InputError(
                    "Objective 'grpo' needs a reward: pass --reward exact, number, json or FILE.py:FUNCTION."
                )
            self.rewards.check_answers(row for rows in (splits.training, splits.held_out) for row in rows)
            self.rewards.try_functions((splits.training or splits.held_out)[0], encoder)

    def needs_start(self, start: Lora) -> bool:
        """Every step has new rows for the reference, so even fully trained weights must be able to go back."""
        return bool(self.recipe.beta)

    def prepare(self, units: Sequence[Unit], scorer: Scorer) -> Sequence[Unit]:
        step, iterations = scorer.world.broadcast(units[0][0].extras["step"] if units else None), self.recipe.iterations
        first, batch = step - (step - 1) % iterations, self.state["batch"]
        if scorer.world.broadcast(batch is None or batch["step"] != first):
            batch = self._new_batch(units, scorer, first)
        if not units:
            return []
        self.state = {**self.state, "step": step, "batch": batch if step % iterations else None}
        self.step_figures = batch["figures"]
        # Each step on a batch is given that batch's prompts, and so its images.
        images = by_digest(span for (prompt,) in units for span in prompt.images)
        return [(Example.from_json(row, images),) for row in batch["rows"]]

    def _new_batch(self, prompts: Sequence[Unit], scorer: Scorer, step: int) -> dict[str, Any]:
        """Samples and rewards. Returns as JSON the rows that the passes need, and the figures of all."""
        groups, recipe = self.groups(prompts, scorer, step, self.recipe.generations), self.recipe
        scored = self.rewards.score(groups, step - 1, self._steps)
        rewards = {rollout: self.rewards.total(scored.values[rollout]) for group in groups for rollout in group}
        by_group = [advantages([rewards[x] for x in group], recipe.scale_rewards) for group in groups]
        gains = dict(zip(rewards, (gain for group in by_group for gain in group), strict=True))
        counted = [x.row().with_extras(advantage=gains[x]) for x in gains if not (recipe.mask_cut_off and x.is_cut_off)]
        # Without a KL penalty, a completion with no advantage has no gradient. Its tokens still count in the divisor.
        rows = [row for row in counted if recipe.beta or row.extras["advantage"]]
        weight = labels_in(rows) / max(labels_in(counted), 1)
        rows = [row.with_extras(weight=weight) for row in rows]
        for name, adapter, is_needed in (
            ("old", "current", recipe.iterations > 1),
            ("reference", "start", recipe.beta),
        ):
            if is_needed:
                found = scorer.token_logprobs([(row,) for row in rows], adapter)  # type: ignore[arg-type]
                rows = [row.with_extras(**{name: found[row.digest]}) for row in rows]
        if not groups:
            return {}
        self.rollout_lines = [
            line_of(x, step, rewards[x], gains[x]) | {"rewards": scored.values[x], "extra": scored.extras[x]}
            for x in rewards
        ]
        self._note(groups, rewards, step, has_signal=any(row.extras["advantage"] for row in rows))
        figures = self._figures_of(scored) | {"flat_groups": fmean(not any(group) for group in by_group)}
        figures |= {"tokens": sum(len(x.prompt) + len(x.ids) for x in rewards), "target_tokens": labels_in(counted)}
        return {"step": step, "rows": [row.to_json() for row in rows], "figures": figures}

    def loss(self, scores: Scores) -> LossSums:
        recipe, rows, by_row = self.recipe, [row for (row,) in scores.units], [x for (x,) in scores.logprobs()]
        logprobs, lengths = torch.cat(by_row), list(map(len, by_row))

        def of_tokens(name: str) -> Tensor:
            values = (torch.tensor(row.extras[name], dtype=torch.float32, device="cpu") for row in rows)
            return send(torch.cat([x.expand(size) for x, size in zip(values, lengths, strict=True)]), logprobs.device)

        log_ratios = levels = logprobs - (of_tokens("old") if recipe.iterations > 1 else logprobs.detach())
        if recipe.importance_sampling_level == "sequence":
            levels = torch.cat([x.mean().expand(len(x)) for x in log_ratios.split(lengths)])
        high = recipe.epsilon if recipe.epsilon_high is None else recipe.epsilon_high
        ratios, gains = levels.exp(), of_tokens("advantage")
        free, clipped = ratios * gains, ratios.clamp(1 - recipe.epsilon, 1 + high) * gains
        losses, found = -torch.minimum(free, clipped), {"clipped": clipped < free}
        if recipe.beta:
            gaps = of_tokens("reference") - logprobs
            # Schulman's estimate. With the ratio, as in TRL, its gradient is that of the KL divergence too.
            found["kl"] = (gaps.expm1() - gaps) * log_ratios.exp()
            losses = losses + recipe.beta * found["kl"]
        weight = rows[0].extras["weight"]
        return LossSums(weight * losses.sum(), len(logprobs), [weight * found[name].sum() for name in self.metrics])

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """The rewards of one greedy completion of each held-out prompt."""
        rollouts: list[Rollout] = []
        for prompts in evaluator.rounds(self.held_out):
            self.player.play(some := [Rollout(prompt, GREEDY) for (prompt,) in prompts], evaluator)
            rollouts += some
        scored = self.rewards.score([[x] for x in rollouts], self.state["step"], self._steps)
        figures = {"reward": math.nan} | self._figures_of(scored) if rollouts else {}
        totals = {x.prompt.origin: self.rewards.total(scored.values[x]) for x in rollouts}
        for name, rows in self.splits.held_out_by_source.items():
            figures[f"reward/{name}"] = fmean(
                [x for row in rows if (x := totals[row.origin]) is not None] or [math.nan]
            )
        return evaluator.world.broadcast(figures)

    def _figures_of(self, scored: Scored) -> dict[str, float]:
        values = {"reward": [self.rewards.total(x) for x in scored.values.values()]}
        values |= {f"rewards/{name}": [x[name] for x in scored.values.values()] for name in self.rewards.weights}
        values |= {f"logged/{name}": [x for x in xs if math.isfinite(x)] for name, xs in scored.metrics.items()}
        known = {name: found for name, xs in values.items() if (found := [x for x in xs if x is not None])}
        figures = {name: fmean(xs) for name, xs in known.items()}
        deviation = {"reward_std": stdev(known["reward"])} if len(known.get("reward", ())) > 1 else {}
        return figures | deviation | self.figures_of(list(scored.values))

    def _note(
        self, groups: Sequence[Sequence[Rollout]], rewards: Mapping[Rollout, float | None], step: int, has_signal: bool
    ) -> None:
        """Count the batches in a row that taught nothing, and now and then keep a group's extremes for the report."""
        (batches, prompts), shown, steps = self.state["flat"], self.state["shown"], self._steps
        is_due = not shown or step - shown[-1]["step"] >= steps / (_STEPS_SHOWN - 1)
        pairs = [[(reward, x) for x in group if (reward := rewards[x]) is not None] for group in groups]
        ends = [[pick(group, key=lambda pair: pair[0]) for pick in (max, min)] for group in pairs if group]
        if ends and (is_due or step + self.recipe.iterations > steps):
            best, worst = max(ends, key=lambda pair: pair[0][0] - pair[1][0])
            prompt = best[1].task["prompt"]
            asked = abridged(prompt if isinstance(prompt, str) else prompt[-1]["content"], _CHARACTERS_SHOWN)
            entry = {"step": step, "origin": best[1].prompt.origin, "prompt": asked}
            entry |= thumbnails_of(best[1].prompt.images)
            shown = [*shown, entry | {"best": _shown(*best), "worst": _shown(*worst)}]
        flat = [0, 0] if has_signal else [batches + 1, prompts + len(groups)]
        self.state = {
            **self.state,
            "flat": flat,
            "has_learned": self.state["has_learned"] or has_signal,
            "shown": shown,
        }

    def record(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"rollouts": {"rewards": list(self.rewards.weights), "shown": state.get("shown", [])}}

    def is_spent(self, world: World) -> bool:
        batches, prompts = self.state["flat"]
        return world.broadcast(batches >= _FLAT_BATCHES and prompts >= _FLAT_PROMPTS)

    def conclude(self) -> None:
        batches, prompts = self.state["flat"]
        fact = f"all completions of a prompt got the same reward, for {count(prompts, 'prompt')} in a row"
        if self.recipe.mask_cut_off:
            fact += ", or those that differed were cut off and so masked"
        if not self.state["has_learned"]:
            raise TrainingError(
                f"The run learned nothing: {fact}. GRPO learns only from differences within a group. Read some "
                "completions with --save-rollouts, and check the reward. If the model never succeeds, give partial "
                "credit, easier prompts, more --generations or --max-new-tokens, or train on some answers first."
            )
        if batches >= _FLAT_BATCHES and prompts >= _FLAT_PROMPTS:
            notify(f"the run ends here, since further steps would teach nothing: {fact}.")


def _shown(reward: float, rollout: Rollout) -> dict[str, Any]:
    return {"text": abridged(rollout.text, _CHARACTERS_SHOWN), "finished": not rollout.is_cut_off, "reward": reward}
