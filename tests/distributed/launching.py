"""Starts real processes on the loopback address, and compares their runs with one process's."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests import tiny

TOLERANCE = 1e-4
SCRIPT = ["-m", "tests.distributed.script"]
_PATIENCE = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(nodes, each):
    """A command's start, and its variables, for each node."""
    options = f"--nnodes {nodes} --nproc-per-node {each} --master-addr 127.0.0.1 --master-port {free_port()}".split()
    return [(["-m", "torch.distributed.run", *options, "--node-rank", str(node)], {}) for node in range(nodes)]


def srun(tasks):
    """With the variables that srun documents. There is no Slurm here."""
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_ID": 7}
    step["MASTER_PORT"] = free_port()
    return [([], step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in range(tasks)]


ALONE = [([], {})]


def train_command(**keys):
    flags = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in keys.items()]
    return ["-m", "anytune", "train", *flags]


@contextmanager
def started(launcher, command, folder):
    """Each has its `out` and `err` in files. None outlives the block."""

    def kill(process):
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()

    with ExitStack() as stack:
        processes = []
        for index, (start, own) in enumerate(launcher):
            variables = os.environ | {"OMP_NUM_THREADS": "1"} | {key: str(value) for key, value in own.items()}
            variables.pop("TRITON_INTERPRET", None)
            paths = folder / f"{index}.out", folder / f"{index}.err"
            out, err = (stack.enter_context(path.open("wb")) for path in paths)
            process = psutil.Popen(
                [sys.executable, *start, *command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=variables,
                cwd=Path(__file__).parents[2],
            )
            process.out, process.err = (lambda path=path: path.read_text("utf-8") for path in paths)
            stack.callback(kill, process)
            processes.append(process)
        yield processes


def finish(processes):
    for process in processes:
        assert process.wait(_PATIENCE) == 0, process.err()


def wait_for_step(process, out, step):
    deadline, log = time.monotonic() + _PATIENCE, out / "metrics.jsonl"
    while not (log.exists() and log.read_bytes().count(b"\n") >= step):
        assert process.poll() is None and time.monotonic() < deadline, process.err()
        time.sleep(0.01)


def run_jobs(launcher, jobs, folder):
    """By the job's name, its outcome in each process."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str), encoding="ascii")
    with started(launcher, [*SCRIPT, str(folder)], folder) as processes:
        finish(processes)
    by_rank = [json.loads(file.read_bytes()) for file in sorted(folder.glob("outcomes-*.json"))]
    return {name: [outcomes[name] for outcomes in by_rank] for name in jobs}


def gaps(actual, expected):
    """The largest differences between two runs: in any loss, in a gradient's norm as a share, and in any weight."""
    lines = [tiny.read_jsonl(out / "metrics.jsonl") for out in (actual, expected)]
    exact = [[(x["step"], x["tokens"], x["target_tokens"], x["lr"], *x) for x in own] for own in lines]
    assert exact[0] == exact[1]
    pairs = list(zip(*lines, strict=True))
    names = {"loss", "eval_loss", "reward", "eval_reward", "kl"}
    losses = max(abs(ours[key] - one[key]) for ours, one in pairs for key in names & one.keys())
    norms = max(abs(ours["grad_norm"] - one["grad_norm"]) / (one["grad_norm"] or 1) for ours, one in pairs)
    ours, one = (load_file(next(out.glob("*model.safetensors"))) for out in (actual, expected))
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in one.items()}
    for name in (name for name in one if "c_attn" in name and name.endswith(".bias")):
        # Without RoPE the keys' bias has no gradient but rounding's, which Adam turns into whole steps.
        ours[name].view(3, -1)[1] = one[name].view(3, -1)[1]
    return losses, norms, max((ours[name].float() - one[name].float()).abs().max().item() for name in one)


def assert_same_run(actual, expected, name=""):
    found = gaps(actual, expected)
    print(f"{name}: losses differ by {found[0]:.1e}, gradient norms by {found[1]:.1e}, weights by {found[2]:.1e}")
    assert found == pytest.approx((0, 0, 0), abs=TOLERANCE), name
