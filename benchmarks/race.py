"""Races anytune against TRL + PEFT, taking turns step by step on the same rows."""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version

from anytune.errors import AnytuneError
from anytune.hardware.precision import dtype_name
from anytune.models.quiet import quiet_transformers
from anytune.notices import say
from anytune.training.job import Job
from benchmarks.limit import matmul_rate, necessary_flops
from benchmarks.runners import Runner, RunnerError, train_anytune
from benchmarks.trl_peer import TrlSetting, settings_to_try
from benchmarks.workload import Workload

_HEAT_STEPS = 3


def fastest_setting(settings: list[TrlSetting], workload: Workload) -> TrlSetting:
    """Each setting meets the best so far in an interleaved heat, so that noise falls on both."""
    best, *challengers = settings
    for challenger in challengers:
        try:
            with Runner(str(best), best, workload) as holder, Runner(str(challenger), challenger, workload) as rival:
                for _ in range(min(_HEAT_STEPS, workload.steps)):
                    holder.step()
                    rival.step()
        except RunnerError as error:
            say(str(error))
            best = challenger if str(error).startswith(f"{best} failed") else best
            continue
        say(f"TRL ({challenger}) has {holder.seconds / rival.seconds:.2f} times the speed of ({best})")
        best = challenger if rival.seconds < holder.seconds else best
    return best


def race(workload: Workload, job: Job, setting: TrlSetting, speed_up: bool) -> None:
    size = workload.batch_size
    steps = [job.splits.training[step * size : (step + 1) * size] for step in range(1, workload.steps + 1)]
    rates = []
    with ExitStack() as stack:
        trainers = {"anytune": train_anytune, "TRL + PEFT": setting}
        if speed_up:
            trainers["+ speed_up"] = dataclasses.replace(setting, speed_up=True)
        runners = [stack.enter_context(Runner(name, trainer, workload)) for name, trainer in trainers.items()]
        for number, rows in enumerate(steps):
            for runner in runners if number % 2 else runners[::-1]:
                runner.step()
            rates.append(matmul_rate(job, sum(map(len, rows))))
            say(f"step {number + 1}: " + ", ".join(f"{x.name} {x.steps[-1].seconds:.2f} s" for x in runners))

    tokens = sum(len(row) for rows in steps for row in rows)
    rate = statistics.median(rates)
    limit_seconds = sum(necessary_flops(job, rows) for rows in steps) / rate
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))
    print(f"{job.device}; {versions}")
    print(f"{workload.model}, quantize {workload.quantize}, {len(steps)} steps of {size} rows, {tokens:,} tokens")
    print(f"TRL's setting: {setting}")
    precision = dtype_name(job.precision.compute)
    print(f"Limit: {tokens / limit_seconds:,.0f} tokens/s, at {rate / 1e9:,.0f} GFLOP/s in {precision}")
    print(f"{'':<12}{'tokens/s':>10}{'peak MiB':>10}{'of limit':>10}{'first loss':>12}{'last loss':>11}")
    for runner in runners:
        print(
            f"{runner.name:<12}{tokens / runner.seconds:>10,.0f}{runner.steps[-1].peak_bytes / 2**20:>10,.0f}"
            f"{limit_seconds / runner.seconds:>10.0%}{runner.warm_up.loss:>12.4f}{runner.steps[-1].loss:>11.4f}"
        )
    peer = runners.pop(1)
    for ours in runners:
        ratios = [theirs.seconds / mine.seconds for mine, theirs in zip(ours.steps, peer.steps, strict=True)]
        print(
            f"Ratio: {ours.name} has {peer.seconds / ours.seconds:.2f} times TRL's tokens/s (steps from "
            f"{min(ratios):.2f} to {max(ratios):.2f}), {ours.steps[-1].peak_bytes / peer.steps[-1].peak_bytes:.2f} "
            "times its memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--data", required=True, help="a JSON Lines file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int)
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after one to warm up")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--peer-rows", type=int, help="try only this many rows per micro-batch for TRL")
    parser.add_argument("--peer-checkpointing", action="store_true", help="for rows that TRL cannot otherwise fit")
    parser.add_argument("--speed-up", action="store_true", help="also race TRL + PEFT after anytune.speed_up")
    args = parser.parse_args()
    workload = Workload(args.model, args.data, args.quantize, args.batch_size, args.max_length, args.steps, args.device)
    try:
        with tempfile.TemporaryDirectory() as out, quiet_transformers():
            job = workload.checked_job(out)
        if args.steps < 1 or len(job.splits.training) < (args.steps + 1) * args.batch_size:
            parser.error(f"{len(job.splits.training)} rows do not make a warm-up and {args.steps} timed steps")
        settings = settings_to_try(job.device, args.batch_size, args.peer_checkpointing)
        settings = [setting for setting in settings if args.peer_rows in (None, setting.rows)]
        if not settings:
            parser.error("--peer-rows must be 1, 2, 4 or the batch size, and divide the batch size")
        race(workload, job, fastest_setting(settings, workload), args.speed_up)
    except (AnytuneError, RunnerError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
