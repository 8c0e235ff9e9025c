"""Times anytune against transformers + PEFT on random Llama-architecture models, with no download.

It needs only torch and transformers, and PEFT for the comparison. Trainers run one after another, so it wants a GPU
that nothing else is using.
"""

import argparse
import gc
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import anytune
from anytune.data.examples import Example, OneRowUnits
from anytune.hardware.device import Device, wait_for
from anytune.hardware.memory import free_memory_on, is_out_of_memory
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name
from anytune.hardware.selection import choose_device
from anytune.inference.scoring import NextTokenLoss
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import attach, new_lora
from anytune.models.adapters.targets import resolve_targets
from anytune.models.fused.decoder import join_weights
from anytune.models.linears import adopt_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.nn.compute import Compute
from anytune.ops.dora import row_norms
from anytune.planner.search import Sizing
from anytune.planner.workspace import Workspace
from anytune.training.stepper import Stepper
from benchmarks.results import LOSS_TOLERANCE
from benchmarks.shapes import SHAPES, Shape
from benchmarks.task import VARIANTS

_RANK, _ALPHA, _LR = 16, 32, 2e-4
# The first compiles kernels and makes the optimiser's state, and the second settles the allocator.
_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Work:
    shape: Shape
    device: Device
    dtype: torch.dtype
    rows: int
    length: int
    steps: int
    # The keys of a recipe that VARIANTS set.
    method: str = "lora"
    dropout: float = 0.0
    targets: str = "all-linear"

    @property
    def target_modules(self) -> str | list[str]:
        return self.targets if self.targets == "all-linear" else self.targets.split(",")


@dataclass(frozen=True)
class Setting:
    # Per micro-batch.
    rows: int
    checkpointing: bool = False
    autocast: bool = False

    def __str__(self) -> str:
        return ", ".join([f"{self.rows} per micro-batch", *(name for name, on in vars(self).items() if on is True)])


@dataclass(frozen=True)
class Outcome:
    tokens_per_second: float
    # None where the device cannot start its count again.
    peak_bytes: int | None
    losses: list[float]
    first_grad_norm: float


# Makes one update from [rows, length] token ids on the host. Returns the loss and the gradient's norm, as floats or,
# so as not to wait for them, as tensors.
Step = Callable[[Tensor], tuple[Any, Any]]
Trainer = Callable[[Any, Work, Setting], Step]


def anytune_trainer(model: CausalLM, work: Work, setting: Setting) -> Step:
    """The steps of `anytune train`. Its planner chooses the setting."""
    storage, decoder = Storage(work.device.torch_device, work.dtype), model.get_decoder()
    free_memory, names = free_memory_on(work.device, None), resolve_targets(model, work.target_modules)
    # The weights are there already, and the planner counts them.
    free_memory = replace(free_memory, limit_bytes=free_memory.limit_bytes + sum(x.nbytes for x in model.parameters()))
    start, examples = new_lora(model, names, _RANK, _ALPHA, seed=0), _examples(_random_rows(work))
    if work.method == "dora":
        for name, weights in start.modules.items():
            start.modules[name] = replace(weights, magnitude=row_norms(model.get_submodule(name).weight, None))
    sizing = Sizing(model, storage, work.device, free_memory, start, examples, work.rows, work.length, work.dropout)
    adopt_model(model.requires_grad_(False), Compute(work.dtype))
    join_weights(decoder)
    attach(model, start, work.dropout)
    _set_start(model)
    planner = sizing.planner(network := prepare_network(model.eval()))
    stepper = Stepper(
        Workspace(network, planner, planner.plan()),
        NextTokenLoss(),
        SimpleNamespace(seed=0, optimizer="adamw", weight_decay=0.0, max_grad_norm=1.0),
    )
    print(f"  anytune: {stepper.workspace.memory.summary}; {network.layers_reason or 'fused layers'}", flush=True)

    def step(rows: Tensor) -> tuple[float, float]:
        # As in a run, each step lays out the next one's rows. Another origin makes them count as new.
        nonlocal examples
        current, examples = examples, _examples(rows, f"after {examples[0].origin}")
        result = stepper.step(1, OneRowUnits(current), _LR, upcoming=OneRowUnits(examples))
        return (math.nan, math.nan) if result.skipped else (result.loss, result.grad_norm)

    return step


def _examples(rows: Tensor, origin: str = "") -> list[Example]:
    return [Example(origin, row, row) for row in rows.tolist()]


def _random_rows(work: Work) -> Tensor:
    """Rows of one length spare the peer all padding. Every step has the same ones, so that the loss shows learning."""
    return torch.randint(work.shape.vocabulary, (work.rows, work.length), generator=torch.Generator().manual_seed(0))


def peft_trainer(model: CausalLM, work: Work, setting: Setting) -> Step:
    from peft import LoraConfig, get_peft_model

    method = {"use_dora": work.method == "dora", "lora_dropout": work.dropout, "target_modules": work.target_modules}
    config = LoraConfig(task_type="CAUSAL_LM", r=_RANK, lora_alpha=_ALPHA, **method)
    model = get_peft_model(model, config)
    _set_start(model)
    return _own_loop(model, work, setting)


@torch.no_grad()
def _set_start(model: CausalLM) -> None:
    """The same A matrices for both trainers, whose names sort alike. Each B starts at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, a in sorted(model.named_parameters()):
        if ".lora_A." in name:
            a.copy_((torch.rand(a.shape, generator=generator) * 2 - 1) / math.sqrt(a.shape[1]))


def _own_loop(model: CausalLM, work: Work, setting: Setting) -> Step:
    device, parameters = work.device.torch_device, [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=_LR, weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=work.dtype == torch.float16)
    model.train()

    def step(rows: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros((), device=device)
        for ids in rows.to(device, non_blocking=True).split(setting.rows):
            with torch.autocast(device.type, work.dtype if setting.autocast else None, enabled=setting.autocast):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss * (len(ids) / len(rows))
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return total, norm

    return step


def _random_model(work: Work, checkpointing: bool) -> Any:
    config = work.shape.config(work.length)
    torch.manual_seed(0)
    with work.device.torch_device:
        model = AutoModelForCausalLM.from_config(config, dtype=work.dtype, attn_implementation="sdpa")
    if checkpointing:
        # transformers is renaming this method.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return model


def _measure(trainer: Trainer, work: Work, setting: Setting) -> Outcome:
    device = work.device.torch_device
    backend = torch.get_device_module(device)
    counts_memory = hasattr(backend, "reset_peak_memory_stats")
    # The last run's model lies in reference cycles.
    gc.collect()
    if counts_memory:
        backend.empty_cache()
        backend.reset_peak_memory_stats(device)
    step = trainer(_random_model(work, setting.checkpointing), work, setting)
    rows = _random_rows(work)
    results = [step(rows) for _ in range(_WARM_UP_STEPS)]
    wait_for(device)
    started = time.perf_counter()
    results += [step(rows) for _ in range(work.steps)]
    wait_for(device)
    speed = work.steps * rows.numel() / (time.perf_counter() - started)
    peak = backend.max_memory_allocated(device) if counts_memory else None
    return Outcome(speed, peak, [float(loss) for loss, _ in results], float(results[0][1]))


def _measure_if_it_fits(trainer: Trainer, work: Work, setting: Setting) -> Outcome | None:
    try:
        return _measure(trainer, work, setting)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def fastest(label: str, trainer: Trainer, work: Work, autocasts: list[bool]) -> Outcome | None:
    """The best of a few settings, or None if none fits. Checkpointing only slows what fits without it."""
    sizes = sorted({size for size in (1, 2, 4, work.rows) if work.rows % size == 0})
    for checkpointing in (False, True):
        outcomes = []
        for autocast in autocasts:
            for setting in (Setting(size, checkpointing, autocast) for size in sizes):
                outcome = _measure_if_it_fits(trainer, work, setting)
                print(f"  {label} ({setting}): {_figures(outcome)}", flush=True)
                if outcome is None:
                    break
                outcomes.append(outcome)
        if outcomes:
            return max(outcomes, key=lambda outcome: outcome.tokens_per_second)
    return None


def _figures(outcome: Outcome | None) -> str:
    if outcome is None:
        return "does not fit"
    memory = f", peak {outcome.peak_bytes / 2**30:.1f} GiB" if outcome.peak_bytes else ""
    losses = f"loss {outcome.losses[0]:.4f} to {outcome.losses[-1]:.4f}"
    return f"{outcome.tokens_per_second:,.0f} tokens/s{memory}, {losses}"


def _compare(ours: Outcome, theirs: Outcome, tolerance: float | None) -> bool:
    """Print the ratios, and return whether both learned the same."""
    ratio = ours.tokens_per_second / theirs.tokens_per_second
    memory = f", in {ours.peak_bytes / theirs.peak_bytes:.2f} times its memory" if theirs.peak_bytes else ""
    print(f"  Ratio: {ratio:.2f} times the peer's tokens/s{memory}")
    if tolerance is None:
        print("  The losses are not compared, since each trainer draws its own dropout masks")
        return True
    # A random model's loss is near log(vocabulary) whatever goes wrong, so the gradient is compared as well.
    pairs = [*zip(ours.losses, theirs.losses, strict=True), (ours.first_grad_norm, theirs.first_grad_norm)]
    gaps = [abs(a - b) / abs(b) for a, b in pairs]
    agree = all(gap <= tolerance for gap in gaps)
    print(
        f"  The losses {'agree' if agree else 'DO NOT AGREE'}: they differ by at most {max(gaps[:-1]):.1e} and the "
        f"first gradient's norm by {gaps[-1]:.1e}, and {tolerance:.0e} is allowed"
    )
    return agree


def _run(args: argparse.Namespace) -> bool:
    device = choose_device(args.device)
    if device.is_cpu and args.device == "auto":
        raise anytune.InputError("No GPU was found. To try the benchmark without one, pass: tiny --device cpu")
    precision = dtype_name(dtype := choose_precision(device, args.precision).compute)
    sizes, variant = (args.rows, args.length, args.steps), VARIANTS[args.variant]
    works = {name: Work(SHAPES[name], device, dtype, *sizes, **variant) for name in args.shapes}
    has_peft = importlib.util.find_spec("peft") is not None
    versions = ", ".join(f"{name} {version(name)}" for name in ["torch", "transformers", *["peft"] * has_peft])
    steps = f"{args.steps} steps of {args.rows} rows of {args.length}"
    print(f"{device}; {versions}; {precision}, {args.variant}, rank {_RANK}, {steps}")
    # The peer goes first, so that no buffer that anytune keeps can count in its peak.
    theirs = {}
    if has_peft:
        autocasts = {"fp32": [False], "bf16": [True, False], "fp16": [True]}[precision]
        theirs = {name: fastest(f"{name}, PEFT", peft_trainer, work, autocasts) for name, work in works.items()}
    else:
        print("PEFT is not installed, so anytune is timed alone.")
    all_is_well = True
    for name, work in works.items():
        ours = _measure_if_it_fits(anytune_trainer, work, Setting(work.rows))
        print(f"{name}\n  anytune: {_figures(ours)}")
        if has_peft:
            print(f"  transformers + PEFT: {_figures(theirs[name])}")
        tolerance = None if work.dropout else LOSS_TOLERANCE[precision]
        if ours is None or ((peer := theirs.get(name)) and not _compare(ours, peer, tolerance)):
            all_is_well = False
    return all_is_well


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", default=["qwen3-0.6b", "llama3-8b"], help=f"of: {', '.join(SHAPES)}")
    add("--device", default="auto")
    add("--precision", choices=["auto", *DTYPES], default="auto")
    add("--variant", choices=VARIANTS, default="lora", help="another method than plain LoRA on all linear layers")
    add("--rows", type=int, default=8, help="rows a step")
    add("--length", type=int, default=2048, help="tokens a row")
    add("--steps", type=int, default=5, help=f"timed steps, after {_WARM_UP_STEPS} to warm up")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.shapes if name not in SHAPES]:
        parser.error(f"there is no shape '{unknown[0]}'. They are: {', '.join(SHAPES)}")
    if min(args.rows, args.length - 1, args.steps) < 1:
        parser.error("--rows and --steps must be at least 1, and --length at least 2")
    try:
        if not _run(args):
            sys.exit(1)
    except anytune.AnytuneError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
