"""A tiny model of each fused family, with every option of the family set so that it changes the result."""

from transformers import CONFIG_MAPPING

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
_WITH_SHARED = _ROUTED | {"shared_expert_intermediate_size": 24}
_GROWING = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
_PARTIAL = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": _PARTIAL | {"mrope_section": [1, 1, 1]},
}
_RECURRENT_LAST = {"layer_types": ["full_attention", "linear_attention"]}
_INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 12, "indexer_budget": 128}
_QWEN4 = _DELTA | _INDEXER | {"hc_count": 3, "hc_lowrank": 8}
_N_GRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_GEMMA4 = _WINDOW | {"global_head_dim": 24, "final_logit_softcapping": 3.0, "pad_token_id": 1}
_SHARING = {"num_hidden_layers": 4, "layer_types": _MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": tiny.VOCABULARY}
_KEYS_AS_VALUES = _MIXED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_NEWER = {
    "ministral3": {"family": "ministral3", "rope_parameters": _GROWING | {"llama_4_scaling_beta": 0.4}},
    "mixtral": {"family": "mixtral", "num_local_experts": 4, **_WINDOW},
    "qwen3_moe": {
        "family": "qwen3_moe",
        **_ROUTED,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        "use_sliding_window": True,
        **_WINDOW,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        **_MIXED,
        "rope_parameters": _GROWING,
    },
    "qwen3_5": {"family": "qwen3_5_text", **_DELTA},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text", **_DELTA, **_WITH_SHARED, **_RECURRENT_LAST},
    "qwen3_next": {"family": "qwen3_next", **_DELTA, **_WITH_SHARED, "rope_parameters": _PARTIAL},
    "qwen4": {"family": "qwen4_text", **_QWEN4, "output_gate_type": "sigmoid"},
    "qwen4_moe": {"family": "qwen4_moe_text", **_QWEN4, **_WITH_SHARED, **_N_GRAMS},
    "qwen4_exp": {
        "family": "qwen4_exp_text",
        **_QWEN4,
        **_WITH_SHARED,
        **_N_GRAMS,
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
    },
    "lfm2": {"family": "lfm2", "layer_types": ["full_attention", "conv"], "conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": {"family": "lfm2_moe", "layer_types": ["conv", "full_attention"], **_ROUTED, "num_dense_layers": 1},
    "gemma4": {"family": "gemma4_text", **_GEMMA4, **_SHARING, **_PER_LAYER, "use_double_wide_mlp": True},
    "gemma4 with experts": {
        "family": "gemma4_text",
        **_GEMMA4 | _KEYS_AS_VALUES,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
    },
    "gemma4_unified": {"family": "gemma4_unified_text", **_GEMMA4, **_KEYS_AS_VALUES},
}
# These have tests of their own, and stay out of the grids over `FUSED`. An older transformers lacks some.
NEWER = {name: config for name, config in _NEWER.items() if config["family"] in CONFIG_MAPPING}
# Every projection of the text decoder, and none of a vision tower.
TARGETS = r"model\.(language_model\.)?layers\..*_proj"
# The modules that the fused path stands in for.
OWN_CODE = ("self_attn", "mlp", "norm", "_proj", "dropout", "lm_head")


def linear_targets(config):
    """All linear layers but routers and indexers. In some mixtures, PEFT takes an MLP's names for the experts'."""
    if config["family"] in ("mixtral", "qwen3_moe", "qwen3_next", "lfm2_moe"):
        return r".*\.(self_attn|linear_attn|conv)\.\w*proj\w*"
    endings = r"[qkvo]_proj|(in|out|key|value)_proj\w*|w[123]|per_layer_(input_gate|projection|model_projection)"
    return rf".*\.({endings}|(mlp|shared_expert)\.(gate|up|down)_proj|\w+_weight(_up|_down)?)"
