"""The types in which a GGUF file stores weights."""

from collections.abc import Mapping

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, dequantize, quantize
from torch import Tensor

from anytune.errors import InputError, TrainingError, did_you_mean

Kind = GGMLQuantizationType

# It rounds an eighth as much as bf16, and an adapter's update is small.
DEFAULT = "f16"
NATIVE = {
    "f32": (Kind.F32, LlamaFileType.ALL_F32),
    "f16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
# Those that llama.cpp's quantiser makes without an importance matrix.
BY_LLAMA_CPP = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
# llama.cpp adds these, routes by them or convolves with them, in fp32.
_NEVER_NARROWED = ("position_embd.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")


def quant_named(name: str | None, known: tuple[str, ...], default: str) -> str:
    quant = default if name is None else _ALIASES.get(name, name)
    if quant not in known:
        raise InputError(f"--quant '{name}' is not one of {', '.join(known)}.{did_you_mean(quant, known)}")
    return quant


def kinds_for(shapes: Mapping[str, tuple[int, ...]], quant: str) -> dict[str, Kind]:
    wanted = NATIVE[quant][0]

    def kind(name: str, shape: tuple[int, ...]) -> Kind:
        if len(shape) == 1 or name.endswith(_NEVER_NARROWED):
            return Kind.F32
        return Kind.F16 if shape[-1] % GGML_QUANT_SIZES[wanted][0] else wanted

    return {name: kind(name, shape) for name, shape in shapes.items()}


def encoded(rows: Tensor, kind: Kind, name: str) -> bytes:
    largest = rows.abs().max().item()
    if not np.isfinite(largest):
        raise TrainingError(f"'{name}' holds values that are not finite. The model's weights may have diverged.")
    # q8_0 keeps each block's scale in f16.
    if largest > torch.finfo(_FLOATS.get(kind, torch.float16)).max * (1 if kind in _FLOATS else 127):
        raise TrainingError(f"'{name}' holds {largest:.3g}, which overflows {kind.name.lower()}. Pass --quant bf16.")
    if kind in _FLOATS:
        return rows.to(_FLOATS[kind]).contiguous().view(torch.uint8).numpy().tobytes()
    return quantize(rows.contiguous().numpy(), kind).tobytes()


def dtype_read_from(kind: Kind) -> torch.dtype:
    return _FLOATS.get(kind, torch.float32)


def decoded(raw: np.ndarray, kind: Kind) -> Tensor:
    """From the bytes of whole rows, [rows, bytes]."""
    return torch.from_numpy(raw).view(_FLOATS[kind]) if kind in _FLOATS else torch.from_numpy(dequantize(raw, kind))


def largest_error(kind: Kind) -> float:
    """The most by which rounding changes a tensor, relative to its norm. Misplaced rows change it by more than 1."""
    if kind in _FLOATS:
        return torch.finfo(_FLOATS[kind]).eps
    values, size = GGML_QUANT_SIZES[kind]
    # About four times the error on normally distributed weights.
    return min(2 ** (3 - 8 * size / values), 0.7)
