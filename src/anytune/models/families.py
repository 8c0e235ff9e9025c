"""Descriptions of the families whose decoder layers train through the fused halves."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from anytune.nn.instances import class_name, package_of
from anytune.ops.attend.choice import Need
from anytune.ops.inventory import LayerShape


@dataclass(frozen=True)
class HalfNames:
    """Where a half's modules are. The half computes `x + dropout(after(block(before(x))))`."""

    # These four are attributes of the layer,
    block: str
    before: str | None
    after: str | None
    dropout: str | None
    # and the projections are attributes of the block.
    inputs: tuple[str, ...]
    output: str


_ATTENTION = HalfNames("self_attn", "input_layernorm", None, None, ("q_proj", "k_proj", "v_proj"), "o_proj")
_MLP = HalfNames("mlp", "post_attention_layernorm", None, None, ("gate_proj", "up_proj"), "down_proj")


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Sizes, biases, attention's scale and RoPE are read from the model."""

    attention: HalfNames = _ATTENTION
    mlp: HalfNames = _MLP
    activation: str = "act_fn"
    # Norms of the queries and the keys, in the attention block.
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


def described(decoder: Any) -> Family:
    """For a decoder that is known to have a family."""
    family = family_of(decoder)
    assert family is not None
    return family


def why_not_fused(decoder: Any) -> str:
    """Why this decoder cannot take flat batches through the fused attention half; "" if it can."""
    config = decoder.config
    if family_of(decoder) is None:
        if not class_name(decoder).startswith("transformers.models."):
            return f"this {config.model_type} runs code of its own"
        return f"there are no fused halves for {config.model_type}"
    if config.attention_dropout:
        return "the fused attention half has no attention dropout"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    return ""


def is_mixture(family: Family, layer: Any) -> bool:
    """Whether the layer's MLP routes to experts. It is then called as it is, behind our norm."""
    return hasattr(getattr(layer, family.mlp.block), "experts")


def why_own_mlp(family: Family, layer: Any) -> str:
    """Why this layer's MLP is no SwiGLU, GeGLU or mixture of its family's; "" if it is."""
    if is_mixture(family, layer):
        return ""
    if package_of(layer.mlp) != package_of(layer):
        return f"it is a {type(layer.mlp).__name__}"
    if class_name(activation := getattr(layer.mlp, family.activation)) not in _SILU + _TANH_GELU:
        return f"its activation, {type(activation).__name__}, is neither silu nor the tanh gelu"
    return ""


def is_geglu(family: Family, layer: Any) -> bool:
    return class_name(getattr(layer.mlp, family.activation)) in _TANH_GELU


def layer_shape(decoder: Any) -> LayerShape:
    config, mixer, norms = decoder.config, decoder.layers[0].self_attn, described(decoder).head_norms
    heads = config.num_attention_heads, config.num_key_value_heads
    pairs = max(len(x) for name, x in decoder.rotary_emb.named_buffers() if name.endswith("inv_freq"))
    normed = len(getattr(mixer, norms[0]).weight) if norms else 0
    return LayerShape(config.hidden_size, config.intermediate_size, *heads, mixer.head_dim, normed, 2 * pairs)


def attention_need(decoder: Any, dtype: torch.dtype, shared: bool = False) -> Need:
    family, config = described(decoder), decoder.config
    capped = family.cap(config) is not None
    return Need(dtype, decoder.layers[0].self_attn.head_dim, family.has_windows(config), capped, shared)
