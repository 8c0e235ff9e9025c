"""Writes safetensors shards a block of rows at a time. The library's own writer needs a whole shard in memory."""

import json
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from anytune.exports.blocks import Blockwise
from anytune.exports.stored import SAFETENSORS_DTYPES
from anytune.notices import in_units, say
from anytune.runs import atomic

INDEX_FILE = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
_SECONDS_BETWEEN_LINES = 10
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def write_shards(folder: Path, tensors: Mapping[str, Blockwise]) -> list[Path]:
    """As transformers does, it writes an index only for several shards."""
    shards = _shards_of(tensors)
    total, done, last_line = sum(x.nbytes for x in tensors.values()), 0, time.monotonic()
    for name, shard in shards.items():
        with (folder / name).open("wb") as file:
            file.write(_header(shard))
            for tensor in shard.values():
                for block in tensor.blocks():
                    done += file.write(block.contiguous().view(-1).view(torch.uint8).numpy().data)
                if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                    last_line = time.monotonic()
                    say(f"written {in_units(done)} of {in_units(total)}")
    if len(shards) > 1:
        places = {key: name for name, shard in shards.items() for key in shard}
        atomic.write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})
    return [folder / name for name in shards]


def _shards_of(tensors: Mapping[str, Blockwise]) -> dict[str, dict[str, Blockwise]]:
    shards: list[list[str]] = [[]]
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += tensor.nbytes
    count = len(shards)
    names = (
        [f"model-{x + 1:05}-of-{count:05}.safetensors" for x in range(count)] if count > 1 else ["model.safetensors"]
    )
    # With the widest dtypes first, every tensor is aligned for readers that map the file.
    return {
        name: {key: tensors[key] for key in sorted(keys, key=lambda key: -tensors[key].dtype.itemsize)}
        for name, keys in zip(names, shards, strict=True)
    }


def _header(shard: Mapping[str, Blockwise]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, x in shard.items():
        entries[key] = {"dtype": _DTYPE_NAMES[x.dtype], "shape": x.shape, "data_offsets": [start, start + x.nbytes]}
        start += x.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode("ascii")
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
