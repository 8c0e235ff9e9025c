"""The weights that an adapter is merged into, read from the checkpoint as they are needed."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.adapters.token_rows import TokenRows
from anytune.models.loading.checkpoint import weight_files
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.loading.stored import Blockwise, QuantizedBase, StoredModel, block_rows, split, with_ties
from anytune.models.vocabulary import embedding_and_head


class BaseWeights:
    """With quantised `storage`, linear weights and experts go through it and back, to the values that training saw."""

    def __init__(self, source: ModelSource, storage: Storage, reference: bool, with_towers: bool) -> None:
        self.meta_model = source.meta_model()
        self.stored = StoredModel(weight_files(source, with_towers), self.meta_model)
        self._own = with_ties(self.stored.tensors, self.meta_model)
        for name, parameter in self.meta_model.named_parameters(remove_duplicate=False):
            if name not in self._own or self._own[name].shape != parameter.shape:
                raise InputError(
                    f"The weights of '{source.name}' do not fit its config: '{name}' is missing or of another shape. "
                    "Use a complete checkpoint of a causal language model."
                )
        self._quantized = QuantizedBase(source, storage, reference)

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._own[name].dtype

    @functools.cached_property
    def ties_hold(self) -> bool:
        """transformers does not tie two weights that the checkpoint holds with different values."""
        pairs = [(self._own[one], self._own[other]) for one, other in self.meta_model.all_tied_weights_keys.items()]
        return all(x is y or all(map(torch.equal, x.blocks(), y.blocks())) for x, y in pairs)

    def tensors(self, tokens: TokenRows) -> dict[str, Blockwise]:
        """Every weight and saved buffer in the model's order, with room in the vocabulary for `tokens`."""
        found = {name: self._own[name] for name in self.meta_model.state_dict() if name in self._own}
        found |= {name: self._quantized.decoded(name, found[name]) for name in self._quantized.names}
        if tokens.resizes(self.meta_model):
            (embedding, head), size = embedding_and_head(self.meta_model), tokens.vocabulary_on(self.meta_model)
            given = with_ties(tokens.resized, self.meta_model)
            for name in found.keys() & {f"{embedding}.weight", f"{head}.weight", f"{head}.bias"}:
                found[name] = _resized(found[name], size, given.get(name))
        return found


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
