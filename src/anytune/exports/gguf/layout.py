"""Where each of a model's weights lies in a GGUF file, and in what form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.exports.gguf.files import GgufFile
from anytune.exports.gguf.quants import dtype_read_from
from anytune.models.blocks import Blockwise, block_rows, split
from anytune.models.gguf_families import FAMILIES, GgufFamily, head_size
from anytune.models.linears import is_transposed
from anytune.models.source import ModelSource
from anytune.models.vocabulary import tables

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_OUTSIDE_LAYERS = {
    **dict.fromkeys(("embed_tokens", "wte"), "token_embd"),
    **dict.fromkeys(("norm", "ln_f"), "output_norm"),
    "wpe": "position_embd",
}
_IN_LAYERS = {
    **dict.fromkeys(("input_layernorm", "ln_1"), "attn_norm"),
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "attn.c_attn": "attn_qkv",
    **dict.fromkeys(("self_attn.o_proj", "attn.c_proj"), "attn_output"),
    "post_attention_layernorm": "post_attention_norm",
    **dict.fromkeys(("pre_feedforward_layernorm", "ln_2"), "ffn_norm"),
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    **dict.fromkeys(("mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc"), "ffn_up"),
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj"), "ffn_down"),
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


@dataclass(frozen=True)
class Place:
    # The experts' joined weight is cut in two.
    names: tuple[str, ...]
    # Of each, in torch's order.
    shape: tuple[int, ...]
    transposed: bool = False
    # The size of a head whose rows are interleaved, or 0.
    interleaved_head: int = 0
    offset: float = 0.0

    @property
    def own_shape(self) -> torch.Size:
        shape = [size * len(self.names) if index == 1 else size for index, size in enumerate(self.shape)]
        return torch.Size(shape[::-1] if self.transposed else shape)

    @property
    def _moves_rows(self) -> bool:
        return self.transposed or self.interleaved_head > 0

    def stored(self, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
        """The rows of each of the file's tensors in order, some at a time and in fp32."""
        blocks = weight.blocks()
        if self._moves_rows:
            blocks = split(self.in_stored_order(weight().T if self.transposed else weight()))
        for block in blocks:
            block = block.float() + self.offset if self.offset else block.float()
            yield from zip(self.names, block.chunk(len(self.names), 1) if self.names[1:] else [block], strict=True)

    def restored(self, file: GgufFile) -> Blockwise:
        """As transformers has it, in the dtype of the file unless that is quantised."""

        def rows(start: int, count: int) -> Tensor:
            parts = [file.read(name, start, count) for name in self.names]
            block = torch.cat(parts, 1) if parts[1:] else parts[0]
            return block - self.offset if self.offset else block

        def blocks() -> Iterator[Tensor]:
            size, step = self.shape[0], block_rows(self.own_shape)
            if not self._moves_rows:
                return (rows(start, min(step, size - start)) for start in range(0, size, step))
            whole = self.in_own_order(rows(0, size))
            return split(whole.T if self.transposed else whole)

        return Blockwise(self.own_shape, dtype_read_from(file.index[self.names[0]].kind), blocks)

    def in_stored_order(self, rows: Tensor) -> Tensor:
        return _regrouped(rows, 2, self.interleaved_head // 2) if self.interleaved_head else rows

    def in_own_order(self, rows: Tensor) -> Tensor:
        return _regrouped(rows, self.interleaved_head // 2, 2) if self.interleaved_head else rows


def _regrouped(rows: Tensor, groups: int, size: int) -> Tensor:
    """Each head's rows, which lie in `groups` of `size`, taken one from each group in turn."""
    return rows.unflatten(0, (-1, groups, size)).transpose(1, 2).flatten(0, 2)


def places_of(source: ModelSource, vocabulary: int, is_tied: bool) -> dict[str, Place]:
    """By transformers' names. A tied head has no place, and nor has a vision tower."""
    model, family = source.skeleton(), FAMILIES[source.config.model_type]
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    places = {f"{prefix}.{x}": _place(decoder, x, family, vocabulary) for x, _ in decoder.named_parameters()}
    if not is_tied:
        places[f"{list(tables(model))[-1]}.weight"] = Place((HEAD,), (vocabulary, decoder.config.hidden_size))
    return places


def stored_shapes(places: dict[str, Place]) -> dict[str, tuple[int, ...]]:
    return {name: place.shape for place in places.values() for name in place.names}


def _place(decoder: Any, name: str, family: GgufFamily, vocabulary: int) -> Place:
    parts = re.fullmatch(r"(?:(?:layers|h)\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", name)
    assert parts is not None
    layer, module, kind = parts[1], parts[2], parts[3] or "weight"
    stored = (_IN_LAYERS if layer else _OUTSIDE_LAYERS).get(module)
    if stored is None:
        raise InputError(f"GGUF has no place for the model's '{name}'. Export it with --to merged.")
    owner = decoder.get_submodule(name.rpartition(".")[0])
    # transformers has one name for the norm after attention and, where there is none, for that before the MLP.
    if stored == "post_attention_norm" and not hasattr(decoder.layers[int(layer)], "post_feedforward_layernorm"):
        stored = "ffn_norm"
    names = tuple(f"blk.{layer}.{x}.{kind}" if layer else f"{x}.{kind}" for x in stored.split())
    transposed, shape = is_transposed(owner) and kind == "weight", list(decoder.get_parameter(name).shape)
    if names[1:]:
        shape[1] //= len(names)
    if names == (EMBEDDING,):
        shape[0] = vocabulary
    return Place(
        names,
        tuple(shape[::-1] if transposed else shape),
        transposed,
        head_size(decoder.config) if family.interleaves and stored in ("attn_q", "attn_k") else 0,
        family.norm_offset if stored.endswith("norm") else 0.0,
    )
