"""A model's config, in the keys that llama.cpp reads."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from anytune.models.gguf_families import GgufFamily, exact_context, head_size, rope_of

# Numbers that only some families have: llama.cpp's key, by the config's.
_COUNTS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_FACTORS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def model_settings(config: Any, family: GgufFamily) -> dict[str, Any]:
    """A value's Python type decides its type in the file."""
    settings: dict[str, Any] = {
        "context_length": exact_context(config, family)[0],
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if family.architecture == "gpt2":
        settings["feed_forward_length"] = config.n_inner or 4 * config.hidden_size
        settings["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
    else:
        settings |= {
            "vocab_size": config.vocab_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size(config),
            "attention.value_length": head_size(config),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            **_rope_settings(config),
        }
    if family.window_period:
        settings["attention.sliding_window"] = config.sliding_window
        settings["rope.freq_base_swa"] = float(rope_of(config, "sliding_attention").get("rope_theta", 10_000))
    if family.architecture == "gemma3":
        # Ollama's names for them.
        settings["rope.local.freq_base"] = settings["rope.freq_base_swa"]
        settings["rope.global.freq_base"] = settings["rope.freq_base"]
    # A config may carry keys of another family, which its model ignores.
    own = {*vars(type(config)), *config.attribute_map, *config.attribute_map.values()}
    for keys, kind in ((_COUNTS, int), (_FACTORS, float)):
        settings |= {key: kind(getattr(config, x)) for x, key in keys.items() if x in own and getattr(config, x)}
    return {f"{family.architecture}.{key}": value for key, value in settings.items()}


def _rope_settings(config: Any) -> dict[str, Any]:
    rope = rope_of(config)
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    settings: dict[str, Any] = {
        "freq_base": float(rope["rope_theta"]),
        "dimension_count": int(head_size(config) * rope.get("partial_rotary_factor", 1)),
    }
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or config.max_position_embeddings / original
        settings |= {"scaling.type": kind, "scaling.factor": float(factor)}
    if kind in ("yarn", "longrope"):
        settings["scaling.original_context_length"] = original
    if kind == "longrope":
        settings["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    return {f"rope.{key}": value for key, value in settings.items()}


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """What llama.cpp divides each frequency by, for the kinds of RoPE that it reads from tensors."""
    rope = rope_of(config)
    if rope.get("rope_type") == "longrope":
        # llama.cpp chooses by the size of its cache, but the file's context ends where the long factors would start.
        factors = torch.tensor(rope["short_factor"], dtype=torch.float32)
        return {"rope_factors_long.weight": factors, "rope_factors_short.weight": factors}
    if rope.get("rope_type") == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
        return {"rope_freqs.weight": (plain / scaled).float()}
    return {}
