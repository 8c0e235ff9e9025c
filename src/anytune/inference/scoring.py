"""The next-token loss, and its mean over rows that are not trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from anytune.data.batching import StepUnits
from anytune.data.collating import CollatedBatch, collate
from anytune.data.examples import Example, OneRowUnits, Unit
from anytune.inference.passes import Loss, LossSums, Scores, run_passes
from anytune.models.overflow import upcast
from anytune.planner.workspace import Workspace

# An evaluation lays out this many units together, so that they can share prefixes.
ROWS_AT_A_TIME = 256


class NextTokenLoss:
    """Cross-entropy, summed over the trained tokens."""

    metrics: tuple[str, ...] = ()
    reads_logprobs = False
    idle_unit: Unit = (Example("", [1, 2], [1, 2]),)

    def loss(self, scores: Scores) -> LossSums:
        total, label_count = scores.cross_entropy()
        return LossSums(total, label_count)


def evaluation_batches(workspace: Workspace, units: Sequence[Unit]) -> Iterator[CollatedBatch]:
    """Micro-batches for passes without gradients, each made when it is asked for."""
    limits = workspace.memory.limits
    if not workspace.memory.recompute.layers:
        # Any row's keys and values then take less memory than a training step keeps of that row.
        limits = replace(limits, max_cached_prefix=workspace.planner.workload.longest_row)
    for start in range(0, len(units), ROWS_AT_A_TIME):
        for batch in StepUnits(units[start : start + ROWS_AT_A_TIME], workspace.packing).micro_batches(limits):
            yield collate(batch, workspace.packing, workspace.device)


@torch.no_grad()
def evaluate(
    workspace: Workspace, loss: Loss, units: Sequence[Unit], before_each: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """The mean of the loss, as "loss", and of each of its metrics, with dropout off.

    `before_each` is called before each micro-batch, and may raise to give up.
    """
    network = workspace.network
    network.model.eval()

    def means() -> list[float]:
        batches = evaluation_batches(workspace, units)
        totals = [run_passes(network, loss, [batch], before_each=before_each) for batch in batches]
        terms = sum(each.terms for each in totals)
        # The host adds them, in double precision.
        return [sum(values) / terms for values in torch.stack([each.sums for each in totals], dim=1).tolist()]

    result = dict(zip(("loss", *loss.metrics), workspace.run("an evaluation", means), strict=True))
    if not math.isfinite(result["loss"]) and upcast(network.model):
        workspace.shrink()
        return evaluate(workspace, loss, units, before_each)
    return result


def mean_loss(workspace: Workspace, examples: Sequence[Example]) -> float:
    """The mean next-token loss over all trained tokens."""
    return evaluate(workspace, NextTokenLoss(), OneRowUnits(examples))["loss"]
