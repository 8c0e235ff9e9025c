"""Reads a written file back, and holds it against what it should be."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from anytune.errors import first_line
from anytune.exports.comparison import failure
from anytune.exports.gguf import programs
from anytune.exports.gguf.files import GgufFile
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.quants import Kind, largest_error
from anytune.exports.gguf.reading import Reading
from anytune.notices import notify, say

Blocks = Iterable[tuple[str, Tensor]]

# Blocks keep their scales in f16, so values near zero are rounded by up to this much.
_FLOOR = 1e-5
# Half a step, and what f16 does to a scale that is multiplied by up to 127.
_Q8_STEPS = 0.5 + 127 * 2.0**-11 + 1e-3


def read_back(path: Path, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> GgufFile:
    try:
        file = GgufFile(path)
    except GgufFile.ERRORS as error:
        raise failure(f"'{path.name}' cannot be read back ({first_line(error)})") from error
    for key, value in metadata.items():
        if file.metadata.get(key) != (float(np.float32(value)) if isinstance(value, float) else value):
            raise failure(f"its '{key}' reads back as another value")
    found = {name: stored.shape for name, stored in file.index.items()}
    if wrong := sorted(name for name, _ in found.items() ^ shapes.items()):
        raise failure(f"'{wrong[0]}' is missing, misshapen or surplus")
    return file


def _beside(file: GgufFile, expected: Blocks) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each expected block, and how the file differs from it."""
    rows: Counter[str] = Counter()
    for name, block in expected:
        yield name, block, file.read(name, rows[name], len(block)).float() - block
        rows[name] += len(block)


def require_own_rounding(file: GgufFile, expected: Blocks) -> None:
    """For q8_0 and fp32. Each value is held to its own step, which shows even a small update that was lost."""
    for name, block, error in _beside(file, expected):
        if file.index[name].kind == Kind.Q8_0:
            block, error = (x.reshape(-1, GGML_QUANT_SIZES[Kind.Q8_0][0]) for x in (block, error))
            allowed = block.abs().amax(1, keepdim=True) / 127 * _Q8_STEPS + _FLOOR
        else:
            allowed = block.abs() * largest_error(file.index[name].kind) + _FLOOR / 100
        if not (error.abs() <= allowed).all():
            raise failure(f"in '{name}' it differs by more than rounding")


def excess_error(file: GgufFile, expected: Blocks, slack: float = 0.0) -> str:
    """Describes a tensor that is further from its values than its type and `slack` explain; "" if there is none."""
    sums: dict[str, Any] = defaultdict(lambda: np.zeros(3))
    for name, block, error in _beside(file, expected):
        sums[name] += error.square().sum().item(), block.square().sum().item(), block.numel()
    for name, (errors, values, count) in sums.items():
        kind, size = file.index[name].kind, math.sqrt(values)
        if not math.sqrt(errors) <= (largest_error(kind) + slack) * size + _FLOOR * math.sqrt(count):
            share, most = math.sqrt(errors) / (size or 1), largest_error(kind)
            return f"'{name}' is off by {share:.1%}, and {kind.name.lower()} explains {most:.1%}"
    return ""


def check_token_ids(path: Path, prompts: Prompts, reading: Reading) -> None:
    if not programs.is_installed(programs.TOKENISER):
        notify(f"{programs.TOKENISER} is not on PATH, so llama.cpp's own token ids were not checked.")
        return
    text, ours = prompts.probe
    theirs = programs.token_ids(path, reading.typed(text, prompts.tokenizer))
    if theirs == ours:
        say(f"{programs.TOKENISER} gives an awkward prompt the same {len(ours):,} tokens as training would.")
    elif not reading.flaw:
        first = next((index for index, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y), None)
        where = slice(min(len(ours), len(theirs)) if first is None else first, None)
        raise failure(f"llama.cpp cuts a prompt into {theirs[where][:4]} where training has {ours[where][:4]}")
