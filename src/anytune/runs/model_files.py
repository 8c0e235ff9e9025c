"""The result of a full fine-tune on disk: a transformers model, with the fp32 weights that were trained."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from anytune.models.config_file import config_file
from anytune.models.source import ModelSource
from anytune.models.stored import StoredModel
from anytune.runs import atomic
from anytune.runs.record import MODEL_FILES
from anytune.runs.tensor_files import write_tensors

CONFIG_FILE, WEIGHTS_FILE = MODEL_FILES


def write_model(folder: Path, model: Any, source: ModelSource) -> None:
    """Under the names, and in the layout, that the base's checkpoint has."""
    own = dict(model.named_parameters())
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - own.keys()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    write_tensors(folder / WEIGHTS_FILE, revert_weight_conversion(model, tensors))
    # The config comes last: a folder that has one has a whole model.
    values = config_file(source, model.config, torch.float32)
    atomic.write_bytes(folder / CONFIG_FILE, json.dumps(values, indent=2).encode("ascii") + b"\n")


@torch.no_grad()
def restore_model(folder: Path, model: Any, names: Collection[str]) -> None:
    """Give the model's parameters of these names the values that `write_model` wrote, one at a time."""
    stored = StoredModel([folder / WEIGHTS_FILE], model).tensors
    for name in names:
        parameter: Tensor = model.get_parameter(name)
        parameter.copy_(stored[name]())
