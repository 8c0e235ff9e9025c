"""What each kind of export is asked for, and what it tells of its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anytune.exports.comparison import Agreement


@dataclass(frozen=True)
class Request:
    # Where files are written. They move to `out` once they have been verified.
    staging: Path
    out: Path
    quant: str | None
    # A GGUF file that `--base` names.
    base_file: Path | None = None
    # The Hub repository that the files will go to, where paths of this machine mean nothing.
    repo: str | None = None


@dataclass(frozen=True)
class Written:
    agreement: Agreement
    # Shell commands that use the result in `Request.out`, each with its purpose.
    commands: Sequence[tuple[str, Sequence[str]]] = ()
    # The type of a whole model's weights.
    quant: str | None = None
