"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from anytune.data.batching import step_rows
from anytune.errors import TrainingError
from anytune.hardware.device import wait_for
from anytune.notices import count, notify
from anytune.training.evaluation import mean_loss
from anytune.training.inputs import Splits
from anytune.training.schedule import Schedule
from anytune.training.stepper import Stepper

_MOST_SKIPS_IN_A_ROW = 3


def run_steps(stepper: Stepper, splits: Splits, schedule: Schedule) -> Iterator[dict[str, Any]]:
    """Train, yielding each step's line of metrics."""
    order = step_rows(len(splits.training), schedule.batch_size, schedule.per_epoch, schedule.order_seed)
    rows = ([splits.training[index] for index in indices] for indices in itertools.islice(order, schedule.steps))
    last_applied, skips_in_a_row = splits.training[0], 0
    for step, (examples, upcoming) in enumerate(itertools.pairwise(itertools.chain(rows, [[]])), start=1):
        started = time.perf_counter()
        result = stepper.step(step, examples, schedule.lr(step), upcoming)
        wait_for(stepper.device)
        metrics: dict[str, Any] = {
            "step": step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": schedule.lr(step),
            "tokens": sum(map(len, examples)),
            "target_tokens": sum(example.target_count for example in examples),
            "seconds": time.perf_counter() - started,
        }
        if result.skipped:
            metrics["skipped"] = result.skipped
            notify(f"step {step} was skipped: {result.skipped}. Its first row is {examples[0].origin}.")
        else:
            last_applied = min(examples, key=len)
            if step == 1:
                _report_unreached(stepper)
        if splits.held_out and (step == schedule.steps or (schedule.eval_every and step % schedule.eval_every == 0)):
            metrics["eval_loss"] = held_out_loss(stepper, splits)
        yield metrics
        skips_in_a_row = skips_in_a_row + 1 if result.skipped else 0
        if skips_in_a_row >= min(_MOST_SKIPS_IN_A_ROW, schedule.steps):
            advice = "--precision fp32" if stepper.scales_loss else "a lower --lr"
            raise TrainingError(
                f"Training stopped after {count(skips_in_a_row, 'step')} in a row could not be applied; "
                f"the last was step {step}: {result.skipped}. Try {advice}."
            )
    # No later step shows what the last updates did.
    if not math.isfinite(mean_loss(stepper.workspace, [last_applied])):
        raise TrainingError(
            f"Training diverged: the loss of {last_applied.origin} is no longer finite. Try a lower --lr."
        )


def held_out_loss(stepper: Stepper, splits: Splits) -> float | None:
    loss = mean_loss(stepper.workspace, splits.held_out)
    if math.isfinite(loss):
        return loss
    notify("the held-out loss is not finite.")
    return None


def _report_unreached(stepper: Stepper) -> None:
    """Some models read a layer's weight without calling the layer, which passes by its adapter."""
    unreached = {name.partition(".lora_")[0] for name, x in stepper.parameters.items() if x.grad is None}
    if unreached:
        notify(f"no gradient reached {count(len(unreached), 'adapter')} in step 1, such as on '{min(unreached)}'.")
