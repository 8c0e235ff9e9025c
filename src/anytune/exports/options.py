"""What the user asks of an export, checked as far as it can be without torch."""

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
        """In lower case, and with "f16" for "fp16"."""
        return self.quant and re.sub("^fp", "f", self.quant.lower())

    @property
    def chooses_base(self) -> bool:
        return "model" in self.overrides or "revision" in self.overrides

    @property
    def base_file(self) -> Path | None:
        path = Path(self.base or "").expanduser()
        return path.resolve() if path.suffix.lower() == ".gguf" and not path.is_dir() else None

    @property
    def overrides(self) -> dict[str, Any]:
        """As recipe keys."""
        keys = {**self.loading, "model": None if self.base_file else self.base}
        return {key: value for key, value in keys.items() if value is not None}
