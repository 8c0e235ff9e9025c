"""Facts about the host, and settings of this process. Nothing here imports torch."""

import gc
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_PLAIN_IN_POWERSHELL = re.compile(r"[\w=:./\\-]+", re.ASCII)
# PowerShell takes typographic quotes for plain ones.
_QUOTES_IN_POWERSHELL = re.compile("['\u2018-\u201b]")
# Counting frozen objects walks them all, so a caller's `gc.freeze` is remembered once it has been seen.
_caller_has_frozen = False


def cache_folder() -> Path:
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache", "anytune")


def limit_matmul_caches() -> None:
    """Cap the code that torch caches for 16-bit matmuls on a CPU.

    By default it keeps code for the last 1,024 shapes. Each micro-batch brings new shapes, so that grows to most of a
    gigabyte. oneDNN and torch's wrapper of it each read their limit once, on first use.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's cycle collector for imports and loading, which make a million objects and almost no garbage."""
    global _caller_has_frozen
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        _caller_has_frozen = _caller_has_frozen or gc.get_freeze_count() > 0
        # This moves all objects to the oldest generation unscanned. It would also undo a caller's own freeze.
        if not _caller_has_frozen:
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def shell_line(command: Sequence[str]) -> str:
    """The command as the user would type it: in a POSIX shell, or on Windows in PowerShell."""
    return powershell_line(command) if os.name == "nt" else shlex.join(command)


def powershell_line(command: Sequence[str]) -> str:
    def quoted(word: str) -> str:
        return "'" + _QUOTES_IN_POWERSHELL.sub(lambda quote: quote[0] * 2, word) + "'"

    return " ".join(word if _PLAIN_IN_POWERSHELL.fullmatch(word) else quoted(word) for word in command)
