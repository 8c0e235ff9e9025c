"""Compiles the C kernels for this CPU on first use, and caches the library."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from anytune.hardware.host import cache_folder, native_compiler_flags
from anytune.kernels import KernelUnavailableError

_SOURCES = Path(__file__).parent
_ELEMENT = {torch.float32: "-DELEMENT_FP32", torch.bfloat16: "-DELEMENT_BF16"}
# No -ffast-math: an overflow must stay visible as inf or NaN.
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp")


def built_kernels(dtype: torch.dtype) -> ctypes.CDLL:
    """The kernels for one element type."""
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
    """The loader maps a library without checking its length, so a truncated one kills the process with SIGBUS."""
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
