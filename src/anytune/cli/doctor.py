"""The `doctor` command: runs the self-tests again, and shows what anytune chooses for a device and why."""

import dataclasses
import json
import platform
from importlib.metadata import version
from typing import Any

import torch

from anytune.errors import InputError, TrainingError
from anytune.hardware import self_tests
from anytune.hardware.child import ChildDiedError, ChildUnavailableError, call_in_child
from anytune.hardware.device import Device
from anytune.hardware.memory import explaining_lack_of_memory
from anytune.hardware.precision import Precision
from anytune.hardware.selection import choose_device, find_device, named_device
from anytune.kernels import KernelUnavailableError, triton_kernels
from anytune.notices import count, notify, printable, say
from anytune.ops.attend.choice import Need, choose_attention
from anytune.ops.grouped import choose_groups
from anytune.ops.inventory import DECODERS, MODELS, adapter_uses, compile_kernels, kernel_uses, method_uses
from anytune.ops.precision import precision_for
from anytune.planner.decisions import Decision, Plan, as_json, describe_device, describe_kernels, lines_of
from anytune.recipe.schema import Recipe
from anytune.version import __version__

# Choices depend a little on the model, so the doctor assumes this one.
_TYPICAL_MODEL = "Llama 3 8B"
_Launches = list[dict[str, Any]] | None


def run_doctor(recipe: Recipe, profile: str | None, compiles: bool, benchmarks: bool, wants_json: bool) -> None:
    if benchmarks and profile is not None:
        raise InputError("--benchmark runs on a device of this machine, so it cannot be used with --as.")
    if profile is None:
        if recipe.device != "auto":
            # A mistyped device must not cost the cached self-test results.
            find_device(recipe.device)
        self_tests.forget_results()
    device = choose_device(recipe.device) if profile is None else named_device(profile)
    precision = precision_for(device, recipe.precision)
    layer, vocabulary = MODELS[_TYPICAL_MODEL]
    uses = kernel_uses(layer, vocabulary, DECODERS) | method_uses() | adapter_uses(device, precision.compute)
    kernels = describe_kernels(device, precision.compute, uses, precision.int16)
    need = Need(precision.compute, layer.head_dim, heads=layer.heads, kv_heads=layer.kv_heads)
    attention = choose_attention(device, need)
    experts = choose_groups(device, precision.compute)
    plan = {
        "device": describe_device(device, recipe.device),
        "precision": Decision(precision.name, precision.reason),
        "attention": Decision(attention.backend, attention.reason or "the fastest for this device"),
        "experts": Decision(experts.backend, experts.reason or "for a mixture of experts"),
        "kernels": kernels,
    }
    benchmark = _benchmark(device, precision) if benchmarks else None
    results = dict(self_tests.consulted) if device.present else {}
    launches = _compile(device, precision.compute) if compiles else None
    (_print_json if wants_json else _print_text)(device, plan, results, launches, benchmark)
    if benchmark and not benchmark["passed"]:
        raise TrainingError(f"A step on {device} differs from transformers' by more than rounding explains.")
    if failed := [launch for launch in launches or () if launch["failure"]]:
        raise TrainingError(
            f"{len(failed)} of the launches would fail on {device.name}. "
            f"{failed[0]['kernel']}, for {failed[0]['model']}: {failed[0]['failure']}."
        )


def _benchmark(device: Device, precision: Precision) -> dict[str, Any]:
    from anytune.training.benchmark import run_benchmark

    say("Training a random model, with anytune and with plain transformers")
    with explaining_lack_of_memory(device, "again when the device is idle"):
        return dataclasses.asdict(run_benchmark(device, precision))


def _compile(device: Device, dtype: torch.dtype) -> list[dict[str, Any]]:
    # Intel's back end is a fork of Triton that takes its target from a driver.
    if device.vendor not in ("nvidia", "amd") or device.triton_target is None:
        notify(f"nothing is compiled for {device.name}: only NVIDIA's and AMD's Triton kernels can be built ahead.")
        return []
    launches = []
    try:
        triton_kernels(device)
        for model in MODELS:
            say(f"Compiling for {device.architecture} at the shapes of {model}")
            launches += call_in_child(compile_kernels, device, dtype, model)
    except KernelUnavailableError as error:
        raise InputError(f"--compile cannot be used: {error}. Install it with 'pip install triton'.") from error
    except (ChildDiedError, ChildUnavailableError) as error:
        raise TrainingError(
            f"Triton's compiler stopped while compiling for {device.architecture} ({error})."
        ) from error
    return launches


def _print_json(device: Device, plan: Plan, results: dict[str, str], launches: _Launches, benchmark: Any) -> None:
    result = as_json(device, plan)
    result["trials"] = [{"trial": title, "failure": failure or None} for title, failure in results.items()]
    if launches is not None:
        result["launches"] = launches
    if benchmark is not None:
        # JSON has no NaN.
        result["benchmark"] = {key: value if value == value else None for key, value in benchmark.items()}
    print(json.dumps(result))


def _print_text(device: Device, plan: Plan, results: dict[str, str], launches: _Launches, benchmark: Any) -> None:
    lines = [f"torch {torch.__version__}; {device.system}; {device.memory_bytes / 2**30:.0f} GiB", *lines_of(plan)]
    if results:
        lines += ["Self-tests", *(f"  {title:<22} {failure or 'passed'}" for title, failure in results.items())]
    if launches:
        lines.append(f"Launches, with at most {device.max_threads:,} threads and {device.shared_bytes:,} shared bytes")
    for kernel in dict.fromkeys(launch["kernel"] for launch in launches or ()):
        own = [launch for launch in launches or () if launch["kernel"] == kernel]
        threads, shared = (max(launch[field] or 0 for launch in own) for field in ("threads", "shared_bytes"))
        result = next((f"FAILS: {launch['failure']}" for launch in own if launch["failure"]), "fits")
        lines.append(
            f"  {kernel:<29} {count(len(own), 'form'):>8}, up to {threads:,} threads, {shared:,} bytes: {result}"
        )
    if benchmark is not None:
        lines = ["```", _versions(), *lines, *_lines_of_benchmark(**benchmark), "```"]
    print(printable("\n".join(lines)))


def _versions() -> str:
    software = f"anytune {__version__}; transformers {version('transformers')}; Python {platform.python_version()}"
    return f"{software}; {platform.platform()}; {count(torch.get_num_threads(), 'thread')}"


def _lines_of_benchmark(**result: Any) -> list[str]:
    ratio = result["tokens_per_second"] / result["plain_tokens_per_second"]
    lines = (
        "Benchmark, with LoRA on a random Llama",
        "  layers     {layers}",
        "  memory     {memory}",
        "  step       {verdict}: off by {loss_error:.1e} in the loss and {gradient_error:.1e} in the gradient, "
        "where {tolerance:.0e} is allowed",
        "  speed      {tokens_per_second:,.0f} tokens/s, the median of {steps} steps",
        "  plain      {plain_tokens_per_second:,.0f} tokens/s in {plain_precision}; anytune has {ratio:.2f} times that",
    )
    return [line.format(**result, ratio=ratio, verdict="passed" if result["passed"] else "FAILED") for line in lines]
