"""Trials of what a device is believed to do. Each runs once, in a child process, and its verdict is kept on disk.

A verdict is "" for a pass, and otherwise the reason for the failure.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anytune.errors import first_line
from anytune.hardware.child import ChildDiedError, ChildUnavailableError, call_in_child, dismiss_child
from anytune.hardware.device import describe
from anytune.hardware.host import cache_folder
from anytune.hardware.memory import is_out_of_memory
from anytune.hardware.report import read_report
from anytune.notices import notify_once

_PACKAGES = ("triton", "triton-windows", "triton-rocm", "triton-xpu", "flash-attn")
_VARIABLES = ("CC", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL")


@dataclass(frozen=True)
class SelfTestResult:
    failure: str
    # False where the failure was of the moment, such as a lack of memory.
    lasting: bool = True
    raised: bool = False


# Every trial that this process has asked for, by its title.
consulted: dict[str, str] = {}
_saved_by_this_process: set[Path] = set()


def attempt(trial: Callable[..., bool], *args: Any) -> SelfTestResult:
    """Run a trial in this process, whatever the caller's gradient mode."""
    # A checkpointed layer may be running, and would count the trial's saved tensors as its own.
    own_saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), own_saving:
            return SelfTestResult("" if trial(*args) else "its results differ from the reference's")
    except Exception as error:  # Compilers and drivers raise anything, and the reference works without them.
        of_the_moment = is_out_of_memory(error) or "busy or unavailable" in str(error)
        return SelfTestResult(f"its trial raised {type(error).__name__}: {first_line(error)}", not of_the_moment, True)


def verdict(title: str, trial: Callable[..., bool], device: torch.device, *args: Any, keep_errors: bool = True) -> str:
    """The verdict on `trial(device, *args)`. `args` must be plain values, since their text keys the cache.

    Without `keep_errors`, a trial that raised runs again at the next start.
    """
    key = hashlib.sha256(repr((trial.__module__, trial.__name__, args)).encode()).hexdigest()[:24]
    file = cache_folder() / "trials" / _identity(device) / f"{key}.json"
    try:
        failure = json.loads(file.read_bytes())["failure"]
        if failure and file not in _saved_by_this_process:
            failure += " (a saved verdict; 'anytune doctor' tries again)"
    except (OSError, ValueError, KeyError, TypeError):
        result = _try_apart(trial, device, *args)
        failure = result.failure
        if result.lasting and (keep_errors or not result.raised):
            _save(file, {"trial": title, "failure": failure})
    consulted[title] = failure
    return failure


def forget_verdicts() -> None:
    consulted.clear()
    shutil.rmtree(cache_folder() / "trials", ignore_errors=True)


def _try_apart(trial: Callable[..., bool], device: torch.device, *args: Any) -> SelfTestResult:
    try:
        result = call_in_child(_attempt_on, trial, device, *args)
    except ChildDiedError as error:
        return SelfTestResult(f"its trial ended the process ({error})", lasting=not error.was_killed)
    except ChildUnavailableError as error:
        notify_once(f"trials run in this process, since a child could not run them ({error}).")
        with torch.autocast(device.type, enabled=False):
            return SelfTestResult(attempt(trial, device, *args).failure, lasting=False)
    if result.failure:
        # A GPU's context stays broken after an error, and would fail the next trial too.
        dismiss_child()
    return result


def _attempt_on(trial: Callable[..., bool], device: torch.device, *args: Any) -> SelfTestResult:
    if device.type in ("cuda", "xpu") and device.index is not None:
        # Libraries would otherwise open the first card too, which another process may need.
        torch.accelerator.set_device_index(device.index)
    # A GPU in exclusive mode refuses a second process here, and that is no verdict on the trial.
    torch.empty(1, device=device)
    return attempt(trial, device, *args)


def _save(file: Path, content: dict[str, str]) -> None:
    partial = file.with_suffix(f".{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(content), encoding="ascii")
        partial.replace(file)
        _saved_by_this_process.add(file)
    except OSError as error:
        notify_once(f"verdicts cannot be saved in '{cache_folder()}' ({error.strerror}), so each start tries again.")


@functools.cache
def _identity(device: torch.device) -> str:
    """Changes with the device, with anytune's code, and with whatever builds or runs a kernel."""
    record = describe(device)
    facts: list[object] = [record.name, record.architecture, record.system, sorted(read_report(device).features)]
    facts += [torch.__version__, *map(os.environ.get, _VARIABLES), *map(shutil.which, ("gcc", "cc", "clang"))]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts.append((package, importlib.metadata.version(package)))
    digest = hashlib.sha256(repr(facts).encode())
    for package in ("hardware", "kernels", "ops"):
        for file in sorted((Path(__file__).parents[1] / package).rglob("*")):
            if file.suffix in (".py", ".c", ".h"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:24]
