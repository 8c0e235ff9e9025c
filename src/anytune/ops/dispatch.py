"""Chooses between an op's kernel and its plain PyTorch form, by the kernel's self-test on the device."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.device import Device, describe
from anytune.hardware.self_tests import Samples, agree
from anytune.kernels import KernelUnavailableError, backend_for, kernels_for
from anytune.notices import notify_once

P = ParamSpec("P")
R = TypeVar("R")

# Takes a `Samples` and the sizes of one row, and gives arguments for each way in which the op is called.
Examples = Callable[..., Iterable[tuple[Any, ...]]]
# Takes the tensors that a kernel returned or changed, those of the plain form, and the dtype.
Agree = Callable[[list[Tensor], list[Tensor], torch.dtype], bool]


@dataclass(frozen=True)
class Choice:
    """The back end chosen for an op, with its name as the plan and `doctor` show it."""

    function: Callable[..., Any]
    backend: str
    # Why a faster back end was not chosen.
    reason: str = ""


class Op(Generic[P, R]):
    """A plain function that hands its calls to the kernel of the same name, once that kernel passes its self-test.

    The first argument decides the device, the dtype and, if `sized`, the sizes of a row. Each combination is tested on
    its own, since Triton compiles a kernel for each.
    """

    def __init__(self, plain: Callable[P, R], examples: Examples, sized: bool, agree: Agree) -> None:
        self.plain, self.name = plain, plain.__name__
        self.examples, self.sized, self.agree = examples, sized, agree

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
        if failure := self_tests.why_fails(self.name, _matches_plain, device.torch_device, dtype, *where, sizes):
            return Choice(self.plain, "PyTorch", f"the {kernels.NAME} kernel {self.name} is off: {failure}")
        return Choice(getattr(kernels, self.name), kernels.NAME)


def notify_fallback(reason: str) -> None:
    notify_once(f"{reason}. Plain PyTorch runs instead, with the same results but more slowly.")


@functools.cache
def _chosen(op: Op[..., Any], device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> Callable[..., Any]:
    choice = op.choose(describe(device), dtype, sizes)
    if choice.reason:
        notify_fallback(choice.reason)
    return choice.function


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


@torch.no_grad()
def _matches_plain(device: torch.device, dtype: torch.dtype, module: str, name: str, sizes: tuple[int, ...]) -> bool:
    op = getattr(importlib.import_module(module), name)

    def effects(function: Callable[..., Any]) -> list[Tensor]:
        return [x for args in op.examples(Samples(device, dtype), *sizes) for x in _tensors([function(*args), args])]

    return op.agree(effects(getattr(kernels_for(describe(device), dtype), name)), effects(op.plain), dtype)


def with_kernel(examples: Examples, sized: bool = True, agree: Agree = agree) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Make a plain function an `Op`. The examples are the inputs of its self-test and of cross-compilation."""
    return lambda plain: Op(plain, examples, sized, agree)
