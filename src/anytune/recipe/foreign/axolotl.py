"""Axolotl's files. Its defaults, and those of the Trainer beneath it, stand in for the keys that a file leaves out."""

import json
import re
from pathlib import Path
from typing import Any

from anytune.recipe.foreign import axolotl_keys as known
from anytune.recipe.foreign.axolotl_data import read_data
from anytune.recipe.foreign.data_sets import read_packing
from anytune.recipe.foreign.translation import REPORTING, SPEED, Translation, shown

# `axolotl fetch deepspeed_configs` writes these, so files name them without having them.
_STOCK_DEEPSPEED = re.compile(r"(.*[/\\])?zero[123](_bf16|_cpuoffload_(all|params)|_torch_compile)*\.json")


def translate(read: Translation) -> None:
    for key, kind in known.OTHER_KINDS.items():
        if read.get(key):
            read.refuse_kind(key, kind.format(str(read.get(key)).upper()))
    for key, (usual, why) in known.UNSUPPORTED.items():
        read.only(key, usual, why)
    _model(read)
    _adapter(read)
    read_data(read)
    _steps(read)
    _optimizer(read)
    _deepspeed(read)
    _precision(read)
    _evaluation(read)
    _run(read)
    if not all(name.rpartition(".")[2] in known.SPEED_PLUGINS for name in read.names("plugins", ())):
        read.refuse("plugins", "anytune imports no code that a recipe names")
    read.unused(SPEED, "plugins", *known.SPEED)
    read.unused(REPORTING, *known.REPORTING)


def _model(read: Translation) -> None:
    model = read.text("base_model")
    read.set("base_model", model=model)
    for key in ("base_model_config", "tokenizer_config"):
        read.only(key, (model,), "the config and the tokenizer are the model's own", ("model",))
    for key in ("revision_of_model", "model_revision"):
        read.copy(key, "revision", read.text)
    read.set("trust_remote_code", trust_remote_code=read.boolean("trust_remote_code") or None)
    for key in ("model_type", "type_of_model"):
        if not read.text(key, "ForCausalLM").endswith(("ForCausalLM", "LMHeadModel")):
            read.refuse(key, "anytune trains causal language models")
    read.unused("the model's own files settle these", *known.FROM_THE_MODEL)
    for holder in ("", "overrides_of_model_config.", "model_config."):
        given = read.mapping(f"{holder}rope_scaling").items()
        read.set(f"{holder}rope_scaling", rope_scaling={name: x for name, x in given if x is not None} or None)
    quantize = "nf4" if read.boolean("load_in_4bit") else "int8" if read.boolean("load_in_8bit") else "none"
    read.set("load_in_4bit", "load_in_8bit", quantize=quantize)
    read.only("bnb_config_kwargs.bnb_4bit_quant_type", ("nf4",), "anytune quantises to NF4", ("quantize",))
    read.only("bnb_config_kwargs.bnb_4bit_use_double_quant", (True,), "anytune's scales are quantised", ("quantize",))
    read.unused("anytune quantises experts whenever it quantises the base", "quantize_moe_experts")
    read.unused(SPEED, "bnb_config_kwargs.bnb_4bit_quant_storage", "bnb_config_kwargs.llm_int8_has_fp16_weight")


def _adapter(read: Translation) -> None:
    adapter = read.text("adapter")
    if adapter is None and "method" not in read.flags:
        read.set("adapter", method="full")
        read.unused("without an adapter, these do nothing", "lora_*", "peft*")
        return
    if adapter not in ("lora", "qlora", None):
        read.refuse("adapter", "anytune has LoRA, QLoRA and DoRA", ("method",))
    if adapter == "qlora" and not read.boolean("load_in_4bit"):
        read.refuse("load_in_4bit", "QLoRA needs it to be true", ("quantize",))
    read.set("adapter", "peft_use_dora", method="dora" if read.boolean("peft_use_dora") else "lora")
    read.copy("lora_r", "rank", read.whole)
    read.copy("lora_alpha", "alpha", read.number)
    read.copy("lora_dropout", "dropout", read.number, 0)
    read.set("peft_use_rslora", rslora=read.boolean("peft_use_rslora", None))
    read.set("lora_modules_to_save", modules_to_save=read.names("lora_modules_to_save") or None)
    read.copy("lora_model_dir", "init_adapter", read.text)
    _targets(read)
    if read.get("peft.loftq_config.loftq_bits") == 4 or read.get("peft_init_lora_weights") == "loftq":
        read.set("peft.loftq_config.loftq_bits", "peft_init_lora_weights", init="loftq", quantize="nf4")
    read.only("peft.loftq_config.loftq_bits", (4,), "anytune's LoftQ is for 4 bits", ("init",))
    read.only("peft_init_lora_weights", (True, "loftq"), "anytune starts as PEFT does, or with LoftQ", ("init",))


def _targets(read: Translation) -> None:
    key = "lora_target_modules"
    names, is_all = read.names(key, []), read.boolean("lora_target_linear")
    # Alone, PEFT reads one string as a pattern.
    if isinstance(read.get(key), str) and not re.fullmatch(r"[\w-]+", names[0]):
        read.refuse(key, "anytune takes names, and no pattern", ("targets",))
    if is_all:
        names = ["all-linear", *(name for name in names if re.search("head|embed|wte", name))]
    names += read.names("lora_target_parameters", [])
    if names or read.get("lora_model_dir") or read.get("adapter") is None:
        read.set("lora_target_linear", key, "lora_target_parameters", targets=names or None)
    else:
        read.refuse(key, "it or lora_target_linear must say what to adapt", ("targets",))
        read.unused("--targets replaces these", "lora_target_linear", "lora_target_parameters")


def _steps(read: Translation) -> None:
    rows = read.count("micro_batch_size", 1) * read.count("gradient_accumulation_steps", 1)
    read.set("micro_batch_size", "gradient_accumulation_steps", "batch_size", batch_size=read.whole("batch_size", rows))
    read.differs("batch_size is not multiplied by the number of GPUs")
    read_packing(read, "sample_packing", "max_steps", "max_steps")
    if read.boolean("group_by_length"):
        read.differs("a step's rows are drawn at random, whatever their lengths")
    steps = read.whole("max_steps", -1)
    read.set("max_steps", max_steps=steps if steps > 0 else None)
    if isinstance(epochs := read.number("num_epochs", 1), int):
        read.set("num_epochs", epochs=epochs)
    elif steps > 0:
        read.unused("max_steps wins over these", "num_epochs")
    else:
        read.refuse("num_epochs", "anytune counts whole epochs", ("epochs", "max_steps"))
    read.copy("seed", "seed", read.whole, 42)
    read.set("curriculum_sampling", shuffle=False if read.boolean("curriculum_sampling") else None)
    read.unused("anytune shuffles all rows together in each epoch, whatever these say", "shuffle_*")


def _optimizer(read: Translation) -> None:
    if (name := read.text("optimizer", "adamw_torch_fused")) in known.OPTIMIZERS:
        read.set("optimizer", optimizer=known.OPTIMIZERS[name])
    else:
        read.refuse("optimizer", "anytune has AdamW, with its state in 32 or 8 bits", ("optimizer",))
    read.copy("learning_rate", "lr", read.number)
    read.copy("weight_decay", "weight_decay", read.number, 0)
    read.copy("max_grad_norm", "max_grad_norm", read.number, 1)
    if (schedule := read.text("lr_scheduler", "cosine")) in known.SCHEDULES:
        read.set("lr_scheduler", schedule=known.SCHEDULES[schedule])
    else:
        read.refuse("lr_scheduler", f"anytune has {', '.join(known.SCHEDULES)}", ("schedule",))
    if schedule == "constant" and "schedule" not in read.flags:
        # In transformers, only constant_with_warmup has one.
        read.set("lr_scheduler", "warmup_steps", "warmup_ratio", warmup_steps=0)
    elif 0 < read.number("warmup_steps", 0) < 1:
        read.set("warmup_steps", "warmup_ratio", warmup_ratio=read.number("warmup_steps"))
    elif read.get("warmup_steps") is not None:
        read.set("warmup_steps", "warmup_ratio", warmup_steps=read.whole("warmup_steps"))
    else:
        read.copy("warmup_ratio", "warmup_ratio", read.number, 0.03)
        limit = " and has no limit of 100 steps" * (read.get("warmup_ratio") is None)
        read.differs(f"the warm-up's length is rounded up{limit}")
    if read.values.get("warmup_steps") or read.values.get("warmup_ratio"):
        read.differs("warm-up starts one step in, and not at a rate of zero")


def _deepspeed(read: Translation) -> None:
    """Beside sharding, its config may have an optimiser, a schedule or a norm that wins over the file's."""
    config = read.get("deepspeed") or {}
    try:
        config = dict(json.loads(Path(config).expanduser().read_bytes()) if isinstance(config, str) else config)
    except (OSError, ValueError, TypeError):
        if _STOCK_DEEPSPEED.fullmatch(str(config)):
            read.unused("these name Axolotl's stock DeepSpeed config, which only shards", "deepspeed")
        else:
            read.refuse("deepspeed", "that config cannot be read, and may have an optimiser or a schedule of its own")
        return
    if not _is_left_to_the_file(config.get("optimizer") or {}):
        read.refuse("deepspeed", "that config has optimiser settings of its own", ("optimizer",))
    if config.get("scheduler"):
        read.refuse("deepspeed", "that config has a scheduler, which wins over lr_scheduler", ("schedule",))
    if (norm := config.get("gradient_clipping", "auto")) not in ("auto", read.values["max_grad_norm"]):
        read.refuse("deepspeed", f"that config has a gradient_clipping of {shown(norm)}", ("max_grad_norm",))


def _is_left_to_the_file(optimizer: Any) -> bool:
    is_adamw = isinstance(optimizer, dict) and optimizer.get("type", "AdamW") == "AdamW"
    settings = optimizer.get("params", {}) if is_adamw else None
    return isinstance(settings, dict) and all(value == "auto" for value in settings.values())


def _precision(read: Translation) -> None:
    keys = "bf16", "bfloat16", "fp16", "float16", "float32"
    is_auto = read.get("bf16", "auto") == "auto"
    bf16 = read.boolean("bfloat16") or (not is_auto and (read.get("bf16") == "full" or read.boolean("bf16")))
    fp16 = read.boolean("fp16") or read.boolean("float16")
    precision = "bf16" if bf16 else "fp16" if fp16 else "auto" if is_auto and not read.boolean("float32") else "fp32"
    read.set(*keys, precision=precision)
    # It rounds only fp32 matmuls, of which a 16-bit run has next to none.
    if read.flags.get("precision", precision) == precision == "fp32" and read.get("tf32") != "auto":
        read.set("tf32", tf32=read.boolean("tf32", None))
    read.unused(SPEED, "tf32")


def _evaluation(read: Translation) -> None:
    share = read.number("val_set_size", 0)
    if share >= 1:
        read.refuse("val_set_size", "anytune holds out a share of the rows", ("eval_split", "eval_data"))
    elif "eval_data" not in read.values:
        read.set("val_set_size", eval_split=share or None)
    read.unused("test_datasets wins over these", "val_set_size")
    if "eval_split" in read.values:
        read.differs("held-out rows are chosen by their content, and not by the seed")
    if not {"eval_data", "eval_split"} & {*read.values, *read.flags}:
        read.unused("without held-out rows, these do nothing", *known.EVALUATION, "load_best_model_at_end")
        return
    if isinstance(steps := read.number("eval_steps"), int) and steps > 0:
        read.set("eval_steps", eval_every=steps)
    read.set("load_best_model_at_end", keep_best=read.boolean("load_best_model_at_end", None))
    read.only("metric_for_best_model", ("loss", "eval_loss"), "the best state is that with the lowest loss")
    read.only("greater_is_better", (False,), "the best state is that with the lowest loss")
    reason = "anytune evaluates before the first step, after the last and as --eval-every says, in place of these"
    read.unused(reason, *known.EVALUATION)


def _run(read: Translation) -> None:
    read.copy("output_dir", "out", read.text, "model-out")
    if isinstance(steps := read.number("save_steps"), int) and steps > 0:
        read.set("save_steps", save_every=steps)
    elif read.number("saves_per_epoch") == 1 or read.get("save_strategy") == "epoch":
        read.set("saves_per_epoch", "save_strategy", save_every="epoch")
    read.copy("save_total_limit", "keep_checkpoints", read.whole)
    why = "anytune resumes only its own runs, and starts only from PEFT's adapters"
    read.only("resume_from_checkpoint", (False,), why, ("resume", "init_adapter"))
    read.set("auto_resume_from_checkpoints", resume=read.boolean("auto_resume_from_checkpoints") or None)
    uses_wandb = read.boolean("use_wandb", bool(read.get("wandb_project"))) and read.get("wandb_mode") != "disabled"
    loggers = ["tensorboard"] * read.boolean("use_tensorboard") + ["wandb"] * uses_wandb
    if uses_wandb and read.get("wandb_mode") == "offline" and "log_to" not in read.flags:
        # Nothing may be uploaded that the file keeps at home.
        read.refuse("wandb_mode", "anytune leaves that to the variable WANDB_MODE", ("log_to",))
    if uses_wandb or read.flags.get("log_to"):
        for key in ("wandb_project", "wandb_entity"):
            read.set(key, **{key: read.text(key) or None})
        read.set("wandb_name", "wandb_run_id", wandb_name=read.text("wandb_name") or read.text("wandb_run_id") or None)
    if loggers:
        read.set("use_tensorboard", "use_wandb", "wandb_project", log_to=loggers)
    if read.get("hub_model_id"):
        read.differs("nothing is uploaded to the Hub until 'anytune export --push'")
