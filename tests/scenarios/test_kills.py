"""SIGKILL, wherever it comes, changes no bit of the result and logs no step twice."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time

import pytest

from tests import tiny
from tests.int16 import on_x86
from tests.preferences import pairs
from tests.resuming import checkpoints_in, outcome_of, record_of
from tests.rollouts import REWARDS_FILE, prompts
from tests.scenarios.killer import train_and_exit
from tests.tiers import full, slow


@pytest.fixture
def flags(recipe):
    keys = recipe | {"dropout": 0.2, "eval_split": 0.2, "eval_every": 2}
    return [text for key, value in keys.items() if key != "out" for text in (f"--{key.replace('_', '-')}", str(value))]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.full
def test_killed_just_before_a_change_to_the_folder(flags, tmp_path):
    flags += ["--max-steps", "4", "--save-every", "2", "--keep-checkpoints", "1", "--keep-best"]
    command = [sys.executable, "-m", "tests.scenarios.killer", tmp_path, *flags]
    # A copy of a process has only one of its threads.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr[-3000:]
    places, runs = [json.loads(line) for line in result.stdout.splitlines()], list(tmp_path.glob("killed-*"))
    assert len(runs) > 60 and any(".partial/" in path for _, path in places)
    for out in runs:
        assert outcome_of(out) == outcome_of(tmp_path / "whole"), out.name
        assert tiny.files_in(out).keys() == tiny.files_in(tmp_path / "whole").keys(), out.name
        assert checkpoints_in(out) == checkpoints_in(tmp_path / "whole"), out.name
    print(f"killed at {len(places)} places; all {len(runs)} runs have the same bits and files as an unbroken one")


def started(flags, out):
    """Where it can be, a copy of a process that has done the imports, which take longer than the run."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["anytune.training.train", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=train_and_exit, args=(flags, out))
    process.start()
    return process


def exit_status(process):
    process.join(600)
    return process.exitcode


@pytest.mark.parametrize(
    ("objective", "precision"),
    [
        slow("sft", "fp32"),
        pytest.param("sft", "int16", marks=[pytest.mark.full, on_x86]),
        *(full(objective, "fp32") for objective in ("dpo", "grpo")),
    ],
)
def test_killed_at_twenty_random_moments(flags, tmp_path, objective, precision):
    if objective == "dpo":
        flags[flags.index("--data") + 1] = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs(15)))
        flags[flags.index("--lr") + 1] = "1e-4"
    if objective == "grpo":
        (tmp_path / "rewards.py").write_text(REWARDS_FILE, encoding="ascii")
        flags[flags.index("--data") + 1] = str(tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts(15)))
        flags += ["--reward", f"{tmp_path / 'rewards.py'}:vowels", "--max-new-tokens", "6", "--generations", "3"]
        flags += ["--iterations", "3", "--beta", "0.1"]
    steps, per_epoch, draw, out = 150, 3, random.Random(0), tmp_path / "run"
    flags += ["--max-steps", str(steps), "--save-every", "2", "--resume", "--precision", precision]
    assert exit_status(started(flags, tmp_path / "whole")) == 0

    def logged():
        return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0

    def is_saving():
        return any(out.glob("checkpoints/*.partial"))

    kills = []
    for number in range(20):
        goal, deadline = logged() + draw.randint(1, 6), time.monotonic() + 600
        trainer = started(flags, out)
        while logged() < goal or (number % 2 and not is_saving()):
            assert trainer.is_alive() and time.monotonic() < deadline
            time.sleep(0.0005)
        time.sleep(draw.uniform(0, 0.002 if number % 2 else 0.03))
        trainer.kill()
        assert exit_status(trainer) < 0
        kills.append((logged(), is_saving()))
    assert exit_status(started(flags, out)) == 0

    in_saves, in_later_epochs = sum(x for _, x in kills), sum(step > per_epoch for step, _ in kills)
    print(f"killed after steps {[step for step, _ in kills]}: {in_saves} during a save, {in_later_epochs} past epoch 1")
    assert in_saves >= 3 and in_later_epochs >= 10 and len(record_of(out)["resumed_at"]) >= 18
    assert outcome_of(out) == outcome_of(tmp_path / "whole")
    assert checkpoints_in(out) == checkpoints_in(tmp_path / "whole")
    assert record_of(out)["plan"]["precision"]["value"] == precision
    print(f"the adapter has the same bits, and metrics.jsonl has each of {logged()} steps once")
