"""A preference objective over neighbouring rows, which shows that the trainer takes a loss that it does not know."""

import torch
import torch.nn.functional as F

from anytune.data.examples import Example
from anytune.inference.passes import LossSums


def margin_loss(first_logprobs, second_logprobs):
    margin = first_logprobs.mean() - second_logprobs.mean()
    return -F.logsigmoid(margin), margin


def paired(rows):
    return [(rows[index], rows[(index + 1) % len(rows)]) for index in range(len(rows))]


class Pairs:
    """Each row is preferred to the next."""

    metrics, reads_logprobs = ("margin",), True
    idle_unit = (Example("", [1, 2], [1, 2]),) * 2

    def __init__(self, splits=None, schedule=None):
        self._units, self._schedule = paired(splits.training if splits else ()), schedule
        self.held_out = paired(splits.held_out if splits else ())

    def steps(self, done):
        return ([self._units[index] for index in step] for step in self._schedule.rows(len(self._units), done))

    def loss(self, scores):
        losses, margins = zip(*(margin_loss(*pair) for pair in scores.logprobs()), strict=True)
        return LossSums(torch.stack(losses).sum(), len(losses), [torch.stack(margins).sum()])
