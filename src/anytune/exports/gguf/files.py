"""Writes, reads and checks GGUF files, a block of rows at a time, and knows the types in which they store weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
    dequantize,
    quantize,
)
from torch import Tensor

from anytune.errors import InputError, TrainingError, did_you_mean, first_line
from anytune.exports.verification import verification_error

GgmlType = GGMLQuantizationType

# f16 rounds an eighth as much as bf16, which matters since an adapter's update is small.
DEFAULT_QUANT = "f16"
# The types that anytune writes itself.
NATIVE_QUANTS = {
    "f32": (GgmlType.F32, LlamaFileType.ALL_F32),
    "f16": (GgmlType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (GgmlType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GgmlType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
# The types that llama.cpp's quantiser makes without an importance matrix.
LLAMA_CPP_QUANTS = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_FLOATS = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}
# llama.cpp computes with these tensors only in fp32.
_ALWAYS_FP32 = ("position_embd.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight")

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}

# Blocks of rows, each with the name of its tensor.
Blocks = Iterable[tuple[str, Tensor]]

# Quantised blocks keep their scales in f16, so values near zero are rounded by up to this much.
_SMALLEST_STEP = 1e-5
# q8_0's error in steps: half a step, plus f16's rounding of a scale that is multiplied by up to 127.
_Q8_STEPS = 0.5 + 127 * 2.0**-11 + 1e-3


def quant_named(name: str | None) -> str:
    """The type that `--quant` asks for."""
    quant, known = DEFAULT_QUANT if name is None else _ALIASES.get(name, name), (*NATIVE_QUANTS, *LLAMA_CPP_QUANTS)
    if quant not in known:
        raise InputError(f"--quant '{name}' is not one of {', '.join(known)}.{did_you_mean(quant, known)}")
    return quant


def types_for(shapes: Mapping[str, tuple[int, ...]], quant: str) -> dict[str, GgmlType]:
    """The type of each tensor. Vectors stay in f32, and matrices whose rows do not fill a quantised block in f16."""
    wanted = NATIVE_QUANTS[quant][0]

    def kind(name: str, shape: tuple[int, ...]) -> GgmlType:
        if len(shape) == 1 or name.endswith(_ALWAYS_FP32):
            return GgmlType.F32
        return GgmlType.F16 if shape[-1] % GGML_QUANT_SIZES[wanted][0] else wanted

    return {name: kind(name, shape) for name, shape in shapes.items()}


def _encoded(rows: Tensor, kind: GgmlType, name: str) -> bytes:
    largest = rows.abs().max().item()
    if not np.isfinite(largest):
        raise TrainingError(f"'{name}' holds values that are not finite. The model's weights may have diverged.")
    # q8_0 keeps each block's scale in f16.
    if largest > torch.finfo(_FLOATS.get(kind, torch.float16)).max * (1 if kind in _FLOATS else 127):
        raise TrainingError(f"'{name}' holds {largest:.3g}, which overflows {kind.name.lower()}. Pass --quant bf16.")
    if kind in _FLOATS:
        return rows.to(_FLOATS[kind]).contiguous().view(torch.uint8).numpy().tobytes()
    return quantize(rows.contiguous().numpy(), kind).tobytes()


def dtype_read_from(kind: GgmlType) -> torch.dtype:
    return _FLOATS.get(kind, torch.float32)


def _decoded(raw: np.ndarray, kind: GgmlType) -> Tensor:
    """The values in `raw`, which has the bytes of whole rows as [rows, bytes]."""
    return torch.from_numpy(raw).view(_FLOATS[kind]) if kind in _FLOATS else torch.from_numpy(dequantize(raw, kind))


def _largest_error(kind: GgmlType) -> float:
    """The most that a type's rounding changes a tensor, relative to its norm. Misplaced rows change it by over 1."""
    if kind in _FLOATS:
        return torch.finfo(_FLOATS[kind]).eps
    values, size = GGML_QUANT_SIZES[kind]
    # About four times the error on normally distributed weights.
    return min(2 ** (3 - 8 * size / values), 0.7)


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in a file's index. The shape is in torch's order."""

    shape: tuple[int, ...]
    kind: GgmlType

    @property
    def row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // values * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def write_file(path: Path, metadata: Mapping[str, Any], index: Mapping[str, TensorInfo], blocks: Blocks) -> None:
    """Writes a GGUF file. Each of the `blocks` has the next rows of the tensor that it names, in any order of tensors.

    The gguf package writes the header. Its writer of tensors needs each one whole in memory.
    """
    alignment = _write_header(path, metadata, index)
    size, cursors, ends = GGUFWriter.ggml_pad(path.stat().st_size, alignment), {}, {}
    for name, stored in index.items():
        cursors[name], ends[name] = size, size + stored.nbytes
        size += GGUFWriter.ggml_pad(stored.nbytes, alignment)
    with path.open("r+b") as file:
        file.truncate(size)
        for name, block in blocks:
            file.seek(cursors[name])
            cursors[name] += file.write(_encoded(block, index[name].kind, name))
    if wrong := [name for name in index if cursors[name] != ends[name]]:
        raise TrainingError(f"The model's weight for '{wrong[0]}' is not {index[wrong[0]].shape}, as its config says.")


def _write_header(path: Path, metadata: Mapping[str, Any], index: Mapping[str, TensorInfo]) -> int:
    """Returns the file's alignment."""
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, stored in index.items():
        writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), stored.nbytes, stored.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer.data_alignment


class _Reader(GGUFReader):
    def __setattr__(self, name: str, value: Any) -> None:
        # GGUFReader takes two slices for each token, and slicing a plain array is far faster than a memmap.
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


class GgufFile:
    """A GGUF file's metadata and tensors. The file is kept neither open nor mapped, so that Windows can move it."""

    # What the reader raises for a file that is damaged, cut short or something else.
    ERRORS = (OSError, ValueError, IndexError, KeyError, OverflowError)

    def __init__(self, path: Path) -> None:
        self.path, reader = path, _Reader(path)
        self.metadata: dict[str, Any] = {key: field.contents() for key, field in reader.fields.items()}
        self.index = {x.name: TensorInfo(tuple(x.shape.tolist()[::-1]), x.tensor_type) for x in reader.tensors}
        self._starts = {x.name: int(x.data_offset) for x in reader.tensors}

    def read(self, name: str, start: int = 0, count: int | None = None) -> Tensor:
        """The tensor, or `count` of its rows from `start` on."""
        stored = self.index[name]
        count, step = stored.shape[0] if count is None else count, stored.nbytes // stored.shape[0]
        raw = np.fromfile(self.path, np.uint8, count * step, offset=self._starts[name] + start * step)
        rows = raw.reshape(-1, stored.row_bytes) if stored.shape[1:] else raw[None]
        return _decoded(rows, stored.kind).view(count, *stored.shape[1:])


def read_back(path: Path, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> GgufFile:
    """Opens a file that was just written, and checks its metadata and the shapes of its tensors."""
    try:
        file = GgufFile(path)
    except GgufFile.ERRORS as error:
        raise verification_error(f"'{path.name}' cannot be read back ({first_line(error)})") from error
    for key, value in metadata.items():
        if file.metadata.get(key) != _as_stored(value):
            raise verification_error(f"its '{key}' reads back as another value")
    found = {name: stored.shape for name, stored in file.index.items()}
    if wrong := sorted(name for name, _ in found.items() ^ shapes.items()):
        raise verification_error(f"'{wrong[0]}' is missing, misshapen or surplus")
    return file


def _as_stored(value: Any) -> Any:
    is_float = isinstance(value[0] if isinstance(value, list) and value else value, float)
    return np.asarray(value, np.float32).tolist() if is_float else value


def _errors(file: GgufFile, expected: Blocks) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each expected block with its tensor's name and the file's difference from it."""
    rows: Counter[str] = Counter()
    for name, block in expected:
        yield name, block, file.read(name, rows[name], len(block)).float() - block
        rows[name] += len(block)


def require_own_rounding(file: GgufFile, expected: Blocks) -> None:
    """Checks each value in q8_0 or fp32 against its own rounding step, which shows even a small lost update."""
    for name, block, error in _errors(file, expected):
        if file.index[name].kind == GgmlType.Q8_0:
            block, error = (x.reshape(-1, GGML_QUANT_SIZES[GgmlType.Q8_0][0]) for x in (block, error))
            allowed = block.abs().amax(1, keepdim=True) / 127 * _Q8_STEPS + _SMALLEST_STEP
        else:
            allowed = block.abs() * _largest_error(file.index[name].kind) + _SMALLEST_STEP / 100
        if not (error.abs() <= allowed).all():
            raise verification_error(f"in '{name}' it differs by more than rounding")


def excess_error(file: GgufFile, expected: Blocks, slack: float = 0.0) -> str:
    """Describes a tensor that is further from its values than its type and `slack` explain; "" if there is none."""
    sums: dict[str, Any] = defaultdict(lambda: np.zeros(3))
    for name, block, error in _errors(file, expected):
        sums[name] += error.square().sum().item(), block.square().sum().item(), block.numel()
    for name, (errors, values, count) in sums.items():
        kind, size = file.index[name].kind, math.sqrt(values)
        if not math.sqrt(errors) <= (_largest_error(kind) + slack) * size + _SMALLEST_STEP * math.sqrt(count):
            share, most = math.sqrt(errors) / (size or 1), _largest_error(kind)
            return f"'{name}' is off by {share:.1%}, and {kind.name.lower()} explains {most:.1%}"
    return ""
