"""Races anytune against transformers + PEFT, Liger Kernel and Unsloth on random models, with no download.

It needs only torch and transformers, and races the peers that are installed. Each trainer has a process for each model.
All processes import and compile at once, on two layers of their model, and then each has the GPU to itself in turn.
"""

import argparse
import importlib.util
import itertools
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from anytune.errors import AnytuneError, InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name
from anytune.hardware.selection import choose_device
from anytune.models.loading.source import quiet_transformers
from benchmarks.gpu_heat import RANK, Heat, Outcome, free_memory
from benchmarks.gpu_results import Contest
from benchmarks.results import OURS, UNSLOTH
from benchmarks.runners import Process, RunnerError, Trainer
from benchmarks.shapes import SHAPES
from benchmarks.task import VARIANTS, Setting, parse_setting

_PEERS = {"peft": "PEFT", "liger": "PEFT + Liger", "unsloth": UNSLOTH}
_WORKLOADS = {
    "long": {"length": 2048, "is_chat": False, "warm_up_steps": 2, "steps": 5},
    "chat": {"length": 220, "is_chat": True, "warm_up_steps": 10, "steps": 20},
}
# The keys of a workload that flags may change.
_SIZES = {"length": "tokens a row", "warm_up_steps": "untimed steps", "steps": "timed steps"}
# The first layer's input needs no gradient, so it may compile to other code than the rest.
_REHEARSED_LAYERS, _REHEARSED_LENGTH = 2, 160


def _entrants(args: argparse.Namespace, device: Device) -> dict[str, Trainer]:
    """By the name that flags give them."""
    pythons = dict.fromkeys(_PEERS, sys.executable) | ({"unsloth": args.unsloth} if args.unsloth else {})
    is_there = {key: importlib.util.find_spec(key) is not None for key in ("peft", "liger_kernel", "unsloth")}
    # Liger's kernels need a GPU.
    is_there["liger"] = is_there["peft"] and is_there["liger_kernel"] and not device.is_cpu
    is_there["unsloth"] |= bool(args.unsloth)
    keys = [key for key in _PEERS if is_there[key]] if args.peers is None else args.peers
    if not keys:
        print("With no peer, anytune is timed alone.")
    peers = {key: Trainer(_PEERS[key], "benchmarks.gpu_peers", pythons[key]) for key in keys}
    return {OURS: Trainer(OURS, "benchmarks.gpu_ours"), **peers}


def _settings(args: argparse.Namespace, key: str, heat: Heat) -> list[Setting]:
    """The given settings, or a whole step in one micro-batch, both padded and padding-free."""
    if key == OURS:
        return [heat.setting]
    usual = [Setting(heat.rows, padding_free=mode, autocast=heat.precision != "fp32") for mode in (False, True)]
    # Equal rows have no padding to spare, and only Unsloth has other kernels for them when they are joined.
    always = {} if heat.is_chat or key == "unsloth" else {"padding_free": False}
    # fp16 needs autocast for its loss scale.
    always |= {"autocast": True} if heat.precision == "fp16" else {}
    return list(dict.fromkeys(replace(x, **always) for x in getattr(args, f"{key}_setting") or usual))


def _or_smaller(setting: Setting) -> Iterator[Setting]:
    """The setting, and then those to try if it does not fit. Checkpointing only slows what fits without it."""
    sizes = [rows for rows in range(setting.rows, 0, -1) if setting.rows % rows == 0]
    for checkpointing, rows in itertools.product(sorted({setting.checkpointing, True}), sizes):
        yield replace(setting, rows=rows, checkpointing=checkpointing)


def _take_turn(process: Process, settings: list[Setting], heat: Heat, contest: Contest) -> None:
    for setting in settings:
        for attempt in [setting] if process.name == OURS else _or_smaller(setting):
            process.send(json.dumps(asdict(replace(heat, setting=attempt))))
            reply = process.receive()
            contest.versions[process.name] = reply["versions"]
            if reply["outcome"]:
                contest.outcomes.setdefault(process.name, []).append(Outcome(**reply["outcome"]))
                break
    if process.name not in contest.outcomes:
        contest.failures[process.name] = "does not fit"


def _save_model(shape: str, folder: Path, layers: int, heat: Heat) -> None:
    with quiet_transformers():
        replace(SHAPES[shape], layers=layers).save_random(folder, DTYPES[heat.precision], torch.device(heat.device))
    free_memory()


def _heats(args: argparse.Namespace, device: Device) -> dict[str, Heat]:
    """Of each workload, without a model."""
    precision = dtype_name(choose_precision(device, args.precision).compute)
    dismiss_child()
    common = {"model": "", "device": str(device.torch_device), "precision": precision, "quantize": "none"}
    common |= {"rows": args.rows, "setting": Setting(args.rows)} | VARIANTS[args.variant]
    given = {key: itertools.cycle(values) for key in _SIZES if (values := getattr(args, key))}
    return {
        name: Heat(**common, **_WORKLOADS[name] | {key: next(values) for key, values in given.items()})
        for name in args.workloads
    }


def _run(args: argparse.Namespace, folder: Path, stack: ExitStack) -> bool:
    device, started = choose_device(args.device), time.monotonic()
    if device.is_cpu and args.device == "auto":
        raise InputError("No GPU was found. To try the benchmark without one, pass: tiny --device cpu")
    trainers, models = _entrants(args, device), list(itertools.product(args.shapes, args.quantize))
    processes = {
        (*model, key): stack.enter_context(Process(trainer, key, device.torch_device, folder / "-".join(model)))
        for model, (key, trainer) in itertools.product(models, trainers.items())
    }
    heats = _heats(args, device)
    first = next(iter(heats.values()))
    print(f"{device}; {first.precision}, {args.variant}, rank {RANK}, {args.rows} rows a step", flush=True)

    for shape in args.shapes:
        _save_model(shape, folder / f"{shape}-short", _REHEARSED_LAYERS, first)
    rehearsals = dict.fromkeys(processes, 0)
    for ((shape, quantize, key), process), heat in itertools.product(processes.items(), heats.values()):
        short = {"length": min(heat.length, _REHEARSED_LENGTH), "warm_up_steps": 1, "steps": 1}
        for setting in _settings(args, key, heat):
            order = replace(heat, model=str(folder / f"{shape}-short"), quantize=quantize, setting=setting, **short)
            process.send(json.dumps(asdict(order)))
            rehearsals[shape, quantize, key] += 1
    for shape in args.shapes:
        _save_model(shape, folder / shape, SHAPES[shape].layers, first)
    for entrant, process in processes.items():
        # A process that has died says so again in its turn.
        with suppress(RunnerError):
            for _ in range(rehearsals[entrant]):
                process.receive()
    print(f"All have compiled after {time.monotonic() - started:.0f} s", flush=True)

    results: list[Contest] = []
    for shape, quantize in models:
        own = {name: replace(heat, model=str(folder / shape), quantize=quantize) for name, heat in heats.items()}
        contests = [Contest(str(device), shape, name, replace(heat, model=shape)) for name, heat in own.items()]
        results += contests
        for key in trainers:
            with processes[shape, quantize, key] as process:
                for contest, heat in zip(contests, own.values(), strict=True):
                    try:
                        _take_turn(process, _settings(args, key, heat), heat, contest)
                    except RunnerError as error:
                        contest.failures[process.name] = str(error)
            if args.json:
                args.json.write_text(json.dumps([x.as_json() for x in results]) + "\n", encoding="utf-8")
        print("\n".join(map(str, contests)), flush=True)
    return all(contest.is_sound for contest in results)


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", default=["qwen3-0.6b", "llama3-8b"], help=f"of: {', '.join(SHAPES)}")
    add("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    add("--quantize", nargs="+", choices=["none", "nf4"], default=["none"])
    add("--device", default="auto")
    add("--precision", choices=["auto", *DTYPES], default="auto")
    add("--variant", choices=VARIANTS, default="lora", help="another method than plain LoRA on all linear layers")
    add("--rows", type=int, default=8, help="rows a step")
    for key, what in _SIZES.items():
        usual = " and ".join(f"{keys[key]} for {name}" for name, keys in _WORKLOADS.items())
        usage = f"{what}, for all workloads or for each; by default {usual}"
        add(f"--{key.replace('_', '-')}", type=int, nargs="+", default=[], metavar="N", help=usage)
    add("--peers", nargs="*", choices=_PEERS, help="by default, those that are installed")
    add("--unsloth", metavar="PYTHON", help="the python of Unsloth's environment, if that is not this one")
    for key in _PEERS:
        switches = f"padding-free, autocast, checkpointing, {'offload' if key == 'unsloth' else 'compile'}"
        usage = f"ROWS[,SWITCH...]: most rows per micro-batch, and any of {switches}. The fastest setting counts"
        add(f"--{key}-setting", type=parse_setting, nargs="+", metavar="SETTING", help=usage)
    add("--json", type=Path, metavar="FILE", help="store every step's time and loss")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.shapes if name not in SHAPES]:
        parser.error(f"there is no shape '{unknown[0]}'. They are: {', '.join(SHAPES)}")
    if min([args.rows, *args.warm_up_steps, *args.steps, *(length - 1 for length in args.length)]) < 1:
        parser.error("--rows, --warm-up-steps and --steps must be at least 1, and --length at least 2")
    if any(len(getattr(args, key)) not in (0, 1, len(args.workloads)) for key in _SIZES):
        parser.error("--length, --warm-up-steps and --steps each take one number, or one for each workload")
    if args.unsloth and not shutil.which(args.unsloth):
        parser.error("--unsloth must name the python of Unsloth's environment")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder '{args.json.parent}'")
    args.shapes, args.quantize = (list(dict.fromkeys(x)) for x in (args.shapes, args.quantize))
    return args


def main(argv: list[str] | None = None) -> None:
    args = _arguments(argv)
    try:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            is_sound = _run(args, Path(folder), stack)
    except AnytuneError as error:
        sys.exit(f"Error: {error}")
    if not is_sound:
        sys.exit(1)


if __name__ == "__main__":
    main()
