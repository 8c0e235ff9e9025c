"""Descriptions of the families whose decoder layers train through the fused halves."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from anytune.models.rotary import rotary_of
from anytune.nn.instances import class_name, package_of
from anytune.nn.sharders import unwrapped
from anytune.ops.attend.choice import Need
from anytune.ops.delta_rule import DeltaHeads
from anytune.ops.inventory import LayerShape


@dataclass(frozen=True)
class BlockNames:
    """Where a half's modules are. The half computes `x + dropout(after(block(before(x))))`."""

    # These four are attributes of the layer,
    block: str
    before: str | None
    after: str | None
    dropout: str | None
    # and the projections are attributes of the block.
    inputs: tuple[str, ...]
    output: str


_ATTENTION = BlockNames("self_attn", "input_layernorm", None, None, ("q_proj", "k_proj", "v_proj"), "o_proj")
_MLP = BlockNames("mlp", "post_attention_layernorm", None, None, ("gate_proj", "up_proj"), "down_proj")


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Sizes, biases, attention's scale and RoPE are read from the model."""

    attention: BlockNames = _ATTENTION
    mlp: BlockNames = _MLP
    # A hybrid's other token mixer, which the layers without attention have.
    recurrent: BlockNames | None = None
    recurrence: Literal["delta", "delta by key head", "convolution"] = "delta"
    # None for a SiLU that is no module.
    activation: str | None = "act_fn"
    # The decoder's module after its layers.
    last: str = "norm"
    # Norms of the queries, the keys and perhaps the values, in the attention block.
    head_norms: tuple[str, ...] = ()
    # What each norm adds to its weight.
    norm_offset: float = 0.0
    # The layers that honour `config.sliding_window`.
    windows: Literal["none", "all", "by layer_types"] = "none"
    # Whether attention honours `config.attn_logit_softcapping`.
    caps_scores: bool = False
    # Whether the embedding, and each half's result, are multiplied before they join the stream.
    has_multipliers: bool = False
    # Whether the head's output may be scaled or capped.
    transforms_logits: bool = False
    # Whether the stream outgrows fp16, though what the matmuls read and write does not.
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
    # The layer's modules that make each half's input from several streams, and weigh its result for each.
    connections: tuple[str, str] | None = None
    # A buffer of each layer, by which its output is multiplied.
    layer_scale: str | None = None
    # The decoder's argument for what layers may need of each token beside the stream: an embedding, or its id.
    side_input: Literal["per_layer_inputs", "ple_input_ids"] | None = None

    def mixer(self, layer: Any) -> BlockNames:
        return self.attention if self.recurrent is None or hasattr(layer, self.attention.block) else self.recurrent

    def window(self, config: Any, layer: int) -> int | None:
        by_type = self.windows == "by layer_types" and config.layer_types[layer] == "sliding_attention"
        return config.sliding_window if by_type or self.windows == "all" else None

    def has_windows(self, config: Any) -> bool:
        return any(self.window(config, layer) is not None for layer in range(config.num_hidden_layers))

    def cap(self, config: Any) -> float | None:
        return config.attn_logit_softcapping if self.caps_scores else None


_MIXED_WINDOWS = Family(windows="by layer_types")
_QK = ("q_norm", "k_norm")
_GEMMA = Family(norm_offset=1.0)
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
# Keyed by the decoder's exact class: a subclass or a model's own code may compute something else.
_FAMILIES = {
    "llama.modeling_llama.LlamaModel": Family(),
    "mistral.modeling_mistral.MistralModel": Family(windows="all"),
    "ministral.modeling_ministral.MinistralModel": _MIXED_WINDOWS,
    "ministral3.modeling_ministral3.Ministral3Model": Family(windows="all", scales_queries=True),
    "mixtral.modeling_mixtral.MixtralModel": Family(windows="all"),
    "qwen3_moe.modeling_qwen3_moe.Qwen3MoeModel": Family(windows="all", head_norms=_QK),
    "qwen2.modeling_qwen2.Qwen2Model": _MIXED_WINDOWS,
    "qwen3.modeling_qwen3.Qwen3Model": replace(_MIXED_WINDOWS, head_norms=_QK),
    "smollm3.modeling_smollm3.SmolLM3Model": _MIXED_WINDOWS,
    "gemma.modeling_gemma.GemmaModel": _GEMMA,
    "gemma2.modeling_gemma2.Gemma2Model": replace(_SANDWICH, caps_scores=True),
    "gemma3.modeling_gemma3.Gemma3TextModel": replace(_SANDWICH, head_norms=_QK),
    "granite.modeling_granite.GraniteModel": Family(has_multipliers=True, transforms_logits=True),
    "phi3.modeling_phi3.Phi3Model": Family(
        attention=replace(_ATTENTION, inputs=("qkv_proj",), dropout="resid_attn_dropout"),
        mlp=replace(_MLP, inputs=("gate_up_proj",), dropout="resid_mlp_dropout"),
        activation="activation_fn",
        windows="all",
    ),
    "gpt_oss.modeling_gpt_oss.GptOssModel": replace(_MIXED_WINDOWS, has_sinks=True),
    "gemma4.modeling_gemma4.Gemma4TextModel": replace(_GEMMA4, side_input="per_layer_inputs"),
    "gemma4_unified.modeling_gemma4_unified.Gemma4UnifiedTextModel": _GEMMA4,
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


def family_of(decoder: Any) -> Family | None:
    package, _, name = class_name(decoder).partition("transformers.models.")
    return vars(decoder).get("family") or (None if package else _FAMILIES.get(name))


def known_family(decoder: Any) -> Family:
    """For a decoder that is known to have a family."""
    family = family_of(decoder)
    assert family is not None
    return family


def why_not_fused(decoder: Any) -> str:
    """Why this decoder cannot take flat batches through fused token mixers; "" if it can."""
    config = decoder.config
    if (family := family_of(decoder)) is None:
        if not class_name(decoder).startswith("transformers.models."):
            return f"this {config.model_type} runs code of its own"
        return f"there are no fused halves for {config.model_type}"
    if getattr(config, "attention_dropout", 0):
        return "the fused attention half has no attention dropout"
    # Gemma 4 may look both ways among an image's tokens alone.
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if family.recurrent is not None and family.recurrence != "convolution" and config.hidden_act != "silu":
        return f"its linear attention has the activation {config.hidden_act}, and the fused half only silu"
    return ""


def is_mixture(family: Family, layer: Any) -> bool:
    """Whether the layer's MLP routes to experts. It is then called as it is, behind our norm."""
    return hasattr(getattr(layer, family.mlp.block), "experts")


def has_experts_beside(layer: Any) -> bool:
    """As in Gemma 4, where they run beside a dense MLP."""
    return "experts" in layer._modules


def why_own_mlp(family: Family, layer: Any) -> str:
    """Why this layer's MLP is no SwiGLU, GeGLU or mixture of its family's; "" if it is."""
    if is_mixture(family, layer):
        return ""
    if package_of(mlp := getattr(layer, family.mlp.block)) != package_of(layer):
        return f"it is a {type(mlp).__name__}"
    if family.activation and class_name(activation := getattr(mlp, family.activation)) not in _SILU + _TANH_GELU:
        return f"its activation, {type(activation).__name__}, is neither silu nor the tanh gelu"
    return ""


def is_geglu(family: Family, layer: Any) -> bool:
    mlp = getattr(layer, family.mlp.block)
    return family.activation is not None and class_name(getattr(mlp, family.activation)) in _TANH_GELU


def reuses_keys(family: Family, layer: Any) -> bool:
    """Whether it has no keys and values of its own, and reads those that an earlier layer of its type hands on."""
    return family.shares_keys and layer.self_attn.is_kv_shared_layer


def exports_keys(family: Family, layer: Any) -> bool:
    if not family.shares_keys:
        return False
    return layer.self_attn.store_full_length_kv and bool(layer.self_attn.config.num_kv_shared_layers)


def input_names(names: BlockNames, layer: Any) -> list[str]:
    """A layer may lack the projection of its values, or those of its keys too."""
    block = getattr(layer, names.block)
    return [name for name in names.inputs if getattr(block, name, None) is not None]


def head_counts(family: Family, layer: Any) -> tuple[int, int, int]:
    """Of the queries, keys and values that an attention layer makes."""
    queries = layer.self_attn.config.num_attention_heads
    keys = 0 if reuses_keys(family, layer) else queries // layer.self_attn.num_key_value_groups
    return queries, keys, keys


def delta_heads(mixer: Any) -> DeltaHeads:
    return DeltaHeads(mixer.num_k_heads, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)


def layers_of(decoder: Any) -> list[Any]:
    return [unwrapped(layer) for layer in list(decoder.layers)[: decoder.config.num_hidden_layers]]


def is_recurrent(decoder: Any) -> bool:
    """Whether some layer carries a state along a row, which rows that share a prefix would have to share too."""
    family = known_family(decoder)
    return family.recurrent is not None and any(family.mixer(x) is family.recurrent for x in layers_of(decoder))


def dense_width(family: Family, layer: Any) -> int:
    """Of the layer's MLP; 0 for a mixture."""
    if is_mixture(family, layer):
        return 0
    down = getattr(getattr(layer, family.mlp.block), family.mlp.output, None)
    return getattr(down, "in_features", 0)


def layer_shape(decoder: Any, index: int | None = None) -> LayerShape:
    """Of one layer, or else of the first that has each part. Sizes of a part that is missing are 0."""
    family, layers = known_family(decoder), layers_of(decoder)
    layers = layers if index is None else [layers[index]]
    width = next(filter(None, (dense_width(family, layer) for layer in layers)), 0)
    shape = LayerShape(decoder.config.hidden_size, width, 0, 0, 0)
    mixers = {family.mixer(layer): getattr(layer, family.mixer(layer).block) for layer in reversed(layers)}
    if (mixer := mixers.pop(family.attention, None)) is not None:
        heads, rotary = decoder.config.num_attention_heads, dict(rotary_of(decoder).named_buffers())
        own = rotary.get(f"{getattr(mixer, 'layer_type', '')}_inv_freq")
        pairs = max(len(x) for name, x in rotary.items() if name.endswith("inv_freq")) if own is None else len(own)
        normed = len(getattr(mixer, family.head_norms[0]).weight) if family.head_norms else 0
        sizes = heads, heads // mixer.num_key_value_groups, mixer.head_dim, normed, 2 * pairs
        shape = LayerShape(shape.hidden, width, *sizes)
    for mixer in mixers.values():
        is_delta = family.recurrence != "convolution"
        shape = replace(shape, delta=delta_heads(mixer) if is_delta else None, convolves=not is_delta)
    return shape


def attention_need(decoder: Any, dtype: torch.dtype, shared: bool = False, index: int | None = None) -> Need:
    """`index` is as for `layer_shape`."""
    family, config = known_family(decoder), decoder.config
    head_dim = layer_shape(decoder, index).head_dim or config.hidden_size // config.num_attention_heads
    return Need(dtype, head_dim, family.has_windows(config), family.cap(config) is not None, shared, family.has_sinks)


# MERGED from anytune.models.families: Reads a size that a config may give each layer apart, and then refuses to give for the whole model.
def largest_over_layers(config: Any, name: str, default: int) -> int:
    """Of any layer. `default` stands in where the config has none."""
    varies = name in (getattr(config, "per_layer_attributes", None) or ())
    return max(getattr(x, name, None) or default for x in (config.per_layer_config if varies else [config]))
