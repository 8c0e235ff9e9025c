"""Every recipe key with its type, default and help. The flags and the YAML keys all come from here."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from anytune.recipe.functions import FROM_PYTHON, names_in, parse_metrics, parse_rewards, parse_tools
from anytune.recipe.mixing import checked_split, parse_entry
from anytune.recipe.objectives import LOSS_KEYS, OBJECTIVES
from anytune.recipe.values import (
    parse_columns,
    parse_interval,
    parse_processor_args,
    parse_rope_scaling_or_none,
    parse_template_args,
)

# Names of files, folders and Hub data sets; or from Python, rows or tables.
Data = tuple[Any, ...]
_MOST_LOOKED_AT = 16


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_table(value: Any) -> bool:
    """Whether a value looks like a Dataset or a data frame. The readers in `anytune.data` check it fully."""
    return any(hasattr(value, name) for name in ("collect_schema", "column_names", "columns"))


def _data(value: Any) -> Data:
    entries = value if isinstance(value, (list, tuple)) else [value]
    entries = tuple(map(_path_as_text, entries))
    # A row may have a column named path. Whether the list holds rows shows in its first entries.
    first = [parse_entry(entry, may_be_row=True) for entry in entries[:_MOST_LOOKED_AT]]
    if any(isinstance(entry, str) for entry in first):
        entries = tuple(parse_entry(entry, may_be_row=False) for entry in entries)
    are_rows = bool(entries) and isinstance(value, (list, tuple)) and isinstance(entries[0], Mapping)
    are_names = all(isinstance(entry, str) for entry in entries)
    if not entries or not (are_rows or are_names or all(map(_is_table, entries))):
        raise ValueError("should be a file, a list of files, a list of rows, a Dataset or a data frame")
    return entries


def _names(value: Any) -> tuple[str, ...]:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, Sequence) or not all(isinstance(entry, str) for entry in entries):
        raise ValueError("should be a list of layer names")
    names = tuple(dict.fromkeys(name.strip() for entry in entries for name in entry.split(",") if name.strip()))
    if not names:
        raise ValueError("should name at least one layer")
    return names


def _targets(value: Any) -> str | tuple[str, ...]:
    return "all-linear" if (names := _names(value)) == ("all-linear",) else names


def _loggers(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, (list, tuple)) else [value]
    names = dict.fromkeys(name.strip().lower() for entry in entries for name in str(entry).split(","))
    if not names.keys() - {"", "none"} <= {"tensorboard", "wandb", "mlflow"}:
        raise ValueError("should be any of tensorboard, wandb and mlflow, or none")
    return tuple(name for name in names if name not in ("", "none"))


def _listed(value: Any) -> Any:
    entries = value if isinstance(value, (list, tuple)) else [value]
    return [part for x in entries for part in (x.split(",") if isinstance(x, str) else [x])]


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _rate(value: Any) -> float | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        rate = float(_not_a_boolean(value))
    except (TypeError, ValueError, OverflowError):
        raise ValueError("should be a number, or auto") from None
    if not 0 < rate < math.inf:
        raise ValueError("should be a finite number greater than 0")
    return rate


def _encodable(text: str) -> str:
    # Python turns an argument's undecodable bytes into lone surrogates, which no tokenizer takes.
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("should be UTF-8 text")
    return text


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding, such as utf-8, gbk or cp1252") from None
    return name


def _bytes_in(size: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *(?:([KMGT])(i?)B?|B)", size.strip(), re.IGNORECASE | re.ASCII)
    if match is None or not float(match[1]):
        raise ValueError("should be a size with its unit, such as 2GB, 1.5GiB or 900MB")
    number, prefix, is_binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def _size(value: Any) -> str:
    # A bare number from a million up can only be bytes. A smaller one could be in any unit, and is refused.
    text = f"{value}B" if re.fullmatch(r"[1-9][0-9]{6,14}(\.[0-9]*)?", str(value)) else str(value).strip()
    _bytes_in(text)
    return text


def _size_or_none(value: Any) -> str:
    return "none" if str(value).strip().lower() in ("none", "0", "false") else _size(value)


def flag(key: str) -> str:
    """The command-line flag for a recipe key."""
    return "--" + key.replace("_", "-")


PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
DataField = Annotated[Data, PlainValidator(_data)]
Whole = Annotated[int, BeforeValidator(_not_a_boolean)]
Real = Annotated[float, BeforeValidator(_not_a_boolean)]


def _key(default: Any, group: str, description: str, **limits: Any) -> Any:
    return Field(default, title=group, description=description, **limits)


class Recipe(BaseModel):
    """The settings of a run, validated. A field's title is its section in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: PathText | None = _key(None, "Model", "The base model: a Hub id or a folder.")
    revision: str | None = _key(None, "Model", "The Hub commit, branch or tag.")
    quantize: Literal["none", "nf4", "int8"] = _key(
        "none", "Model", "Store the frozen base model in 4 bits (nf4, for QLoRA) or in 8 bits."
    )
    rope_scaling: Annotated[dict[str, Any], PlainValidator(parse_rope_scaling_or_none)] | None = _key(
        None, "Model", "Extend the context by RoPE scaling, such as linear:2 or yarn:4; or none."
    )
    trust_remote_code: bool = _key(False, "Model", "Run code from the model's repository, or that a recipe file names.")

    data: DataField | None = _key(
        None,
        "Data",
        "A file, folder, glob or Hub data set. Repeat it for several, "
        "each with any keys of its own, as in '{path: a.csv, weight: 2}'.",
    )
    split: Annotated[PathText, AfterValidator(checked_split)] = _key(
        "train", "Data", "Which split of a Hub data set or a folder to train on, or a part such as train[:10%]."
    )
    subset: PathText | None = _key(None, "Data", "A data set's configuration, or a workbook's sheet.")
    encoding: Annotated[str, AfterValidator(_encoding)] | None = _key(
        None, "Data", "The text files' encoding, such as utf-8 or gbk. Default: detected."
    )
    max_rows: Whole | None = _key(None, "Data", "Read only this many rows, from the start.", ge=1, le=10**18)
    columns: Annotated[dict[str, str], PlainValidator(parse_columns)] | None = _key(
        None,
        "Data",
        "Which columns to read, such as prompt=text,response=category or 'prompt={subject}: {body}'. "
        "Default: detected.",
    )
    classify: bool = _key(False, "Data", "Train a classifier: a row's text is the prompt, and its label the answer.")
    skip_bad_rows: bool = _key(False, "Data", "Skip and count unusable rows, instead of stopping.")
    eval_data: DataField | None = _key(None, "Data", "Held-out rows to evaluate on, in any form that --data takes.")
    eval_split: Real | None = _key(
        None, "Data", "The fraction of the data to hold out for evaluation, such as 0.05.", gt=0, lt=1
    )
    eval_every: Whole | None = _key(None, "Data", "Steps between evaluations. The last step is always evaluated.", ge=1)
    metrics: Annotated[tuple[Any, ...], PlainValidator(parse_metrics)] | None = _key(
        None,
        "Data",
        "Measure the held-out rows by accuracy, f1, or anything that --reward takes. Repeat it for several.",
    )
    system: Annotated[str, AfterValidator(_encodable)] | None = _key(
        None, "Data", "The system prompt for rows that lack one. Empty text means none."
    )
    empty_system_turn: bool = _key(False, "Data", "Write an empty system prompt as a turn with no text.")
    share_system: bool = _key(
        True, "Data", "If all training rows have the same system prompt, give it to held-out rows that lack one."
    )
    train_on: Literal["assistant", "last", "all"] = _key(
        "assistant", "Data", "Train on every assistant turn, only the last one, or all tokens."
    )
    chat_template: PathText | None = _key(
        None, "Data", "A Jinja file, or a name such as chatml, llama3, vicuna or alpaca. Default: the model's."
    )
    template_args: Annotated[dict[str, Any], PlainValidator(parse_template_args)] | None = _key(
        None, "Data", "The chat template's variables, such as enable_thinking=false."
    )
    eos_token: Name | None = _key(None, "Data", "The special token that ends a text. Default: the tokenizer's.")
    max_length: Whole | None = _key(None, "Data", "The most tokens in a row. Default: the model's context.", ge=2)
    long_rows: Literal["cut", "drop"] = _key("cut", "Data", "Cut or drop a row that is longer than --max-length.")
    long_text: Literal["split", "cut"] = _key(
        "split", "Data", "Split a long row of plain text into several rows, or cut it."
    )
    blank_answers: Literal["drop", "train"] = _key(
        "drop", "Data", "Drop rows whose answer is blank, or train them as empty replies."
    )
    alpaca_preamble: bool = _key(False, "Data", "Wrap Alpaca rows in Alpaca's own prompt and headings.")

    processor_args: Annotated[dict[str, Any], PlainValidator(parse_processor_args)] | None = _key(
        None,
        "Images",
        "Settings of the model's image processor, such as do_image_splitting=false or max_pixels=262144.",
    )
    train_vision: bool = _key(False, "Images", "Adapt the vision tower and its projector too.")
    fetch_images: bool = _key(False, "Images", "Download the images that rows give as web addresses.")
    feature_cache: Annotated[str, PlainValidator(_size_or_none)] = _key(
        "10GB", "Images", "The most disk space for a frozen tower's features, or none."
    )

    objective: Literal["auto", "sft", "dpo", "ipo", "orpo", "simpo", "kto", "grpo", "distill"] = _key(
        "auto",
        "Objective",
        "The loss. 'auto' is grpo with a reward, distill with a teacher, dpo for pairs, kto for answers labelled true "
        "and false, and else sft.",
    )
    beta: Real | None = _key(
        None,
        "Objective",
        "The objective's beta, as in TRL. Default: 0.1 for preferences, and for grpo 0, which is no KL penalty.",
        ge=0,
        le=1e6,
    )
    simpo_gamma: Real = _key(0.5, "Objective", "The margin by which SimPO wants the chosen answer to win.", ge=0)
    desirable_weight: Real = _key(1.0, "Objective", "KTO's weight for answers labelled true.", gt=0, le=1e6)
    undesirable_weight: Real = _key(1.0, "Objective", "KTO's weight for answers labelled false.", gt=0, le=1e6)

    teacher: PathText | None = _key(None, "Objective", "A model or a run with the same vocabulary, to distil from.")
    teacher_quantize: Literal["none", "nf4", "int8"] = _key("none", "Objective", "Store the teacher in 4 or 8 bits.")

    reward: Annotated[tuple[Any, ...], PlainValidator(parse_rewards)] | None = _key(
        None, "Rollouts", "exact, number, json, or FILE.py:FUNCTION in TRL's signature. Repeat it for several."
    )
    reward_weights: Annotated[tuple[Real, ...], BeforeValidator(_listed)] | None = _key(
        None, "Rollouts", "A weight for each reward, such as 1,0.2. Default: 1 for each."
    )
    generations: Whole = _key(8, "Rollouts", "Completions of each prompt in a step.", ge=2, le=4096)
    max_new_tokens: Whole = _key(512, "Rollouts", "The most tokens in a completion.", ge=1, le=1 << 20)
    temperature: Real = _key(1.0, "Rollouts", "The temperature of sampling, and of the loss.", ge=0.01, le=100)
    scale_rewards: bool = _key(True, "Rollouts", "Divide a group's advantages by its rewards' standard deviation.")
    mask_cut_off: bool = _key(False, "Rollouts", "Leave completions that were cut off out of the loss.")
    iterations: Whole = _key(1, "Rollouts", "Steps on each batch of completions.", ge=1)
    epsilon: Real = _key(0.2, "Rollouts", "How far a ratio may move from 1 before it is clipped.", ge=0)
    epsilon_high: Real | None = _key(None, "Rollouts", "The same above 1, such as 0.28. Default: --epsilon.", ge=0)
    importance_sampling_level: Literal["token", "sequence"] = _key(
        "token", "Rollouts", "Whether each token has its own ratio, or each completion one."
    )
    tools: Annotated[tuple[Any, ...], PlainValidator(parse_tools)] | None = _key(
        None, "Rollouts", "FILE.py, whose functions the model may call, or FILE.py:FUNCTION."
    )
    max_tool_turns: Whole = _key(4, "Rollouts", "How many times a completion may get results from tools.", ge=1)
    call_timeout: Real = _key(
        300.0, "Rollouts", "Stop the run if a reward function or a tool takes this many seconds.", gt=0, le=1e6
    )
    save_rollouts: PathText | None = _key(None, "Rollouts", "A file that gets a line of JSON for each completion.")

    method: Literal["lora", "dora", "full"] = _key(
        "lora", "Adapter", "Train a LoRA or DoRA adapter, or with 'full' every weight."
    )
    rank: Whole = _key(16, "Adapter", "LoRA rank.", ge=1, le=16_384)
    alpha: Real = _key(32.0, "Adapter", "LoRA alpha. The update is scaled by alpha / rank.", gt=0, le=1e6)
    dropout: Real = _key(0.0, "Adapter", "Dropout on each adapter's input.", ge=0, lt=1)
    targets: Annotated[str | tuple[str, ...], PlainValidator(_targets)] = _key(
        "all-linear", "Adapter", "Layers to adapt, such as q_proj,v_proj,lm_head or all-linear,experts."
    )
    rslora: bool = _key(False, "Adapter", "Rank-stabilised LoRA: scale the update by alpha / sqrt(rank).")
    init: Literal["default", "loftq"] = _key(
        "default", "Adapter", "How the adapter starts. 'loftq' makes it offset the quantisation error."
    )
    modules_to_save: Annotated[tuple[str, ...], PlainValidator(_names)] | None = _key(
        None, "Adapter", "Modules to train fully beside the adapter, such as embed_tokens,lm_head."
    )
    bias: Literal["none", "all", "lora_only"] = _key("none", "Adapter", "Which of the model's biases train too.")
    init_adapter: PathText | None = _key(
        None, "Adapter", "A PEFT adapter folder to start from. Its rank, alpha and targets win."
    )
    inherit: bool = _key(True, "Adapter", "When starting from an earlier run, take unset keys from that run.")

    batch_size: Whole = _key(16, "Optimisation", "Rows, pairs or prompts per step, over all processes.", ge=1)
    epochs: Whole = _key(1, "Optimisation", "Passes over the data.", ge=1)
    max_steps: Whole | None = _key(None, "Optimisation", "The number of optimiser steps. Overrides --epochs.", ge=1)
    min_steps: Whole | None = _key(None, "Optimisation", "Add epochs, up to 20, until there are so many steps.", ge=1)
    max_steps_per_epoch: Whole | None = _key(None, "Optimisation", "End each epoch after this many steps.", ge=1)
    seed: Whole = _key(0, "Optimisation", "Seeds the adapter's initial weights, the row order and dropout.")
    shuffle: bool = _key(True, "Optimisation", "Shuffle the rows in each epoch.")
    lr: Annotated[float | str, PlainValidator(_rate)] = _key(
        "auto",
        "Optimisation",
        "The peak learning rate. 'auto' follows the objective, the method and the model's width.",
    )
    schedule: Literal["cosine", "linear", "constant"] = _key(
        "cosine", "Optimisation", "The learning-rate schedule after warm-up."
    )
    warmup_ratio: Real = _key(0.03, "Optimisation", "The fraction of steps spent warming up.", ge=0, le=1)
    warmup_steps: Whole | None = _key(
        None, "Optimisation", "The number of warm-up steps. Overrides --warmup-ratio.", ge=0
    )
    optimizer: Literal["adamw", "adamw8bit"] = _key(
        "adamw", "Optimisation", "AdamW, which as 'adamw8bit' keeps its state in 8 bits."
    )
    adam_beta1: Real = _key(0.9, "Optimisation", "The decay of AdamW's mean of the gradients.", ge=0, lt=1)
    adam_beta2: Real = _key(0.999, "Optimisation", "The decay of AdamW's mean of their squares.", ge=0, lt=1)
    adam_epsilon: Real = _key(1e-8, "Optimisation", "What AdamW adds to its divisor.", ge=1e-30, le=1)
    weight_decay: Real = _key(0.0, "Optimisation", "AdamW's weight decay.", ge=0)
    max_grad_norm: Real = _key(1.0, "Optimisation", "Clip gradients to this norm; 0 turns that off.", ge=0)

    precision: Literal["auto", "bf16", "fp16", "fp32", "int16"] = _key(
        "auto", "Hardware", "The compute dtype. 'int16' is fp32 with integer matmuls for frozen weights, on x86 CPUs."
    )
    device: str = _key("auto", "Hardware", "auto, cpu, cuda, cuda:1, mps or xpu.")
    kernels: Literal["auto", "reference"] = _key(
        "auto", "Hardware", "'reference' turns off all custom kernels and fused layers."
    )
    tf32: bool = _key(False, "Hardware", "Run fp32 matmuls in tf32, which is faster and less exact.")
    processes: Whole = _key(
        1, "Hardware", "Train in this many processes on this machine, one per GPU.", ge=1, le=65_536
    )
    shard: Literal["auto", "none", "fsdp"] = _key(
        "auto", "Hardware", "'fsdp' shards the model across the processes. 'auto' does so if it would not fit."
    )

    memory_limit: Annotated[str, PlainValidator(_size)] | None = _key(
        None, "Memory", "The most RAM to use on a CPU, or device memory on a GPU, such as 2GB. Default: what is free."
    )
    recompute: Literal["auto", "none", "all"] = _key(
        "auto", "Memory", "Activation checkpointing, which trades time for memory. 'auto' uses as little as fits."
    )
    share_prefix: bool = _key(True, "Memory", "Compute a prefix that several rows of a step share only once.")

    out: PathText | None = _key(None, "Run folder", "The run folder, for the adapter, checkpoints and metrics.")
    resume: bool = _key(False, "Run folder", "Continue the run in --out, or start it if there is none.")
    overwrite: bool = _key(False, "Run folder", "Replace the run that is in --out.")
    save_every: Annotated[int | str, PlainValidator(parse_interval)] = _key(
        "10m", "Run folder", "How often to save a checkpoint: steps such as 200, a time such as 30s or 2h, or 'epoch'."
    )
    keep_checkpoints: Whole = _key(2, "Run folder", "How many of the newest checkpoints to keep.", ge=1)
    keep_best: bool = _key(
        False, "Run folder", "End with the weights that had the best first metric, or held-out loss or reward."
    )
    patience: Whole | None = _key(
        None, "Run folder", "Stop after so many evaluations with no gain, and keep the best.", ge=1
    )
    samples: Whole = _key(
        3, "Run folder", "How many prompts the report answers before and after training.", ge=0, le=100
    )
    log_to: Annotated[tuple[str, ...], PlainValidator(_loggers)] | None = _key(
        None, "Run folder", "Also send the metrics to tensorboard, wandb or mlflow."
    )
    wandb_project: Name | None = _key(None, "Run folder", "wandb's project. Default: WANDB_PROJECT, or anytune.")
    wandb_entity: Name | None = _key(None, "Run folder", "wandb's team or user. Default: wandb's own setting.")
    wandb_name: Name | None = _key(None, "Run folder", "The run's name in wandb. Default: WANDB_NAME, or the folder's.")

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else _bytes_in(self.memory_limit)

    @property
    def feature_cache_bytes(self) -> int:
        return 0 if self.feature_cache == "none" else _bytes_in(self.feature_cache)

    @property
    def peak_lr(self) -> float:
        assert not isinstance(self.lr, str), "the recipe has been through `with_objective`"
        return self.lr

    @property
    def metric_names(self) -> list[str]:
        return [name.removeprefix(FROM_PYTHON) for name in names_in(self.metrics or ())]

    def is_changed(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    def why_objective_is_unfit(self) -> str:
        """Which key contradicts the objective, or "" if none does. "auto" is judged once the data has decided it."""
        if (name := self.objective) == "auto":
            return ""
        for key in LOSS_KEYS:
            is_for_metrics = self.metrics and key in ("max_new_tokens", "call_timeout")
            if key not in OBJECTIVES[name].keys and self.is_changed(key) and not is_for_metrics:
                return f"{key} is set, but objective '{name}' has no use for it. Leave it out"
        if self.beta == 0 and OBJECTIVES[name].is_preference:
            return f"beta is 0, with which objective '{name}' would learn no preference. Make it greater than 0"
        if name == "distill" and (self.beta or 0) > 1:
            return f"beta is {self.beta:g}, but for distill it goes from 0, the forward KL, to 1, the reverse KL"
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward or ()):
            return f"reward_weights has {len(self.reward_weights)} entries, and reward {len(self.reward or ())}"
        if name not in ("sft", "distill") and self.train_on == "all":
            return f"train_on is 'all', but objective '{name}' judges answers. Leave it out, or pass --objective sft"
        if name == "kto" and self.batch_size < 2:
            return "batch_size is 1, but objective 'kto' estimates its KL from a step's other rows. Make it 2 or more"
        return ""

    @property
    def system_prompt(self) -> str | None:
        """The system prompt for chats that lack one. An empty `system` gives None, even if a run has its own."""
        return self.system if self.system or self.empty_system_turn else None

    @model_validator(mode="before")
    @classmethod
    def _with_implied_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = values | {"keep_best": True} if values.get("patience") else values
        implied = "grpo" if values.get("reward") else "distill" if values.get("teacher") else None
        return values | {"objective": implied} if implied and values.get("objective", "auto") == "auto" else values

    @model_validator(mode="after")
    def _check_together(self) -> "Recipe":
        if self.eval_data is not None and self.eval_split is not None:
            raise ValueError("eval_data and eval_split are both set. Keep one")
        for key in ("eval_every", "patience", "keep_best"):
            if getattr(self, key) and self.eval_data is None and self.eval_split is None:
                raise ValueError(f"{key} is set, but there is nothing to evaluate on. Add eval_data or eval_split")
        for key in ("wandb_project", "wandb_entity", "wandb_name"):
            if getattr(self, key) and self.log_to is None:
                raise ValueError(f"{key} is set, but log_to is not. Pass --log-to wandb, or --log-to none")
        if reason := self.why_objective_is_unfit():
            raise ValueError(reason)
        if self.resume and self.overwrite:
            raise ValueError("resume and overwrite are both set. Keep one")
        return self
