"""Supervised fine-tuning: the next-token loss on each row's trained tokens."""

from anytune.inference.scoring import NextTokenLoss
from anytune.objectives.objective import Objective


class SFT(NextTokenLoss, Objective):
    """Each row is a unit of its own, and each trained token a term."""

    prepares_with_model = False
