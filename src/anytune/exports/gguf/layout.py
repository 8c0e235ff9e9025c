"""Where each of a model's weights goes in a GGUF file: llama.cpp's name for it, and its shape and order there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.exports.gguf.files import GgufFile, dtype_read_from
from anytune.model_types import ModelConfig, TextDecoder
from anytune.models.gguf_families import GgufFamily, gguf_family, head_size
from anytune.models.linears import is_transposed
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, block_rows, split
from anytune.models.vocabulary import embedding_and_head

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_OUTSIDE_LAYERS = {
    **dict.fromkeys(("embed_tokens", "wte"), "token_embd"),
    **dict.fromkeys(("norm", "ln_f"), "output_norm"),
    "wpe": "position_embd",
    # Despite its name, this is LFM2's last norm.
    "embedding_norm": "token_embd_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_ATTENTION = {
    **dict.fromkeys(("input_layernorm", "ln_1", "operator_norm"), "attn_norm"),
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_{norm}": f"attn_{x}_norm" for x in "qk" for norm in ("norm", "layernorm")},
    "attn.c_attn": "attn_qkv",
    **dict.fromkeys(("self_attn.o_proj", "self_attn.out_proj", "attn.c_proj"), "attn_output"),
    "post_attention_layernorm": "post_attention_norm",
}
_RECURRENT = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
}
_MLP = {
    **dict.fromkeys(("pre_feedforward_layernorm", "ln_2", "ffn_norm"), "ffn_norm"),
    "post_feedforward_layernorm": "post_ffw_norm",
    **dict.fromkeys(("mlp.gate_proj", "feed_forward.w1"), "ffn_gate"),
    **dict.fromkeys(("mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "feed_forward.w3"), "ffn_up"),
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj", "feed_forward.w2"), "ffn_down"),
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
_EXPERTS = {
    **dict.fromkeys(("mlp.gate", "feed_forward.gate", "router.proj"), "ffn_gate_inp"),
    **{f"{x}.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps" for x in ("mlp", "feed_forward")},
    **{f"{x}experts.down_proj": "ffn_down_exps" for x in ("mlp.", "feed_forward.", "")},
    "experts.gate_up_proj": "ffn_gate_up_exps",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{x}": f"post_ffw_norm_{x}" for x in "12"},
}
_IN_LAYERS = _ATTENTION | _RECURRENT | _MLP | _EXPERTS
# The GGUF names of these do not end in ".weight".
_FULL_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class Permutation:
    """Interleaves the entries of dimension `dim`, from `start` on, as llama.cpp wants them.

    transformers has repeated runs of `groups` groups, each with `size` pieces of `piece` entries. Within a run, the
    file takes one piece from each group in turn.
    """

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
class Placement:
    """How one weight of the model is stored in a GGUF file."""

    # The file's tensors: two for the experts' joined gate and up projections, and otherwise one.
    names: tuple[str, ...]
    # The shape of each of those, in torch's order.
    shape: tuple[int, ...]
    model_shape: torch.Size
    transposed: bool = False
    permutation: Permutation | None = None
    offset: float = 0.0
    # Whether the file holds -exp(weight).
    is_log_of_decay: bool = False

    @property
    def changes_values(self) -> bool:
        return bool(self.offset) or self.is_log_of_decay

    @property
    def _moves_rows(self) -> bool:
        return self.transposed or self.permutation is not None or len(self.shape) != len(self.model_shape)

    def stored(self, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
        """The weight as the file stores it: blocks of rows in fp32, each with the name of its tensor."""
        blocks = weight.blocks()
        if self._moves_rows:
            blocks = split(self.in_stored_order(weight().T if self.transposed else weight().reshape(self.shape)))
        for block in blocks:
            block = block.float() + self.offset if self.offset else block.float()
            block = -block.exp() if self.is_log_of_decay else block
            yield from zip(self.names, block.chunk(len(self.names), 1) if self.names[1:] else [block], strict=True)

    def restored(self, file: GgufFile) -> Blockwise:
        """The weight as transformers has it, read from the file. A quantised type comes back in fp32."""

        def rows(start: int, count: int) -> Tensor:
            parts = [file.read(name, start, count) for name in self.names]
            block = torch.cat(parts, 1) if parts[1:] else parts[0]
            block = (-block).log() if self.is_log_of_decay else block
            return block - self.offset if self.offset else block

        def blocks() -> Iterator[Tensor]:
            size, step = self.shape[0], block_rows(self.model_shape)
            if not self._moves_rows:
                return (rows(start, min(step, size - start)) for start in range(0, size, step))
            tensor = self.in_model_order(rows(0, size))
            return split(tensor.T if self.transposed else tensor.reshape(self.model_shape))

        return Blockwise(self.model_shape, dtype_read_from(file.index[self.names[0]].kind), blocks)

    def in_stored_order(self, x: Tensor) -> Tensor:
        return self.permutation(x) if self.permutation else x

    def in_model_order(self, x: Tensor) -> Tensor:
        return self.permutation(x, back=True) if self.permutation else x

    def permuted_factors(self, b: Tensor, a: Tensor, back: bool = False) -> tuple[Tensor, Tensor]:
        """LoRA's matrices, permuted so that `b @ a` is in the file's order, or with `back` in transformers'."""
        move = self.in_model_order if back else self.in_stored_order
        return (b, move(a)) if self.permutation and self.permutation.dim else (move(b), a)


def placements_of(source: ModelSource, vocab_size: int, is_tied: bool) -> dict[str, Placement]:
    """The placement of each weight, by transformers' name. A tied head has none, and nor has a vision tower."""
    model, family = source.meta_model(), gguf_family(source)
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    weights = decoder.state_dict().items()
    placements = {f"{prefix}.{name}": _placement(decoder, name, x.shape, family, vocab_size) for name, x in weights}
    if not is_tied:
        shape = vocab_size, decoder.config.hidden_size
        placements[f"{list(embedding_and_head(model))[-1]}.weight"] = Placement((HEAD,), shape, torch.Size(shape))
    return placements


def stored_shapes(placements: dict[str, Placement]) -> dict[str, tuple[int, ...]]:
    return {name: placement.shape for placement in placements.values() for name in placement.names}


def _placement(
    decoder: TextDecoder, name: str, model_shape: torch.Size, family: GgufFamily, vocab_size: int
) -> Placement:
    names, (owner, _, kind) = _stored_names(decoder, name), name.rpartition(".")
    stem = names[0].split(".")[2 if names[0].startswith("blk.") else 0]
    if names == (EMBEDDING,):
        model_shape = torch.Size([vocab_size, model_shape[1]])
    transposed = kind == "weight" and is_transposed(decoder.get_submodule(owner))
    shape = list(model_shape[::-1] if transposed else model_shape)
    if names[1:]:
        shape[1] //= len(names)
    if stem == "ffn_gate_inp_shexp" or isinstance(decoder.get_submodule(owner), torch.nn.Conv1d):
        del shape[-2]
    permutation = _value_head_permutation(decoder.config, stem) if ".linear_attn." in name else None
    if family.interleaved_rope and stem in ("attn_q", "attn_k"):
        permutation = Permutation(2, head_size(decoder.config) // 2)
    offset = family.norm_offset if stem.endswith("norm") and stem != "ssm_norm" else 0.0
    return Placement(names, tuple(shape), model_shape, transposed, permutation, offset, stem == "ssm_a")


def _value_head_permutation(config: ModelConfig, stem: str) -> Permutation | None:
    """For Gated DeltaNet: transformers keeps a key head's value heads together, and llama.cpp interleaves them."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys == values or stem == "ssm_norm":
        return None
    piece = 1 if stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
    start = 2 * keys * config.linear_key_head_dim if stem in ("attn_qkv", "ssm_conv1d") else 0
    return Permutation(keys, values // keys, piece, start, dim=int(stem == "ssm_out"))


def _stored_names(decoder: TextDecoder, name: str) -> tuple[str, ...]:
    """llama.cpp's name for one of the decoder's weights, or two names if the file splits it."""
    parts = re.fullmatch(r"(?:(?:layers|h)\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", name)
    assert parts is not None
    layer, module, kind = parts[1], parts[2], parts[3] or "weight"
    if layer and module in _FULL_NAMES:
        return (f"blk.{layer}.{_FULL_NAMES[module]}",)
    stored = (_IN_LAYERS if layer else _OUTSIDE_LAYERS).get(module)
    if stored is None:
        raise InputError(f"GGUF has no place for the model's '{name}'. Export it with --to merged.")
    if stored == "post_attention_norm" and _is_norm_before_mlp(decoder, int(layer)):
        stored = "ffn_norm"
    return tuple(f"blk.{layer}.{x}.{kind}" if layer else f"{x}.{kind}" for x in stored.split())


def _is_norm_before_mlp(decoder: TextDecoder, layer: int) -> bool:
    """Whether `post_attention_layernorm` is the norm before the MLP, as it is unless a layer also norms its outputs.

    For Qwen3.5, llama.cpp uses transformers' name all the same.
    """
    is_qwen3_5 = decoder.config.model_type.startswith("qwen3_5")
    return not (is_qwen3_5 or hasattr(decoder.layers[layer], "post_feedforward_layernorm"))
