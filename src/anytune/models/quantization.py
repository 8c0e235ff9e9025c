"""Tells how a checkpoint is quantised. bitsandbytes' 4 bits can be trained on, and the others are refused by name."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.quantizers.quantizers_utils import should_convert_module

from anytune.errors import InputError
from anytune.notices import abridged
from anytune.ops.nf4 import bytes_per_value

# Where a config describes its quantisation. The second is an early name of compressed-tensors', and the third MLX's.
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# For checkpoints whose config does not say.
_TENSOR_ENDINGS = {
    "qweight": "gptq or awq",
    "q_weight": "exl2",
    "SCB": "bitsandbytes 8-bit",
    "weight_packed": "compressed-tensors",
    "weight_scale": "fp8 or int8 with scales",
    "weight_scale_inv": "fp8",
}


@dataclass(frozen=True)
class FourBitFormat:
    """What a config says. It serves for planning; in loading, each tensor says how it is stored."""

    kind: str
    is_nested: bool
    skipped: tuple[str, ...]

    def linear_bytes(self, shapes: Mapping[str, tuple[int, int]], dense_size: int) -> int:
        """For linear layers by name. `dense_size` is that of a value which was left unquantised."""
        packed = bytes_per_value(self.is_nested)
        return int(sum(math.prod(x) * (dense_size if self._skips(name) else packed) for name, x in shapes.items()))

    def _skips(self, name: str) -> bool:
        # Older releases of transformers matched any part of a name, and nested a text model under other prefixes.
        tails = (re.sub(r"^(model\.|language_model\.)+", "", entry) for entry in self.skipped)
        return any(f".{x}." in f".{name}." for x in tails) or not should_convert_module(name, list(self.skipped))


def refusal(model: str, method: str) -> InputError:
    return InputError(
        f"Model '{model}' is already quantised ({abridged(method, 60)}), which anytune cannot train on. Use the "
        "unquantised model that it was made from, with --quantize nf4 or int8, or a bitsandbytes 4-bit copy of that."
    )


def refuse_other_tensors(model: str, keys: Iterable[str]) -> None:
    for key in keys:
        if method := _TENSOR_ENDINGS.get(key.rpartition(".")[2]):
            raise refusal(model, method)


def read_format(model: str, config: Mapping[str, Any]) -> FourBitFormat | None:
    """From the values of config.json. None if the model is not quantised."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    found = {key: part[key] for part in reversed(parts) for key in _CONFIG_KEYS if part.get(key)}
    if not found:
        return None
    key = next(key for key in _CONFIG_KEYS if key in found)
    if not isinstance(values := found[key], dict):
        raise refusal(model, str(values))
    # A config from before there were other methods names none.
    is_4_bit, is_8_bit = (values.get(flag, values.get(f"_{flag}")) for flag in ("load_in_4bit", "load_in_8bit"))
    method = values.get("quant_method") or ("bitsandbytes" if is_4_bit or is_8_bit else None)
    if not str(method).startswith("bitsandbytes"):
        raise refusal(model, str(method or ("mlx" if "quantization" in found else "an unnamed method")))
    if is_8_bit is True:
        raise refusal(model, "bitsandbytes 8-bit")

    def wrong(key: str, wanted: str) -> InputError:
        return InputError(
            f"The quantization_config of model '{model}' has {key} {abridged(json.dumps(values.get(key)), 80)}, "
            f"which should be {wanted}. Download its config.json again."
        )

    if is_4_bit is not True or is_8_bit:
        raise wrong(*(("load_in_8bit", "false") if is_8_bit else ("load_in_4bit", "true")))
    if (kind := values.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
        raise wrong("bnb_4bit_quant_type", '"nf4" or "fp4"')
    if not isinstance(is_nested := values.get("bnb_4bit_use_double_quant", False), bool):
        raise wrong("bnb_4bit_use_double_quant", "true or false")
    if not (isinstance(skipped := values.get("llm_int8_skip_modules") or [], list) and all(map(_is_pattern, skipped))):
        raise wrong("llm_int8_skip_modules", "a list of modules' names")
    return FourBitFormat(kind, is_nested, tuple(skipped))


def _is_pattern(entry: Any) -> bool:
    try:
        return bool(re.compile(entry) and re.compile(f"(?:{entry})"))
    except (re.error, TypeError):
        return False
