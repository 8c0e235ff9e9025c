"""Identity preference optimisation (Azar et al., 2023): a squared loss, which stops at a gap of 1 / (2 beta)."""

from torch import Tensor

from anytune.objectives.answers import BASELINE, Answers, PairObjective, gap


class IPO(PairObjective):
    metrics = (*PairObjective.metrics, BASELINE)

    def pair_losses(self, answers: Answers) -> Tensor:
        # As in TRL, a log-ratio is the mean over its answer's tokens.
        return (gap(answers.log_ratios / answers.lengths) - 1 / (2 * self.beta)).square()
