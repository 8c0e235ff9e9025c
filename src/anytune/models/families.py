"""Describes the model families whose decoder layers train through the fused attention and MLP blocks.

A decoder layer is a token mixer (attention, or a hybrid's recurrent block) and an MLP block. A `Family` says where
their modules are, and how they differ from Llama's.

To add a family, describe it in `_FAMILIES`, give it a tiny config in tests/families.py, and a row in the table of
docs/models.md. The tests then compare its loss and gradients with transformers and PEFT.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from anytune.internals import own_children
from anytune.model_types import DecoderLayer, ModelConfig, TextDecoder
from anytune.models.rotary import rotary_of
from anytune.nn.instances import class_name, package_of
from anytune.nn.sharders import unwrapped
from anytune.ops.attend.choice import Need
from anytune.ops.attend.plain import BothWays
from anytune.ops.delta_rule import DeltaHeads
from anytune.ops.inventory import LayerShape


@dataclass(frozen=True)
class BlockNames:
    """The attribute names of a block's modules. The block computes `x + dropout(after(block(before(x))))`."""

    # Attributes of the decoder layer. `before` and `after` are norms.
    block: str
    before: str | None
    after: str | None
    dropout: str | None
    # The projections, which are attributes of `block`.
    inputs: tuple[str, ...]
    output: str


_ATTENTION = BlockNames("self_attn", "input_layernorm", None, None, ("q_proj", "k_proj", "v_proj"), "o_proj")
_MLP = BlockNames("mlp", "post_attention_layernorm", None, None, ("gate_proj", "up_proj"), "down_proj")


@dataclass(frozen=True)
class Family:
    """How a family's layers differ from Llama's. Sizes, biases, attention's scale and RoPE are read from the model."""

    attention: BlockNames = _ATTENTION
    mlp: BlockNames = _MLP
    # In a hybrid, the token mixer of the layers that have no attention, and what it computes.
    recurrent: BlockNames | None = None
    recurrence: Literal["delta", "delta by key head", "convolution"] = "delta"
    # The MLP's activation module; None if the MLP calls SiLU as a function.
    activation: str | None = "act_fn"
    # The decoder's module after its last layer, usually the final norm.
    last: str = "norm"
    # Norms of the queries, the keys and perhaps the values, in the attention block.
    head_norms: tuple[str, ...] = ()
    # What each norm adds to its weight.
    norm_offset: float = 0.0
    # The layers that honour `config.sliding_window`.
    windows: Literal["none", "all", "by layer_types"] = "none"
    # Whether attention honours `config.attn_logit_softcapping`.
    caps_scores: bool = False
    # Whether the embedding, and each block's result, are multiplied before they join the residual stream.
    has_multipliers: bool = False
    # Whether the head's output may be scaled or capped.
    transforms_logits: bool = False
    # Whether the residual stream overflows fp16, although the inputs and outputs of matmuls do not.
    large_stream: bool = False
    # Whether queries grow with their position, as `llama_4_scaling_beta` says.
    scales_queries: bool = False
    # Whether each query head has a gate beside it, whose sigmoid multiplies that head's output.
    gates_attention: bool = False
    # Whether each head's softmax has one more score, `sinks`, with no value.
    has_sinks: bool = False
    # Whether an indexer picks the keys of a row that is longer than `config.indexer_budget`.
    picks_keys: bool = False
    # Whether later layers may read the keys and values of an earlier one.
    shares_keys: bool = False
    # The layer's hyper-connections, which mix several residual streams into each block's input, and weight its output.
    connections: tuple[str, str] | None = None
    # A buffer of each layer, by which its output is multiplied.
    layer_scale: str | None = None
    # The decoder's argument for an extra input that layers read: each token's per-layer embedding, or its id.
    side_input: Literal["per_layer_inputs", "ple_input_ids"] | None = None
    # The layers in which an image's tokens see its later ones. Gemma 4's config has to ask for that.
    images_both_ways: Literal["none", "all", "windowed if asked", "all if asked"] = "none"

    def mixer(self, layer: DecoderLayer) -> BlockNames:
        """The names of this layer's token mixer: attention, or the recurrent block."""
        return self.attention if self.recurrent is None or hasattr(layer, self.attention.block) else self.recurrent

    def window(self, config: ModelConfig, layer: int) -> int | None:
        """The sliding window of the layer with this index; None for full attention."""
        by_type = self.windows == "by layer_types" and config.layer_types[layer] == "sliding_attention"
        return config.sliding_window if by_type or self.windows == "all" else None

    def has_windows(self, config: ModelConfig) -> bool:
        return any(self.window(config, layer) is not None for layer in range(config.num_hidden_layers))

    def both_ways(self, config: ModelConfig, window: int | None) -> BothWays:
        """How an image's tokens see each other in a layer with this window."""
        is_asked = getattr(config, "use_bidirectional_attention", None) == "vision"
        if self.images_both_ways == "all" or (self.images_both_ways == "windowed if asked" and is_asked and window):
            return "within the window"
        return "beyond the window" if self.images_both_ways == "all if asked" and is_asked else ""

    def cap(self, config: ModelConfig) -> float | None:
        """The soft cap on attention scores, if any."""
        return config.attn_logit_softcapping if self.caps_scores else None


_MIXED_WINDOWS = Family(windows="by layer_types")
_QK = ("q_norm", "k_norm")
_GEMMA = Family(norm_offset=1.0)
# Gemma 2 and later have a norm after each block as well as before it.
_SANDWICH = replace(
    _GEMMA,
    attention=replace(_ATTENTION, after="post_attention_layernorm"),
    mlp=replace(_MLP, before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    windows="by layer_types",
    transforms_logits=True,
    large_stream=True,
)
_GEMMA4 = replace(_SANDWICH, norm_offset=0.0, head_norms=(*_QK, "v_norm"), shares_keys=True, layer_scale="layer_scalar")
_DELTA_NET = replace(
    _ATTENTION, block="linear_attn", inputs=("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), output="out_proj"
)
_QWEN3_5 = Family(recurrent=_DELTA_NET, head_norms=_QK, norm_offset=1.0, gates_attention=True)
_QWEN4 = replace(
    _QWEN3_5,
    attention=replace(_ATTENTION, before=None),
    recurrent=replace(_DELTA_NET, before=None),
    mlp=replace(_MLP, before=None),
    last="hyper_connection_mixer",
    picks_keys=True,
    connections=("attn_hyper_connection", "mlp_hyper_connection"),
)
_LFM2 = Family(
    attention=replace(_ATTENTION, before="operator_norm", output="out_proj"),
    recurrent=BlockNames("conv", "operator_norm", None, None, ("in_proj",), "out_proj"),
    recurrence="convolution",
    mlp=BlockNames("feed_forward", "ffn_norm", None, None, ("w1", "w3"), "w2"),
    activation=None,
    last="embedding_norm",
    head_norms=("q_layernorm", "k_layernorm"),
)
# Keyed by the decoder's exact class: a subclass or remote code may compute something else.
_FAMILIES = {
    "llama.modeling_llama.LlamaModel": Family(),
    "mistral.modeling_mistral.MistralModel": Family(windows="all"),
    "ministral.modeling_ministral.MinistralModel": _MIXED_WINDOWS,
    "ministral3.modeling_ministral3.Ministral3Model": Family(windows="all", scales_queries=True),
    "mixtral.modeling_mixtral.MixtralModel": Family(windows="all"),
    "qwen3_moe.modeling_qwen3_moe.Qwen3MoeModel": Family(windows="all", head_norms=_QK),
    "qwen2.modeling_qwen2.Qwen2Model": _MIXED_WINDOWS,
    "qwen3.modeling_qwen3.Qwen3Model": replace(_MIXED_WINDOWS, head_norms=_QK),
    "qwen2_vl.modeling_qwen2_vl.Qwen2VLTextModel": _MIXED_WINDOWS,
    "qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VLTextModel": _MIXED_WINDOWS,
    "qwen3_vl.modeling_qwen3_vl.Qwen3VLTextModel": Family(head_norms=_QK),
    "qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeTextModel": Family(head_norms=_QK),
    "smollm3.modeling_smollm3.SmolLM3Model": _MIXED_WINDOWS,
    "gemma.modeling_gemma.GemmaModel": _GEMMA,
    "gemma2.modeling_gemma2.Gemma2Model": replace(_SANDWICH, caps_scores=True),
    "gemma3.modeling_gemma3.Gemma3TextModel": replace(_SANDWICH, head_norms=_QK, images_both_ways="all"),
    "granite.modeling_granite.GraniteModel": Family(has_multipliers=True, transforms_logits=True),
    "phi3.modeling_phi3.Phi3Model": Family(
        attention=replace(_ATTENTION, inputs=("qkv_proj",), dropout="resid_attn_dropout"),
        mlp=replace(_MLP, inputs=("gate_up_proj",), dropout="resid_mlp_dropout"),
        activation="activation_fn",
        windows="all",
    ),
    "gpt_oss.modeling_gpt_oss.GptOssModel": replace(_MIXED_WINDOWS, has_sinks=True),
    "gemma4.modeling_gemma4.Gemma4TextModel": replace(
        _GEMMA4, side_input="per_layer_inputs", images_both_ways="windowed if asked"
    ),
    "gemma4_unified.modeling_gemma4_unified.Gemma4UnifiedTextModel": replace(_GEMMA4, images_both_ways="all if asked"),
    "qwen3_5.modeling_qwen3_5.Qwen3_5TextModel": _QWEN3_5,
    "qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeTextModel": _QWEN3_5,
    "qwen3_next.modeling_qwen3_next.Qwen3NextModel": replace(
        _QWEN3_5, recurrent=replace(_DELTA_NET, inputs=("in_proj_qkvz", "in_proj_ba")), recurrence="delta by key head"
    ),
    "qwen4.modeling_qwen4.Qwen4TextModel": _QWEN4,
    "qwen4_moe.modeling_qwen4_moe.Qwen4MoeTextModel": replace(_QWEN4, side_input="ple_input_ids"),
    "qwen4_exp.modeling_qwen4_exp.Qwen4ExpTextModel": replace(_QWEN4, side_input="ple_input_ids"),
    "lfm2.modeling_lfm2.Lfm2Model": _LFM2,
    "lfm2_moe.modeling_lfm2_moe.Lfm2MoeModel": _LFM2,
    "olmo2.modeling_olmo2.Olmo2Model": Family(
        attention=replace(_ATTENTION, before=None, after="post_attention_layernorm"),
        mlp=replace(_MLP, before=None, after="post_feedforward_layernorm"),
        head_norms=_QK,
    ),
}
_SILU = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")
_TANH_GELU = ("transformers.activations.GELUTanh", "transformers.activations.NewGELUActivation")


def family_of(decoder: TextDecoder) -> Family | None:
    """The decoder's family; None if it has no fused blocks."""
    package, _, name = class_name(decoder).partition("transformers.models.")
    return vars(decoder).get("family") or (None if package else _FAMILIES.get(name))


def known_family(decoder: TextDecoder) -> Family:
    """The family of a decoder that is known to have one."""
    family = family_of(decoder)
    assert family is not None
    return family


def why_not_fused(decoder: TextDecoder) -> str:
    """Why this decoder cannot take flat batches through fused token mixers; "" if it can."""
    config = decoder.config
    if (family := family_of(decoder)) is None:
        if not class_name(decoder).startswith("transformers.models."):
            return f"this {config.model_type} runs code of its own"
        return f"there are no fused blocks for {config.model_type}"
    if getattr(config, "attention_dropout", 0):
        return "the fused attention block has no attention dropout"
    # Gemma 4 may look both ways among an image's tokens alone.
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if family.recurrent is not None and family.recurrence != "convolution" and config.hidden_act != "silu":
        return f"its linear attention has the activation {config.hidden_act}, and the fused block has only silu"
    return ""


def is_mixture(family: Family, layer: DecoderLayer) -> bool:
    """Whether the layer's MLP is a mixture of experts, which is called as a module behind the fused norm."""
    return hasattr(getattr(layer, family.mlp.block), "experts")


def has_dense_and_experts(layer: DecoderLayer) -> bool:
    """Whether the layer runs experts beside a dense MLP, as in Gemma 4."""
    return "experts" in own_children(layer)


def why_mlp_not_fused(family: Family, layer: DecoderLayer) -> str:
    """Why this layer's MLP cannot be fused; "" for a SwiGLU, a GeGLU or a mixture of experts."""
    if is_mixture(family, layer):
        return ""
    if package_of(mlp := getattr(layer, family.mlp.block)) != package_of(layer):
        return f"it is a {type(mlp).__name__}"
    if family.activation and class_name(activation := getattr(mlp, family.activation)) not in _SILU + _TANH_GELU:
        return f"its activation, {type(activation).__name__}, is neither silu nor the tanh gelu"
    return ""


def is_geglu(family: Family, layer: DecoderLayer) -> bool:
    mlp = getattr(layer, family.mlp.block)
    return family.activation is not None and class_name(getattr(mlp, family.activation)) in _TANH_GELU


def reuses_keys(family: Family, layer: DecoderLayer) -> bool:
    """Whether the layer has no keys and values of its own, and reads those of an earlier layer of its type."""
    return family.shares_keys and layer.self_attn.is_kv_shared_layer


def exports_keys(family: Family, layer: DecoderLayer) -> bool:
    """Whether later layers read this layer's keys and values."""
    if not family.shares_keys:
        return False
    return layer.self_attn.store_full_length_kv and bool(layer.self_attn.config.num_kv_shared_layers)


def input_names(names: BlockNames, layer: DecoderLayer) -> list[str]:
    """The block's input projections that this layer has. Gemma 4's may lack `v_proj`, or `k_proj` too."""
    block = getattr(layer, names.block)
    return [name for name in names.inputs if getattr(block, name, None) is not None]


def head_counts(family: Family, layer: DecoderLayer) -> tuple[int, int, int]:
    """The numbers of query, key and value heads that an attention layer projects."""
    queries = layer.self_attn.config.num_attention_heads
    keys = 0 if reuses_keys(family, layer) else queries // layer.self_attn.num_key_value_groups
    return queries, keys, keys


def delta_heads(mixer: Any) -> DeltaHeads:
    return DeltaHeads(mixer.num_k_heads, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)


def layers_of(decoder: TextDecoder) -> list[DecoderLayer]:
    """The decoder's layers that run, without any wrappers of FSDP or activation checkpointing."""
    return [unwrapped(layer) for layer in list(decoder.layers)[: decoder.config.num_hidden_layers]]


def is_recurrent(decoder: TextDecoder) -> bool:
    """Whether some layer carries a state along a row. Rows can then share no prefix."""
    family = known_family(decoder)
    return family.recurrent is not None and any(family.mixer(x) is family.recurrent for x in layers_of(decoder))


def _dense_width(family: Family, layer: DecoderLayer) -> int:
    """The inner width of the layer's MLP; 0 for a mixture of experts."""
    down = getattr(getattr(layer, family.mlp.block), family.mlp.output, None)
    return 0 if is_mixture(family, layer) else getattr(down, "in_features", 0)


def layer_shape(decoder: TextDecoder, index: int | None = None) -> LayerShape:
    """The sizes of the layer at `index`, or else of the first layer that has each block. Missing sizes are 0."""
    family, layers = known_family(decoder), layers_of(decoder)
    layers = layers if index is None else [layers[index]]
    width = next(filter(None, (_dense_width(family, layer) for layer in layers)), 0)
    shape = LayerShape(decoder.config.hidden_size, width, 0, 0, 0)
    mixers = {family.mixer(layer): getattr(layer, family.mixer(layer).block) for layer in reversed(layers)}
    if (mixer := mixers.pop(family.attention, None)) is not None:
        heads, rotary = decoder.config.num_attention_heads, dict(rotary_of(decoder).named_buffers())
        of_type = rotary.get(f"{getattr(mixer, 'layer_type', '')}_inv_freq")
        frequencies = [x for name, x in rotary.items() if name.endswith("inv_freq")] if of_type is None else [of_type]
        norm_width = len(getattr(mixer, family.head_norms[0]).weight) if family.head_norms else 0
        key_heads, rotated = heads // mixer.num_key_value_groups, 2 * max(map(len, frequencies))
        shape = LayerShape(shape.hidden, width, heads, key_heads, mixer.head_dim, norm_width, rotated)
    for mixer in mixers.values():
        is_delta = family.recurrence != "convolution"
        shape = replace(shape, delta=delta_heads(mixer) if is_delta else None, convolves=not is_delta)
    return shape


def attention_need(decoder: TextDecoder, dtype: torch.dtype, shared: bool = False, index: int | None = None) -> Need:
    """What an attention back end must support for the layer at `index`, or the first. `shared` is for prefixes."""
    family, config = known_family(decoder), decoder.config
    shape = layer_shape(decoder, index)
    head_dim = shape.head_dim or config.hidden_size // config.num_attention_heads
    need = Need(dtype, head_dim, family.has_windows(config), family.cap(config) is not None, shared, family.has_sinks)
    return replace(need, heads=shape.heads, kv_heads=shape.kv_heads) if shape.heads else need


def largest_over_layers(config: ModelConfig, name: str, default: int) -> int:
    """The largest value of a config field in any layer, or `default` where the config has none.

    A config whose layers differ in a field refuses to give that field for the whole model.
    """
    varies = name in (getattr(config, "per_layer_attributes", None) or ())
    return max(getattr(x, name, None) or default for x in (config.per_layer_config if varies else [config]))
