"""The sizes of the survey's models, under all the names that configs give them."""

from typing import Any

VOCABULARY, HEAD = 320, 16

_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    128: "mamba_d_ssm downsample_hidden_size conv_output_size",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_dim feed_forward_size prefix_dense_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "out_hidden_size projector_hidden_size attention_hidden_size input_embedding_size output_embedding_size "
    "projection_dim output_proj_dims text_hidden_size hidden_size_global hidden_dim codebook_dim adapter_in_dim "
    "adapter_input_size adapter_out_dim audio_hidden_size encoder_hidden_size ple_embed_dim decoder_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank o_lora_rank global_head_dim "
    "index_head_dim mamba_d_head moe_hidden_size share_expert_dim base_channels latent_channels codebook_size "
    "shared_experts_intermediate_size mlp_only_intermediate_size attention_head_dim encoder_hash_byte_group_vocab",
    HEAD: "head_dim kv_channels d_head dim_head v_head_dim kv_lora_rank linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_head_dim swa_head_dim swa_v_head_dim qk_head_dim",
    8: "sliding_window sliding_window_size attention_chunk_size window_size chunk_size mamba_chunk_size rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size hidden_size_per_layer_input "
    "attention_window_size laurel_rank index_topk hc_lowrank mamba_dt_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "mamba_n_heads mamba_num_heads swa_num_attention_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads index_kpool swa_num_key_value_heads o_groups",
    1: "depth encoder_layers n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "num_expert_group",
}
# An indexer keeps its many heads. With few, scores tie at zero, and the length of a batch decides which wins.
SIZES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
# What a type needs beside.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 4]}
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": HEAD, "budget": 8, "compress_ratio": 2}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_IMAGE_TOKENS = {"<image>": 310, "<|extra_200|>": 311, "<|visual token 000000|>": 312, "IMGIMGAZ": 313}
BY_TYPE: dict[str, dict[str, Any]] = {
    **{x: {"head_dim": HEAD} for x in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text")},
    **{x: {"vocabulary_map": _IMAGE_TOKENS} for x in ("chameleon", "emu3")},
    **{x: {"vision_feature_layer": [0, 1]} for x in ("molmo2_adapter", "molmo3_adapter")},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "gemma3n_text": _SHARED_KEYS
    | {"num_kv_shared_layers": 2, "intermediate_size": 96, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4": {
        "vision_config": _TOWER | {"intermediate_size": 32, "position_embedding_size": 16},
        "audio_config": _TOWER,
    },
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "hy_v4_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 2]}},
    "inkling_vision": {"patch_size": 2, "n_layers": 2},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_compression": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": {"rope_parameters": _MROPE},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "num_hidden_layers": 2},
    "step3p5": {"sliding_window": 8},
    "radio": {"video_temporal_patch_size": 2},
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 288},
    "fun_asr_nano": {"adaptor_config": _TOWER | {"hidden_size": 64, "intermediate_size": 16}},
    "muse_spark_audio": {"hidden_sizes": [8, 16, 32, 64]},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "xlm": {"causal": True},
    **{
        x: {"vision_start_token_id": 300, "position_id_per_seconds": 25}
        for x in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "zaya": {"num_experts_per_tok": 1},
}
