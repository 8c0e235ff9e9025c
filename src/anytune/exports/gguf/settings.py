"""A model's config, in the keys that llama.cpp reads. A value's Python type decides its type in the file."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from anytune.model_types import ModelConfig, TextDecoder
from anytune.models.gguf_families import GgufFamily, attention_interval, exact_context, head_size, rope_of

Settings = dict[str, Any]

# Numbers that only some families have: llama.cpp's key, by the config's.
_COUNTS = {
    **dict.fromkeys(("num_local_experts", "num_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_dense_layers": "leading_dense_block_count",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_FACTORS = {
    **dict.fromkeys(("rms_norm_eps", "norm_eps"), "attention.layer_norm_rms_epsilon"),
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_SIGMOID_ROUTING = 2
# A RoPE frequency that is divided by this rotates nothing.
_NO_ROTATION = 1e30


def model_settings(config: ModelConfig, decoder: TextDecoder, family: GgufFamily) -> Settings:
    """The architecture's metadata. `decoder` is a meta model's, for the sizes that a config only implies."""
    settings: Settings = {
        "context_length": exact_context(config, family)[0],
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if family.has_window:
        settings["attention.sliding_window"] = config.sliding_window
        settings["rope.freq_base_swa"] = float(rope_of(config, "sliding_attention").get("rope_theta", 10_000))
    # A config may carry keys of another family, which its model ignores.
    own = {*vars(type(config)), *config.attribute_map, *config.attribute_map.values()}
    for keys, kind in ((_COUNTS, int), (_FACTORS, float)):
        settings |= {key: kind(getattr(config, x)) for x, key in keys.items() if x in own and getattr(config, x)}
    settings |= _BY_ARCHITECTURE.get(family.architecture, _usual)(config, decoder)
    return {f"{family.architecture}.{key}": value for key, value in settings.items()}


def _usual(config: ModelConfig, decoder: TextDecoder) -> Settings:
    sizes = _attention(config, head_size(config), config.num_key_value_heads)
    # Some mixtures have no dense MLP.
    return sizes | {"feed_forward_length": getattr(config, "intermediate_size", 0)}


def _attention(config: ModelConfig, head: int, key_heads: int | list[int]) -> Settings:
    sizes = {"attention.head_count_kv": key_heads, "attention.key_length": head, "attention.value_length": head}
    return {"vocab_size": config.vocab_size, **sizes, **_rope_settings(config, head)}


def _gpt2(config: ModelConfig, decoder: TextDecoder) -> Settings:
    return {
        "feed_forward_length": config.n_inner or 4 * config.hidden_size,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }


def _gemma3(config: ModelConfig, decoder: TextDecoder) -> Settings:
    # These are the keys that Ollama reads.
    kinds = {"local": "sliding_attention", "global": "full_attention"}
    bases = {f"rope.{name}.freq_base": float(rope_of(config, x).get("rope_theta", 10_000)) for name, x in kinds.items()}
    return _usual(config, decoder) | bases


def _gemma4(config: ModelConfig, decoder: TextDecoder) -> Settings:
    heads = _head_sizes(config, decoder)
    key_heads = [config.num_attention_heads // x for x in _of_layers(decoder, "self_attn.num_key_value_groups")]
    windowed = heads.get("sliding_attention", heads["full_attention"])
    return _attention(config, heads["full_attention"], key_heads) | {
        "feed_forward_length": _of_layers(decoder, "mlp.down_proj.in_features"),
        "rope.dimension_count": heads["full_attention"],
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), windowed),
        "rope.dimension_count_swa": windowed,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        # Without this key, llama.cpp caps logits at 30.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0) or 0,
    }


def _head_sizes(config: ModelConfig, decoder: TextDecoder) -> dict[str, int]:
    return dict(zip(config.layer_types, _of_layers(decoder, "self_attn.head_dim"), strict=True))


def _of_layers(decoder: TextDecoder, attribute: str) -> list[int]:
    return list(map(attrgetter(attribute), decoder.layers))


def _mistral3(config: ModelConfig, decoder: TextDecoder) -> Settings:
    settings, rope = _usual(config, decoder), rope_of(config)
    if rope.get("rope_type") == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        settings["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
        # Ollama reads these keys, and rope.scaling_beta below.
        settings |= {f"rope.scaling.{name}": float(rope[name]) for name in ("mscale", "mscale_all_dim")}
    return settings | {
        **dict.fromkeys(("attention.temperature_scale", "rope.scaling_beta"), float(rope["llama_4_scaling_beta"])),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _qwen2vl(config: ModelConfig, decoder: TextDecoder) -> Settings:
    return _usual(config, decoder) | {
        "rope.dimension_sections": [*rope_of(config).get("mrope_section", (16, 24, 24)), 0]
    }


def _qwen3vl(config: ModelConfig, decoder: TextDecoder) -> Settings:
    settings = _usual(config, decoder)
    pairs = settings["rope.dimension_count"] // 2
    # Time, height and width take turns. These cover every pair, since llama.cpp would not rotate one that is left over.
    return settings | {"rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}


def _qwen35(config: ModelConfig, decoder: TextDecoder) -> Settings:
    return _qwen3vl(config, decoder) | {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": attention_interval(config),
    }


def _lfm2(config: ModelConfig, decoder: TextDecoder) -> Settings:
    """llama.cpp takes a layer with no key heads for a convolution."""
    key_heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    # A first layer with experts has no w2.
    down = getattr(decoder.layers[0].feed_forward, "w2", None)
    width = config.intermediate_size if down is None else down.in_features
    return _attention(config, head_size(config), key_heads) | {"feed_forward_length": width}


def _lfm2_moe(config: ModelConfig, decoder: TextDecoder) -> Settings:
    return _lfm2(config, decoder) | {"expert_gating_func": _SIGMOID_ROUTING}


_BY_ARCHITECTURE = {
    "gpt2": _gpt2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen2vl": _qwen2vl,
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3vl),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen35),
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
}


def _rope_settings(config: ModelConfig, head: int) -> Settings:
    rope = rope_of(config)
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    settings: Settings = {
        "freq_base": float(rope["rope_theta"]),
        "dimension_count": int(head * rope.get("partial_rotary_factor", 1)),
    }
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or config.max_position_embeddings / original
        settings |= {"scaling.type": kind, "scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        settings["scaling.original_context_length"] = original
    if kind == "longrope":
        settings["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    return {f"rope.{key}": value for key, value in settings.items()}


def rope_tensors(config: ModelConfig, decoder: TextDecoder, family: GgufFamily) -> dict[str, Tensor]:
    """What llama.cpp divides each frequency by, for the kinds of RoPE that it reads from tensors."""
    rope = rope_of(config)
    if family.architecture == "gemma4":
        head = _head_sizes(config, decoder)["full_attention"]
        turns = torch.arange(head // 2) < rope.get("partial_rotary_factor", 1) * head // 2
        factor = rope.get("factor", 1.0) if rope.get("rope_type") == "proportional" else 1.0
        return {"rope_freqs.weight": torch.where(turns, float(factor), _NO_ROTATION).float()}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{x}.weight": torch.tensor(rope[f"{x}_factor"]).float() for x in ("long", "short")}
    if rope.get("rope_type") == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
        return {"rope_freqs.weight": (plain / scaled).float()}
    return {}
