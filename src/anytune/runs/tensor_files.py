"""Safetensors files, a piece at a time. The library's own writer needs all of a file in the host's memory."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from anytune.models.loading.stored import SAFETENSORS_DTYPES, Blockwise
from anytune.runs import atomic

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
_ALIGNMENT = 8


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor | Blockwise], metadata: Mapping[str, str] | None = None
) -> None:
    # Wide dtypes come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    kinds = {name: (tensors[name].dtype, tensors[name].shape) for name in names}
    in_order = (tensors[name] for name in names)
    pieces = (piece for x in in_order for piece in (x.blocks() if isinstance(x, Blockwise) else [x]))
    stream_tensors(path, kinds, pieces, metadata)


def stream_tensors(
    path: Path,
    kinds: Mapping[str, tuple[torch.dtype, Sequence[int]]],
    pieces: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`pieces` are the values of the tensors in `kinds`, in that order: each whole, or some rows at a time."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, (dtype, shape) in kinds.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode("ascii")
    text += b" " * (-len(text) % _ALIGNMENT)
    with atomic.writing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        written = sum(file.write(x.detach().cpu().reshape(-1).view(torch.uint8).numpy().data) for x in pieces)
        assert written == end


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    # Read, not mapped: Windows cannot remove a mapped file.
    with safe_open(path, framework="pt", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118 (it is no mapping)
            yield name, file.get_tensor(name)
