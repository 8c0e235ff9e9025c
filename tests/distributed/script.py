"""Runs a list of jobs in each process that a launcher has started, since starting one takes seconds."""

import io
import json
import signal
import sys
from collections import Counter
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anytune
from anytune.distributed.environment import find_launch
from anytune.hardware import precision, self_tests
from anytune.hardware.selection import named_device
from anytune.models.fused import decoder
from anytune.models.network import Network
from anytune.planner import fitting, search
from anytune.planner.parallelism import Parallelism
from anytune.training.stepper import Stepper


def at_step(patch, number, action):
    accumulate = Stepper._accumulate

    def watched(self, current, *args):
        if current == number:
            action(self)
        return accumulate(self, current, *args)

    patch.setattr(Stepper, "_accumulate", watched)


def apply(trick, patch, is_last):
    """What goes wrong does so in the last process alone."""
    if trick == "small passes":
        patch.setattr(search, "_MAX_TOKENS_TRIED", [32])
    elif trick == "in host":
        in_host = lambda sizing, size, _: replace(sizing, parallelism=Parallelism(size, True, True))  # noqa: E731
        patch.setattr(fitting, "_with_parallelism", in_host)
    elif trick == "fp16 by choice":
        best = precision._best_precision
        patch.setattr(precision, "_best_precision", lambda _: best(named_device("t4")))
    elif trick == "timings differ":
        patch.setattr("anytune.ops.precision._gain_of_int16", lambda *_: 2.0 if is_last else 0.5)
    elif trick == "int16 is slow":
        patch.setattr("anytune.ops.precision._gain_of_int16", lambda *_: 0.5)
    elif not is_last:
        return
    elif trick == "signal":
        at_step(patch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
    elif trick == "drift":
        at_step(patch, 1, lambda stepper: next(iter(stepper.weights.replicated.values())).data.add_(1e-3))
    elif trick in ("no memory", "not finite"):
        summed_loss, is_armed = Network.summed_loss, []
        at_step(patch, 2, lambda _: is_armed.append(trick == "not finite" or not is_armed))

        def spoiled(*args):
            loss = summed_loss(*args)
            if trick == "no memory" and any(is_armed):
                is_armed[:] = [False]
                raise torch.OutOfMemoryError("a test's")
            return loss * (torch.nan if any(is_armed) else 1)

        patch.setattr(Network, "summed_loss", spoiled)


@contextmanager
def counting(counts):
    """Calls of the fused layers and of collectives during steps, with the bytes that a ring would send."""

    def count(owner, name, size):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            if is_in_step:
                counts.update({name: 1, "sent": size(*args, **kwargs)})
            return original(*args, **kwargs)

        patch.setattr(owner, name, counted)

    def step(*args):
        is_in_step.append(True)
        try:
            return real_step(*args)
        finally:
            is_in_step.clear()

    is_in_step, real_step, size = [], Stepper.step, find_launch().size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "step", step)
        count(decoder, "run_layer", lambda *_: 0)
        count(dist, "all_reduce", lambda x, *_, **__: 2 * x.nbytes * (size - 1) / size)
        for name in {"all_gather_into_tensor", "all_gather_single"} & vars(dist).keys():
            count(dist, name, lambda output, *_, **__: output.nbytes * (size - 1) / size)
        for name in {"reduce_scatter_tensor", "reduce_scatter_single"} & vars(dist).keys():
            count(dist, name, lambda output, *_, **__: output.nbytes * (size - 1))
        yield patch


def main(folder):
    launch, outcomes = find_launch(), {}
    # A child for each process would double the time that this takes.
    self_tests._attempt_in_child = self_tests.attempt
    for name, keys in json.loads((folder / "jobs.json").read_bytes()).items():
        counts, told = Counter(), io.StringIO()
        with counting(counts) as patch, redirect_stderr(told):
            apply(keys.pop("trick", None), patch, launch.rank == launch.size - 1)
            try:
                outcome = {"steps": anytune.train(**keys).steps}
            except (anytune.AnytuneError, SystemExit) as error:
                outcome = {"error": f"{type(error).__name__}: {error}"}
        outcomes[name] = outcome | {"counts": counts, "told": told.getvalue()}
        (folder / f"outcomes-{launch.rank}.json").write_text(json.dumps(outcomes), encoding="ascii")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
