"""Simple preference optimisation (Meng et al., 2024): mean log-probabilities, a margin to reach, and no reference."""

import torch.nn.functional as F
from torch import Tensor

from anytune.objectives.answers import Answers, PairObjective, gap


class SimPO(PairObjective):
    def pair_losses(self, answers: Answers) -> Tensor:
        return -F.logsigmoid(self.beta * gap(answers.mean_logprobs) - self.recipe.simpo_gamma)
