"""Adds an adapter to its base's weights, in fp32 and a block of rows at a time."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.exports.base import BaseWeights
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.token_rows import rows_by_table
from anytune.models.linears import is_transposed
from anytune.models.loading.stored import Blockwise, split
from anytune.nn.parameters import lies_turned


class Merge:
    def __init__(self, base: BaseWeights, lora: Lora) -> None:
        self.base, self.lora = base, lora
        # A head shares what the embedding has only if the checkpoint bears out the config's tie.
        self.rows = rows_by_table(base.meta_model, lora.tokens) if base.ties_hold else lora.tokens.trained
        self.whole = lora.whole.by_every_name(base.meta_model) if base.ties_hold else lora.whole.values

    @property
    def unties(self) -> bool:
        """Whether weights that the base's config ties are no longer the same."""
        ties = self.base.meta_model.all_tied_weights_keys.items()
        pairs = [(one.removesuffix(".weight"), other.removesuffix(".weight")) for one, other in ties]
        return (
            not self.base.ties_hold
            or self.lora.whole.unties(self.base.meta_model)
            or any(
                one in self.lora.modules or other in self.lora.modules or self.rows.get(one) is not self.rows.get(other)
                for one, other in pairs
            )
        )

    def config(self, original: Any) -> Any:
        config = copy.deepcopy(original)
        text = config.get_text_config(decoder=True)
        if self.lora.tokens.resizes(self.base.meta_model):
            text.vocab_size = self.lora.tokens.vocabulary_on(self.base.meta_model)
        if self.unties:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config

    def tensors(self) -> dict[str, Blockwise]:
        """By the model's names, less those that stay tied to another. Unchanged ones keep their stored dtype."""
        found = self.base.tensors(self.lora.tokens)
        for name, value in self.whole.items():
            found[name] = Blockwise(value.shape, value.dtype, functools.partial(split, value))
        for name, owner in (self.lora.adapted_weights() | {f"{table}.weight": table for table in self.rows}).items():
            blocks = functools.partial(self._merged, owner, found[name])
            found[name] = Blockwise(found[name].shape, torch.float32, blocks)
        tied = () if self.unties else self.base.meta_model.all_tied_weights_keys
        return {name: tensor for name, tensor in found.items() if name not in tied}

    def _merged(self, owner: str, weight: Blockwise) -> Iterator[Tensor]:
        matrices = self.lora.modules.get(owner)
        if matrices is None or matrices.magnitude is None:
            yield from self._summed(owner, weight)
            return
        # DoRA's lengths are those of each output's weights, which a first pass must find if they lie in columns.
        in_columns = self._lies_transposed(owner)
        squares = [block.double().square().sum(int(not in_columns)) for block in self._summed(owner, weight)]
        lengths = (torch.stack(squares).sum(0) if in_columns else torch.cat(squares)).sqrt()
        gains = (matrices.magnitude / lengths).masked_fill_(lengths == 0, 0).float()
        for start, block in replace(weight, blocks=functools.partial(self._summed, owner, weight)).numbered():
            yield block * (gains if in_columns else gains[start : start + len(block), None])

    def _lies_transposed(self, owner: str) -> bool:
        matrices, model = self.lora.modules[owner], self.base.meta_model
        if matrices.is_parameter:
            return lies_turned(model.get_submodule(owner.rpartition(".")[0]), matrices.a.ndim)
        return matrices.is_embedding or is_transposed(model.get_submodule(owner))

    def _summed(self, owner: str, weight: Blockwise) -> Iterator[Tensor]:
        rows, matrices = self.rows.get(owner), self.lora.modules.get(owner)
        if matrices is not None:
            left, right = matrices.b.float() * self.lora.scale(matrices), matrices.a.float()
            if self._lies_transposed(owner):
                left, right = right.mT, left.mT
        for start, stored in weight.numbered():
            block = stored.to(torch.float32, copy=True)
            if rows is not None:
                places = torch.tensor(rows.ids) - start
                inside = (places >= 0) & (places < len(block))
                block[places[inside]] = rows.values[inside].float()
            if matrices is not None:
                # A stack's blocks are whole experts.
                own = slice(start, start + len(block))
                block += left[own] @ (right[own] if right.ndim == 3 else right)
            yield block
