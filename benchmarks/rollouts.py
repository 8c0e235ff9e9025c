"""Races a whole step of GRPO, its sampling included, against TRL + PEFT on the same prompts.

Each trainer samples its own completions, so their losses cannot be compared, and their lengths are printed.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from anytune.hardware.child import dismiss_child
from anytune.models.loading.source import quiet_transformers
from anytune.notices import say
from benchmarks import task
from benchmarks.heats import fastest_setting
from benchmarks.results import OURS, TRL
from benchmarks.runners import Runner, Trainer
from benchmarks.workload import Workload


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a JSON Lines file of chats, whose questions are the prompts")
    usage = "a text file with a system prompt for every row"
    add("--system", type=lambda name: Path(name).read_text(encoding="utf-8"), metavar="FILE", help=usage)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", default="auto")
    add("--batch-size", type=int, default=2, help="prompts in a step")
    add("--generations", type=int, default=8)
    add("--max-new-tokens", type=int, default=96)
    add("--steps", type=int, default=4, help="timed steps, after one to warm up")
    add("--memory-limit", help="anytune also races with this limit, such as 1300MiB")
    add("--precision", nargs="+", default=["auto"], help="anytune races once with each")
    usage = "ROWS[,SWITCH...]: completions per micro-batch, and any of autocast, fp32, checkpointing, "
    usage += "continuous-batching. Several meet in heats"
    add("--trl-setting", type=task.parse_setting, nargs="+", default=[task.Setting()], metavar="SETTING", help=usage)
    return parser.parse_args()


def _line(runner: Runner, peer: Runner) -> str:
    def seconds(x: Runner) -> float:
        return statistics.fmean(step.seconds for step in x.steps)

    how = f"{runner.facts['precision']}, {runner.facts['plan']}" if runner is not peer else peer.orders.setting
    peak, length = runner.steps[-1].peak_bytes, statistics.fmean(step.sampled for step in runner.steps)
    line = f"{runner.name} ({how}): {seconds(runner):.2f} s a step, {peak >> 20:,} MiB, length {length:.0f}"
    if runner is peer:
        return f"{line}; its device's best dtype is {peer.orders.precision}"
    ratios = [theirs.seconds / own.seconds for own, theirs in zip(runner.steps, peer.steps, strict=True)]
    return (
        f"{line}; predicted {runner.facts['predicted_bytes'] >> 20:,} MiB\n"
        f"  {seconds(peer) / seconds(runner):.2f} times the speed (steps from {min(ratios):.2f} to {max(ratios):.2f}), "
        f"in {peak / peer.steps[-1].peak_bytes:.2f} times the memory"
    )


def main() -> None:
    args = _arguments()
    changes = {key: getattr(args, key) for key in ("generations", "max_new_tokens")}
    changes["reward"] = f"{task.__file__}:{task.scattered.__name__}"
    sizes = "none", args.batch_size, None, args.steps
    workload = Workload("rollouts", args.model, args.data, *sizes, args.device, system=args.system, changes=changes)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with quiet_transformers():
            job = workload.checked_job(str(Path(folder, "run")))
        dismiss_child()
        trl, (first, *others) = Trainer(TRL, "benchmarks.trl_peer"), args.trl_setting
        orders = replace(workload.peer_task(job, Path(folder)), setting=first)
        if others:
            orders = replace(orders, setting=fastest_setting(trl, orders, list(map(vars, others))))
        ours = {OURS: workload}
        if limit := args.memory_limit:
            ours[f"{OURS} in {limit}"] = replace(workload, changes=changes | {"memory_limit": limit})
        entrants = [
            (Trainer(name, "benchmarks.ours"), replace(own, precision=precision))
            for name, own in ours.items()
            for precision in args.precision
        ]
        runners = [stack.enter_context(Runner(*entrant)) for entrant in (*entrants, (trl, orders))]
        for number in range(args.steps):
            for runner in runners if number % 2 else runners[::-1]:
                runner.step()
            say(f"step {number + 1}: {', '.join(f'{x.name} {x.steps[-1].seconds:.2f} s' for x in runners)}")
    prompts = job.splits.training[args.batch_size : (args.steps + 1) * args.batch_size]
    print(f"{job.device}; prompts of {statistics.fmean(map(len, prompts)):.0f} tokens; {runners[-1].facts['versions']}")
    print("\n".join(_line(runner, runners[-1]) for runner in runners))


if __name__ == "__main__":
    main()
