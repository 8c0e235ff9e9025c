"""Other trainers' names for anytune's keys, so that an unknown key or flag gets the right suggestion.

The names come from transformers, TRL, PEFT, Unsloth, LLaMA-Factory, Axolotl, mlx-lm and ms-swift.
"""

from collections.abc import Collection, Iterable

from anytune.errors import InputError, did_you_mean
from anytune.notices import abridged
from anytune.recipe.schema import Recipe, flag

_BATCH_FACTOR_KEYS = (
    *("per_device_train_batch_size", "micro_batch_size", "gradient_accumulation_steps", "grad_accumulation_steps"),
    "gradient_accumulation",
)
_BIT_WIDTH_KEYS = ("load_in_4bit", "load_in_8bit", "quantization_bit", "quant_bits", "bits", "q_lora")
_THEIRS = {
    "model": ("model_name_or_path", "model_name", "model_id", "model_path", "base_model"),
    "revision": ("model_revision", "revision_of_model"),
    "quantize": (*_BIT_WIDTH_KEYS, "quantization_method"),
    "data": ("dataset", "datasets", "dataset_name", "dataset_dir", "data_path", "train_dataset", "train_file"),
    "split": ("dataset_train_split",),
    "subset": ("dataset_config", "dataset_config_name"),
    "max_rows": ("max_samples", "max_train_samples"),
    "columns": ("dataset_text_field", "formatting_func", "column_map"),
    "eval_data": ("eval_dataset", "val_dataset", "validation_file", "test_datasets", "eval_data_path"),
    "eval_split": ("val_size", "val_set_size", "test_size", "split_dataset_ratio"),
    "eval_every": ("eval_steps", "steps_per_eval", "eval_strategy", "evaluation_strategy"),
    "system": ("system_prompt", "default_system", "default_system_message"),
    "train_on": (
        *("train_on_inputs", "train_on_input", "train_on_prompt", "mask_prompt", "mask_history"),
        *("assistant_only_loss", "completion_only_loss"),
    ),
    "chat_template": ("template", "chat_template_path", "chat_template_jinja"),
    "template_args": ("chat_template_kwargs", "enable_thinking"),
    "processor_args": ("processor_kwargs", "max_pixels", "min_pixels", "image_max_pixels", "do_image_splitting"),
    "train_vision": ("finetune_vision_layers", "freeze_vision_tower", "freeze_vit"),
    "max_length": ("max_seq_length", "max_seq_len", "cutoff_len", "sequence_len", "model_max_length", "block_size"),
    "objective": ("rl", "rlhf_type", "loss_type", "pref_loss"),
    "beta": ("pref_beta", "rl_beta", "dpo_beta", "orpo_alpha"),
    "desirable_weight": ("kto_chosen_weight", "kto_desirable_weight"),
    "undesirable_weight": ("kto_rejected_weight", "kto_undesirable_weight"),
    "teacher": ("teacher_model", "teacher_model_name_or_path"),
    "reward": ("reward_funcs", "reward_func", "rewards"),
    "generations": ("num_generations",),
    "max_new_tokens": ("max_completion_length",),
    "mask_cut_off": ("mask_truncated_completions", "overlong_filter"),
    "iterations": ("num_iterations",),
    "max_tool_turns": ("max_tool_calling_iterations", "max_turns"),
    "save_rollouts": ("log_completions",),
    "method": ("finetuning_type", "fine_tune_type", "train_type", "use_dora", "use_peft", "full_finetuning", "adapter"),
    "rank": ("r", "lora_r", "lora_rank"),
    "alpha": ("lora_alpha",),
    "dropout": ("lora_dropout",),
    "targets": ("target_modules", "lora_target", "lora_target_modules", "lora_target_linear", "target_parameters"),
    "rslora": ("use_rslora",),
    "init": ("init_lora_weights", "loftq_config"),
    "modules_to_save": ("additional_target", "lora_modules_to_save"),
    "bias": ("lora_bias",),
    "init_adapter": ("adapter_name_or_path", "lora_model_dir", "resume_adapter_file"),
    "batch_size": ("train_batch_size", "global_batch_size", *_BATCH_FACTOR_KEYS),
    "epochs": ("num_train_epochs", "num_epochs", "n_epochs"),
    "max_steps": ("iters", "steps", "num_steps"),
    "seed": ("random_state", "data_seed"),
    "lr": ("learning_rate",),
    "schedule": ("lr_scheduler_type", "lr_scheduler", "lr_schedule", "scheduler"),
    "warmup_steps": ("num_warmup_steps",),
    "optimizer": ("optim",),
    "max_grad_norm": ("clip_grad_norm", "gradient_clipping"),
    "precision": ("bf16", "fp16", "dtype", "torch_dtype", "mixed_precision"),
    "device": ("device_map", "use_cpu"),
    "processes": ("num_processes", "nproc_per_node"),
    "shard": ("fsdp", "deepspeed"),
    "recompute": ("gradient_checkpointing", "use_gradient_checkpointing", "grad_checkpoint"),
    "out": ("output_dir", "output", "adapter_path", "save_dir"),
    "resume": ("resume_from_checkpoint",),
    "overwrite": ("overwrite_output_dir",),
    "save_every": ("save_steps", "save_strategy"),
    "keep_checkpoints": ("save_total_limit",),
    "keep_best": ("load_best_model_at_end",),
    "patience": ("early_stopping_patience", "early_stopping_steps"),
    "metrics": ("compute_metrics", "compute_accuracy", "metric_for_best_model"),
    "log_to": ("report_to", "use_wandb", "use_tensorboard"),
    "wandb_name": ("run_name",),
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names}
# What anytune's key takes, where the other trainer's value cannot simply be carried over.
_VALUE_HINTS = {
    **dict.fromkeys(_BATCH_FACTOR_KEYS, "all rows of an update: the batch times the accumulation steps times the GPUs"),
    **dict.fromkeys(_BIT_WIDTH_KEYS, "nf4 or int8"),
    **dict.fromkeys(("bf16", "fp16"), "bf16, fp16 or fp32"),
    **dict.fromkeys(("dataset", "dataset_dir"), "a file, a folder or a Hub data set"),
    **dict.fromkeys(("lora_target", "lora_target_linear"), "all-linear, or the layers' names"),
}
# Keys for what anytune decides by itself, or always does.
_NEEDLESS = {
    *("do_train", "do_eval", "logging_steps", "per_device_eval_batch_size", "packing", "sample_packing", "task_type"),
    *("flash_attn", "flash_attention", "attn_implementation", "plot_loss", "overwrite_cache", "ddp_timeout"),
    *("preprocessing_num_workers", "dataloader_num_workers", "dataset_num_proc", "remove_unused_columns", "use_vllm"),
}
_LLAMA_FACTORY_KEYS = {"stage", "finetuning_type", "cutoff_len", "lora_target", "dataset_dir", "template"}
_MOST_LISTED, _LONGEST_KEY = 60, 80


def our_key(theirs: str) -> str | None:
    return _OURS.get(theirs.lower().replace("-", "_"))


def is_needless(theirs: str) -> bool:
    return theirs.lower().replace("-", "_") in _NEEDLESS


def advice_on(key: str, as_flag: bool = False) -> str:
    """A sentence to append to a message about an unknown key, or nothing."""
    name = key.lower().replace("-", "_")
    if ours := our_key(name):
        takes = f" It takes {_VALUE_HINTS[name]}." if name in _VALUE_HINTS else ""
        return f" Did you mean '{flag(ours) if as_flag else ours}'?{takes}"
    if name in _NEEDLESS:
        return " anytune needs no such setting: leave it out."
    if as_flag:
        return did_you_mean(flag(name), map(flag, Recipe.model_fields))
    return did_you_mean(name, Recipe.model_fields)


def refuse_unknown(keys: Iterable[str]) -> None:
    unknown = [abridged(key, _LONGEST_KEY) for key in keys if key not in Recipe.model_fields]
    if unknown:
        raise InputError("\n".join(f"Unknown recipe key '{key}'.{advice_on(key)}" for key in unknown[:_MOST_LISTED]))


def refuse_unreadable_kinds(file: str, keys: Collection[str]) -> None:
    """Refuse a config of DeepSpeed or LLaMA-Factory by its name, and say what to do instead."""
    if "zero_optimization" in keys:
        raise InputError(
            f"'{file}' is a config of DeepSpeed, and not a recipe. anytune shards by itself, with --processes. "
            "An Axolotl file may name it as 'deepspeed', and a Trainer of your own may take it."
        )
    if "model" in keys or len(_LLAMA_FACTORY_KEYS.intersection(keys)) + ("model_name_or_path" in keys) < 2:
        return
    matched = {key: ours for key in keys if (ours := key if key in Recipe.model_fields else _OURS.get(key))}
    lines = [
        f"  {key:<28} -> {ours}" + (f" ({_VALUE_HINTS[key]})" if key in _VALUE_HINTS else "")
        for key, ours in matched.items()
    ]
    if needless := [key for key in keys if key in _NEEDLESS]:
        lines.append(f"These are not needed: {', '.join(needless)}.")
    if others := [key for key in keys if key not in {*matched, *needless, "stage"}][:_MOST_LISTED]:
        lines.append(f"These have no match: {', '.join(abridged(key, _LONGEST_KEY) for key in others)}.")
    if "stage" in keys:
        lines.append("anytune trains the stages sft, pt, dpo and kto, and tells them apart by the rows.")
    if "dataset" in keys:
        lines.append("For data, give the file_name that dataset_info.json has for the data set.")
    raise InputError(
        f"'{file}' is a recipe of LLaMA-Factory, which anytune does not read. "
        "Write one of anytune's, or pass flags, with the keys that match:\n" + "\n".join(lines)
    )
