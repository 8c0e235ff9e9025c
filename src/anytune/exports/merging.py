"""Adds an adapter to its base's weights, in fp32 and a block of rows at a time, and rounds the result to 16 bits.

Most of an update is smaller than half of bf16's step, so rounding to nearest would give the base's weight again.
Stochastic rounding keeps the update on average.
"""

import copy
import functools
import zlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.model_types import ModelConfig
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.token_rows import TokenRows, rows_by_table
from anytune.models.linears import is_transposed
from anytune.models.loading.checkpoint import weight_files
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.loading.stored import Blockwise, QuantizedBase, StoredModel, block_rows, split, with_ties
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.experts import is_stored_transposed

_EXPONENT_BITS = 0x7F800000
# With so few levels, adding the noise to a number of fp16's steps is exact in fp32.
_NOISE_LEVELS = 2048


class BaseWeights:
    """The base's weights, read from its checkpoint as they are needed.

    With quantised `storage`, linear weights and experts are quantised and dequantised, to the values that training saw.
    """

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
        """Whether the weights that the config ties are equal. transformers does not tie them if they differ on disk."""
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


def _resized(table: Blockwise, size: int, given: Tensor | None) -> Blockwise:
    """The embedding or head with `size` rows. New rows come from `given`, or else are zero. New biases are the mean."""
    base, rest = min(table.shape[0], size), table.shape[1:]

    def blocks() -> Iterator[Tensor]:
        if given is not None:
            added = given[base:].float()
        else:
            added = torch.zeros(size - base, *rest) if rest else table(torch.float32).mean().expand(size - base)
        for start, block in table.numbered():
            if start + block_rows(table.shape) >= base:
                yield from split(torch.cat([block[: base - start].float(), added]))
                return
            yield block.float()

    return Blockwise(torch.Size((size, *rest)), torch.float32, blocks)


class Merge:
    """The base with the adapter merged in. Nothing is computed until a tensor's blocks are read."""

    def __init__(self, base: BaseWeights, lora: Lora) -> None:
        self.base, self.lora = base, lora
        # The head shares the embedding's trained values only if the checkpoint has the tie that the config claims.
        self.rows = rows_by_table(base.meta_model, lora.tokens) if base.ties_hold else lora.tokens.trained
        self.full = lora.full.by_every_name(base.meta_model) if base.ties_hold else lora.full.values

    @property
    def unties(self) -> bool:
        """Whether weights that the base's config ties are no longer the same."""
        ties = self.base.meta_model.all_tied_weights_keys.items()
        pairs = [(one.removesuffix(".weight"), other.removesuffix(".weight")) for one, other in ties]
        return (
            not self.base.ties_hold
            or self.lora.full.unties(self.base.meta_model)
            or any(
                one in self.lora.modules or other in self.lora.modules or self.rows.get(one) is not self.rows.get(other)
                for one, other in pairs
            )
        )

    def config(self, original: ModelConfig) -> ModelConfig:
        config = copy.deepcopy(original)
        text = config.get_text_config(decoder=True)
        if self.lora.tokens.resizes(self.base.meta_model):
            text.vocab_size = self.lora.tokens.vocabulary_on(self.base.meta_model)
        if self.unties:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config

    def tensors(self) -> dict[str, Blockwise]:
        """The merged weights by the model's names, without those that stay tied. Unchanged ones keep their dtype."""
        found = self.base.tensors(self.lora.tokens)
        for name, value in self.full.items():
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
        # DoRA needs the norm of each output's weights, which takes a first pass over the blocks.
        in_columns = self._is_transposed(owner)
        squares = [block.double().square().sum(int(not in_columns)) for block in self._summed(owner, weight)]
        norms = (torch.stack(squares).sum(0) if in_columns else torch.cat(squares)).sqrt()
        gains = (matrices.magnitude / norms).masked_fill_(norms == 0, 0).float()
        for start, block in replace(weight, blocks=functools.partial(self._summed, owner, weight)).numbered():
            yield block * (gains if in_columns else gains[start : start + len(block), None])

    def _is_transposed(self, owner: str) -> bool:
        matrices, model = self.lora.modules[owner], self.base.meta_model
        if matrices.is_parameter:
            return is_stored_transposed(model.get_submodule(owner.rpartition(".")[0]), matrices.a.ndim)
        return matrices.is_embedding or is_transposed(model.get_submodule(owner))

    def _summed(self, owner: str, weight: Blockwise) -> Iterator[Tensor]:
        rows, matrices = self.rows.get(owner), self.lora.modules.get(owner)
        if matrices is not None:
            left, right = matrices.b.float() * self.lora.scale(matrices), matrices.a.float()
            if self._is_transposed(owner):
                left, right = right.mT, left.mT
        for start, stored in weight.numbered():
            block = stored.to(torch.float32, copy=True)
            if rows is not None:
                places = torch.tensor(rows.ids) - start
                inside = (places >= 0) & (places < len(block))
                block[places[inside]] = rows.values[inside].float()
            if matrices is not None:
                # For stacked experts, a block is some whole experts.
                own = slice(start, start + len(block))
                block += left[own] @ (right[own] if right.ndim == 3 else right)
            yield block


def rounding_noise(name: str, start: int, shape: torch.Size) -> Tensor:
    """Uniform noise in (0, 1), always the same for the same rows of a weight, so that an export can be checked."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}:{start}".encode()))
    return torch.randint(_NOISE_LEVELS, shape, generator=generator, dtype=torch.float32).add_(0.5).div_(_NOISE_LEVELS)


def stochastic_round(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Moves each fp32 value to one of its two neighbours in `dtype`. For a given noise, this is monotonic."""
    limits = torch.finfo(dtype)
    powers = (values.contiguous().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    steps = powers.mul_(limits.eps).clamp_(min=max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
    return (values / steps).add_(noise).floor_().mul_(steps)


def stochastically_rounded(name: str, weight: Blockwise, dtype: torch.dtype) -> Blockwise:
    """The weight rounded to a 16-bit `dtype`, and still in fp32, so that a later cast is exact. Wider dtypes pass."""

    def blocks() -> Iterator[Tensor]:
        for start, block in weight.numbered():
            yield stochastic_round(block.float(), dtype, rounding_noise(name, start, block.shape))

    return Blockwise(weight.shape, torch.float32, blocks) if dtype.itemsize == 2 else weight
