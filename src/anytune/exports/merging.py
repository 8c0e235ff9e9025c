"""Adds an adapter to its base's weights, in fp32 and a block of rows at a time."""

import copy
import functools
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.token_rows import TokenRows, rows_by_table
from anytune.models.linears import is_transposed
from anytune.models.loading.checkpoint import weight_files
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.loading.stored import Blockwise, QuantizedBase, StoredModel, block_rows, split, with_ties
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.experts import is_stored_transposed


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
            return is_stored_transposed(model.get_submodule(owner.rpartition(".")[0]), matrices.a.ndim)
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


_EXPONENT_BITS = 0x7F800000
# So few that adding a draw to a count of fp16's steps is exact in fp32.
_DRAWS = 2048


def rounding_noise(name: str, start: int, shape: torch.Size) -> Tensor:
    """In (0, 1), and the same for the same rows of a weight, so that an export can be repeated and checked."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}:{start}".encode()))
    return torch.randint(_DRAWS, shape, generator=generator, dtype=torch.float32).add_(0.5).div_(_DRAWS)


def stochastic_round(values: Tensor, dtype: torch.dtype, draws: Tensor) -> Tensor:
    """fp32 values, each moved to one of its two neighbours in `dtype`. A larger value never gives a smaller one."""
    limits = torch.finfo(dtype)
    powers = (values.contiguous().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    steps = powers.mul_(limits.eps).clamp_(min=max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
    return (values / steps).add_(draws).floor_().mul_(steps)


def stochastically_rounded(name: str, weight: Blockwise, dtype: torch.dtype) -> Blockwise:
    """It stays in fp32, and a cast to `dtype` is then exact."""

    def blocks() -> Iterator[Tensor]:
        return (
            stochastic_round(x.float(), dtype, rounding_noise(name, start, x.shape)) for start, x in weight.numbered()
        )

    return Blockwise(weight.shape, torch.float32, blocks) if dtype.itemsize == 2 else weight
