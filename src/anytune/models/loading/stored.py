"""Reads a checkpoint's tensors under the model's own names, without loading the model. Saving and exports use this.

Tensors are read a block of rows at a time, since one fp32 copy of an embedding can take gigabytes.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from anytune.errors import InputError
from anytune.internals import set_weight_conversions
from anytune.model_types import CausalLM
from anytune.models.linears import is_transposed
from anytune.models.loading.checkpoint import KeyGroup, files_by_tensor, group_keys, lazy_tensors, weight_files
from anytune.models.loading.packed_tensors import PackedTensor
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage, packed_weights, weights_to_store
from anytune.models.towers import absent_towers
from anytune.ops.grouped import Quantized, Stack

_BLOCK_VALUES = 1 << 21

Reader = Callable[[], Tensor]
SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def block_rows(shape: Sequence[int]) -> int:
    """The number of rows in a block. It depends only on a row's size, so the blocks of two tensors line up."""
    return max(1, _BLOCK_VALUES // max(1, math.prod(shape[1:])))


def split(tensor: Tensor) -> Iterator[Tensor]:
    yield from torch.atleast_1d(tensor).split(block_rows(tensor.shape))


@dataclass(frozen=True)
class Blockwise:
    """A lazy tensor, which `blocks` yields in blocks of rows and a call reads in full."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: Callable[[], Iterator[Tensor]]

    @classmethod
    def of(cls, read: Reader) -> "Blockwise":
        if isinstance(read, Blockwise):
            return read
        tensor = read()
        return cls(tensor.shape, tensor.dtype, lambda: split(tensor))

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def numbered(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of each block's first row, and the block."""
        return ((index * block_rows(self.shape), block) for index, block in enumerate(self.blocks()))

    def __call__(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        for rows, block in zip(split(tensor), self.blocks(), strict=True):
            rows.copy_(block)
        return tensor


class StoredModel:
    """A checkpoint's lazy tensors: `on_disk` by the files' keys, and `tensors` by the model's names.

    transformers' own rules rename the tensors, and join or split some, such as experts.
    """

    def __init__(self, files: list[Path], meta_model: CausalLM) -> None:
        self._meta_model, self._rules = meta_model, get_model_conversion_mapping(meta_model)
        self._files = files_by_tensor(files)
        with lazy_tensors(files) as found:
            self.on_disk = {key: _on_disk(key, lazy, self._files[key]) for key, lazy in found.items()}
            packed = {key for key, lazy in found.items() if isinstance(lazy, PackedTensor)}
        self.groups = group_keys(meta_model, self.on_disk, self._rules)
        used = {key for group in self.groups.values() for key in group.keys}
        # Keys that the model has no use for, such as those of the towers that it leaves out.
        self.unused = sorted((key for key in self.on_disk if key not in used), key=dot_natural_key)
        renamed = {name: next(iter(group.keys)) for name, group in self.groups.items() if group.converter is None}
        for name, key in renamed.items():
            if key in packed and is_transposed(meta_model.get_submodule(name.rpartition(".")[0])):
                self.on_disk[key] = _transposed(self.on_disk[key])
        self.tensors: dict[str, Blockwise] = {}
        for first, group in self.groups.items():
            made = self._tensors_of_group(first, group)
            group.names += made
            self.tensors |= made

    def as_on_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's tensors back to this checkpoint's keys and layout. Groups must be complete."""
        model = copy.copy(self._meta_model)
        set_weight_conversions(model, [rule for rule in self._rules if rule.was_used()])
        return revert_weight_conversion(model, dict(tensors))

    def tower_tensors(self) -> dict[str, Blockwise]:
        """By key, the tensors of a multimodal checkpoint that the loaded text model leaves out."""
        return {key: self.on_disk[key] for key in self.unused} if absent_towers(self._meta_model) else {}

    def _tensors_of_group(self, first: str, group: KeyGroup) -> dict[str, Blockwise]:
        if group.converter is None:
            return {first: self.on_disk[next(iter(group.keys))]}

        def converted(device: str) -> dict[str, Tensor]:
            converter = copy.deepcopy(group.converter)
            for key, pattern in group.keys.items():
                stored = self.on_disk[key]
                tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device) if device == "meta" else stored()
                converter.add_tensor(first, key, pattern, tensor)
            made = converter.convert(first, model=self._meta_model, config=self._meta_model.config)
            return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

        def blocks(name: str) -> Iterator[Tensor]:
            return split(converted("cpu")[name])

        return {
            name: Blockwise(x.shape, x.dtype, functools.partial(blocks, name)) for name, x in converted("meta").items()
        }


def with_ties(tensors: Mapping[str, Any], model: CausalLM) -> dict[str, Any]:
    """The tensors under the names of tied weights too. A checkpoint stores only one weight of a tied pair."""
    result, ties = dict(tensors), model.all_tied_weights_keys
    for one, other in [*((source, tied) for tied, source in ties.items()), *ties.items()]:
        if one not in result and other in result:
            result[one] = result[other]
    return result


def checkpoint_reader(source: ModelSource) -> Callable[[str], Tensor]:
    """A function that reads a parameter by name, as the checkpoint has it. Its first call opens the files."""

    @functools.cache
    def tensors() -> dict[str, Blockwise]:
        return with_ties(StoredModel(weight_files(source), source.meta_model()).tensors, source.meta_model())

    return lambda name: tensors()[name]()


def complete_checkpoint(source: ModelSource) -> StoredModel:
    """The checkpoint with all its shards, including those that hold only towers."""
    return StoredModel(weight_files(source, with_towers=True), source.meta_model())


def _on_disk(key: str, lazy: Any, files: list[Path]) -> Blockwise:
    is_slice = hasattr(lazy, "get_dtype")
    dtype = SAFETENSORS_DTYPES.get(lazy.get_dtype()) if is_slice else lazy.dtype
    if dtype is None or dtype not in SAFETENSORS_DTYPES.values():
        raise InputError(f"'{files[0]}' holds '{key}' in a dtype that cannot be exported. Use a 16-bit checkpoint.")
    shape = torch.Size(lazy.get_shape() if is_slice else lazy.shape)
    if is_slice and shape and shape[0] > block_rows(shape):
        return Blockwise(shape, dtype, functools.partial(_read_in_blocks, files[-1], key, shape))
    return Blockwise(shape, dtype, functools.partial(_read_at_once, files, key))


def _transposed(matrix: Blockwise) -> Blockwise:
    return Blockwise(torch.Size(reversed(matrix.shape)), matrix.dtype, lambda: split(matrix().T.contiguous()))


def _read_in_blocks(file: Path, key: str, shape: torch.Size) -> Iterator[Tensor]:
    """Yield a tensor's blocks. No file stays open between reads, so that Windows can move the file."""
    rows = block_rows(shape)
    for start in range(0, shape[0], rows):
        # Only a memory map reads part of a tensor, and its pages stay in the process until it is closed.
        with safe_open(file, framework="pt") as mapped:
            block = mapped.get_slice(key)[start : min(start + rows, shape[0])].clone()
        yield block


def _read_at_once(files: list[Path], key: str) -> Iterator[Tensor]:
    with lazy_tensors(files) as tensors:
        tensor = tensors[key][...]
    yield from split(tensor)


class QuantizedBase:
    """The values that training sees in a quantised base, read from the base's files one weight at a time."""

    def __init__(self, source: ModelSource, storage: Storage, reference: bool) -> None:
        self._storage, self._reference, meta_model = storage, reference, source.meta_model()
        self._read_as = torch.promote_types(source.checkpoint_dtype, storage.compute)
        self._owners: dict[str, Any] = weights_to_store(meta_model)
        # The model's names of the weights that are quantised in training.
        self.names = list(self._owners) if storage.is_quantized else []
        if storage.packed_as:
            self._files = files_by_tensor(files := weight_files(source))
            with lazy_tensors(files) as tensors:
                self._packed = packed_weights(source, tensors, self._owners)
            self.names = list(self._packed)

    def decoded(self, name: str, original: Blockwise) -> Blockwise:
        """A weight after quantising and decoding, in fp32 and in the layout of the model's parameter.

        `original` is the same weight as the checkpoint has it.
        """
        return Blockwise(original.shape, torch.float32, lambda: self._blocks(name, original))

    def _blocks(self, name: str, original: Blockwise) -> Iterator[Tensor]:
        stored, owner = self._stored(name, original), self._owners[name]
        if isinstance(stored, Stack):
            for start in range(0, stored.count, step := block_rows(original.shape)):
                block = stored.part(start, min(start + step, stored.count)).whole(torch.float32, self._reference)
                yield (block if owner.is_transposed else block.mT).cpu()
        else:
            weight = torch.empty(stored.shape, dtype=torch.float32, device=stored.device)
            stored.decode_into(weight, self._reference)
            yield from (block.cpu() for block in split(weight.T if is_transposed(owner) else weight))

    def _stored(self, name: str, original: Blockwise) -> Quantized | Stack:
        storage = self._storage
        if storage.packed_as:
            packed = self._packed[name]
            with lazy_tensors(sorted({file for key in packed.keys for file in self._files[key]})) as tensors:
                return packed.read(tensors, storage.device)
        stored = storage.store(self._owners[name], original(self._read_as), storage.quantizer(self._reference))
        assert not isinstance(stored, Tensor)
        return stored
