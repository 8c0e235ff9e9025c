"""Axolotl's keys and values that need no more than a table."""

from typing import Any

OTHER_KINDS = {
    "rl": "a {} recipe",
    "qat": "a quantisation-aware training (QAT) recipe",
    "kd_trainer": "a knowledge distillation (KD) recipe",
    "reward_model": "a recipe for a reward model",
    "process_reward_model": "a recipe for a reward model",
    "processor_type": "a vision or audio recipe",
    "pretraining_dataset": "a recipe for streamed pre-training",
}

OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), "adamw8bit"),
}
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}

_OFF: tuple[Any, ...] = (False, [], {})


def _lacks(what: str, *keys: str) -> dict[str, tuple[tuple[Any, ...], str]]:
    return dict.fromkeys(keys, (_OFF, f"anytune has no {what}"))


# Keys that change what is learned: the values that ask for nothing, and why any other is refused.
UNSUPPORTED = {
    "adam_beta1": ((0.9,), "anytune's first beta is 0.9"),
    "adam_beta2": ((0.999,), "anytune's second beta is 0.999"),
    "adam_epsilon": ((1e-8,), "anytune's eps is 1e-8"),
    "peft_autocast_adapter_dtype": ((True,), "anytune keeps adapters in fp32"),
    **_lacks("further optimiser settings", "optim_args", "optim_target_modules"),
    **_lacks("other shapes of schedule", "lr_scheduler_kwargs", "lr_quadratic_warmup", "lr_div_factor"),
    **_lacks("floor or plateau in its cosine", "cosine_min_lr_ratio", "cosine_constant_lr_ratio"),
    **_lacks("separate learning rates", "loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale", "lr_groups"),
    **_lacks("NEFTune", "neftune_noise_alpha", "noisy_embedding_alpha"),
    **_lacks("ReLoRA", "relora", "relora_steps", "jagged_restart_steps"),
    **_lacks("LISA", "lisa_n_layers"),
    **_lacks("early stopping; --keep-best keeps the best state", "early_stopping_patience"),
    **_lacks("GPTQ", "gptq"),
    **_lacks("streaming, and keeps tokens in a file instead", "streaming"),
    **_lacks("support for this", "tokenizer_use_mistral_common", "shrink_embeddings"),
    **_lacks("fp8", "fp8"),
    **_lacks("sparse or rescaled attention", "s2_attention", "scaling_softmax", "use_pose"),
    **_lacks("weighted loss", "use_eaft", "liger_use_token_scaling"),
    **_lacks("choice of single parameters", "unfrozen_parameters"),
    **_lacks("choice of layers by number", "peft_layers_to_transform", "peft_layer_replication"),
    **_lacks("rank or alpha by layer, except in --init-adapter", "lora_rank_pattern", "lora_alpha_pattern"),
    **_lacks("choice of tokens to train", "peft_trainable_token_indices", "added_tokens_overrides"),
    **_lacks("removal of duplicates; 'anytune data' counts them", "dataset_exact_deduplication"),
    **_lacks("sharding of data sets", "dataset_shard_num", "dataset_shard_idx"),
    **_lacks("way to leave out a short last step", "dataloader_drop_last"),
    **_lacks("way to start from random weights", "reinit_weights"),
}

FROM_THE_MODEL = (
    *("model_type", "type_of_model", "tokenizer_type", "tokenizer_use_fast", "tokenizer_legacy", "is_*_derived_model"),
    *("lora_fan_in_fan_out", "resize_token_embeddings_to_32x", "eot_tokens"),
)

SPEED_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin")
SPEED = (
    *("sample_packing*", "eval_sample_packing", "multipack_real_batches", "batch_flattening", "group_by_length"),
    *("pad_to_sequence_len", "pad_to_multiple_of", "eval_batch_size", "auto_find_batch_size"),
    *("gradient_checkpointing*", "selective_checkpointing", "activation_*", "layer_offloading"),
    *(f"{kind}_attention" for kind in ("flash", "sdp", "xformers", "flex", "sage", "eager")),
    *("attn_implementation", "flash_attn_*", "flex_attn_*", "flash_optimum", "sdpa_varlen", "fused_attn_kernel"),
    *("experts_implementation", "torch_compile*", "liger_*", "unsloth_*", "lora_*_kernel", "use_kernels"),
    *("cut_cross_entropy", "chunked_cross_entropy*", "tiled_mlp*", "embeddings_skip_upcast"),
    *("deepspeed", "deepcompile", "fsdp*", "ddp*", "dp_*_size", "*_parallel_size", "sequence_parallel_degree"),
    *("heads_k_stride", "ring_attn_func", "local_rank", "world_size", "device_map", "qlora_sharded_model_loading"),
    *("max_memory", "gpu_memory_limit", "low_cpu_mem_usage", "lora_on_cpu", "gc_*steps", "torch_empty_cache_steps"),
    *("dataset_prepared_path", "dataset_processes", "dataset_num_proc", "dataset_keep_in_memory", "dataloader_*"),
    *("skip_prepare_dataset", "remove_unused_columns", "use_ray", "ray_*", "resources_per_worker"),
)
EVALUATION = ("eval_steps", "evals_per_epoch", "eval_strategy", "evaluation_strategy")
REPORTING = (
    *("logging_steps", "wandb_*", "use_wandb", "use_tensorboard", "*mlflow*", "*comet*", "*trackio*", "*otel_*"),
    *("save_*", "saves_per_epoch", "hub_*", "hf_use_auth_token", "push_dataset_to_hub", "tokenizer_save_jinja_files"),
    *("eval_table_*", "eval_max_new_tokens", "*causal_lm_*", "*bench_*", "generate_samples", "*generation_*"),
    *("metric_for_best_model", "greater_is_better", "loss_watchdog_*", "profiler_*", "include_t*", "debug", "strict"),
)
