"""An export's options, checked as far as they can be without torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anytune.errors import InputError, did_you_mean
from anytune.recipe.files import make_recipe

KINDS = ("merged", "peft", "gguf", "gguf-adapter")
# The recipe keys that say how the trained model is loaded.
LOADING_KEYS = ("revision", "quantize", "trust_remote_code", "system", "precision", "device", "kernels")


@dataclass(frozen=True)
class Options:
    """The arguments of `anytune export`. `loading` has the values of `LOADING_KEYS`."""

    run: str
    to: str
    out: str
    quant: str | None
    base: str | None
    push: str | None
    loading: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.to not in KINDS:
            raise InputError(f"--to '{self.to}' is not one of {', '.join(KINDS)}.{did_you_mean(str(self.to), KINDS)}")
        for name, value in {"The run": self.run, "--out": self.out, "--base": self.base, "--push": self.push}.items():
            if value == "":
                raise InputError(f"{name} is empty. Give a name.")
        if self.to == "peft" and self.quant is not None:
            raise InputError("--quant does not apply to --to peft, whose matrices stay in fp32. Leave it out.")
        if self.base_file is not None:
            if self.to != "gguf-adapter":
                raise InputError(
                    f"--base '{self.base}' is a GGUF file, which only --to gguf-adapter takes. "
                    "Give a Hub id or a transformers folder."
                )
            if not self.base_file.is_file():
                raise InputError(f"--base '{self.base}' is not a file. Make one with 'anytune export MODEL --to gguf'.")
        make_recipe(None, self.overrides)

    @property
    def plain_quant(self) -> str | None:
        """`quant` in lower case, and with "f16" for "fp16"."""
        return self.quant and re.sub("^fp", "f", self.quant.lower())

    @property
    def base_file(self) -> Path | None:
        """The path in `base`, if that names a GGUF file and not a model."""
        path = Path(self.base or "").expanduser()
        return path.resolve() if path.suffix.lower() == ".gguf" and not path.is_dir() else None

    @property
    def overrides(self) -> dict[str, Any]:
        """The recipe keys that the options set."""
        keys = {**self.loading, "model": None if self.base_file else self.base}
        return {key: value for key, value in keys.items() if value is not None}


@dataclass(frozen=True)
class ExportRequest:
    """What the writer of a format is asked to make, and where."""

    to: str
    # Where files are written. They move to `out` once they have been verified.
    staging: Path
    out: Path
    quant: str | None
    # A GGUF file that `--base` names.
    base_file: Path | None = None
    # The Hub repository that the files will go to, where paths of this machine mean nothing.
    repo: str | None = None
