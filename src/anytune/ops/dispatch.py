"""Chooses between a kernel and its plain form, after the kernel's trial on the device."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.device import Device, describe
from anytune.hardware.samples import Samples, agree
from anytune.kernels import KernelUnavailableError, backend_for, kernels_for
from anytune.notices import notify_once

P = ParamSpec("P")
R = TypeVar("R")

# From samples and the sizes of a row, the arguments of each form in which an op is called.
Examples = Callable[..., Iterable[tuple[Any, ...]]]
# Whether a kernel's results and arguments, after its examples in a dtype, are those of the plain form.
Agree = Callable[[list[Tensor], list[Tensor], torch.dtype], bool]


@dataclass(frozen=True)
class Choice:
    function: Callable[..., Any]
    backend: str
    # Why a faster back end was not chosen.
    reason: str = ""


class Op(Generic[P, R]):
    """A plain function that hands its calls to the kernel of the same name, once that has passed its trial.

    The first argument decides the device, the dtype and the sizes of a row, for which a kernel is compiled.
    """

    def __init__(self, plain: Callable[P, R], examples: Examples, sized: bool, agree: Agree) -> None:
        self.agree = agree
        self.plain, self.examples, self.sized, self.name = plain, examples, sized, plain.__name__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        sizes = tuple(first.shape[1:]) if self.sized else ()
        return _chosen(self, first.device, first.dtype, sizes)(*args, **kwargs)

    def choose(self, device: Device, dtype: torch.dtype, sizes: tuple[int, ...]) -> Choice:
        try:
            if not device.present:
                return Choice(self.plain, backend_for(device, dtype))
            kernels = kernels_for(device, dtype)
        except KernelUnavailableError as error:
            return Choice(self.plain, "PyTorch", str(error))
        where = self.plain.__module__, self.name
        if failure := trials.verdict(self.name, _matches_plain, device.torch_device, dtype, *where, sizes):
            return Choice(self.plain, "PyTorch", f"the {kernels.NAME} kernel {self.name} is off: {failure}")
        return Choice(getattr(kernels, self.name), kernels.NAME)


@functools.cache
def _chosen(op: Op[..., Any], device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> Callable[..., Any]:
    choice = op.choose(describe(device), dtype, sizes)
    if choice.reason:
        notify_once(f"{choice.reason}. Plain PyTorch runs instead.")
    return choice.function


@torch.no_grad()
def _matches_plain(device: torch.device, dtype: torch.dtype, module: str, name: str, sizes: tuple[int, ...]) -> bool:
    op = getattr(importlib.import_module(module), name)

    def effects(function: Callable[..., Any]) -> list[Tensor]:
        values: list[Any] = []
        for args in op.examples(Samples(device, dtype), *sizes):
            result = function(*args)
            values += [*(result if isinstance(result, tuple) else [result]), *args]
        return [value for value in values if isinstance(value, Tensor)]

    return op.agree(effects(getattr(kernels_for(describe(device), dtype), name)), effects(op.plain), dtype)


def with_kernel(examples: Examples, sized: bool = True, agree: Agree = agree) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Make a plain function an `Op`. Its examples serve its trial, and compiling it for other devices."""
    return lambda plain: Op(plain, examples, sized, agree)
