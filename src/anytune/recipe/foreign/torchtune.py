"""torchtune's recipes, from March 2024 to 0.6.1. Its defaults stand in for the keys that a file leaves out."""

import filecmp
import math
import os
import re
from pathlib import Path

from anytune.recipe.foreign import torchtune_components as known
from anytune.recipe.foreign.torchtune_components import look_up
from anytune.recipe.foreign.torchtune_data import read_data
from anytune.recipe.foreign.translation import REPORTING, SPEED, Translation

_OTHER_KINDS = {
    "teacher_model": "a knowledge distillation (KD) recipe",
    "policy_model": "a PPO recipe",
}
_WITHOUT_TRAINING = {"tasks": "a recipe for evaluation", "prompt": "a recipe for generation"}
# The arguments of a builder that names no size.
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


def translate(read: Translation) -> None:
    _refuse_other_kinds(read)
    # Release 0.3 moved the checkpointers, and changed the defaults of dropout and of prompts.
    is_early = read.text("checkpointer._component_", "").startswith("torchtune.utils.")
    _checkpoint(read)
    _adapter(read, is_early)
    read_data(read, is_early)
    _optimizer(read)
    _steps(read)
    _run(read)
    read.unused(SPEED, *_SPEED_KEYS)
    read.unused(REPORTING, *_REPORTING_KEYS)


def _refuse_other_kinds(read: Translation) -> None:
    for key, kind in (_OTHER_KINDS | ({} if read.get("optimizer") else _WITHOUT_TRAINING)).items():
        if read.get(key) is not None:
            read.refuse_kind(f"{key}._component_" if read.get(f"{key}._component_") else key, kind)
    for key, word, kind in (
        ("loss._component_", "DPO", "a DPO recipe"),
        ("loss._component_", "rlhf", "a recipe for preference tuning"),
        ("quantizer._component_", "QAT", "a quantisation-aware training (QAT) recipe"),
        ("quantizer._component_", "Quantizer", "a recipe for quantisation"),
        ("model._component_", "vision", "a vision recipe"),
        ("model._component_", "reward", "a recipe for a reward model"),
        ("model._component_", "classifier", "a recipe for a classifier head"),
    ):
        if word in read.text(key, ""):
            read.refuse_kind(key, kind)


def _checkpoint(read: Translation) -> None:
    key, files_key = "checkpointer.checkpoint_dir", "checkpointer.checkpoint_files"
    folder, layout = read.text(key), look_up(read, "checkpointer", known.CHECKPOINTERS, unless=("model",))
    listed = [read.text(f"{files_key}.filename_format", "")] if isinstance(read.get(files_key), dict) else None
    files = listed or read.names(files_key, [])
    if all(map(_USUAL_WEIGHT_FILE.fullmatch, files)):
        read.set(key, model=folder)
    elif layout == "meta" and len(files) == 1 and folder:
        read.set(key, files_key, model=str(Path(folder, files[0])))
    else:
        read.set(key, model=folder)
        read.refuse(files_key, "anytune reads a model's usual weight files, and these have other names", ("model",))
    _tokenizer_files(read, folder)
    own = (f"checkpointer.{name}" for name in ("_component_", "checkpoint_files", "model_type"))
    read.unused("the model's own files settle these", *own, *(f"model.{name}" for name in _ARCHITECTURE))
    read.only("model.attn_dropout", (0,), "anytune has no dropout in attention")
    read.unused(REPORTING, "checkpointer.output_dir", "checkpointer.safe_serialization")
    why = "anytune resumes only its own runs, and starts only from PEFT's adapters"
    read.only("resume_from_checkpoint", (False,), why, ("resume", "init_adapter"))
    read.only("checkpointer.adapter_checkpoint", (), why, ("init_adapter",))
    read.unused("these are for resuming torchtune's runs", "checkpointer.recipe_checkpoint")


def _tokenizer_files(read: Translation, folder: str | None) -> None:
    """anytune takes the tokenizer that lies with the model, so a file that is known to be another is refused."""
    keys = [f"tokenizer.{name}" for name in ("path", "vocab_path", "merges_file", "merges_path")]
    for key in keys:
        if folder and "model" not in read.flags and (file := read.text(key)) and os.path.isfile(file):  # noqa: PTH113
            name = Path(file).name
            beside = [Path(folder, where, name) for where in (".", "..", "original")]
            own = next(filter(os.path.isfile, beside), None)
            if own and not filecmp.cmp(file, own, shallow=False):
                read.refuse(key, f"anytune would use '{own}', which differs. Put this one in its place")
    read.unused("the tokenizer that lies with the model is used, in place of these", *keys)
    read.only("tokenizer.special_tokens_path", (), "the model's own special tokens are used")


def _adapter(read: Translation, is_early: bool) -> None:
    builder = look_up(read, "model", known.MODELS)
    if builder is None:
        read.unused("the model is not known", "model")
        return
    family, kind, has_size = builder
    if kind == "full":
        read.set("model._component_", method="full")
        return
    read.set("model._component_", "model.use_dora", method="dora" if read.boolean("model.use_dora") else "lora")
    is_quantised = read.boolean("model.quantize_base", kind == "qlora")
    read.set("model._component_", "model.quantize_base", quantize="nf4" if is_quantised else "none")
    read.copy("model.lora_rank", "rank", read.whole, 8)
    read.copy("model.lora_alpha", "alpha", read.number, 16)
    read.copy("model.lora_dropout", "dropout", read.number, 0.05 if is_early and has_size else 0)
    keys = "model.lora_attn_modules", "model.apply_lora_to_mlp", "model.apply_lora_to_output"
    attention = read.names(keys[0], [])
    if read.get(keys[0]) is None or not set(attention) <= _ATTENTION.keys():
        read.refuse(keys[0], f"it should list some of {', '.join(_ATTENTION)}", ("targets",))
    targets = [ours for theirs, ours in _ATTENTION.items() if theirs in attention]
    targets += ["gate_proj", "up_proj", "down_proj"] * read.boolean(keys[1]) + ["lm_head"] * read.boolean(keys[2])
    if family in known.JOINED_FAMILIES and _JOINED.keys() & targets and "targets" not in read.flags:
        targets = list(dict.fromkeys(_JOINED.get(name, name) for name in targets))
        read.differs("Phi's q, k and v are one matrix with one adapter, and so are its gate and up")
    read.set(*keys, targets=targets)


def _optimizer(read: Translation) -> None:
    name = look_up(read, "optimizer", known.OPTIMIZERS, unless=("optimizer",))
    if name == "adam":
        # Without decay, the two are the same.
        read.only("optimizer.weight_decay", (0,), "Adam's decay is not AdamW's", ("optimizer",))
    read.set("optimizer._component_", optimizer="adamw" if name == "adam" else name)
    read.copy("optimizer.lr", "lr", read.number, 1e-3)
    read.copy("optimizer.weight_decay", "weight_decay", read.number, 0.01 if name in ("adamw", "adamw8bit") else 0)
    if read.values.get("method") == "full" and read.values["weight_decay"]:
        read.differs("norms and biases do not decay")
    read.only("optimizer.betas", ([0.9, 0.999],), "anytune's betas are 0.9 and 0.999")
    read.only("optimizer.eps", (1e-8,), "anytune's eps is 1e-8")
    read.only("optimizer.amsgrad", (False,), "anytune has no AMSGrad")
    norm = read.number("clip_grad_norm", 0)
    read.set("clip_grad_norm", max_grad_norm=0 if norm == math.inf else norm)
    if read.get("lr_scheduler") is None:
        read.set("lr_scheduler", schedule="constant", warmup_steps=0)
    else:
        read.set("lr_scheduler._component_", schedule=look_up(read, "lr_scheduler", known.SCHEDULES, ("schedule",)))
        read.copy("lr_scheduler.num_warmup_steps", "warmup_steps", read.whole, 0)
        read.only("lr_scheduler.num_cycles", (0.5,), "anytune's cosine is half a cycle", ("schedule",))
        if read.values["warmup_steps"]:
            read.differs("warm-up starts one step in, and not at a rate of zero")
    look_up(read, "loss", known.LOSSES)
    read.unused("these ask for what anytune does anyway", "loss._component_")
    read.only("loss.ignore_index", (-100,), "anytune marks untrained tokens with -100")
    read.only("loss.label_smoothing", (0,), "anytune has no label smoothing")


def _steps(read: Translation) -> None:
    rows = read.count("batch_size", 1) * read.count("gradient_accumulation_steps", 1)
    read.set("batch_size", "gradient_accumulation_steps", batch_size=rows)
    read.differs("batch_size is not multiplied by the number of GPUs, and an epoch's last, short step is trained")
    read.copy("epochs", "epochs", read.whole)
    read.copy("max_steps_per_epoch", "max_steps_per_epoch", read.whole)
    read.copy("shuffle", "shuffle", read.boolean)
    read.copy("seed", "seed", read.whole)
    if read.get("seed") is None and "seed" not in read.flags:
        read.differs("a run without a seed has seed 0, and not a random one")


def _run(read: Translation) -> None:
    read.copy("device", "device", read.text)
    read.copy("dtype", "precision", read.text)
    if read.flags.get("precision", read.get("dtype")) != "fp32":
        read.differs("trained weights are kept in fp32, whatever the dtype")
    read.copy("output_dir", "out", read.text)
    if logger := look_up(read, "metric_logger", known.LOGGERS, unless=("log_to",)):
        read.set("metric_logger._component_", log_to=logger)
    if logger != "wandb":
        return
    if read.text("metric_logger.mode", "online") != "online" and "log_to" not in read.flags:
        # Nothing may be uploaded that the file keeps at home.
        read.refuse("metric_logger.mode", "anytune leaves that to the variable WANDB_MODE", ("log_to",))
    read.copy("metric_logger.project", "wandb_project", read.text, "torchtune")
    read.copy("metric_logger.entity", "wandb_entity", read.text)
    read.copy("metric_logger.name", "wandb_name", read.text)
