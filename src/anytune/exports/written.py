"""What each kind of export is asked for, and what it tells of its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anytune.exports.comparison import Agreement

# A purpose, and the words of a shell command.
Command = tuple[str, Sequence[str]]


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
    commands: Sequence[Command] = ()
    # The type of a whole model's weights.
    quant: str | None = None
    # Where a program will not give the trained model, or needs more than the files. The card has them: no paths.
    limits: Sequence[str] = ()
    # Why the export cannot be called verified, although its weights are; "" if it can.
    unverified: str = ""
