"""Translates an Axolotl recipe. The defaults of Axolotl, and of the Trainer beneath it, apply to keys left out.

`axolotl_data.py` translates the data sets, chat templates and added tokens. `axolotl_objective.py` translates a
preference loss, and `axolotl_preference_data.py` the types of its data.
"""

import json
import re
from pathlib import Path
from typing import Any

from anytune.recipe.foreign.axolotl_data import read_supervised_data
from anytune.recipe.foreign.axolotl_objective import read_objective
from anytune.recipe.foreign.axolotl_preference_data import read_preference_data
from anytune.recipe.foreign.translation import FROM_THE_MODEL, REPORTING, SPEED, Translation, read_packing, shown

# `axolotl fetch deepspeed_configs` writes these, so files name them without having them.
_STOCK_DEEPSPEED = re.compile(r"(.*[/\\])?zero[123](_bf16|_cpuoffload_(all|params)|_torch_compile)*\.json")

_OTHER_KINDS = {
    "qat": "a quantisation-aware training (QAT) recipe",
    "kd_trainer": "a knowledge distillation (KD) recipe",
    "reward_model": "a recipe for a reward model",
    "process_reward_model": "a recipe for a reward model",
    "processor_type": "a vision or audio recipe",
    "pretraining_dataset": "a recipe for streamed pre-training",
}

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), "adamw8bit"),
}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
# Axolotl has no default rate. This one is usual in its examples.
_USUAL_LR = 2e-4

_OFF: tuple[Any, ...] = (False, [], {})


def _lacks(what: str, *keys: str) -> dict[str, tuple[tuple[Any, ...], str]]:
    return dict.fromkeys(keys, (_OFF, f"anytune has no {what}"))


# Keys that change what is learned. For each: the values that leave it off, and why any other value is refused.
_UNSUPPORTED = {
    "peft_autocast_adapter_dtype": ((True,), "anytune keeps adapters in fp32"),
    **_lacks("further optimiser settings", "optim_args", "optim_target_modules"),
    **_lacks("other shapes of schedule", "lr_scheduler_kwargs", "lr_quadratic_warmup", "lr_div_factor"),
    **_lacks("floor or plateau in its cosine", "cosine_min_lr_ratio", "cosine_constant_lr_ratio"),
    **_lacks("separate learning rates", "loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale", "lr_groups"),
    **_lacks("NEFTune", "neftune_noise_alpha", "noisy_embedding_alpha"),
    **_lacks("ReLoRA", "relora", "relora_steps", "jagged_restart_steps"),
    **_lacks("LISA", "lisa_n_layers"),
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

_MODEL_FILE_KEYS = (
    *("model_type", "type_of_model", "tokenizer_type", "tokenizer_use_fast", "tokenizer_legacy", "is_*_derived_model"),
    *("lora_fan_in_fan_out", "resize_token_embeddings_to_32x", "eot_tokens"),
)

_SPEED_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin")
_SPEED_KEYS = (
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
_EVALUATION_KEYS = ("eval_steps", "evals_per_epoch", "eval_strategy", "evaluation_strategy")
_REPORTING_KEYS = (
    *("logging_steps", "wandb_*", "use_wandb", "use_tensorboard", "*mlflow*", "*comet*", "*trackio*", "*otel_*"),
    *("save_*", "saves_per_epoch", "hub_*", "hf_use_auth_token", "push_dataset_to_hub", "tokenizer_save_jinja_files"),
    *("eval_table_*", "eval_max_new_tokens", "*causal_lm_*", "*bench_*", "generate_samples", "*generation_*"),
    *("metric_for_best_model", "greater_is_better", "loss_watchdog_*", "profiler_*", "include_t*", "debug", "strict"),
)


def translate(file: Translation) -> None:
    for key, kind in _OTHER_KINDS.items():
        if file.get(key):
            file.refuse_kind(key, kind)
    loss = read_objective(file)
    for key, (usual, why) in _UNSUPPORTED.items():
        file.only(key, usual, why)
    _model(file)
    _adapter(file)
    if loss == "sft":
        read_supervised_data(file)
    else:
        read_preference_data(file, loss)
    _steps(file)
    _optimizer(file)
    _deepspeed(file)
    _precision(file)
    _evaluation(file)
    _run(file)
    if not all(name.rpartition(".")[2] in _SPEED_PLUGINS for name in file.names("plugins", ())):
        file.refuse("plugins", "anytune imports no code that a recipe names")
    file.unused(SPEED, "plugins", *_SPEED_KEYS)
    file.unused(REPORTING, *_REPORTING_KEYS)


def _model(file: Translation) -> None:
    model = file.text("base_model")
    file.set("base_model", model=model)
    for key in ("base_model_config", "tokenizer_config"):
        file.only(key, (model,), "the config and the tokenizer are the model's own", ("model",))
    for key in ("revision_of_model", "model_revision"):
        file.copy(key, "revision", file.text)
    file.set("trust_remote_code", trust_remote_code=file.boolean("trust_remote_code") or None)
    for key in ("model_type", "type_of_model"):
        if not file.text(key, "ForCausalLM").endswith(("ForCausalLM", "LMHeadModel")):
            file.refuse(key, "anytune trains causal language models")
    file.unused(FROM_THE_MODEL, *_MODEL_FILE_KEYS)
    for section in ("", "overrides_of_model_config.", "model_config."):
        given = file.mapping(f"{section}rope_scaling").items()
        file.set(f"{section}rope_scaling", rope_scaling={name: x for name, x in given if x is not None} or None)
    quantize = "nf4" if file.boolean("load_in_4bit") else "int8" if file.boolean("load_in_8bit") else "none"
    file.set("load_in_4bit", "load_in_8bit", quantize=quantize)
    file.only("bnb_config_kwargs.bnb_4bit_quant_type", ("nf4",), "anytune quantises to NF4", ("quantize",))
    file.only("bnb_config_kwargs.bnb_4bit_use_double_quant", (True,), "anytune's scales are quantised", ("quantize",))
    file.unused("anytune quantises experts whenever it quantises the base", "quantize_moe_experts")
    file.unused(SPEED, "bnb_config_kwargs.bnb_4bit_quant_storage", "bnb_config_kwargs.llm_int8_has_fp16_weight")


def _adapter(file: Translation) -> None:
    adapter = file.text("adapter")
    if adapter is None and "method" not in file.flags:
        file.set("adapter", method="full")
        file.unused("without an adapter, these do nothing", "lora_*", "peft*")
        return
    if adapter not in ("lora", "qlora", None):
        file.refuse("adapter", "anytune has LoRA, QLoRA and DoRA", ("method",))
    if adapter == "qlora" and not file.boolean("load_in_4bit"):
        file.refuse("load_in_4bit", "QLoRA needs it to be true", ("quantize",))
    file.set("adapter", "peft_use_dora", method="dora" if file.boolean("peft_use_dora") else "lora")
    file.copy("lora_r", "rank", file.whole)
    file.copy("lora_alpha", "alpha", file.number)
    file.copy("lora_dropout", "dropout", file.number, 0)
    file.set("peft_use_rslora", rslora=file.boolean("peft_use_rslora", None))
    file.set("lora_modules_to_save", modules_to_save=file.names("lora_modules_to_save") or None)
    file.copy("lora_model_dir", "init_adapter", file.text)
    _targets(file)
    if file.get("peft.loftq_config.loftq_bits") == 4 or file.get("peft_init_lora_weights") == "loftq":
        file.set("peft.loftq_config.loftq_bits", "peft_init_lora_weights", init="loftq", quantize="nf4")
    file.only("peft.loftq_config.loftq_bits", (4,), "anytune's LoftQ is for 4 bits", ("init",))
    file.only("peft_init_lora_weights", (True, "loftq"), "anytune starts as PEFT does, or with LoftQ", ("init",))


def _targets(file: Translation) -> None:
    key = "lora_target_modules"
    names, is_all = file.names(key, []), file.boolean("lora_target_linear")
    # PEFT reads a single string, unlike a list, as a regular expression.
    if isinstance(file.get(key), str) and not re.fullmatch(r"[\w-]+", names[0]):
        file.refuse(key, "anytune takes names, and no pattern", ("targets",))
    if is_all:
        names = ["all-linear", *(name for name in names if re.search("head|embed|wte", name))]
    names += file.names("lora_target_parameters", [])
    if names or file.get("lora_model_dir") or file.get("adapter") is None:
        file.set("lora_target_linear", key, "lora_target_parameters", targets=names or None)
    else:
        file.refuse(key, "it or lora_target_linear must say what to adapt", ("targets",))
        file.unused("--targets replaces these", "lora_target_linear", "lora_target_parameters")


def _steps(file: Translation) -> None:
    rows = file.count("micro_batch_size", 1) * file.count("gradient_accumulation_steps", 1)
    file.set("micro_batch_size", "gradient_accumulation_steps", "batch_size", batch_size=file.whole("batch_size", rows))
    file.differs("batch_size is not multiplied by the number of GPUs")
    read_packing(file, "sample_packing", "max_steps", "max_steps")
    if file.boolean("group_by_length"):
        file.differs("a step's rows are drawn at random: grouping by length saves padding, and anytune has none")
    steps = file.whole("max_steps", -1)
    file.set("max_steps", max_steps=steps if steps > 0 else None)
    if isinstance(epochs := file.number("num_epochs", 1), int):
        file.set("num_epochs", epochs=epochs)
    elif steps > 0:
        file.unused("as in Axolotl, max_steps wins over these", "num_epochs")
    else:
        file.refuse("num_epochs", "anytune counts whole epochs", ("epochs", "max_steps"))
    file.copy("seed", "seed", file.whole, 42)
    file.set("curriculum_sampling", shuffle=False if file.boolean("curriculum_sampling") else None)
    file.unused("anytune shuffles all rows together in each epoch, whatever these say", "shuffle_*")


def _optimizer(file: Translation) -> None:
    if (name := file.text("optimizer", "adamw_torch_fused")) in _OPTIMIZERS:
        file.set("optimizer", optimizer=_OPTIMIZERS[name])
    else:
        file.refuse("optimizer", "anytune has AdamW, with its state in 32 or 8 bits", ("optimizer",))
    file.copy("learning_rate", "lr", file.number, _USUAL_LR)
    file.copy("weight_decay", "weight_decay", file.number, 0)
    for key in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        file.copy(key, key, file.number)
    file.copy("max_grad_norm", "max_grad_norm", file.number, 1)
    if (schedule := file.text("lr_scheduler", "cosine")) in _SCHEDULES:
        file.set("lr_scheduler", schedule=_SCHEDULES[schedule])
    else:
        file.refuse("lr_scheduler", f"anytune has {', '.join(_SCHEDULES)}", ("schedule",))
    if schedule == "constant" and "schedule" not in file.flags:
        # In transformers, the constant schedule has no warm-up. Only constant_with_warmup has.
        file.set("lr_scheduler", "warmup_steps", "warmup_ratio", warmup_steps=0)
    elif 0 < file.number("warmup_steps", 0) < 1:
        file.set("warmup_steps", "warmup_ratio", warmup_ratio=file.number("warmup_steps"))
    elif file.get("warmup_steps") is not None:
        file.set("warmup_steps", "warmup_ratio", warmup_steps=file.whole("warmup_steps"))
    else:
        file.copy("warmup_ratio", "warmup_ratio", file.number, 0.03)
        limit = " and has no limit of 100 steps" if file.get("warmup_ratio") is None else ""
        file.differs(f"the warm-up's length is rounded up{limit}")
    if file.values.get("warmup_steps") or file.values.get("warmup_ratio"):
        file.differs("warm-up starts one step in, since a rate of zero would waste the first step")


def _deepspeed(file: Translation) -> None:
    """Refuse a DeepSpeed config that does more than shard: its optimiser, schedule or clipping overrides the file's."""
    config = file.get("deepspeed") or {}
    try:
        config = dict(json.loads(Path(config).expanduser().read_bytes()) if isinstance(config, str) else config)
    except (OSError, ValueError, TypeError):
        if _STOCK_DEEPSPEED.fullmatch(str(config)):
            file.unused(
                "these name Axolotl's stock DeepSpeed config, which shards and sets no optimiser or schedule",
                "deepspeed",
            )
        else:
            file.refuse("deepspeed", "that config cannot be read, and may have an optimiser or a schedule of its own")
        return
    if not _is_automatic_adamw(config.get("optimizer") or {}):
        file.refuse("deepspeed", "that config has optimiser settings of its own", ("optimizer",))
    if config.get("scheduler"):
        file.refuse("deepspeed", "that config has a scheduler, which wins over lr_scheduler", ("schedule",))
    if (norm := config.get("gradient_clipping", "auto")) not in ("auto", file.values["max_grad_norm"]):
        file.refuse("deepspeed", f"that config has a gradient_clipping of {shown(norm)}", ("max_grad_norm",))


def _is_automatic_adamw(optimizer: Any) -> bool:
    """Whether DeepSpeed's optimiser section leaves every setting to the Axolotl file."""
    is_adamw = isinstance(optimizer, dict) and optimizer.get("type", "AdamW") == "AdamW"
    settings = optimizer.get("params", {}) if is_adamw else None
    return isinstance(settings, dict) and all(value == "auto" for value in settings.values())


def _precision(file: Translation) -> None:
    keys = "bf16", "bfloat16", "fp16", "float16", "float32"
    is_auto = file.get("bf16", "auto") == "auto"
    bf16 = file.boolean("bfloat16") or (not is_auto and (file.get("bf16") == "full" or file.boolean("bf16")))
    fp16 = file.boolean("fp16") or file.boolean("float16")
    if bf16 or fp16:
        precision = "bf16" if bf16 else "fp16"
    else:
        precision = "auto" if is_auto and not file.boolean("float32") else "fp32"
    file.set(*keys, precision=precision)
    # tf32 rounds only fp32 matmuls, of which a 16-bit run has next to none.
    if file.flags.get("precision", precision) == precision == "fp32" and file.get("tf32") != "auto":
        file.set("tf32", tf32=file.boolean("tf32", None))
    file.unused(SPEED, "tf32")


def _evaluation(file: Translation) -> None:
    share = file.number("val_set_size", 0)
    if share >= 1:
        file.refuse("val_set_size", "anytune holds out a share of the rows", ("eval_split", "eval_data"))
    elif "eval_data" not in file.values:
        file.set("val_set_size", eval_split=share or None)
    file.unused("as in Axolotl, test_datasets wins over these", "val_set_size")
    if "eval_split" in file.values:
        file.differs("held-out rows are chosen by their content, and not by the seed")
    if not {"eval_data", "eval_split"} & {*file.values, *file.flags}:
        file.unused(
            "without held-out rows, these do nothing",
            *_EVALUATION_KEYS,
            "load_best_model_at_end",
            "early_stopping_patience",
        )
        return
    if isinstance(steps := file.number("eval_steps"), int) and steps > 0:
        file.set("eval_steps", eval_every=steps)
    file.set("load_best_model_at_end", keep_best=file.boolean("load_best_model_at_end", None))
    file.set("early_stopping_patience", patience=file.whole("early_stopping_patience") or None)
    file.only("metric_for_best_model", ("loss", "eval_loss"), "the best state is that with the lowest loss")
    file.only("greater_is_better", (False,), "the best state is that with the lowest loss")
    reason = "anytune evaluates before the first step, after the last and as --eval-every says, in place of these"
    file.unused(reason, *_EVALUATION_KEYS)


def _run(file: Translation) -> None:
    file.copy("output_dir", "out", file.text, "model-out")
    if isinstance(steps := file.number("save_steps"), int) and steps > 0:
        file.set("save_steps", save_every=steps)
    elif file.number("saves_per_epoch") == 1 or file.get("save_strategy") == "epoch":
        file.set("saves_per_epoch", "save_strategy", save_every="epoch")
    file.copy("save_total_limit", "keep_checkpoints", file.whole)
    why = "anytune resumes only its own runs, and starts only from PEFT's adapters"
    file.only("resume_from_checkpoint", (False,), why, ("resume", "init_adapter"))
    file.set("auto_resume_from_checkpoints", resume=file.boolean("auto_resume_from_checkpoints") or None)
    uses_wandb = file.boolean("use_wandb", bool(file.get("wandb_project"))) and file.get("wandb_mode") != "disabled"
    uses = {"tensorboard": file.boolean("use_tensorboard"), "wandb": uses_wandb}
    if uses_wandb and file.get("wandb_mode") == "offline" and "log_to" not in file.flags:
        # A file that logs offline must not have its metrics uploaded.
        file.refuse("wandb_mode", "anytune leaves that to the variable WANDB_MODE", ("log_to",))
    if uses_wandb or file.flags.get("log_to"):
        for key in ("wandb_project", "wandb_entity"):
            file.set(key, **{key: file.text(key) or None})
        file.set("wandb_name", "wandb_run_id", wandb_name=file.text("wandb_name") or file.text("wandb_run_id") or None)
    if loggers := [name for name, is_used in uses.items() if is_used]:
        file.set("use_tensorboard", "use_wandb", "wandb_project", log_to=loggers)
    if file.get("hub_model_id"):
        file.differs("nothing is uploaded to the Hub until 'anytune export --push'")
