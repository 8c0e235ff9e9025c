"""Loss on rows that are not trained on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from anytune.data.collating import collate
from anytune.data.examples import Example, targets_in
from anytune.data.grouping import StepRows
from anytune.inference.passes import Passes
from anytune.models.overflow import upcast
from anytune.ops.layout import FlatBatch
from anytune.planner.workspace import Workspace

# These are laid out together, and so share their prefixes.
ROWS_AT_A_TIME = 256


def micro_batches(workspace: Workspace, examples: Sequence[Example]) -> Iterator[FlatBatch]:
    budget = workspace.memory.budget
    if not workspace.memory.recompute.layers:
        # Any row's keys and values then take less than a step keeps of it.
        budget = replace(budget, held=workspace.planner.demand.longest_row)
    for start in range(0, len(examples), ROWS_AT_A_TIME):
        for group in StepRows(examples[start : start + ROWS_AT_A_TIME], workspace.packing).groups(budget):
            yield collate(group, workspace.device)


@torch.no_grad()
def mean_loss(
    workspace: Workspace, examples: Sequence[Example], before_each: Callable[[], None] = lambda: None
) -> float:
    """The mean over all targets, with dropout off. `before_each` micro-batch may raise, to give it up."""
    network = workspace.network
    network.model.eval()
    passes = Passes(network, before_each=before_each)

    def summed_loss() -> float:
        sums = [passes.summed_loss([batch]) for batch in micro_batches(workspace, examples)]
        return sum(torch.stack(sums).tolist())

    total = workspace.run("an evaluation", summed_loss)
    if not math.isfinite(total) and upcast(network.model):
        workspace.shrink()
        return mean_loss(workspace, examples, before_each)
    return total / targets_in(examples)
