"""Stops runs on the way, and compares their ends."""

import json
import signal
from contextlib import contextmanager

import pytest

import anytune
from anytune.training.stepper import Stepper
from tests import tiny


@contextmanager
def before_step(number, action):
    step = Stepper.step

    def watched(self, current, *args):
        if current == number:
            action(self)
        return step(self, current, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "step", watched)
        yield


def stop_after(step, **keys):
    with before_step(step, lambda _: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        anytune.train(**keys)


def record_of(out):
    return json.loads((out / "run.json").read_bytes())


def checkpoints_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def outcome_of(out):
    """All that must not depend on how often the run was stopped."""
    lines = tiny.read_jsonl(out / "metrics.jsonl")
    timeless = [
        {key: value for key, value in entry.items() if key not in ("seconds", "peak_bytes")}
        for entry in (record_of(out)["summary"], *lines)
    ]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    (weights,) = out.glob("*model.safetensors")
    return timeless, weights.read_bytes()
