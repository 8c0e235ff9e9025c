"""Safetensors files, a piece at a time. The library's own writer needs all of a file in the host's memory."""

import functools
import json
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from anytune.models.loading.config import config_file
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import SAFETENSORS_DTYPES, Blockwise, StoredModel, split
from anytune.runs import atomic
from anytune.runs.record import MODEL_FILES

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


CONFIG_FILE, WEIGHTS_FILE = MODEL_FILES


def write_model(
    folder: Path, model: Any, source: ModelSource, sharded: Mapping[str, Blockwise], base: StoredModel
) -> None:
    """Under the names, and in the layout, that the base's checkpoint has. `sharded` reads the weights that are."""
    own = dict(model.named_parameters())
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - own.keys()
    tensors: dict[str, Any] = {
        name: sharded.get(name, tensor) for name, tensor in model.state_dict().items() if name not in tied
    }
    on_disk = _layer_by_layer(base, tensors) if sharded else base.as_on_disk(tensors)
    write_tensors(folder / WEIGHTS_FILE, {**base.tower_tensors(), **on_disk})
    # The config comes last: a folder that has one has a whole model.
    values = config_file(source, model.config, torch.float32)
    atomic.write_bytes(folder / CONFIG_FILE, json.dumps(values, indent=2).encode("ascii") + b"\n")


def _layer_by_layer(base: StoredModel, tensors: Mapping[str, Tensor | Blockwise]) -> dict[str, Blockwise]:
    """A checkpoint may join or split the weights of a layer, so one layer at a time is read whole."""
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(match[0] if (match := re.match(r".*?\.\d+\.", name)) else name, []).append(name)

    last: dict[str, dict[str, Tensor]] = {}

    def blocks(layer: str, key: str) -> Iterator[Tensor]:
        if layer not in last:
            last.clear()
            whole = {name: x() if isinstance(x := tensors[name], Blockwise) else x.cpu() for name in layers[layer]}
            last[layer] = base.as_on_disk(whole)
        return split(last[layer][key])

    stored = {}
    for layer, names in layers.items():
        shapes = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in names}
        for key, x in base.as_on_disk(shapes).items():
            stored[key] = Blockwise(x.shape, x.dtype, functools.partial(blocks, layer, key))
    return stored


def saved_weights(folder: Path, model: Any) -> Callable[[str], Tensor]:
    """Reads what `write_model` wrote, by the model's names."""
    stored = StoredModel([folder / WEIGHTS_FILE], model).tensors
    return lambda name: stored[name]()
