"""Tensors that are read or made a block of rows at a time, since one fp32 copy of an embedding can take gigabytes."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from anytune.errors import InputError
from anytune.models.linears import is_transposed
from anytune.models.loading.checkpoint import files_by_tensor, lazy_tensors, weight_files
from anytune.models.loading.packed_tensors import PackedTensor
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage, packed_weights, weights_to_store
from anytune.models.towers import absent_towers
from anytune.ops.grouped import Quantized, Stack

_BLOCK_VALUES = 1 << 21

Reader = Callable[[], Tensor]


def block_rows(shape: Sequence[int]) -> int:
    """It depends on a row's size alone, so the blocks of two tensors line up."""
    return max(1, _BLOCK_VALUES // max(1, math.prod(shape[1:])))


def split(tensor: Tensor) -> Iterator[Tensor]:
    yield from torch.atleast_1d(tensor).split(block_rows(tensor.shape))


@dataclass(frozen=True)
class Blockwise:
    """A reader that need not hold its whole tensor."""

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
        """Each block after the number of its first row."""
        return ((index * block_rows(self.shape), block) for index, block in enumerate(self.blocks()))

    def __call__(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        for rows, block in zip(split(whole), self.blocks(), strict=True):
            rows.copy_(block)
        return whole


# MERGED from anytune.models.loading.stored: A checkpoint's tensors under the names that the model gives them, each read only when it is asked for. transformers' own rules rename them, and join or split some, such as experts.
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


@dataclass
class Group:
    """Tensors of the files, and those of the model that are made from them."""

    converter: Any = None
    # Each key in the files, with the converter's pattern that it matched.
    keys: dict[str, str | None] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)


class StoredModel:
    def __init__(self, files: list[Path], meta_model: Any) -> None:
        self._meta_model, self._rules = meta_model, get_model_conversion_mapping(meta_model)
        self._files = files_by_tensor(files)
        with lazy_tensors(files) as found:
            self.on_disk = {key: _on_disk(key, lazy, self._files[key]) for key, lazy in found.items()}
            packed = {key for key, lazy in found.items() if isinstance(lazy, PackedTensor)}
        # Keys that the model has no use for, such as those of the towers that it leaves out.
        self.unused: list[str] = []
        self.groups = self._grouped()
        alone = {name: next(iter(group.keys)) for name, group in self.groups.items() if group.converter is None}
        for name, key in alone.items():
            if key in packed and is_transposed(meta_model.get_submodule(name.rpartition(".")[0])):
                self.on_disk[key] = _transposed(self.on_disk[key])
        self.tensors: dict[str, Blockwise] = {}
        for first, group in self.groups.items():
            made = self._made_from(first, group)
            group.names += made
            self.tensors |= made

    def as_on_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole groups of the model's tensors, named and laid out as this checkpoint has them."""
        model = copy.copy(self._meta_model)
        model._weight_conversions = [rule for rule in self._rules if rule.was_used()]
        return revert_weight_conversion(model, dict(tensors))

    def tower_tensors(self) -> dict[str, Blockwise]:
        """What a multimodal checkpoint holds that the loaded model does not, by its keys."""
        return {key: self.on_disk[key] for key in self.unused} if absent_towers(self._meta_model) else {}

    def _grouped(self) -> dict[str, Group]:
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        own, prefix = self._meta_model.state_dict(), self._meta_model.base_model_prefix
        groups: dict[str, Group] = {}
        for key in sorted(self.on_disk, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, own)
            if name not in own and key in own:
                name, pattern = key, None
            if name in own:
                groups.setdefault(name, Group(by_pattern.get(pattern))).keys[key] = pattern
            else:
                self.unused.append(key)
        return groups

    def _made_from(self, first: str, group: Group) -> dict[str, Blockwise]:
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


def with_ties(tensors: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Of weights that the model ties, a checkpoint holds just one, which then stands for the others too."""
    result, ties = dict(tensors), model.all_tied_weights_keys
    for one, other in [*((source, tied) for tied, source in ties.items()), *ties.items()]:
        if one not in result and other in result:
            result[one] = result[other]
    return result


def checkpoint_reader(source: ModelSource) -> Callable[[str], Tensor]:
    """Reads a parameter of the model, by its name, as the checkpoint has it. No file is opened before that."""

    @functools.cache
    def tensors() -> dict[str, Blockwise]:
        return with_ties(StoredModel(weight_files(source), source.meta_model()).tensors, source.meta_model())

    return lambda name: tensors()[name]()


def complete_checkpoint(source: ModelSource) -> StoredModel:
    return StoredModel(weight_files(source, with_towers=True), source.meta_model())


def _on_disk(key: str, lazy: Any, files: list[Path]) -> Blockwise:
    is_slice = hasattr(lazy, "get_dtype")
    dtype = SAFETENSORS_DTYPES.get(lazy.get_dtype()) if is_slice else lazy.dtype
    if dtype is None or dtype not in SAFETENSORS_DTYPES.values():
        raise InputError(f"'{files[0]}' holds '{key}' in a dtype that cannot be exported. Use a 16-bit checkpoint.")
    shape = torch.Size(lazy.get_shape() if is_slice else lazy.shape)
    if is_slice and shape and shape[0] > block_rows(shape):
        return Blockwise(shape, dtype, functools.partial(_read_in_blocks, files[-1], key, shape))
    return Blockwise(shape, dtype, functools.partial(_read_whole, files, key))


def _transposed(matrix: Blockwise) -> Blockwise:
    return Blockwise(torch.Size(reversed(matrix.shape)), matrix.dtype, lambda: split(matrix().T.contiguous()))


def _read_in_blocks(file: Path, key: str, shape: torch.Size) -> Iterator[Tensor]:
    """No file stays open between reads, so that Windows can move it."""
    rows = block_rows(shape)
    for start in range(0, shape[0], rows):
        # Only a map reads part of a tensor, and its pages stay in the process until it is closed.
        with safe_open(file, framework="pt") as mapped:
            block = mapped.get_slice(key)[start : min(start + rows, shape[0])].clone()
        yield block


def _read_whole(files: list[Path], key: str) -> Iterator[Tensor]:
    with lazy_tensors(files) as tensors:
        whole = tensors[key][...]
    yield from split(whole)


# MERGED from anytune.models.loading.stored: The values that training sees in a base's quantised weights, read from its files a weight at a time.
class QuantizedBase:
    def __init__(self, source: ModelSource, storage: Storage, reference: bool) -> None:
        self._storage, self._reference, meta_model = storage, reference, source.meta_model()
        self._read_as = torch.promote_types(source.checkpoint_dtype, storage.compute)
        self._owners: dict[str, Any] = weights_to_store(meta_model)
        # By the model's names.
        self.names = list(self._owners) if storage.is_quantized else []
        if storage.packed_as:
            self._files = files_by_tensor(files := weight_files(source))
            with lazy_tensors(files) as tensors:
                self._packed = packed_weights(source, tensors, self._owners)
            self.names = list(self._packed)

    def decoded(self, name: str, original: Blockwise) -> Blockwise:
        """In fp32, and laid out as the model's own parameter. `original` is the checkpoint's."""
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
