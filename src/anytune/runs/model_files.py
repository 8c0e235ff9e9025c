"""The result of a full fine-tune on disk: a transformers model, with the fp32 weights that were trained."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.models.loading.config import config_file
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, StoredModel, split
from anytune.runs import atomic
from anytune.runs.record import MODEL_FILES
from anytune.runs.tensor_files import write_tensors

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
