"""Facts about the operating system and processor that runs the program."""

import os
import platform
import sys
from pathlib import Path


def cache_folder() -> Path:
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache", "anytune")


def native_compiler_flags() -> tuple[str, ...]:
    """Flags that let a C compiler use all of this CPU's vector instructions."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return ("-march=native", "-mprefer-vector-width=512")
    return ("-mcpu=native",)


def limit_matmul_caches() -> None:
    """torch's 16-bit matmuls on a CPU keep code for the last 1,024 shapes, and each micro-batch brings new ones.

    That grows to most of a gigabyte. oneDNN and torch's wrapper of it each read their limit once, on first use.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
