"""Trains a unit that is too long for one micro-batch, a row at a time and with the exact gradient.

A pass without gradients finds the rows' log-probabilities. The loss is taken of those, and its gradient gives each
token a weight. A second pass then trains each row on its weighted log-probabilities, which needs no other row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.data.examples import Unit
from anytune.inference.passes import Loss, LossSums, Scores, Totals


class Recording:
    """A loss that keeps what it reads of each row, by the row's `id`. By default that is its log-probabilities."""

    metrics: tuple[str, ...] = ()
    reads_logprobs = True

    def __init__(self, read: Callable[[Any], list[list[Tensor]]] = lambda scores: scores.logprobs()) -> None:
        self._read = read
        self.by_row: dict[int, Tensor] = {}

    def loss(self, scores: Scores) -> LossSums:
        for unit, logprobs in zip(scores.units, self._read(scores), strict=True):
            self.by_row.update(zip(map(id, unit), logprobs, strict=True))
        return LossSums(logprobs[0].new_zeros(()), 0)


@dataclass
class _Recorded:
    """The `Scores` of units whose rows ran apart."""

    units: list[Unit]
    by_row: Mapping[int, Tensor]

    def logprobs(self) -> list[list[Tensor]]:
        return [[self.by_row[id(row)] for row in unit] for unit in self.units]

    def cross_entropy(self) -> tuple[Tensor, int]:
        logprobs = torch.cat([row for unit in self.logprobs() for row in unit])
        return -logprobs.sum(), len(logprobs)


@dataclass
class _Weighted:
    """The sum of the log-probabilities, each times its weight."""

    weights: Mapping[int, Tensor]
    metrics: tuple[str, ...] = ()
    reads_logprobs: bool = True

    def loss(self, scores: Scores) -> LossSums:
        weights = torch.cat([self.weights[id(row)] for unit in scores.units for row in unit])
        return LossSums((torch.cat([row for unit in scores.logprobs() for row in unit]) * weights).sum(), 0)


def add_long_units(totals: Totals, loss: Loss, units: list[Unit], run_rows: Callable[[Loss], object]) -> Totals:
    """`totals` with those of these units, whose rows `run_rows` takes through a loss. It is called even for none."""
    with torch.no_grad():
        run_rows(recording := Recording())
    leaves = {key: x.detach().requires_grad_(torch.is_grad_enabled()) for key, x in recording.by_row.items()}
    weights: dict[int, Tensor] = {}
    if units:
        total, terms, metrics = loss.loss(_Recorded(units, leaves))
        totals = Totals(totals.sums + torch.stack([total, *metrics]).detach(), totals.terms + terms)
        if total.requires_grad:
            grads = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            weights = dict(zip(leaves, grads, strict=True))
    if torch.is_grad_enabled():
        run_rows(_Weighted(weights))
    return totals
