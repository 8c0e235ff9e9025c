"""Direct preference optimisation (Rafailov et al., 2023): a logistic loss on the gap between two log-ratios."""

import torch.nn.functional as F
from torch import Tensor

from anytune.objectives.answers import BASELINE, Answers, PairObjective, gap


class DPO(PairObjective):
    metrics = (*PairObjective.metrics, BASELINE)

    def pair_losses(self, answers: Answers) -> Tensor:
        return -F.logsigmoid(self.beta * gap(answers.log_ratios))
