"""Odds ratio preference optimisation (Hong et al., 2024): SFT on the chosen row, and a loss on the answers' odds.

As in TRL, the likelihood term covers the prompt too, and is a mean over the tokens of a step's chosen rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.data.examples import IGNORED, Example, Unit
from anytune.hardware.device import send
from anytune.inference.passes import LossSums, Scores
from anytune.inference.scoring import Scorer
from anytune.objectives.answers import Answers, PairObjective, gap

# An answer that is certain in fp32 would have infinite odds.
_HIGHEST_LOGPROB = -1e-7


class ORPO(PairObjective):
    def prepare(self, units: Sequence[Unit], scorer: Scorer) -> Sequence[Unit]:
        """Labels every token of text in the chosen rows, and notes which of them are the answer."""
        tokens = sum(len(chosen.text_ids()) - 1 for chosen, _ in units)

        def labelled(row: Example) -> Example:
            labels = list(row.input_ids)
            for span in row.images:
                labels[span.start : span.end] = [IGNORED] * span.length
            own = (label for label, new in zip(row.labels[1:], labels[1:], strict=True) if new != IGNORED)
            answer = [index for index, label in enumerate(own) if label != IGNORED]
            # The step's loss will be divided by its pairs.
            return replace(row, labels=labels).with_extras(answer=answer, weight=len(units) / tokens)

        return [(labelled(chosen), rejected) for chosen, rejected in units]

    def answers(self, scores: Scores) -> Answers:
        def answer_of(row: Example, logprobs: Tensor) -> Tensor:
            return logprobs.index_select(0, send(torch.tensor(row.extras["answer"], device="cpu"), logprobs.device))

        pairs = zip(scores.units, scores.logprobs(), strict=True)
        return Answers(scores.units, [[answer_of(unit[0], chosen), rejected] for unit, (chosen, rejected) in pairs])

    def pair_losses(self, answers: Answers) -> Tensor:
        logprobs = answers.mean_logprobs.clamp(max=_HIGHEST_LOGPROB)
        return -self.beta * F.logsigmoid(gap(logprobs - logprobs.expm1().neg().log()))

    def loss(self, scores: Scores) -> LossSums:
        sums = super().loss(scores)
        likelihood = torch.cat([chosen for chosen, _ in scores.logprobs()]).sum()
        return sums._replace(loss=sums.loss - scores.units[0][0].extras["weight"] * likelihood)
