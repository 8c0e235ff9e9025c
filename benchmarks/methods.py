"""Times dropout, a subset of targets and DoRA against plain LoRA and against TRL + PEFT, taking turns step by step."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from anytune.errors import AnytuneError, InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name
from anytune.models.loading.source import quiet_transformers
from anytune.notices import say
from anytune.training.job import Job
from benchmarks.results import LOSS_TOLERANCE, OURS, TRL
from benchmarks.runners import Runner, RunnerError, Trainer
from benchmarks.task import VARIANTS, Setting, parse_setting
from benchmarks.workload import Workload

_PLAIN = "lora"
# A trainer's name, and a variant's.
Entrant = tuple[str, str]


def table(seconds: dict[Entrant, list[float]], peaks: dict[Entrant, int], tokens: int) -> list[str]:
    """`seconds` are those of each timed step, which hold `tokens` in all."""

    def against(entrant: Entrant, other: Entrant) -> str:
        if other == entrant or other not in seconds:
            return ""
        steps = [theirs / mine for mine, theirs in zip(seconds[entrant], seconds[other], strict=True)]
        return f"{sum(seconds[other]) / sum(seconds[entrant]):.2f} ({min(steps):.2f} to {max(steps):.2f})"

    rows = [["Variant", "Trainer", "Tokens/s", "Peak MiB", "Times its plain LoRA's speed", f"Times {TRL}'s"]]
    rows.append(["---"] * len(rows[0]))
    for entrant, own in seconds.items():
        trainer, variant = entrant
        figures = f"{tokens / sum(own):,.0f}", f"{peaks[entrant] / 2**20:,.0f}"
        rows.append([variant, trainer, *figures, against(entrant, (trainer, _PLAIN)), against(entrant, (TRL, variant))])
    return [f"| {' | '.join(row)} |" for row in rows]


def _checked(workload: Workload, folder: Path) -> Job:
    with quiet_transformers():
        job = workload.checked_job(str(folder / "run"))
    dismiss_child()
    if len(job.splits.training) < (workload.steps + 1) * workload.batch_size:
        raise InputError(f"{len(job.splits.training)} rows do not make a warm-up and {workload.steps} timed steps.")
    return job


def _losses_agree(runners: dict[Entrant, Runner], tolerance: float) -> bool:
    """With dropout, each trainer draws masks of its own."""
    agree = True
    for (trainer, variant), peer in runners.items():
        if trainer == TRL and not peer.orders.dropout:
            pairs = zip(*((x.warm_up, *x.steps) for x in (runners[OURS, variant], peer)), strict=True)
            gaps = [abs(theirs.loss / ours.loss - 1) for ours, theirs in pairs]
            agree &= (is_close := all(gap <= tolerance for gap in gaps))
            verdict = "agree" if is_close else "DO NOT AGREE"
            print(
                f"The losses of {variant} {verdict}: they differ by up to {max(gaps):.1e}, of {tolerance:.0e} allowed"
            )
    return agree


def _run(args: argparse.Namespace, stack: ExitStack) -> bool:
    plain = Workload("chat", args.model, args.data, args.quantize, args.batch_size, None, args.steps, args.device)
    plain = replace(plain, precision=args.precision)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    job, runners = _checked(plain, folder), {}
    for variant, changes in VARIANTS.items():
        workload = replace(plain, changes=changes)
        entrants = {Trainer(OURS, "benchmarks.ours"): workload}
        if variant in args.peer:
            (own := folder / variant).mkdir()
            task = workload.peer_task(_checked(workload, own), own)
            setting = replace(args.trl_setting, autocast=args.trl_setting.autocast or task.precision == "fp16")
            entrants[Trainer(TRL, "benchmarks.trl_peer")] = replace(task, setting=setting)
        for trainer, orders in entrants.items():
            say(f"starting {(name := f'{trainer.name} with {variant}')}")
            runners[trainer.name, variant] = stack.enter_context(Runner(replace(trainer, name=name), orders))
    for number in range(args.steps):
        for runner in runners.values() if number % 2 else reversed(runners.values()):
            runner.step()
        say(f"step {number + 1}: " + ", ".join(f"{x.name} {x.steps[-1].seconds:.2f} s" for x in runners.values()))

    tokens = sum(len(row) for rows in plain.step_rows(job)[1:] for row in rows)
    ours, theirs = runners[OURS, _PLAIN].facts["precision"], dtype_name(choose_precision(job.device).compute)
    print(f"{job.device}, {torch.get_num_threads()} threads; {OURS} in {ours}; {TRL} in {theirs} at {args.trl_setting}")
    print(f"{args.model}, quantize {args.quantize}, {args.steps} steps of {args.batch_size} rows, {tokens:,} tokens")
    seconds = {entrant: [step.seconds for step in x.steps] for entrant, x in runners.items()}
    print("\n".join(table(seconds, {entrant: x.steps[-1].peak_bytes for entrant, x in runners.items()}, tokens)))
    return _losses_agree(runners, max(LOSS_TOLERANCE[ours], LOSS_TOLERANCE[theirs]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a JSON Lines file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", default="auto")
    add("--precision", choices=["auto", "int16", *DTYPES], default="auto", help=f"{OURS}'s precision")
    add("--quantize", choices=["none", "nf4"], default="none")
    add("--batch-size", type=int, default=8)
    add("--steps", type=int, default=5, help="timed steps, after one to warm up")
    add("--peer", nargs="*", choices=VARIANTS, default=[_PLAIN, "dora"], help=f"the variants that {TRL} runs too")
    add("--trl-setting", type=parse_setting, default=Setting(), metavar="SETTING", help="as for benchmarks.race")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size) < 1 or args.batch_size % args.trl_setting.rows:
        parser.error(
            "--steps and --batch-size must be at least 1, and the rows of --trl-setting must divide the latter"
        )
    if not {"padding_free", "autocast", "checkpointing"}.issuperset(args.trl_setting.switches):
        parser.error("--trl-setting takes the switches padding-free, autocast and checkpointing")
    try:
        with ExitStack() as stack:
            if not _run(args, stack):
                sys.exit(1)
    except (AnytuneError, RunnerError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
