"""Runs the steps of a schedule."""

import itertools
import time
from collections.abc import Iterator

from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.hardware.device import wait_for
from anytune.notices import count, notify
from anytune.planner.schedule import Schedule
from anytune.training.state import Metrics
from anytune.training.stepper import Stepper


def rows_after(done: int, splits: Splits, schedule: Schedule) -> Iterator[list[Example]]:
    """Those of each step that follows step `done`."""
    return ([splits.training[index] for index in indices] for indices in schedule.rows(len(splits.training), done))


def run_steps(stepper: Stepper, splits: Splits, schedule: Schedule, done: int = 0) -> Iterator[Metrics]:
    """Train, yielding each step's line of metrics."""
    pairs = itertools.pairwise(itertools.chain(rows_after(done, splits, schedule), [[]]))
    for step, (examples, upcoming) in enumerate(pairs, start=done + 1):
        started = time.perf_counter()
        result = stepper.step(step, examples, schedule.lr(step), upcoming)
        wait_for(stepper.device)
        metrics: Metrics = {
            "step": step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": schedule.lr(step),
            "tokens": sum(map(len, examples)),
            "target_tokens": sum(example.label_count for example in examples),
            "seconds": time.perf_counter() - started,
            "peak_bytes": stepper.peak_bytes(),
        }
        if result.skipped:
            metrics["skipped"] = result.skipped
            notify(f"step {step} was skipped: {result.skipped}. Its first row is {examples[0].origin}.")
        elif step == 1:
            _report_unreached(stepper)
        yield metrics


def _report_unreached(stepper: Stepper) -> None:
    """Some models read a layer's weight without calling the layer, which passes by its adapter."""
    unreached = {name.partition(".lora_")[0] for name, x in stepper.parameters.items() if x.grad is None}
    if unreached:
        notify(f"no gradient reached {count(len(unreached), 'adapter')} in step 1, such as on '{min(unreached)}'.")
