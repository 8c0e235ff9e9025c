"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): each answer is good or bad by itself.

An answer's log-ratio is measured from the policy's KL divergence to the reference. That is estimated once for a whole
step, from its rows with each other's answers: each prompt gets the answer of the row before it.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from anytune.data.examples import Example, Unit
from anytune.inference.passes import LossSums, Scores
from anytune.inference.scoring import Scorer
from anytune.objectives.answers import BASELINE, Answers, PreferenceObjective

# The metrics that are means over the answers labelled true, and over those labelled false.
_OF_TRUE = ("chosen_reward", "chosen_logprob", BASELINE)
_OF_FALSE = ("rejected_reward", "rejected_logprob")


class KTO(PreferenceObjective):
    """Each answer is a term of the loss. A pair counts as a true and a false one."""

    metrics = ("accuracy", "kl", "true", "false", *_OF_TRUE, *_OF_FALSE)

    def score_reference(self, units: Sequence[Unit], scorer: Scorer) -> None:
        for some in (units, self._mismatched(units)):
            self.reference.score(some, scorer)

    def prepare(self, units: Sequence[Unit], scorer: Scorer) -> Sequence[Unit]:
        prepared = super().prepare(units, scorer)
        policy = scorer.logprobs(mismatched := self._mismatched(units), "current")
        digests = [row.digest for unit in mismatched for row in unit]
        kl = max(fmean([policy[x] - self.reference.logprobs[x] for x in digests] or [0]), 0.0)
        return [tuple(row.with_extras(kl=kl) for row in unit) for unit in prepared]

    def _mismatched(self, units: Sequence[Unit]) -> list[Unit]:
        def joined(asking: Example, answering: Example) -> Example:
            prompt, start, cut_at = asking.prompt(asking.first_label), answering.first_label, self.splits.cut_at
            # An answer of several turns is taken as far as it is text.
            end = next((span.start for span in answering.images if span.start >= start), len(answering))
            end = min(end, start + cut_at - len(prompt)) if cut_at else end
            return prompt.continued(answering.input_ids[start:end], answering.labels[start:end])

        return [tuple(map(joined, unit, units[index - 1])) for index, unit in enumerate(units)]

    def loss(self, scores: Scores) -> LossSums:
        answers = Answers(scores.units, scores.logprobs())
        true, kl = answers.extra("preferred"), answers.extra("kl")
        false = 1 - true
        gains = (true - false) * (answers.log_ratios - kl)
        weights = true * self.recipe.desirable_weight + false * self.recipe.undesirable_weight
        total = (weights * torch.sigmoid(-self.beta * gains)).sum()
        with torch.no_grad():
            own = [self.beta * answers.log_ratios, answers.mean_logprobs]
            of_true = [true * values for values in (*own, answers.reference / answers.lengths)]
            metrics = [(gains > 0).float(), kl, true, false, *of_true, *(false * values for values in own)]
            return LossSums(total, gains.numel(), torch.stack(metrics).sum((1, 2)).unbind())

    def figures(self, means: Mapping[str, float]) -> dict[str, float]:
        """A step may have answers of only one kind, and then has no margin."""
        found = dict(means)
        for kind, names in (("true", _OF_TRUE), ("false", _OF_FALSE)):
            share, sums = found.pop(kind), {name: found.pop(name) for name in names}
            found |= {name: total / share for name, total in sums.items() if share}
        rewards = [found.pop(name) for name in ("chosen_reward", "rejected_reward") if name in found]
        return found | ({"margin": rewards[0] - rewards[1]} if len(rewards) == 2 else {})
