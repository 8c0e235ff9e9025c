"""Writes safetensors files a block at a time, and with them a full fine-tune's result.

The safetensors library's own writer needs all of a file's tensors in host memory at once.
"""

import functools
import json
import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from anytune.model_types import CausalLM
from anytune.models.loading.config import config_file
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import SAFETENSORS_DTYPES, Blockwise, StoredModel, split
from anytune.runs import atomic
from anytune.runs.record import MODEL_FILES

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
_ALIGNMENT = 8
_CONFIG_FILE, _WEIGHTS_FILE = MODEL_FILES


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor | Blockwise], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes the file that the safetensors library would, with the tensors in its order."""
    write_tensors_in_order(path, {name: tensors[name] for name in sorted(tensors)}, metadata)


def write_tensors_in_order(
    path: Path, tensors: Mapping[str, Tensor | Blockwise], metadata: Mapping[str, str] | None = None
) -> None:
    """Keeps the order of `tensors`, except that wider dtypes come first so that every tensor is aligned."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, tensor in ordered.items():
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode("ascii")
    text += b" " * (-len(text) % _ALIGNMENT)
    blocks = (block for x in ordered.values() for block in (x.blocks() if isinstance(x, Blockwise) else [x]))
    with atomic.writing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        written = sum(file.write(x.detach().cpu().reshape(-1).view(torch.uint8).numpy().data) for x in blocks)
        assert written == end


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    # Read, not mapped: Windows cannot remove a mapped file.
    with safe_open(path, framework="pt", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118 (it is no mapping)
            yield name, file.get_tensor(name)


def write_model(
    folder: Path, model: CausalLM, source: ModelSource, sharded: Mapping[str, Blockwise], base: StoredModel
) -> None:
    """Writes a full fine-tune in fp32 as a transformers model, with the names and layout of the base's checkpoint.

    `sharded` has a reader for each weight that is sharded between ranks.
    """
    own = dict(model.named_parameters())
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - own.keys()
    tensors: dict[str, Any] = {
        name: sharded.get(name, tensor) for name, tensor in model.state_dict().items() if name not in tied
    }
    on_disk = _layer_by_layer(base, tensors) if sharded else base.as_on_disk(tensors)
    write_tensors(folder / _WEIGHTS_FILE, {**base.tower_tensors(), **on_disk})
    # The config comes last, so a folder with the config has a complete model.
    values = config_file(source, model.config, torch.float32)
    atomic.write_bytes(folder / _CONFIG_FILE, json.dumps(values, indent=2).encode("ascii") + b"\n")


def _layer_by_layer(base: StoredModel, tensors: Mapping[str, Tensor | Blockwise]) -> dict[str, Blockwise]:
    """The tensors under the checkpoint's keys, gathered a layer at a time: a key may join or split its weights."""
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(match[0] if (match := re.match(r".*?\.\d+\.", name)) else name, []).append(name)

    last: dict[str, dict[str, Tensor]] = {}

    def blocks(layer: str, key: str) -> Iterator[Tensor]:
        if layer not in last:
            last.clear()
            gathered = {name: x() if isinstance(x := tensors[name], Blockwise) else x.cpu() for name in layers[layer]}
            last[layer] = base.as_on_disk(gathered)
        return split(last[layer][key])

    stored = {}
    for layer, names in layers.items():
        shapes = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in names}
        for key, x in base.as_on_disk(shapes).items():
            stored[key] = Blockwise(x.shape, x.dtype, functools.partial(blocks, layer, key))
    return stored


def saved_weights(folder: Path, model: CausalLM) -> Callable[[str], Tensor]:
    """A reader of the weights that `write_model` wrote, by the model's parameter names."""
    stored = StoredModel([folder / _WEIGHTS_FILE], model).tensors
    return lambda name: stored[name]()
