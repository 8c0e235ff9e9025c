"""Reads from config.json how a checkpoint is quantised.

FP8, MXFP4 and bitsandbytes' 4-bit formats can be trained on. Other formats are refused by name.
"""

import functools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anytune.errors import InputError
from anytune.notices import abridged
from anytune.ops.quantized import bytes_per_value

# Where a config describes its quantisation. The second is an early name of compressed-tensors', and the third MLX's.
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Unsupported formats by the ending of a tensor's name, for checkpoints whose config names no format.
_TENSOR_ENDINGS = {
    "qweight": "gptq or awq",
    "q_weight": "exl2",
    "SCB": "bitsandbytes 8-bit",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "nvfp4",
    "weight_zero_point": "compressed-tensors with zero points",
}


@dataclass(frozen=True)
class PackedFormat:
    """A checkpoint's quantisation as its config states it, for planning. Loading goes by the tensors themselves."""

    kind: str
    # Patterns of the modules that were left unquantised.
    skipped: tuple[str, ...]
    # Whether bitsandbytes quantised the scales too.
    is_nested: bool = True
    # In FP8, the rows and columns that share a scale, unless that is a whole row or tensor.
    block: tuple[int, int] | None = None
    # bitsandbytes quantises experts only where they are linear layers, as they were in transformers 4.
    has_experts: bool = True

    def keeps_packed(self, module: str, is_stack: bool) -> bool:
        """Whether the checkpoint has this module's weight quantised. A stack is all experts' matrices in one."""
        return (self.has_experts if is_stack else self.kind != "mxfp4") and not self._skipped_pattern.match(module)

    def bytes_of(self, shape: Sequence[int]) -> float:
        """The memory that a quantised weight of this shape takes once loaded."""
        if self.kind == "fp8":
            return math.prod(shape[:-1]) * (shape[-1] + 4 * (-(-shape[-1] // self.block[1]) if self.block else 1))
        if self.kind == "mxfp4":
            return math.prod(shape) * bytes_per_value(block=32)
        # Joining experts leaves their scales in fp32.
        return math.prod(shape) * bytes_per_value(self.is_nested and len(shape) == 2)

    @functools.cached_property
    def _skipped_pattern(self) -> re.Pattern[str]:
        """One pattern for all of `skipped`, whose entries match the start or the end of a module's name."""
        # Checkpoints from transformers 4 name any part of a module's path, and nest the text model differently.
        tails = (re.escape(re.sub(r"^(model\.|language_model\.)+", "", entry)) for entry in self.skipped)
        forms = [f"(?:{entry})|.*{re.escape(entry)}$" for entry in self.skipped] + [rf"(.*\.)?{x}(\.|$)" for x in tails]
        return re.compile("|".join(forms) or "(?!)")


def unsupported_quantization(model: str, method: str) -> InputError:
    return InputError(
        f"Model '{model}' is already quantised ({abridged(method, 60)}), which anytune cannot train on. Use the "
        "unquantised model that it was made from, with --quantize nf4 or int8, or an FP8 or bitsandbytes 4-bit copy."
    )


def refuse_other_tensors(model: str, keys: Iterable[str]) -> None:
    for key in keys:
        if method := _TENSOR_ENDINGS.get(key.rpartition(".")[2]):
            raise unsupported_quantization(model, method)


def _stated_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's quantisation entries, in order of precedence. The outer config wins over its text config."""
    parts = [part for part in (config.get("text_config"), config) if isinstance(part, dict)]
    return {key: part[key] for key in _CONFIG_KEYS for part in parts if part.get(key)}


def quantization_key(config: Mapping[str, Any]) -> str | None:
    """The key under which the values of config.json state a quantisation, if they do."""
    return next(iter(_stated_quantization(config)), None)


def read_format(model: str, config: Mapping[str, Any]) -> PackedFormat | None:
    """The quantisation that the values of config.json state; None if the model is not quantised."""
    if not (found := _stated_quantization(config)):
        return None
    if not isinstance(values := next(iter(found.values())), dict):
        raise unsupported_quantization(model, str(values))
    # Early bitsandbytes configs have no quant_method.
    is_4_bit, is_8_bit = (values.get(flag, values.get(f"_{flag}")) for flag in ("load_in_4bit", "load_in_8bit"))
    method = values.get("quant_method") or ("bitsandbytes" if is_4_bit or is_8_bit else None)
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        block, skipped = _block(model, values, "weight_block_size"), _skipped(model, values, "modules_to_not_convert")
        return PackedFormat(method.removeprefix("fbgemm_"), skipped, block=block)
    if method == "compressed-tensors" and (weights := _fp8_settings(values)):
        return PackedFormat("fp8", _skipped(model, values, "ignore"), block=_block(model, weights, "block_structure"))
    if not str(method).startswith("bitsandbytes"):
        guess = "mlx" if "quantization" in found else "an unnamed method"
        raise unsupported_quantization(model, str(method or guess))
    if is_8_bit is True:
        raise unsupported_quantization(model, "bitsandbytes 8-bit")
    if is_8_bit:
        raise _bad_value(model, values, "load_in_8bit", "false")
    if is_4_bit is not True:
        raise _bad_value(model, values, "load_in_4bit", "true")
    if (kind := values.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
        raise _bad_value(model, values, "bnb_4bit_quant_type", '"nf4" or "fp4"')
    if not isinstance(is_nested := values.get("bnb_4bit_use_double_quant", False), bool):
        raise _bad_value(model, values, "bnb_4bit_use_double_quant", "true or false")
    has_experts = str(config.get("transformers_version")).startswith("4.")
    return PackedFormat(kind, _skipped(model, values, "llm_int8_skip_modules"), is_nested, has_experts=has_experts)


def _bad_value(model: str, values: Mapping[str, Any], key: str, wanted: str) -> InputError:
    return InputError(
        f"The quantization_config of model '{model}' has {key} {abridged(json.dumps(values.get(key)), 80)}, "
        f"which should be {wanted}. Download its config.json again."
    )


def _fp8_settings(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """compressed-tensors' settings for weights, if all are 8-bit floats with scales and nothing else."""
    try:
        groups = [group["weights"] for group in values["config_groups"].values()]
        is_plain = all((x["type"], x["num_bits"], x.get("symmetric", True)) == ("float", 8, True) for x in groups)
        is_dense = (values.get("sparsity_config") or {}).get("format", "dense") == "dense"
        return groups[0] if is_plain and is_dense and not values.get("transform_config") else None
    except (KeyError, IndexError, TypeError, AttributeError):
        return None


def _block(model: str, values: Mapping[str, Any], key: str) -> tuple[int, int] | None:
    if (block := values.get(key)) is None:
        return None
    if not (isinstance(block, list) and len(block) == 2 and all(type(x) is int and x > 0 for x in block)):
        raise _bad_value(model, values, key, "two whole numbers")
    return block[0], block[1]


def _skipped(model: str, values: Mapping[str, Any], key: str) -> tuple[str, ...]:
    if not (isinstance(skipped := values.get(key) or [], list) and all(map(_is_pattern, skipped))):
        raise _bad_value(model, values, key, "a list of modules' names")
    return tuple(entry.removeprefix("re:") for entry in skipped)


def _is_pattern(entry: Any) -> bool:
    try:
        return bool(re.compile(pattern := entry.removeprefix("re:")) and re.compile(f"(?:{pattern})"))
    except (re.error, AttributeError):
        return False
