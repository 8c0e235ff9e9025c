"""Writes safetensors shards a block of rows at a time."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from anytune.models.loading.stored import Blockwise
from anytune.notices import in_units, say
from anytune.runs import atomic
from anytune.runs.tensor_files import stream_tensors

INDEX_FILE = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
_SECONDS_BETWEEN_LINES = 10


def write_shards(folder: Path, tensors: Mapping[str, Blockwise]) -> list[Path]:
    """As transformers does, it writes an index only for several shards."""
    shards = _shards_of(tensors)
    total, done, last_line = sum(x.nbytes for x in tensors.values()), 0, time.monotonic()

    def blocks(shard: Mapping[str, Blockwise]) -> Iterator[Tensor]:
        nonlocal done, last_line
        for tensor in shard.values():
            yield from tensor.blocks()
            done += tensor.nbytes
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                say(f"written {in_units(done)} of {in_units(total)}")

    for name, shard in shards.items():
        stream_tensors(folder / name, {key: (x.dtype, x.shape) for key, x in shard.items()}, blocks(shard))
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
