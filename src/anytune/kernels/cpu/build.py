"""Compiles the C kernels for this CPU on first use, caches the library, and calls into it."""

import ctypes
import functools
import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from anytune.hardware.host import cache_folder, native_compiler_flags
from anytune.kernels import KernelUnavailableError

_SOURCES = Path(__file__).parent / "csrc"
_ELEMENT = {torch.float32: "-DELEMENT_FP32", torch.bfloat16: "-DELEMENT_BF16"}
# No -ffast-math: an overflow must stay visible as inf or NaN.
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp")
_NUMBERS = (int, float, bool)
_JOBS: dict[str, struct.Struct] = {}


def built_kernels(dtype: torch.dtype) -> ctypes.CDLL:
    """The library of kernels for one element type."""
    result = _load(dtype)
    if isinstance(result, str):
        raise KernelUnavailableError(result)
    return result


@functools.cache
def _load(dtype: torch.dtype) -> ctypes.CDLL | str:
    """The library, or why there is none: a failure is cached too, so the compiler is not asked again."""
    flags = [*_FLAGS, *native_compiler_flags(), _ELEMENT[dtype]]
    # A home folder may be shared by machines with different CPUs.
    key = hashlib.sha256(repr((flags, sorted(torch.cpu.get_capabilities().items()))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())
    path = cache_folder() / "kernels" / f"{key.hexdigest()[:24]}.so"
    try:
        if not _is_intact(path):
            _compile(flags, path)
        return ctypes.CDLL(str(path))
    except (KernelUnavailableError, OSError, subprocess.TimeoutExpired) as error:
        return str(error)


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_intact(path: Path) -> bool:
    """Whether the cached library is whole. Loading a truncated library would kill the process with SIGBUS."""
    try:
        return path.with_suffix(".sha256").read_bytes() == _digest(path)
    except FileNotFoundError:
        return False


def _compile(flags: list[str], path: Path) -> None:
    # gcc comes first because its OpenMP runtime is torch's, so both share one pool of threads.
    compiler = shutil.which("gcc") or shutil.which("cc")
    if compiler is None:
        raise KernelUnavailableError("no C compiler was found")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        sources = map(str, sorted(_SOURCES.glob("*.c")))
        command = [compiler, *flags, "-shared", "-fPIC", *sources, "-lm", "-o", str(built)]
        result = subprocess.run(command, capture_output=True, timeout=300, check=False)
        if result.returncode:
            lines = os.fsdecode(result.stderr).splitlines() or [f"exit status {result.returncode}"]
            raise KernelUnavailableError(f"{compiler} failed: {next((x for x in lines if 'error' in x), lines[0])}")
        path.with_suffix(".sha256").write_bytes(_digest(built))
        built.replace(path)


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
    function(torch.get_num_threads(), _JOBS[name].pack(*values))


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Even a cast that changes nothing takes microseconds.
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def with_token_stride(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """[tokens, heads, dim] with dense heads, and its first stride. A slice of a joined projection needs no copy."""
    stride, *inner = heads.stride()
    if heads.dtype is dtype and inner == [*heads.shape[2:], 1]:
        return heads, stride
    return (heads := as_dense(heads, dtype)), heads.stride(0)
