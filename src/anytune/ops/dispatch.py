"""Chooses between a kernel and its plain form, after trying the kernel on the device."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from anytune.errors import first_line
from anytune.kernels import KernelUnavailableError, kernels_for

P = ParamSpec("P")
R = TypeVar("R")

# Relative error allowed between two right implementations: a few roundings of the dtype.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Samples:
    """Seeded random tensors for trials. They leave torch's global random state alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype or self.dtype)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator).to(self.device)


def agree(actual: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype) -> bool:
    """Whether each tensor is within rounding of its reference. NaN never agrees."""
    return all(
        a.shape == b.shape and (a.float() - b.float()).norm() <= _TOLERANCE[dtype] * b.float().norm()
        for a, b in zip(actual, expected, strict=True)
    )


def why_untrusted(trial: Callable[[], bool]) -> str:
    """Run a trial of a fast path. Returns the reason that it failed, or "" if it passed."""
    try:
        return "" if trial() else "its results differ from the reference's"
    except KernelUnavailableError as error:
        return str(error)
    except Exception as error:  # Compilers and drivers raise anything, and the reference works without them.
        return f"its trial raised {type(error).__name__}: {first_line(error)}"


@dataclass(frozen=True)
class Choice:
    function: Callable[..., Any]
    backend: str
    # Why a faster back end was not chosen.
    reason: str = ""


class Op(Generic[P, R]):
    """A plain function that hands its calls to the kernel of the same name, once that has passed its trial.

    The first argument decides the device and dtype.
    """

    def __init__(self, plain: Callable[P, R], example: Callable[[Samples], tuple[Any, ...]]) -> None:
        self.plain, self.example, self.name = plain, example, plain.__name__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return self.choice(first.device, first.dtype).function(*args, **kwargs)

    @functools.cache  # noqa: B019 (an op lives as long as its module)
    def choice(self, device: torch.device, dtype: torch.dtype) -> Choice:
        if reason := why_untrusted(lambda: self._trial(device, dtype)):
            return Choice(self.plain, "PyTorch", reason)
        kernels = kernels_for(device)
        return Choice(getattr(kernels, self.name), kernels.NAME)

    @torch.no_grad()
    def _trial(self, device: torch.device, dtype: torch.dtype) -> bool:
        def effects(function: Callable[..., Any]) -> list[Tensor]:
            args = self.example(Samples(device, dtype))
            return [value for value in (function(*args), *args) if isinstance(value, Tensor)]

        return agree(effects(getattr(kernels_for(device), self.name)), effects(self.plain), dtype)


def with_kernel(example: Callable[[Samples], tuple[Any, ...]]) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Make a plain function an `Op`. `example` builds the arguments for the trial."""
    return lambda plain: Op(plain, example)
