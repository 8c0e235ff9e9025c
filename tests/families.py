"""A tiny model of each fused family, with every option of the family set so that it changes the result."""

import pytest

from tests import tiny

# Rows have 15 to 90 tokens.
_WINDOW = {"sliding_window": 7}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOW = _MIXED | {"use_sliding_window": True}
_GEMMA = _MIXED | {"query_pre_attn_scalar": 7}
_GEMMA3 = _GEMMA | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}


def long_rope(original):
    """Phi-4-mini's kind: it turns part of each head."""
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0], "partial_rotary_factor": 0.5}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    return {"family": "phi3", "original_max_position_embeddings": original, "rope_parameters": rope}


FUSED = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": {"family": "mistral", **_WINDOW},
    "ministral": {"family": "ministral", **_MIXED},
    "qwen2": {"family": "qwen2", **_QWEN_WINDOW},
    "qwen3": {"family": "qwen3", "head_dim": 20, **_QWEN_WINDOW},
    "gemma": {"family": "gemma", "head_dim": 20},
    "gemma2": {"family": "gemma2", **_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": {"family": "gemma3_text", **_GEMMA3, "final_logit_softcapping": 3.0},
    "gemma3 with vision": {
        "family": "gemma3",
        **dict.fromkeys(tiny._SIZES, ...),
        # This wrapper ignores the cap.
        "text_config": tiny._SIZES | _GEMMA3 | {"final_logit_softcapping": 3.0},
        "vision_config": _VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
        "image_token_index": 1,
    },
    "phi3": {"family": "phi3", **_WINDOW},
    "phi4": long_rope(200),
    "granite": {
        "family": "granite",
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "olmo2": {"family": "olmo2"},
    "smollm3": {"family": "smollm3", "no_rope_layers": [1, 0], **_QWEN_WINDOW},
}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROWING = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
# These have tests of their own, and stay out of the grids over `FUSED`.
NEWER = {
    "ministral3": {"family": "ministral3", "rope_parameters": _GROWING | {"llama_4_scaling_beta": 0.4}},
    "mixtral": {"family": "mixtral", "num_local_experts": 4, **_WINDOW},
    "qwen3_moe": {"family": "qwen3_moe", **_ROUTED, "use_sliding_window": True, **_WINDOW},
}
# Every projection of the text decoder, and none of a vision tower.
TARGETS = r"model\.(language_model\.)?layers\..*_proj"
# The modules that the fused path stands in for.
OWN_CODE = ("self_attn", "mlp", "norm", "_proj", "dropout", "lm_head")


def quick_only_for(*names):
    """Every family as a test's parameter. All but these are among the slow tests."""
    return [pytest.param(name, marks=[] if name in names else [pytest.mark.slow]) for name in FUSED]
