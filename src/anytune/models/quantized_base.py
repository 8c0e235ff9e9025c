"""The values that training sees in a base's quantised weights, read from its files a weight at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anytune.models.blocks import Blockwise, block_rows, split
from anytune.models.checkpoint import files_by_tensor, lazy_tensors, weight_files
from anytune.models.linears import is_transposed
from anytune.models.loading import Storage, weights_to_store
from anytune.models.prequantized import packed_weights
from anytune.models.source import ModelSource
from anytune.ops.stacks import Quantized, Stack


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
