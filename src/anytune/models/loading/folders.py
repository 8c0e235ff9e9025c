"""Inspects what a model's folder really holds, so that an error can name its cause. Imports no torch."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from anytune.errors import InputError

ADAPTER_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARY_PATTERNS = ("tokenizer.json", "tekken.json", "*vocab*", "*.model", "*.model.v*", "*.tiktoken", "*.spm")
_UNQUANTIZED_DTYPES = {"F16", "BF16", "F32", "F64", "I64", "BOOL"}


def json_values(file: Path) -> dict[str, Any]:
    """A JSON file's values; empty if the file is missing or damaged, which the code that needs it reports."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def holds_model(folder: Path) -> bool:
    """Whether the folder has a config and weights. Some trainers save the base's config beside an adapter."""
    return (folder / "config.json").is_file() and any((folder / name).is_file() for name in _WEIGHT_FILES)


def is_vocabulary(filename: str) -> bool:
    return any(fnmatch(filename, pattern) for pattern in _VOCABULARY_PATTERNS)


def refuse_mlx_adapter(folder: Path) -> None:
    config = json_values(folder / ADAPTER_CONFIG_FILE)
    has_signs = "lora_parameters" in config or any((folder / f"adapters.{x}").is_file() for x in ("safetensors", "npz"))
    if has_signs and "peft_type" not in config:
        raise InputError(
            f"'{folder}' holds an adapter of mlx-lm, and anytune reads only PEFT's format. Merge the adapter into "
            "unquantised weights with 'mlx_lm.fuse', and give the result as the model."
        )


def refuse_adapter_as_model(folder: Path) -> None:
    """Raise if a folder that was given as the model holds an adapter instead."""
    refuse_mlx_adapter(folder)
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        base = json_values(folder / ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
        named = f", '{base}'," if base else ""
        raise InputError(
            f"'{folder}' holds an adapter, not a model. Pass it as --init-adapter, and its base{named} as --model."
        )


def has_only_unquantized_weights(folder: Path) -> bool:
    """Whether the folder's safetensors headers show no quantised tensor; false if none can be read."""
    dtypes: set[str] = set()
    with suppress(SafetensorError, OSError):
        for file in folder.glob("model*.safetensors"):
            with safe_open(file, framework="pt", backend="pread") as tensors:
                dtypes |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
        return bool(dtypes) and dtypes <= _UNQUANTIZED_DTYPES
    return False


def leftover_quantization(model: str, key: str = "quantization_config") -> InputError:
    """The error for a config that claims a quantisation which the weights do not have."""
    return InputError(
        f"The config.json of model '{model}' has a leftover {key}: it says that the model is quantised, but none of "
        f"its weights is. Remove {key} from that file. --quantize nf4 then trains in 4 bits."
    )
