"""The model families and vision towers that llama.cpp computes as transformers does, and the options that it ignores.

The plan reads these tables to say which exports a run will allow, so they live here and not in `exports`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.model_types import CausalLM, ModelConfig
from anytune.models.adapters.lora import Lora, beyond_plain_lora
from anytune.models.loading.source import ModelSource
from anytune.models.towers import in_vision_tower
from anytune.models.vocabulary import embedding_and_head, is_tied, vocabulary_size

# Dynamic scaling starts only beyond the model's context.
_USUAL_ROPE = ("default", "dynamic", "linear", "yarn")
# These differ from each other by less than llama.cpp's rounding of its own GELU.
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
# llama.cpp's YaRN has these values built in.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}
# By multimodal type, llama.cpp's name for its tower and projector.
PROJECTORS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    "gemma3": "gemma3",
    "qwen2_vl": "qwen2vl_merger",
    "qwen2_5_vl": "qwen2.5vl_merger",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3vl_merger"),
}
TOWER_ACTIVATIONS = {**dict.fromkeys(_GELU, "gelu"), "silu": "silu", "swish": "silu", "quick_gelu": "quick_gelu"}
# A RoPE frequency below this, in radians, turns too little across an image for its axis to matter.
_SLOW_ROTATION = 1e-5
# Multimodal types that run their text decoder as it runs alone.
_WITH_TOWERS = (*PROJECTORS, "gemma4", "gemma4_unified", "lfm2_vl", "mistral3")


@dataclass(frozen=True)
class GgufFamily:
    """What llama.cpp does with one family of models."""

    # llama.cpp's name for the family.
    architecture: str
    # Whether llama.cpp's RoPE rotates neighbouring values together, where transformers pairs the two halves of a head.
    interleaved_rope: bool = False
    # What transformers adds to the weight of each norm.
    norm_offset: float = 0.0
    activations: tuple[str, ...] = ("silu", "swish")
    rope_kinds: tuple[str, ...] = _USUAL_ROPE
    takes_bias_options: bool = False
    has_window: bool = False
    # Every so many layers have full attention, and the others a sliding window. With 0, the file lists them.
    window_period: int = 0
    can_untie: bool = True
    # Whether llama.cpp takes the heads to add up to the model's width.
    square_attention: bool = False
    takes_partial_rope: bool = False
    # Whether llama.cpp reads YaRN's `mscale_all_dim`.
    takes_mscale: bool = False
    # The config's fields whose values llama.cpp has built in.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Describes any other option that llama.cpp would ignore.
    check: Callable[[ModelConfig], Iterator[str]] | None = None


def head_size(config: ModelConfig) -> int:
    """The size of an attention head. It does not apply to Gemma 4, whose layers differ in it."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_of(config: ModelConfig, layer_type: str = "full_attention") -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get(layer_type, parameters)


def _differing(config: ModelConfig, **expected: Any) -> Iterator[str]:
    for name, value in expected.items():
        if (actual := getattr(config, name, value)) != value:
            yield f"{name} is {actual}, and llama.cpp always uses {value}"


def _irregular_layers(config: ModelConfig, period: int) -> Iterator[str]:
    if any((x == "full_attention") != (i % period == period - 1) for i, x in enumerate(config.layer_types)):
        yield f"its layer_types do not end each group of {period} with full attention, as llama.cpp assumes"


def _gemma_scale(config: ModelConfig, layers_of_27b: int) -> Iterator[str]:
    """Only Gemma's 27B model scales attention differently, and llama.cpp recognises that model by its depth."""
    is_27b = config.num_hidden_layers == layers_of_27b
    scalar = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return _differing(config, query_pre_attn_scalar=scalar)


def _gemma2(config: ModelConfig) -> Iterator[str]:
    yield from _gemma_scale(config, 46)
    if not (config.attn_logit_softcapping and config.final_logit_softcapping):
        yield "it lacks a soft cap, and llama.cpp always applies both"


def _gemma3(config: ModelConfig) -> Iterator[str]:
    yield from _gemma_scale(config, 62)
    yield from _differing(config, attn_logit_softcapping=None)
    yield from _unscaled_windows(config)


def _unscaled_windows(config: ModelConfig) -> Iterator[str]:
    if rope_of(config, "sliding_attention").get("rope_type", "default") != "default":
        yield "its windowed layers scale RoPE, and llama.cpp's do not"


def _smollm3(config: ModelConfig) -> Iterator[str]:
    if any(bool(config.no_rope_layers[x]) == (x % 4 == 3) for x in range(config.num_hidden_layers)):
        yield "no_rope_layers is not every fourth layer, as llama.cpp assumes"


def attention_interval(config: ModelConfig) -> int:
    """In a hybrid model, every so many layers have full attention."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _qwen3_5(config: ModelConfig) -> Iterator[str]:
    yield from _differing(config, linear_value_head_dim=config.linear_key_head_dim)
    yield from _irregular_layers(config, attention_interval(config))


def _gemma4(config: ModelConfig) -> Iterator[str]:
    yield from _unscaled_windows(config)
    own = config.layer_types[: len(config.layer_types) - config.num_kv_shared_layers]
    if config.num_kv_shared_layers and own[-2:] != ["sliding_attention", "full_attention"]:
        yield "llama.cpp would take its shared keys from other layers"
    if getattr(config, "hidden_size_per_layer_input", 0):
        yield from _differing(config, vocab_size_per_layer_input=config.vocab_size)


_LLAMA = GgufFamily("llama", interleaved_rope=True, rope_kinds=(*_USUAL_ROPE, "llama3"), takes_bias_options=True)
_GEMMA: dict[str, Any] = {"norm_offset": 1.0, "activations": _GELU, "rope_kinds": ("default", "linear")}
_GEMMA4 = GgufFamily(
    "gemma4", activations=_GELU, rope_kinds=("default", "proportional"), has_window=True, check=_gemma4
)
_QWEN3_5: dict[str, Any] = {"norm_offset": 1.0, "takes_partial_rope": True, "check": _qwen3_5}
_QWEN3_MOE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_LFM2_MOE = {"conv_bias": False, "norm_topk_prob": True, "use_expert_bias": True, "routed_scaling_factor": 1}
_GPT2_ATTENTION = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
# By the `model_type` of the text decoder.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": GgufFamily("mistral3", interleaved_rope=True, takes_mscale=True),
    "mixtral": _LLAMA,
    "granite": GgufFamily("granite", interleaved_rope=True, takes_bias_options=True),
    "smollm3": GgufFamily("smollm3", interleaved_rope=True, check=_smollm3),
    "qwen2": GgufFamily("qwen2", square_attention=True),
    "qwen3": GgufFamily("qwen3"),
    "qwen3_moe": GgufFamily("qwen3moe", fixed=_QWEN3_MOE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), GgufFamily("qwen2vl", square_attention=True)),
    "qwen3_vl_text": GgufFamily("qwen3vl"),
    "qwen3_vl_moe_text": GgufFamily("qwen3vlmoe", fixed=_QWEN3_MOE),
    "qwen3_5_text": GgufFamily("qwen35", **_QWEN3_5),
    "qwen3_5_moe_text": GgufFamily("qwen35moe", **_QWEN3_5),
    "lfm2": GgufFamily("lfm2", square_attention=True, fixed={"conv_bias": False}),
    "lfm2_moe": GgufFamily("lfm2moe", square_attention=True, fixed=_LFM2_MOE),
    "gemma": GgufFamily("gemma", **_GEMMA, can_untie=False),
    "gemma2": GgufFamily("gemma2", **_GEMMA, has_window=True, window_period=2, can_untie=False, check=_gemma2),
    "gemma3_text": GgufFamily("gemma3", **_GEMMA, has_window=True, window_period=6, check=_gemma3),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": GgufFamily("phi3", rope_kinds=("default", "longrope"), square_attention=True, takes_partial_rope=True),
    "olmo2": GgufFamily("olmo2", square_attention=True),
    "gpt2": GgufFamily("gpt2", activations=_GELU, fixed=_GPT2_ATTENTION),
}


def gguf_family(source: ModelSource) -> GgufFamily:
    """The family of a model that `why_not_gguf` has accepted."""
    return FAMILIES[source.text_config.model_type]


def why_not_gguf(source: ModelSource, lora: Lora) -> str:
    """Why llama.cpp could not run the merged model as it was trained; "" if it can."""
    kind = (source.text_config if source.config.model_type in _WITH_TOWERS else source.config).model_type
    if kind not in FAMILIES:
        return f"anytune has no GGUF layout for the family {kind}"
    model, family = source.meta_model(), gguf_family(source)
    if not type(model).__module__.startswith("transformers.models."):
        return "the model runs code of its own, which llama.cpp may not match"
    if not family.can_untie and (not is_tied(model) or _has_own_head(model, lora)):
        return f"its head differs from its embedding, and llama.cpp always ties those of {family.architecture}"
    return next(_differences(source.text_config, family), "")


def why_not_gguf_adapter(source: ModelSource, lora: Lora) -> str:
    """Why a GGUF adapter could not hold `lora`, given that its base can be exported; "" if it can."""
    model = source.meta_model()
    if lora.full.is_model:
        return "a full fine-tune has no adapter"
    if source.rope_scaling is not None:
        return "rope_scaling changes the base's settings, which a GGUF adapter cannot do"
    if extra := beyond_plain_lora(model, lora):
        return f"llama.cpp takes no adapter with {extra}"
    # A tower's adapter is merged into the mmproj file.
    text = replace(lora, modules={name: x for name, x in lora.modules.items() if not in_vision_tower(model, name)})
    if len(text.modules) < len(lora.modules) and (reason := why_no_projector(source)):
        return f"it changes the vision tower, and {reason}"
    if not text.modules and lora.modules:
        return "it changes only the vision tower"
    if text.adapts_parameters:
        return "anytune writes no GGUF adapter for experts or routers"
    if ignored := [x for x in lora.modules if x.endswith(("per_layer_model_projection", "embed_tokens_per_layer"))]:
        return f"llama.cpp would ignore the adapter on {ignored[0].rpartition('.')[2]}"
    if lora.tokens.vocabulary_on(model) > vocabulary_size(model):
        return "the vocabulary grows, and a GGUF adapter cannot add tokens"
    if (lora.tokens.trained or list(embedding_and_head(model))[-1] in lora.modules) and is_tied(model):
        return "a tied head is trained, and llama.cpp applies no adapter to one"
    if next(iter(embedding_and_head(model))) in lora.modules and is_tied(model):
        return "a tied embedding is adapted, and llama.cpp cannot tell it from the head"
    return ""


def why_no_projector(source: ModelSource) -> str:
    """Why llama.cpp could not run the model's vision tower, given that its decoder can be exported; "" if it can."""
    if (kind := PROJECTORS.get(source.config.model_type)) is None:
        return f"anytune writes no mmproj file for {source.config.model_type}"
    return next((f"in its tower, {x}" for x in _tower_differences(source.config.vision_config, kind)), "") or (
        _why_axes_differ(source.text_config) if kind == "qwen3vl_merger" else ""
    )


def _tower_differences(vision: ModelConfig, kind: str) -> Iterator[str]:
    if vision.hidden_act not in TOWER_ACTIVATIONS:
        yield f"the activation is {vision.hidden_act}, which llama.cpp lacks"
    if kind != "qwen3vl_merger" and getattr(vision, "intermediate_size", None) == vision.hidden_size:
        yield "the MLP is as wide as the layers, and llama.cpp would swap its two matrices"
    if kind.startswith("qwen"):
        yield from _differing(vision, spatial_merge_size=2, temporal_patch_size=2)
    if kind.startswith("qwen") and (theta := rope_of(vision).get("rope_theta", 10_000)) != 10_000:
        yield f"rope_theta is {theta}, and llama.cpp always uses 10000"
    if kind == "qwen2.5vl_merger":
        yield from _differing(vision, window_size=112)
        period = min(vision.fullatt_block_indexes, default=vision.depth) + 1
        if sorted(vision.fullatt_block_indexes) != list(range(period - 1, vision.depth, period)):
            yield "full attention does not come at even steps, as llama.cpp assumes"


def _why_axes_differ(config: ModelConfig) -> str:
    """A GGUF's RoPE pairs take time, height and width in turn. In transformers, those past a section take time."""
    rope = rope_of(config)
    pairs = int(head_size(config) * rope.get("partial_rotary_factor", 1)) // 2
    sections = rope.get("mrope_section", [pairs] * 3)
    first = min(3 * sections[axis] + axis for axis in (1, 2))
    is_alike = first >= pairs or rope["rope_theta"] ** (-first / pairs) < _SLOW_ROTATION
    return "" if is_alike else f"its mrope_section is {sections}, and llama.cpp would place an image's tokens otherwise"


def exact_context(config: ModelConfig, family: GgufFamily) -> tuple[int, str]:
    """The most tokens on which llama.cpp agrees with transformers, and the reason if the model itself takes more."""
    rope = rope_of(config)
    stretches = "llama.cpp has no dynamic RoPE for longer texts" if rope.get("rope_type") == "dynamic" else ""
    limits = [(config.max_position_embeddings, stretches)]
    # Llama's config may carry a window, which transformers ignores too.
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if window and not family.has_window and "sliding_attention" in layer_types:
        limits.append((window, f"llama.cpp has no sliding window for {config.model_type}"))
    return min(limits)


def long_rope_start(config: ModelConfig) -> int | None:
    """The length beyond which LongRoPE takes its long factors; None for a model that never does."""
    rope = rope_of(config)
    start = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return start if start and start < config.max_position_embeddings else None


def _has_own_head(model: CausalLM, lora: Lora) -> bool:
    embedding, head = embedding_and_head(model)
    first, second = lora.tokens.trained.get(embedding), lora.tokens.trained.get(head)
    is_untied = bool(lora.modules.keys() & {embedding, head}) or lora.full.unties(model)
    return is_untied or (second is not None and (first is None or first.ids != second.ids))


def _differences(config: ModelConfig, family: GgufFamily) -> Iterator[str]:
    names = ("hidden_activation", "hidden_act", "activation_function")
    # LFM2 has no such key.
    activation = next((getattr(config, name) for name in names if hasattr(type(config), name)), "silu")
    if activation not in family.activations:
        yield f"its activation is {activation}, and llama.cpp always uses {family.activations[0]}"
    if not family.takes_bias_options:
        yield from _differing(config, **{x: False for x in ("attention_bias", "mlp_bias") if hasattr(type(config), x)})
    if family.square_attention and head_size(config) * config.num_attention_heads != config.hidden_size:
        yield f"head_dim is {head_size(config)}, and llama.cpp divides hidden_size among the heads"
    if family.window_period:
        yield from _irregular_layers(config, family.window_period)
    yield from _rope_differences(rope_of(config), family)
    yield from _differing(config, **family.fixed)
    if family.check is not None:
        yield from family.check(config)


def _rope_differences(rope: dict[str, Any], family: GgufFamily) -> Iterator[str]:
    if (kind := rope.get("rope_type", "default")) not in family.rope_kinds:
        yield f"its RoPE is of the kind {kind}, which llama.cpp lacks for {family.architecture}"
    if rope.get("partial_rotary_factor", 1) != 1 and not (family.takes_partial_rope or kind == "proportional"):
        yield f"partial_rotary_factor is {rope['partial_rotary_factor']}, and llama.cpp rotates whole heads"
    built_in = _YARN | {"mscale": 1 if family.takes_mscale else None}
    for name, value in built_in.items() if kind == "yarn" else ():
        if rope.get(name) not in (None, value):
            yield f"its YaRN sets {name} to {rope[name]}, which llama.cpp would ignore"
