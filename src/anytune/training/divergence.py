"""Says when a run has gone wrong, and finds the rows and the first layer in which it stops being finite."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.data.batching import Limits, StepRows
from anytune.data.collating import collate
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.errors import TrainingError, first_line
from anytune.models.adapters.lora import Lora
from anytune.models.own_layers import label_hidden_states
from anytune.models.vocabulary import embedding_and_head
from anytune.notices import count
from anytune.planner.schedule import Schedule
from anytune.training.loop import rows_after
from anytune.training.state import Metrics, Tally
from anytune.training.stepper import Stepper

_MOST_SKIPS_IN_A_ROW = 3
# Skips that are not in a row end a run once they are this many, and more than this share of its steps so far.
_FEW_SKIPS, _MOST_SKIPPED_SHARE = 5, 0.1
_ROWS_NAMED, _MOST_ROWS_TRIED = 5, 256


class DivergedError(TrainingError):
    def __init__(self, message: str, weights_are_good: bool) -> None:
        super().__init__(message)
        self.weights_are_good = weights_are_good


class _FoundError(Exception):
    pass


@dataclass(frozen=True)
class Divergence:
    stepper: Stepper
    splits: Splits
    schedule: Schedule

    def has_come(self, tally: Tally, skipped: Sequence[Metrics]) -> bool:
        """`skipped` are the steps since the last that was applied."""
        in_all = tally.step - tally.applied + len(skipped)
        is_often = in_all >= _FEW_SKIPS and in_all > _MOST_SKIPPED_SHARE * (tally.step + len(skipped))
        return is_often or len(skipped) >= min(_MOST_SKIPS_IN_A_ROW, self.schedule.steps)

    def weights_are_good(self, step: int) -> bool:
        """Whether a row on which that step's update was made still has a finite loss."""
        rows = next(rows_after(step - 1, self.splits, self.schedule)) if step else []
        return not rows or math.isfinite(self.stepper.mean_loss([min(rows, key=len)]))

    def error(self, tally: Tally, skipped: Sequence[Metrics]) -> DivergedError:
        are_good, in_all = self.weights_are_good(tally.step), tally.step - tally.applied + len(skipped)
        steps = rows_after(tally.step if skipped else tally.step - 1, self.splits, self.schedule)
        rows = [row for rows in itertools.islice(steps, len(skipped) or 1) for row in rows]
        what = f"Training diverged: the update of step {tally.step} left the loss not finite."
        if skipped:
            how_many = count(in_all, "step") + " in a row" * (in_all == len(skipped))
            last = f"step {skipped[-1]['step']}: {skipped[-1]['skipped']}"
            what = f"Training stopped after {how_many} could not be applied; the last was {last}."
        advice = "leaving those rows out, or a lower --lr" if tally.step else "other rows, or another copy of the model"
        advice = "--precision fp32" if self.stepper.scales_loss else advice if are_good else "a lower --lr"
        return DivergedError(f"{what} {diagnose(self.stepper, rows)} Try {advice}.", are_good)


def check_learned(start: Lora, result: Lora) -> None:
    first, trained = start.trained_tensors(), result.trained_tensors()
    what = "model" if result.whole.is_model else "adapter"
    if not all(after.isfinite().all() for after in trained.values()):
        raise DivergedError(f"The {what}'s weights are not finite, so it was not saved. Try a lower --lr.", False)
    # Of a sharded weight, this process has the first rows.
    pairs = [(first[name][: len(x)] if x.ndim else first[name], x) for name, x in trained.items()]
    if all(torch.equal(before.float(), after.detach().cpu()) for before, after in pairs if not before.is_meta):
        raise TrainingError(f"Training changed no weight, so no {what} was saved. Check --lr and --targets.")


def diagnose(stepper: Stepper, examples: Sequence[Example]) -> str:
    """A sentence or two about rows that, together, were not finite. It runs each again, and changes no weight."""
    distinct = list({example.origin: example for example in examples}.values())[:_MOST_ROWS_TRIED]
    try:
        bad = [example for example in distinct if stepper.fault_in([example])]
        layer = _first_bad_layer(stepper, bad[0]) if bad and not stepper.network.is_sharded else ""
    except (RuntimeError, MemoryError) as error:
        return f"The rows are {_named(distinct)}. The first bad layer could not be found: {first_line(error)}."
    if not bad:
        return f"The rows are {_named(distinct)}. Each is finite when it runs alone."
    share = f"{len(bad):,} of {count(len(distinct), 'row')}" if distinct[1:] else "this row"
    where = f"The first bad layer is {layer}" if layer else "In a sharded model the first bad layer is not looked for"
    return f"{where}. It happens in {share}: {_named(bad)}."


def _named(examples: Sequence[Example]) -> str:
    more = len(examples) - _ROWS_NAMED
    return "; ".join(example.origin for example in examples[:_ROWS_NAMED]) + f"; and {more:,} more" * (more > 0)


def _first_bad_layer(stepper: Stepper, example: Example) -> str:
    model = stepper.network.model
    if stepper.fault_in([example]) == "gradient":
        # Backward meets the layers in reverse.
        bad = [name for name, x in stepper.parameters.items() if x.grad is not None and not x.grad.isfinite().all()]
        if not bad:
            bad = [max(stepper.parameters, key=lambda name: _largest(stepper.parameters[name].grad))]
        return f"'{bad[-1].partition('.lora_')[0].partition('.token_adapter')[0]}', in backward"
    workspace = stepper.workspace
    (group,) = StepRows([example], workspace.packing).groups(Limits(1))
    batch = collate(group, workspace.device).tensors
    # The model's own code calls every module, and the fused halves only each layer.
    for run in (lambda: label_hidden_states(model, batch), lambda: workspace.network.summed_loss(batch)):
        if name := _first_bad_output(model, run):
            return f"'{name}'"
    return f"'{list(embedding_and_head(model))[-1]}', or the loss after it"


def _largest(grad: Tensor | None) -> float:
    return 0.0 if grad is None else grad.abs().max().item()


@torch.no_grad()
def _first_bad_output(model: Any, run: Any) -> str:
    names = {module: name for name, module in model.eval().named_modules()}

    def check(module: Any, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if module in names and isinstance(first, Tensor) and not first.isfinite().all():
            raise _FoundError(names[module])

    try:
        # A hook on a module itself would change the path that it takes.
        with torch.nn.modules.module.register_module_forward_hook(check):
            run()
    except _FoundError as found:
        return str(found)
    return ""
