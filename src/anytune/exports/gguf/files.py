"""Writes and reads GGUF files, some rows of a tensor at a time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, GGUFWriter
from torch import Tensor

from anytune.errors import TrainingError
from anytune.exports.gguf.quants import Kind, decoded, encoded

_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    kind: Kind

    @property
    def row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // values * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def write_file(
    path: Path, metadata: Mapping[str, Any], index: Mapping[str, Stored], blocks: Iterable[tuple[str, Tensor]]
) -> None:
    """Each block holds the next rows of the tensor that it names. Tensors may come in any order."""
    alignment = _write_header(path, metadata, index)
    size, cursors, ends = GGUFWriter.ggml_pad(path.stat().st_size, alignment), {}, {}
    for name, stored in index.items():
        cursors[name], ends[name] = size, size + stored.nbytes
        size += GGUFWriter.ggml_pad(stored.nbytes, alignment)
    with path.open("r+b") as file:
        file.truncate(size)
        for name, block in blocks:
            file.seek(cursors[name])
            cursors[name] += file.write(encoded(block, index[name].kind, name))
    if wrong := [name for name in index if cursors[name] != ends[name]]:
        raise TrainingError(f"The model's weight for '{wrong[0]}' is not {index[wrong[0]].shape}, as its config says.")


def _write_header(path: Path, metadata: Mapping[str, Any], index: Mapping[str, Stored]) -> int:
    """Returns the file's alignment."""
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, _TYPES[type(value)])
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
        # It takes two slices for each token, and those of a plain array cost far less than those of a memmap.
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


class GgufFile:
    """It holds the file neither open nor mapped, so that Windows can move it."""

    # What the reader raises for a file that is damaged, cut short or something else.
    ERRORS = (OSError, ValueError, IndexError, KeyError, OverflowError)

    def __init__(self, path: Path) -> None:
        self.path, reader = path, _Reader(path)
        self.metadata: dict[str, Any] = {key: field.contents() for key, field in reader.fields.items()}
        self.index = {x.name: Stored(tuple(x.shape.tolist()[::-1]), x.tensor_type) for x in reader.tensors}
        self._starts = {x.name: int(x.data_offset) for x in reader.tensors}

    def read(self, name: str, start: int = 0, count: int | None = None) -> Tensor:
        """The tensor, or a part of its first dimension."""
        stored = self.index[name]
        count, step = stored.shape[0] if count is None else count, stored.nbytes // stored.shape[0]
        raw = np.fromfile(self.path, np.uint8, count * step, offset=self._starts[name] + start * step)
        rows = raw.reshape(-1, stored.row_bytes) if stored.shape[1:] else raw[None]
        return decoded(rows, stored.kind).view(count, *stored.shape[1:])
