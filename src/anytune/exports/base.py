"""The weights that an adapter is merged into, read from the checkpoint as they are needed."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.blocks import Blockwise, block_rows, split
from anytune.models.checkpoint import weight_files
from anytune.models.linears import features, is_transposed
from anytune.models.loading import Storage, weights_to_store
from anytune.models.source import ModelSource
from anytune.models.stored import StoredModel, with_ties
from anytune.models.token_rows import TokenRows
from anytune.models.vocabulary import tables


class BaseWeights:
    """With quantised `storage`, linear weights go through it and back, to the values that training saw."""

    def __init__(self, source: ModelSource, storage: Storage, reference: bool, with_towers: bool) -> None:
        self.skeleton, self._storage = source.skeleton(), storage
        self.stored = StoredModel(weight_files(source, with_towers), self.skeleton)
        self._own = with_ties(self.stored.tensors, self.skeleton)
        for name, parameter in self.skeleton.named_parameters(remove_duplicate=False):
            if name not in self._own or self._own[name].shape != parameter.shape:
                raise InputError(
                    f"The weights of '{source.name}' do not fit its config: '{name}' is missing or of another shape. "
                    "Use a complete checkpoint of a causal language model."
                )
        self._read_as = torch.promote_types(source.checkpoint_dtype, storage.compute)
        self._quantized = weights_to_store(self.skeleton) if storage.is_quantized else {}
        if storage.four_bit:
            self._quantized = {name: x for name, x in self._quantized.items() if name in self.stored.packed}
        self._reference = reference

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._own[name].dtype

    @functools.cached_property
    def ties_hold(self) -> bool:
        """transformers does not tie two weights that the checkpoint holds with different values."""
        pairs = [(self._own[one], self._own[other]) for one, other in self.skeleton.all_tied_weights_keys.items()]
        return all(x is y or all(map(torch.equal, x.blocks(), y.blocks())) for x, y in pairs)

    def tensors(self, tokens: TokenRows) -> dict[str, Blockwise]:
        """Every weight and saved buffer in the model's order, with room in the vocabulary for `tokens`."""
        found = {name: self._own[name] for name in self.skeleton.state_dict() if name in self._own}
        for name, module in self._quantized.items():
            found[name] = Blockwise(found[name].shape, torch.float32, functools.partial(self._decoded, name, module))
        if tokens.resizes(self.skeleton):
            (embedding, head), size = tables(self.skeleton), tokens.vocabulary_on(self.skeleton)
            given = with_ties(tokens.resized, self.skeleton)
            for name in found.keys() & {f"{embedding}.weight", f"{head}.weight", f"{head}.bias"}:
                found[name] = _resized(found[name], size, given.get(name))
        return found

    def _decoded(self, name: str, module: Any) -> Iterator[Tensor]:
        storage, transposed = self._storage, is_transposed(module)
        packed = (
            self.stored.read_packed(name, storage.device)
            if storage.four_bit
            else storage.store(self._own[name](self._read_as), transposed, storage.quantizer(self._reference))
        )
        assert not isinstance(packed, Tensor)
        weight = torch.empty(features(module), dtype=torch.float32, device=storage.device)
        packed.decode_into(weight, self._reference)
        return (block.cpu() for block in split(weight.T if transposed else weight))


def _resized(table: Blockwise, size: int, whole: Tensor | None) -> Blockwise:
    """New rows are those of `whole`, or else zero. New biases are the mean."""
    base, rest = min(table.shape[0], size), table.shape[1:]

    def blocks() -> Iterator[Tensor]:
        if whole is not None:
            added = whole[base:].float()
        else:
            added = torch.zeros(size - base, *rest) if rest else table(torch.float32).mean().expand(size - base)
        for start, block in table.numbered():
            if start + block_rows(table.shape) >= base:
                yield from split(torch.cat([block[: base - start].float(), added]))
                return
            yield block.float()

    return Blockwise(torch.Size((size, *rest)), torch.float32, blocks)
