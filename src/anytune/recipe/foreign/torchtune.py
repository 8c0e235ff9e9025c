"""Translates a torchtune recipe, from March 2024 to 0.6.1. torchtune's defaults apply to keys that a file leaves out.

`torchtune_data.py` translates the data sets and the tokenizer.
"""

import filecmp
import math
import os
import re
from pathlib import Path

from anytune.recipe.foreign.torchtune_data import look_up, read_data
from anytune.recipe.foreign.translation import ALREADY_SO, FROM_THE_MODEL, REPORTING, SPEED, Translation, set_loss_key
from anytune.recipe.objectives import DEFAULT_BETA

_OTHER_KINDS = {
    "teacher_model": "a knowledge distillation (KD) recipe",
    "policy_model": "a PPO recipe",
}
_WITHOUT_TRAINING = {"tasks": "a recipe for evaluation", "prompt": "a recipe for generation"}
# The arguments of a model builder whose name gives no size.
_ARCHITECTURE = (
    *("vocab_size", "num_layers", "num_heads", "num_kv_heads", "head_dim", "embed_dim", "intermediate_dim"),
    *("max_seq_len", "norm_eps", "rope_base", "scale_factor", "tie_word_embeddings"),
)
_SPEED_KEYS = (
    *("compile", "enable_activation_*", "ac_mode", "ac_option", "optimizer_in_bwd", "low_cpu_ram", "fsdp", "fsdp_*"),
    *("memory_efficient_fsdp_wrap", "custom_sharded_layers", "tensor_parallel_*", "cudnn_deterministic_mode"),
    *("enable_fsdp", "cpu_offload", "loss.num_output_chunks"),
    *(f"optimizer.{name}" for name in ("fused", "foreach", "capturable", "is_paged", "offload_gradients")),
)
_REPORTING_KEYS = ("log_*", "profiler", "metric_logger.*", "save_adapter_weights_only", "enable_async_checkpointing")
_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
_JOINED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_JOINED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_USUAL_WEIGHT_FILE = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin|consolidated\.\d+\.pth)")

# What each `_component_` stands for.
_SIZES = {
    "llama2": ("7b", "13b", "70b"),
    "code_llama2": ("7b", "13b", "70b"),
    "llama3": ("8b", "70b"),
    "llama3_1": ("8b", "70b", "405b"),
    "llama3_2": ("1b", "3b"),
    "llama3_3": ("70b",),
    "mistral": ("7b",),
    "gemma": ("2b", "7b"),
    "gemma2": ("2b", "9b", "27b"),
    "phi3": ("mini",),
    "phi4": ("14b",),
    "qwen2": ("0_5b", "1_5b", "7b"),
    "qwen2_5": (
        *("0_5b", "3b"),
        *(f"{size}_{kind}" for size in ("1_5b", "7b", "14b", "32b", "72b") for kind in ("base", "instruct")),
    ),
}
# For each model builder: the family, the method, and whether the builder's name gives the size.
_MODELS = {
    f"torchtune.models.{family}.{prefix}{family}{size and '_'}{size}": (family, kind, bool(size))
    for family, sizes in _SIZES.items()
    for size in ("", *sizes)
    for prefix, kind in (("", "full"), ("lora_", "lora"), ("qlora_", "qlora"))
}
# transformers keeps these families' projections joined, and so it and PEFT load only adapters that are joined too.
_JOINED_FAMILIES = ("phi3", "phi4")

_CHECKPOINTERS = {
    f"torchtune.{package}.FullModel{name}Checkpointer": name.lower()
    for package in ("utils", "training")
    for name in ("HF", "Meta")
}

_OPTIMIZERS = {
    "torch.optim.Adam": "adam",
    "torch.optim.AdamW": "adamw",
    **{f"bitsandbytes.optim.{paged}AdamW{bits}": "adamw" for paged in ("", "Paged") for bits in ("", "32bit")},
    **{f"bitsandbytes.optim.{paged}AdamW8bit": "adamw8bit" for paged in ("", "Paged")},
    **{f"torchao.{package}.AdamW8bit": "adamw8bit" for package in ("optim", "prototype.low_bit_optim")},
}

_SCHEDULES = {
    f"torchtune.{package}.get_cosine_schedule_with_warmup": "cosine"
    for package in ("modules", "training", "training.lr_schedulers")
}

# anytune's objective for each loss.
_LOSSES = dict.fromkeys(("torch.nn.CrossEntropyLoss", "torchtune.modules.loss.CEWithChunkedOutputLoss"), "sft")
_LOSSES |= {f"torchtune.{package}.loss.DPOLoss": "dpo" for package in ("modules", "modules.rlhf", "rlhf")}

# anytune's `log_to` for each logger. Empty means only metrics.jsonl, which every run writes.
_LOG_TO = {"Disk": "", "Stdout": "", "Comet": "", "MLFlow": "", "WandB": "wandb", "TensorBoard": "tensorboard"}
_LOGGERS = {
    f"torchtune.{package}.metric_logging.{name}Logger": ours
    for package in ("utils", "training")
    for name, ours in _LOG_TO.items()
}


def translate(file: Translation) -> None:
    _refuse_other_kinds(file)
    # Release 0.3 moved the checkpointers, and changed the defaults of dropout and of prompts.
    is_early = file.text("checkpointer._component_", "").startswith("torchtune.utils.")
    _checkpoint(file)
    _adapter(file, is_early)
    read_data(file, is_early)
    _optimizer(file)
    _loss(file)
    _steps(file)
    _run(file)
    file.unused(SPEED, *_SPEED_KEYS)
    file.unused(REPORTING, *_REPORTING_KEYS)


def _refuse_other_kinds(file: Translation) -> None:
    for key, kind in (_OTHER_KINDS | ({} if file.get("optimizer") else _WITHOUT_TRAINING)).items():
        if file.get(key) is not None:
            file.refuse_kind(f"{key}._component_" if file.get(f"{key}._component_") else key, kind)
    for key, word, kind in (
        ("quantizer._component_", "QAT", "a quantisation-aware training (QAT) recipe"),
        ("quantizer._component_", "Quantizer", "a recipe for quantisation"),
        ("model._component_", "vision", "a vision recipe"),
        ("model._component_", "reward", "a recipe for a reward model"),
        ("model._component_", "classifier", "a recipe for a classifier head"),
    ):
        if word in file.text(key, ""):
            file.refuse_kind(key, kind)


def _checkpoint(file: Translation) -> None:
    key, files_key = "checkpointer.checkpoint_dir", "checkpointer.checkpoint_files"
    folder, layout = file.text(key), look_up(file, "checkpointer", _CHECKPOINTERS, unless=("model",))
    if not (files := _unusual_files(file, "checkpointer")):
        file.set(key, model=folder)
    elif layout == "meta" and len(files) == 1 and folder:
        file.set(key, files_key, model=str(Path(folder, files[0])))
    else:
        file.set(key, model=folder)
        file.refuse(files_key, "anytune reads a model's usual weight files, and these have other names", ("model",))
    _tokenizer_files(file, folder)
    own = (f"checkpointer.{name}" for name in ("_component_", "checkpoint_files", "model_type"))
    file.unused(FROM_THE_MODEL, *own, *(f"model.{name}" for name in _ARCHITECTURE))
    file.only("model.attn_dropout", (0,), "anytune has no dropout in attention")
    file.unused(REPORTING, "checkpointer.output_dir", "checkpointer.safe_serialization")
    why = "anytune resumes only its own runs, and starts only from PEFT's adapters"
    file.only("resume_from_checkpoint", (False,), why, ("resume", "init_adapter"))
    file.only("checkpointer.adapter_checkpoint", (), why, ("init_adapter",))
    file.unused("these are for resuming torchtune's runs", "checkpointer.recipe_checkpoint")


def _unusual_files(file: Translation, checkpointer: str) -> list[str]:
    """The weight files that a checkpointer lists. Empty if they are a model's usual ones, which its folder implies."""
    key = f"{checkpointer}.checkpoint_files"
    files = [file.text(f"{key}.filename_format", "")] if isinstance(file.get(key), dict) else file.names(key, [])
    return [] if all(map(_USUAL_WEIGHT_FILE.fullmatch, files)) else files


def _tokenizer_files(file: Translation, folder: str | None) -> None:
    """anytune uses the tokenizer in the model's folder, so refuse a tokenizer file that is found to differ from it."""
    keys = [f"tokenizer.{name}" for name in ("path", "vocab_path", "merges_file", "merges_path")]
    for key in keys:
        if folder and "model" not in file.flags and (path := file.text(key)) and os.path.isfile(path):  # noqa: PTH113
            name = Path(path).name
            beside = [Path(folder, where, name) for where in (".", "..", "original")]
            own = next(filter(os.path.isfile, beside), None)
            if own and not filecmp.cmp(path, own, shallow=False):
                file.refuse(key, f"anytune would use '{own}', which differs. Put this one in its place")
    file.unused(
        "the tokenizer in the model's folder is used in place of these, none of which was found to differ", *keys
    )
    file.only("tokenizer.special_tokens_path", (), "the model's own special tokens are used")


def _adapter(file: Translation, is_early: bool) -> None:
    builder = look_up(file, "model", _MODELS)
    if builder is None:
        file.unused("the model is not known", "model")
        return
    family, kind, has_size = builder
    if kind == "full":
        file.set("model._component_", method="full")
        return
    file.set("model._component_", "model.use_dora", method="dora" if file.boolean("model.use_dora") else "lora")
    is_quantised = file.boolean("model.quantize_base", kind == "qlora")
    file.set("model._component_", "model.quantize_base", quantize="nf4" if is_quantised else "none")
    file.copy("model.lora_rank", "rank", file.whole, 8)
    file.copy("model.lora_alpha", "alpha", file.number, 16)
    file.copy("model.lora_dropout", "dropout", file.number, 0.05 if is_early and has_size else 0)
    key = "model.lora_attn_modules"
    attention = file.names(key, [])
    if file.get(key) is None or not set(attention) <= _ATTENTION.keys():
        file.refuse(key, f"it should list some of {', '.join(_ATTENTION)}", ("targets",))
    targets = [ours for theirs, ours in _ATTENTION.items() if theirs in attention]
    if file.boolean("model.apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj"]
    if file.boolean("model.apply_lora_to_output"):
        targets.append("lm_head")
    if family in _JOINED_FAMILIES and _JOINED.keys() & targets and "targets" not in file.flags:
        targets = list(dict.fromkeys(_JOINED.get(name, name) for name in targets))
        file.differs("Phi's q, k and v share one adapter, as do its gate and up, since PEFT loads no other form")
    file.set(key, "model.apply_lora_to_mlp", "model.apply_lora_to_output", targets=targets)


def _optimizer(file: Translation) -> None:
    name = look_up(file, "optimizer", _OPTIMIZERS, unless=("optimizer",))
    if name == "adam":
        # Without weight decay, Adam and AdamW are the same.
        file.only("optimizer.weight_decay", (0,), "Adam's decay is not AdamW's", ("optimizer",))
    file.set("optimizer._component_", optimizer="adamw" if name == "adam" else name)
    file.copy("optimizer.lr", "lr", file.number, 1e-3)
    file.copy("optimizer.weight_decay", "weight_decay", file.number, 0.01 if name in ("adamw", "adamw8bit") else 0)
    if file.values.get("method") == "full" and file.values["weight_decay"]:
        file.differs("norms and biases do not decay")
    if isinstance(betas := file.get("optimizer.betas"), list) and len(betas) == 2:
        file.set("optimizer.betas", adam_beta1=betas[0], adam_beta2=betas[1])
    else:
        file.only("optimizer.betas", (), "it should be a list of two numbers")
    file.copy("optimizer.eps", "adam_epsilon", file.number)
    file.only("optimizer.amsgrad", (False,), "anytune has no AMSGrad")
    norm = file.number("clip_grad_norm", 0)
    file.set("clip_grad_norm", max_grad_norm=0 if norm == math.inf else norm)
    if file.get("lr_scheduler") is None:
        file.set("lr_scheduler", schedule="constant", warmup_steps=0)
    else:
        file.set("lr_scheduler._component_", schedule=look_up(file, "lr_scheduler", _SCHEDULES, ("schedule",)))
        file.copy("lr_scheduler.num_warmup_steps", "warmup_steps", file.whole, 0)
        file.only("lr_scheduler.num_cycles", (0.5,), "anytune's cosine is half a cycle", ("schedule",))
        if file.values["warmup_steps"]:
            file.differs("warm-up starts one step in, since a rate of zero would waste the first step")


def _loss(file: Translation) -> None:
    objective = look_up(file, "loss", _LOSSES, unless=("objective",))
    if objective is None and file.get("loss"):
        # Without --objective, an unknown loss has been refused already.
        file.unused("--objective replaces these", "loss.*")
    else:
        file.set("loss._component_", objective=objective or "sft")
    if objective == "dpo":
        set_loss_key(file, "loss.beta", "beta", DEFAULT_BETA)
        file.only("loss.loss_type", ("sigmoid",), "anytune's DPO is the sigmoid loss", ("objective",))
    if file.mapping("ref_checkpointer"):
        _reference(file)
    file.only("loss.ignore_index", (-100,), "anytune marks untrained tokens with -100")
    file.only("loss.label_smoothing", (0,), "anytune has no label smoothing")


def _reference(file: Translation) -> None:
    key, why = "ref_checkpointer.checkpoint_dir", "anytune's reference is the model that training starts from"
    starts = (file.text("checkpointer.checkpoint_dir"), file.flags.get("model"))
    if os.path.normpath(file.text(key, "")) not in (os.path.normpath(str(start)) for start in starts if start):
        file.refuse(key, why)
    elif _unusual_files(file, "ref_checkpointer") != _unusual_files(file, "checkpointer"):
        file.refuse("ref_checkpointer.checkpoint_files", why)
    file.only("ref_checkpointer.adapter_checkpoint", (), why)
    file.unused(ALREADY_SO, "ref_checkpointer.*")


def _steps(file: Translation) -> None:
    rows = file.count("batch_size", 1) * file.count("gradient_accumulation_steps", 1)
    file.set("batch_size", "gradient_accumulation_steps", batch_size=rows)
    file.differs("batch_size is not multiplied by the number of GPUs, and an epoch's last, short step is trained")
    file.copy("epochs", "epochs", file.whole)
    file.copy("max_steps_per_epoch", "max_steps_per_epoch", file.whole)
    file.copy("shuffle", "shuffle", file.boolean)
    file.copy("seed", "seed", file.whole)
    if file.get("seed") is None and "seed" not in file.flags:
        file.differs("a run without a seed has seed 0, and not a random one")


def _run(file: Translation) -> None:
    file.copy("device", "device", file.text)
    file.copy("dtype", "precision", file.text)
    if file.flags.get("precision", file.get("dtype")) != "fp32":
        file.differs("trained weights are kept in fp32, whatever the dtype")
    file.copy("output_dir", "out", file.text)
    if logger := look_up(file, "metric_logger", _LOGGERS, unless=("log_to",)):
        file.set("metric_logger._component_", log_to=logger)
    if logger != "wandb":
        return
    if file.text("metric_logger.mode", "online") != "online" and "log_to" not in file.flags:
        # A file that logs offline must not have its metrics uploaded.
        file.refuse("metric_logger.mode", "anytune leaves that to the variable WANDB_MODE", ("log_to",))
    file.copy("metric_logger.project", "wandb_project", file.text, "torchtune")
    file.copy("metric_logger.entity", "wandb_entity", file.text)
    file.copy("metric_logger.name", "wandb_name", file.text)
