"""Races anytune against TRL + PEFT and Unsloth, taking turns step by step on the same rows."""

import argparse
import dataclasses
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from anytune.errors import AnytuneError, InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.precision import DTYPES
from anytune.models.loading.source import quiet_transformers
from anytune.notices import say
from anytune.training.job import Job
from benchmarks import image_cases
from benchmarks.heats import Changes, fastest_setting, trl_changes, unsloth_changes
from benchmarks.limit import matmul_rate, necessary_flops
from benchmarks.results import OURS, SPED_UP, TRL, UNSLOTH, Finisher, Result
from benchmarks.runners import Runner, RunnerError, Trainer
from benchmarks.task import VARIANTS, Setting, Task, parse_setting
from benchmarks.workload import NAMED, Workload

_SWITCHES = {
    "trl": {"padding_free", "autocast", "checkpointing", "eager_experts", "fp32"},
    "unsloth": {"padding_free", "autocast", "checkpointing", "compile", "bf16_storage", "offload"},
}


def race(workload: Workload, job: Job, entrants: list[tuple[Trainer, Workload | Task]]) -> Result:
    steps = workload.step_rows(job)[1:]
    has_limit = workload.processor_args is None
    with ExitStack() as stack:
        runners = [stack.enter_context(Runner(trainer, orders)) for trainer, orders in entrants]
        precisions = {runner: _precision_of(runner) for runner in runners}
        # int16 leaves the adapters and attention in fp32.
        timed = {*precisions.values(), *["fp32"] * ("int16" in precisions.values())}
        rates: dict[str, list[float]] = {name: [] for name in sorted(timed) if has_limit}
        for number, rows in enumerate(steps):
            for runner in runners if number % 2 else runners[::-1]:
                runner.step()
            for name, measured in rates.items():
                measured.append(matmul_rate(job, name, sum(map(len, rows))))
            times = (f"{x.name} in {precisions[x]} {x.steps[-1].seconds:.2f} s" for x in runners)
            say(f"step {number + 1}: {', '.join(times)}")

    medians = {name: statistics.median(measured) for name, measured in rates.items()}

    def finisher(runner: Runner) -> Finisher:
        is_ours, precision = runner.name == OURS, precisions[runner]
        limits = (necessary_flops(job, rows, is_ours).seconds(precision, medians) for rows in steps)
        return Finisher(
            name=runner.name,
            setting=f"{runner.orders.flags}; {runner.facts['plan']}" if is_ours else str(runner.orders.setting),
            precision=precision,
            versions=runner.facts["versions"],
            seconds=[step.seconds for step in runner.steps],
            losses=[step.loss for step in (runner.warm_up, *runner.steps)],
            peak_bytes=runner.steps[-1].peak_bytes,
            predicted_bytes=runner.facts.get("predicted_bytes"),
            limit_seconds=sum(limits) if has_limit else None,
        )

    # A stored result should not tell where its data lay.
    private = {"data": Path(workload.data).name, "system": bool(workload.system), "feature_cache": None}
    return Result(
        workload=dataclasses.asdict(workload) | private,
        device=str(job.device),
        threads=torch.get_num_threads(),
        tokens=sum(len(row) for rows in steps for row in rows),
        matmul_rates=medians,
        finishers=[finisher(runner) for runner in runners],
    )


def _precision_of(runner: Runner) -> str:
    if precision := runner.facts.get("precision") or runner.orders.speed_up_precision:
        return precision
    return "fp32" if runner.orders.setting.fp32 else runner.orders.precision


def _best_setting(trainer: Trainer, task: Task, given: list[Setting], args: argparse.Namespace) -> Setting:
    always = {"checkpointing": True} if args.peer_checkpointing else {}
    always |= {"autocast": True} if task.precision == "fp16" else {}
    first, *others = (replace(setting, **always) for setting in given or [Setting()])
    heat = replace(task, batch_size=args.heat_rows or task.batch_size, setting=first)
    changes: Changes = [vars(setting) for setting in others]
    if not given:
        changes = (unsloth_changes if trainer.name == UNSLOTH else trl_changes)(heat)
    if not changes:
        return first
    # The warm-up's rows may have been cut short, so a smaller step starts where a whole one does.
    rows = [row for at in range(0, len(task.rows), task.batch_size) for row in task.rows[at : at + heat.batch_size]]
    return fastest_setting(trainer, replace(heat, rows=rows), changes)


def _choose_peers(task: Task, args: argparse.Namespace) -> dict[Trainer, Task]:
    trl = Trainer(TRL, "benchmarks.trl_peer")
    given = {trl: args.trl_setting}
    if args.unsloth:
        given[Trainer(UNSLOTH, "benchmarks.unsloth_peer", args.unsloth)] = args.unsloth_setting
    peers = {x: replace(task, setting=_best_setting(x, task, settings, args)) for x, settings in given.items()}
    if args.speed_up:
        setting = replace(args.speed_up_setting or peers[trl].setting, speed_up=True)
        precision = "int16" if args.speed_up == "int16" else None
        peers[replace(trl, name=SPED_UP)] = replace(task, setting=setting, speed_up_precision=precision)
    return peers


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--workload", choices=NAMED, default="chat", help="sets the defaults of the next four flags, and the model")
    add("--batch-size", type=int)
    add("--quantize", choices=["none", "nf4"], default="none")
    add("--max-length", type=int)
    add("--peer-checkpointing", action=argparse.BooleanOptionalAction, help="for rows that do not otherwise fit")
    add("--variant", choices=VARIANTS, default="lora", help="another method than plain LoRA on all linear layers")
    add("--data", help="a JSON Lines file. The workload images draws its own")
    usage = "a text file with a system prompt for every row"
    add("--system", type=lambda name: Path(name).read_text(encoding="utf-8"), metavar="FILE", help=usage)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", default="auto")
    add("--steps", type=int, default=10, help="timed steps, after one to warm up")
    add("--warm-up-tokens", type=int, metavar="N", help="cut the warm-up's rows to their last N tokens, for all alike")
    add("--memory-limit", metavar="TEXT", help="anytune's memory_limit")
    usage = "anytune races once with each. The peers have the device's best floating-point dtype, or fp32 by a switch"
    add("--precision", nargs="+", choices=["auto", "int16", *DTYPES], default=["auto"], help=usage)
    add("--unsloth", metavar="PYTHON", help="also race Unsloth, in the environment that benchmarks.unsloth_env builds")
    usage = "also race TRL + PEFT after anytune.speed_up, in the model's own arithmetic or in int16"
    add("--speed-up", nargs="?", const="own", choices=["own", "int16"], help=usage)
    add("--speed-up-setting", type=parse_setting, metavar="SETTING", help="by default, TRL's")
    for peer, switches in _SWITCHES.items():
        names = ", ".join(sorted(switches)).replace("_", "-")
        usage = f"ROWS[,SWITCH...]: rows per micro-batch, and any of {names}. One skips the heats; several meet in them"
        add(f"--{peer}-setting", type=parse_setting, nargs="+", default=[], metavar="SETTING", help=usage)
    add("--heat-rows", type=int, metavar="N", help="rows a step in the heats, if fewer than in the race")
    add("--heats-only", action="store_true", help="print each peer's best setting, and do not race")
    add("--json", type=Path, metavar="FILE", help="store the results, for benchmarks.plot; with images, a file a case")
    parser.set_defaults(**{"processor_args": None} | NAMED[parser.parse_args().workload])
    args = parser.parse_args()

    if args.workload != "images" and not args.data:
        parser.error("--data is required")
    for flag in ("data", "system", "max_length", "warm_up_tokens", "unsloth") * (args.workload == "images"):
        if getattr(args, flag):
            parser.error(f"--{flag.replace('_', '-')} does not go with --workload images")
    for flag, least in {"steps": 1, "batch_size": 1, "heat_rows": 1, "warm_up_tokens": 2}.items():
        if (value := getattr(args, flag)) is not None and value < least:
            parser.error(f"--{flag.replace('_', '-')} must be at least {least}")
    if args.heat_rows and args.batch_size % args.heat_rows:
        parser.error("--heat-rows must divide the batch size")
    given = {peer: (getattr(args, f"{peer}_setting"), switches) for peer, switches in _SWITCHES.items()}
    given["speed-up"] = [args.speed_up_setting] * bool(args.speed_up_setting), _SWITCHES["trl"]
    for peer, (settings, switches) in given.items():
        rows = (len(settings) > 1 and args.heat_rows) or args.batch_size
        for setting in settings:
            if rows % setting.rows or not switches.issuperset(setting.switches):
                parser.error(f"--{peer}-setting {setting}: its rows must divide {rows}, and its switches be {peer}'s")
    if (args.unsloth or args.unsloth_setting) and not shutil.which(args.unsloth or ""):
        parser.error("--unsloth must name the python of Unsloth's environment")
    if args.variant == "dropout" and not args.heats_only:
        parser.error(
            "--variant dropout needs --heats-only: losses under other masks cannot agree. See benchmarks.methods"
        )
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder '{args.json.parent}'")
    return args


def _race_once(workload: Workload, args: argparse.Namespace, folder: Path) -> Result | None:
    """Print the race's result. None if there were only heats."""
    with quiet_transformers():
        job = workload.checked_job(str(folder / "run"))
    dismiss_child()
    if (rows := len(job.splits.training_units)) < (args.steps + 1) * args.batch_size:
        raise InputError(f"{rows} rows do not make a warm-up and {args.steps} timed steps.")
    if job.recipe.objective == "dpo" and args.unsloth:
        raise InputError("Only TRL is raced on pairs. Leave out --unsloth.")
    peers = _choose_peers(workload.peer_task(job, folder), args)
    if args.heats_only:
        print("\n".join(f"{trainer.name}: {task.setting}" for trainer, task in peers.items()))
        return None
    ours = [replace(workload, precision=name) for name in args.precision]
    if workload.feature_cache:
        # No entrant may find features that another has made.
        ours = [replace(x, feature_cache=f"{x.feature_cache}-{number}") for number, x in enumerate(ours)]
    result = race(workload, job, [*((Trainer(OURS, "benchmarks.ours"), x) for x in ours), *peers.items()])
    for cache in (Path(x.feature_cache) for x in ours if x.feature_cache):
        images = {span.image.digest for row in job.splits.training for span in row.images}
        if len(list(cache.glob("*"))) != len(images):
            raise RunnerError(f"anytune did not keep the features of {len(images)} images in the race's own cache.")
    print(result, flush=True)
    return result


def _race_on_images(workload: Workload, args: argparse.Namespace, folder: Path) -> list[Result]:
    results = []
    for case in image_cases.cases(workload, folder):
        if (result := _race_once(case, args, folder)) is None:
            return []
        results.append(result)
        if args.json:
            result.write(args.json.with_stem(f"{args.json.stem}-{Path(case.data).stem}"))
        # TRL does the same work in every case, so the first one's heats serve all.
        args.trl_setting = [Setting.parse(result.faster_peer.setting)]
        print()
    with quiet_transformers():
        reading = image_cases.seconds_to_read(workload, folder)
    first = results[0]
    ours, theirs = sum(first.finishers[0].seconds), sum(first.faster_peer.seconds)
    print(
        f"Before step 1, anytune reads the data in {reading * 1000:.1f} ms an image. With that, its first epoch has "
        f"{theirs / (ours + reading * args.steps * args.batch_size):.2f} times the speed of {TRL}"
    )
    return results


def _run(args: argparse.Namespace, folder: Path) -> None:
    flags: dict[str, Any] = vars(args) | {"name": args.workload, "changes": VARIANTS[args.variant]}
    flags |= {"precision": args.precision[0], "feature_cache": None}
    workload = Workload(**{field.name: flags[field.name] for field in dataclasses.fields(Workload)})
    if args.workload == "images":
        results = _race_on_images(workload, args, folder)
    else:
        results = [result] if (result := _race_once(workload, args, folder)) else []
        if result and args.json:
            result.write(args.json)
    if not all(result.losses_agree for result in results):
        sys.exit(1)


def main() -> None:
    args = _arguments()
    try:
        with tempfile.TemporaryDirectory() as folder:
            _run(args, Path(folder))
    except (AnytuneError, RunnerError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
