"""Self-tests, which check that a kernel or a dtype gives right results on a device before it is trusted.

A self-test is a function that returns whether its results agree with a reference. Each runs once, in a child process,
and its result is cached on disk: "" for a pass, and otherwise the reason for the failure. Timings that choose between
back ends are made and cached in the same way.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from anytune.errors import first_line
from anytune.hardware.child import ChildDiedError, ChildUnavailableError, call_in_child, dismiss_child
from anytune.hardware.device import describe, fp32_matmuls
from anytune.hardware.host import cache_folder
from anytune.hardware.memory import is_out_of_memory
from anytune.notices import notify_once

R = TypeVar("R")

# The folder of cached results, in anytune's cache.
_CACHE_NAME = "trials"
# The packages and environment variables that can change a result.
_PACKAGES = ("triton", "triton-windows", "triton-rocm", "triton-xpu", "flash-attn")
_VARIABLES = ("CC", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL")
# Relative error allowed between two right implementations: a few roundings of the dtype.
_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FP32_TOLERANCE = 1e-4
_DIFFERS = "its results differ from the reference's"

# The result of every self-test that this process has asked for, by its title.
consulted: dict[str, str] = {}
_saved_by_this_process: set[Path] = set()
_measurements: dict[Path, Any] = {}


class Samples:
    """Seeded random inputs for self-tests. Drawing them leaves torch's global random state alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, dtype or self.dtype)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu").to(self.device)


def agree(actual: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype) -> bool:
    """Whether each tensor is within rounding of its reference. NaN never agrees."""
    tolerance = _TOLERANCE.get(dtype, _FP32_TOLERANCE)
    return all(
        a.shape == b.shape and (a.to(b.device).float() - b.float()).norm() <= tolerance * b.float().norm()
        for a, b in zip(actual, expected, strict=True)
    )


@dataclass(frozen=True)
class SelfTestResult:
    failure: str
    # False for a transient failure, such as a lack of memory, which is not cached.
    is_lasting: bool = True
    raised: bool = False
    # What the function returned.
    value: Any = None


def attempt(test: Callable[..., Any], *args: Any) -> SelfTestResult:
    """Run a self-test in this process, without the cache, whatever the caller's gradient mode and tf32 setting."""
    # A checkpointed layer may be running, and would count the self-test's saved tensors as its own.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    try:
        with torch.inference_mode(False), torch.enable_grad(), fp32_matmuls(), own_hooks:
            value = test(*args)
            return SelfTestResult("", value=value) if value else SelfTestResult(_DIFFERS)
    except Exception as error:  # Compilers and drivers raise anything, and the reference works without them.
        is_transient = is_out_of_memory(error) or "busy or unavailable" in str(error)
        failure = f"its self-test raised {type(error).__name__}: {first_line(error)}"
        return SelfTestResult(failure, is_lasting=not is_transient, raised=True)


def why_fails(title: str, test: Callable[..., bool], device: torch.device, *args: Any, keep_errors: bool = True) -> str:
    """Why the self-test `test(device, *args)` fails, or "" if it passes.

    `args` must be plain values, since their text keys the cache. Without `keep_errors`, a test that raised an error is
    not cached, and runs again at the next start.
    """
    file = _file_of(test, device, args)
    try:
        failure = json.loads(file.read_bytes())["failure"]
        if failure and file not in _saved_by_this_process:
            failure += " (a cached result; 'anytune doctor' tests it again)"
    except (OSError, ValueError, KeyError, TypeError):
        result = _attempt_in_child(test, device, *args)
        failure = result.failure
        if result.is_lasting and (keep_errors or not result.raised):
            _save(file, {"self_test": title, "failure": failure})
    consulted[title] = failure
    return failure


def measured(title: str, function: Callable[..., R], device: torch.device, *args: Any) -> R | None:
    """The timings that `function(device, *args)` returns as JSON values, or None if it fails or returns nothing.

    Timings differ each time, so the first that are cached stand. A failure stands until this process ends.
    """
    file = _file_of(function, device, args)
    if file not in _measurements:
        value = _cached_value(file)
        if value is None:
            result = _attempt_in_child(function, device, *args)
            # Another process may have finished first.
            if (value := _cached_value(file)) is None and (value := result.value) is not None:
                _save(file, {"measurement": title, "value": value})
        _measurements[file] = value
    return cast(R | None, _measurements[file])


def _cached_value(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())["value"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _file_of(function: Callable[..., Any], device: torch.device, args: tuple[Any, ...]) -> Path:
    key = hashlib.sha256(repr((function.__module__, function.__name__, args)).encode()).hexdigest()[:24]
    return cache_folder() / _CACHE_NAME / _identity(device) / f"{key}.json"


def forget_results() -> None:
    """Delete the cached results, so that every self-test and timing runs again."""
    consulted.clear()
    _measurements.clear()
    shutil.rmtree(cache_folder() / _CACHE_NAME, ignore_errors=True)


def _attempt_in_child(test: Callable[..., Any], device: torch.device, *args: Any) -> SelfTestResult:
    try:
        result = call_in_child(_attempt_on, test, device, *args)
    except ChildDiedError as error:
        return SelfTestResult(f"its self-test ended the process ({error})", is_lasting=not error.was_killed)
    except ChildUnavailableError as error:
        notify_once(f"self-tests run in this process, since a child process could not run them ({error}).")
        with torch.autocast(device.type, enabled=False):
            return replace(attempt(test, device, *args), is_lasting=False)
    if result.failure:
        # A GPU's context stays broken after an error, and would fail the next self-test too.
        dismiss_child()
    return result


def _attempt_on(test: Callable[..., Any], device: torch.device, *args: Any) -> SelfTestResult:
    if device.type in ("cuda", "xpu") and device.index is not None:
        # Libraries would otherwise open the first GPU too, which another process may need.
        torch.accelerator.set_device_index(device.index)
    # A GPU in exclusive mode refuses a second process here, which must not count as a failed self-test.
    torch.empty(1, device=device)
    return attempt(test, device, *args)


def _save(file: Path, content: dict[str, Any]) -> None:
    partial = file.with_suffix(f".{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(content), encoding="ascii")
        partial.replace(file)
        _saved_by_this_process.add(file)
    except OSError as error:
        notify_once(f"self-tests run at each start, since '{cache_folder()}' cannot be written ({error.strerror}).")


@functools.cache
def _identity(device: torch.device) -> str:
    """A cache key that changes with the device, with anytune's code, and with whatever builds or runs a kernel."""
    record = describe(device)
    facts: list[object] = [record.name, record.architecture, record.system, sorted(record.features)]
    # Triton needs a C compiler for its launcher.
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
