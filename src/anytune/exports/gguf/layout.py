"""Where each of a model's weights lies in a GGUF file, and in what form."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.exports.gguf.files import GgufFile
from anytune.exports.gguf.names import stored_names
from anytune.exports.gguf.quants import dtype_read_from
from anytune.models.gguf_families import GgufFamily, gguf_family, head_size
from anytune.models.linears import is_transposed
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, block_rows, split
from anytune.models.vocabulary import embedding_and_head

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Regrouping:
    """From `start` on, a dimension is runs of `groups` groups of `size` pieces. A file takes one from each in turn."""

    groups: int
    size: int
    piece: int = 1
    start: int = 0
    dim: int = 0

    def __call__(self, x: Tensor, back: bool = False) -> Tensor:
        groups, size = (self.size, self.groups) if back else (self.groups, self.size)
        kept, moved = x.movedim(self.dim, 0).tensor_split([self.start])
        moved = moved.unflatten(0, (-1, groups, size, self.piece)).transpose(1, 2).flatten(0, 3)
        return torch.cat([kept, moved]).movedim(0, self.dim)


@dataclass(frozen=True)
class Place:
    names: tuple[str, ...]
    # Of each, in torch's order.
    shape: tuple[int, ...]
    own_shape: torch.Size
    transposed: bool = False
    regrouping: Regrouping | None = None
    offset: float = 0.0
    # The file holds -exp of it.
    is_log_of_decay: bool = False

    @property
    def changes_values(self) -> bool:
        return bool(self.offset) or self.is_log_of_decay

    @property
    def _moves_rows(self) -> bool:
        return self.transposed or self.regrouping is not None or len(self.shape) != len(self.own_shape)

    def stored(self, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
        """The rows of each of the file's tensors in order, some at a time and in fp32."""
        blocks = weight.blocks()
        if self._moves_rows:
            blocks = split(self.in_stored_order(weight().T if self.transposed else weight().reshape(self.shape)))
        for block in blocks:
            block = block.float() + self.offset if self.offset else block.float()
            block = -block.exp() if self.is_log_of_decay else block
            yield from zip(self.names, block.chunk(len(self.names), 1) if self.names[1:] else [block], strict=True)

    def restored(self, file: GgufFile) -> Blockwise:
        """As transformers has it, in the dtype of the file unless that is quantised."""

        def rows(start: int, count: int) -> Tensor:
            parts = [file.read(name, start, count) for name in self.names]
            block = torch.cat(parts, 1) if parts[1:] else parts[0]
            block = (-block).log() if self.is_log_of_decay else block
            return block - self.offset if self.offset else block

        def blocks() -> Iterator[Tensor]:
            size, step = self.shape[0], block_rows(self.own_shape)
            if not self._moves_rows:
                return (rows(start, min(step, size - start)) for start in range(0, size, step))
            whole = self.in_own_order(rows(0, size))
            return split(whole.T if self.transposed else whole.reshape(self.own_shape))

        return Blockwise(self.own_shape, dtype_read_from(file.index[self.names[0]].kind), blocks)

    def in_stored_order(self, x: Tensor) -> Tensor:
        return self.regrouping(x) if self.regrouping else x

    def in_own_order(self, x: Tensor) -> Tensor:
        return self.regrouping(x, back=True) if self.regrouping else x

    def of_product(self, b: Tensor, a: Tensor, back: bool = False) -> tuple[Tensor, Tensor]:
        """Factors in the file's order, or `back` in transformers'."""
        move = self.in_own_order if back else self.in_stored_order
        return (b, move(a)) if self.regrouping and self.regrouping.dim else (move(b), a)


def places_of(source: ModelSource, vocabulary: int, is_tied: bool) -> dict[str, Place]:
    """By transformers' names. A tied head has no place, and nor has a vision tower."""
    model, family = source.meta_model(), gguf_family(source)
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    weights = decoder.state_dict().items()
    places = {f"{prefix}.{name}": _place(decoder, name, x.shape, family, vocabulary) for name, x in weights}
    if not is_tied:
        shape = vocabulary, decoder.config.hidden_size
        places[f"{list(embedding_and_head(model))[-1]}.weight"] = Place((HEAD,), shape, torch.Size(shape))
    return places


def stored_shapes(places: dict[str, Place]) -> dict[str, tuple[int, ...]]:
    return {name: place.shape for place in places.values() for name in place.names}


def _place(decoder: Any, name: str, own_shape: torch.Size, family: GgufFamily, vocabulary: int) -> Place:
    names, (owner, _, kind) = stored_names(decoder, name), name.rpartition(".")
    stem = names[0].split(".")[2 if names[0].startswith("blk.") else 0]
    if names == (EMBEDDING,):
        own_shape = torch.Size([vocabulary, own_shape[1]])
    transposed = kind == "weight" and is_transposed(decoder.get_submodule(owner))
    shape = list(own_shape[::-1] if transposed else own_shape)
    if names[1:]:
        shape[1] //= len(names)
    if stem == "ffn_gate_inp_shexp" or isinstance(decoder.get_submodule(owner), torch.nn.Conv1d):
        del shape[-2]
    regrouping = _of_value_heads(decoder.config, stem) if ".linear_attn." in name else None
    if family.interleaves and stem in ("attn_q", "attn_k"):
        regrouping = Regrouping(2, head_size(decoder.config) // 2)
    offset = family.norm_offset if stem.endswith("norm") and stem != "ssm_norm" else 0.0
    return Place(names, tuple(shape), own_shape, transposed, regrouping, offset, stem == "ssm_a")


def _of_value_heads(config: Any, stem: str) -> Regrouping | None:
    """transformers keeps those of one key head together, and llama.cpp deals them out to the key heads in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys == values or stem == "ssm_norm":
        return None
    piece = 1 if stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
    start = 2 * keys * config.linear_key_head_dim if stem in ("attn_qkv", "ssm_conv1d") else 0
    return Regrouping(keys, values // keys, piece, start, dim=int(stem == "ssm_out"))
