"""llama.cpp's own programs, where they are installed."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anytune.errors import InputError, TrainingError

QUANTISER, TOKENISER, SERVER = "llama-quantize", "llama-tokenize", "llama-server"


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def require_quantiser(quant: str) -> None:
    if not is_installed(QUANTISER):
        raise InputError(
            f"--quant {quant} needs llama.cpp's {QUANTISER}, which is not on PATH. Install llama.cpp "
            "('conda install -c conda-forge llama.cpp', 'brew install llama.cpp' or 'winget install llama.cpp'), "
            "or pass --quant q8_0."
        )


def quantise(source: Path, target: Path, quant: str) -> str:
    """Returns its log."""
    return _run(QUANTISER, str(source.absolute()), str(target.absolute()), quant.upper()).stderr


def token_ids(model: Path, text: str) -> list[int]:
    """With the BOS token, if the file asks for one."""
    output = _run(TOKENISER, "--model", str(model), "--ids", "--no-escape", "--stdin", text=text).stdout
    try:
        return json.loads(output.strip().rpartition("\n")[2])
    except ValueError as error:
        raise TrainingError(f"{TOKENISER} printed no ids, but '{output[:80]}'. Update llama.cpp.") from error


def start(program: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    with _starting(program) as path:
        return subprocess.Popen([path, *arguments], stdin=subprocess.DEVNULL, **options)


@contextmanager
def _starting(program: str) -> Iterator[str]:
    path = shutil.which(program) or program
    try:
        yield path
    except OSError as error:
        raise TrainingError(f"'{path}' did not start: {error.strerror}. Install llama.cpp again.") from error


def _run(program: str, *arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
    with _starting(program) as path:
        result = subprocess.run([path, *arguments], input=text, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line or "failed" in line), lines[-1]).strip(". ")
        raise TrainingError(
            f"{program} failed with status {result.returncode}: {cause}. An old llama.cpp may need updating."
        )
    return result
