"""Opens a checkpoint's files so that each tensor is read only when it is asked for."""

import json
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from anytune.errors import InputError, first_line
from anytune.models.source import ModelSource


def weight_files(source: ModelSource) -> list[Path]:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if single := source.file(filename):
            return [single]
        if index := source.file(f"{filename}.index.json"):
            return _shards(source, index)
    offline = "" if source.commit is None else " If the model has them, the Hub could not be reached."
    raise InputError(f"Model '{source.name}' has no model.safetensors or pytorch_model.bin here.{offline}")


def _shards(source: ModelSource, index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"'{index}' is damaged: {first_line(error)}. Download the model again.") from error
    shards = []
    for name in names:
        if (shard := source.file(name)) is None:
            raise InputError(f"Model '{source.name}' lacks its shard '{name}'. Download the model again.")
        shards.append(shard)
    return shards


@contextmanager
def lazy_tensors(files: list[Path]) -> Iterator[dict[str, Any]]:
    """Each tensor by name, as an object that `[...]` reads."""
    tensors: dict[str, Any] = {}
    with ExitStack() as stack:
        for file in files:
            try:
                if file.suffix == ".safetensors":
                    # A memory map would keep every page that it has read in the process until the end.
                    handle = stack.enter_context(safe_open(file, framework="pt", backend="pread"))
                    tensors |= {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118
                else:
                    tensors |= torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
                raise InputError(f"'{file}' cannot be read: {first_line(error)}. Download it again.") from error
        yield tensors
