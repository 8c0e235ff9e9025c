"""Loads the build of the C kernels that suits this CPU, and calls into it."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from anytune.hardware.device import describe
from anytune.internals import torch_parallel_for
from anytune.kernels import KernelUnavailableError
from anytune.kernels.cpu.builds import INSTRUCTION_SETS, LIBRARIES, library_name

_ELEMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16"}
# The feature by which each instruction set has `vpdpwssd`.
_VNNI = {"AVX2": "avx_vnni", "AVX512": "avx512_vnni"}
_NUMBERS = (int, float, bool)
_JOBS: dict[str, struct.Struct] = {}

Launch = Callable[[], object]
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def instruction_set() -> tuple[str, bool]:
    """The instruction set that torch's own kernels use on this CPU, and whether the CPU has VNNI for it."""
    cpu = describe(torch.device("cpu"))
    name = cpu.architecture if cpu.architecture in INSTRUCTION_SETS["x86_64"] else "DEFAULT"
    return name, _VNNI.get(name) in cpu.features


def built_kernels(dtype: torch.dtype) -> ctypes.CDLL:
    """The library of kernels for one element type."""
    result = _load(dtype)
    if isinstance(result, str):
        raise KernelUnavailableError(result)
    return result


@functools.cache
def _load(dtype: torch.dtype) -> ctypes.CDLL | str:
    """The library, or why there is none, so that a failure is cached too."""
    instructions, has_vnni = instruction_set()
    path = LIBRARIES / library_name(describe(torch.device("cpu")).system, instructions, _ELEMENTS[dtype])
    if not path.exists():
        return "no C kernels were built from these sources; on a platform that has wheels, install anytune again"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the C kernels cannot be loaded ({error})"
    library.set_up(torch_parallel_for(), has_vnni)
    return library


def launch(name: str, dtype: torch.dtype, *fields: Tensor | int | float | None) -> None:
    """Call the kernel `void name(int64_t threads, const job *)`, whose job is a struct of `fields`.

    A tensor is its address, None is null, an int or a bool is an int64_t, and a float is a float.
    """
    if torch.jit.is_tracing():
        # The tracer makes tensors of sizes, whose addresses would pass for those sizes.
        raise RuntimeError("torch.jit.trace cannot follow anytune's C kernels. Trace a merged export instead.")
    values = [x if type(x) in _NUMBERS else 0 if x is None else x.data_ptr() for x in fields]  # type: ignore[union-attr]
    function = getattr(built_kernels(dtype), name)
    if function.argtypes is None:
        _JOBS[name] = struct.Struct("".join("f" if type(x) is float else "q" for x in values) + "0q")
        function.argtypes = [ctypes.c_int64, ctypes.c_char_p]
    run_kernel(function, torch.get_num_threads(), _JOBS[name].pack(*values))


def run_kernel(function: Callable[..., object], *arguments: object) -> None:
    """Every kernel is called through here, so that a graph misses none."""
    if (launches := _recorded.get()) is not None:
        launches.append(functools.partial(function, *arguments))
    function(*arguments)


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    token = _recorded.set(launches := list[Launch]())
    try:
        yield launches
    finally:
        _recorded.reset(token)


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Even a cast that changes nothing takes microseconds.
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def with_token_stride(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """[tokens, heads, dim] with dense heads, and its first stride. A slice of a joined projection needs no copy."""
    stride, *inner = heads.stride()
    if heads.dtype is dtype and inner == [*heads.shape[2:], 1]:
        return heads, stride
    return (heads := as_dense(heads, dtype)), heads.stride(0)
