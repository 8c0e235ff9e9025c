"""Every recipe key, once. Flags, their help and YAML all come from here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from anytune.recipe import pairs, rope
from anytune.recipe.interval import interval

# Names of files, folders and Hub data sets; or from Python, rows or tables.
Data = tuple[Any, ...]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_table(value: Any) -> bool:
    """A data set or a data frame. The readers, which lie above this package, have the last word."""
    return any(hasattr(value, name) for name in ("collect_schema", "column_names", "columns"))


def _data(value: Any) -> Data:
    entries = value if isinstance(value, (list, tuple)) else [value]
    entries = tuple(map(_path_as_text, entries))
    are_rows = bool(entries) and isinstance(value, (list, tuple)) and isinstance(entries[0], Mapping)
    if not (are_rows or (entries and (all(isinstance(x, str) for x in entries) or all(map(_is_table, entries))))):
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
    if not names.keys() - {"", "none"} <= {"tensorboard", "wandb"}:
        raise ValueError("should be tensorboard, wandb, both or none")
    return tuple(name for name in names if name not in ("", "none"))


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _encodable(text: str) -> str:
    """Python turns an argument's undecodable bytes into lone surrogates, which no tokenizer takes."""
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
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper()))


def _size(value: Any) -> str:
    # So large a number can only be bytes, and a small one could be any unit.
    text = f"{value}B" if re.fullmatch(r"[1-9][0-9]{6,14}(\.[0-9]*)?", str(value)) else str(value).strip()
    _bytes_in(text)
    return text


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
DataField = Annotated[Data, PlainValidator(_data)]
Whole = Annotated[int, BeforeValidator(_not_a_boolean)]
Real = Annotated[float, BeforeValidator(_not_a_boolean)]


def _key(default: Any, group: str, description: str, **limits: Any) -> Any:
    return Field(default, title=group, description=description, **limits)


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: PathText | None = _key(None, "Model", "A Hub id or a folder.")
    revision: str | None = _key(None, "Model", "The Hub commit, branch or tag.")
    quantize: Literal["none", "nf4", "int8"] = _key("none", "Model", "Keep the base in 4 bits, for QLoRA, or in 8.")
    rope_scaling: Annotated[dict[str, Any], PlainValidator(rope.or_none)] | None = _key(
        None, "Model", "Stretch the context, such as linear:2 or yarn:4; or none."
    )
    trust_remote_code: bool = _key(False, "Model", "Let the model run Python code of its own.")

    data: DataField | None = _key(None, "Data", "A file, folder, glob or Hub data set. Repeat it for several.")
    split: PathText = _key("train", "Data", "The split of a Hub data set or a folder.")
    subset: PathText | None = _key(None, "Data", "A data set's configuration, or a workbook's sheet.")
    encoding: Annotated[str, AfterValidator(_encoding)] | None = _key(
        None, "Data", "The text files' encoding, such as utf-8 or gbk. Default: detected."
    )
    max_rows: Whole | None = _key(None, "Data", "Read only the first rows.", ge=1, le=10**18)
    columns: Annotated[dict[str, str], PlainValidator(pairs.columns)] | None = _key(
        None, "Data", "Such as prompt=text,response=category, or 'prompt={subject}: {body}'. Default: detected."
    )
    classify: bool = _key(False, "Data", "Read a text beside a label as a prompt and its answer.")
    skip_bad_rows: bool = _key(False, "Data", "Leave out and count the rows that cannot be read or labelled.")
    eval_data: DataField | None = _key(None, "Data", "Held-out rows, in any form that data takes.")
    eval_split: Real | None = _key(None, "Data", "The share of data to hold out instead.", gt=0, lt=1)
    eval_every: Whole | None = _key(None, "Data", "Steps between evaluations; the last step has one.", ge=1)
    system: Annotated[str, AfterValidator(_encodable)] | None = _key(
        None, "Data", "The system prompt for rows without one. An empty one means none."
    )
    empty_system_turn: bool = _key(False, "Data", "Write an empty system prompt as a turn with no text.")
    share_system: bool = _key(
        True, "Data", "Give held-out rows without a system prompt the one that all training rows share."
    )
    train_on: Literal["assistant", "last", "all"] = _key("assistant", "Data", "Which turns are targets.")
    chat_template: PathText | None = _key(
        None, "Data", "A Jinja file, or a name such as chatml, llama3, vicuna or alpaca. Default: the model's."
    )
    template_args: Annotated[dict[str, Any], PlainValidator(pairs.template_args)] | None = _key(
        None, "Data", "The template's variables, such as enable_thinking=false."
    )
    eos_token: Name | None = _key(None, "Data", "The special token that ends a text. Default: the tokenizer's.")
    max_length: Whole | None = _key(None, "Data", "Cut rows to this many tokens. Default: the model's context.", ge=2)
    long_rows: Literal["cut", "drop"] = _key("cut", "Data", "What becomes of a row that is longer than that.")
    long_text: Literal["split", "cut"] = _key("split", "Data", "Whether a long row of text goes on in further rows.")
    blank_answers: Literal["drop", "train"] = _key("drop", "Data", "'train' teaches a blank answer as an empty reply.")
    alpaca_preamble: bool = _key(False, "Data", "Word Alpaca rows as Alpaca did: 'Below is an instruction...'.")

    method: Literal["lora", "dora", "full"] = _key("lora", "Adapter", "An adapter, or with 'full' every weight.")
    rank: Whole = _key(16, "Adapter", "LoRA rank.", ge=1, le=16_384)
    alpha: Real = _key(32.0, "Adapter", "The update is scaled by alpha / rank.", gt=0, le=1e6)
    dropout: Real = _key(0.0, "Adapter", "Dropout on each adapter's input.", ge=0, lt=1)
    targets: Annotated[str | tuple[str, ...], PlainValidator(_targets)] = _key(
        "all-linear", "Adapter", "Layers to adapt, such as q_proj,v_proj,lm_head or all-linear,experts."
    )
    rslora: bool = _key(False, "Adapter", "Scale the update by alpha / sqrt(rank) instead.")
    init: Literal["default", "loftq"] = _key("default", "Adapter", "'loftq' starts by undoing quantisation's error.")
    modules_to_save: Annotated[tuple[str, ...], PlainValidator(_names)] | None = _key(
        None, "Adapter", "Modules to train whole beside the adapter, such as embed_tokens,lm_head."
    )
    bias: Literal["none", "all", "lora_only"] = _key("none", "Adapter", "Which of the model's biases train too.")
    init_adapter: PathText | None = _key(
        None, "Adapter", "A PEFT adapter folder to start from. Its rank, alpha and targets win."
    )
    inherit: bool = _key(True, "Adapter", "Take the keys that are not set from the run that training starts from.")

    batch_size: Whole = _key(16, "Optimisation", "Rows per update.", ge=1)
    epochs: Whole = _key(1, "Optimisation", "Passes over the data.", ge=1)
    max_steps: Whole | None = _key(None, "Optimisation", "The number of updates. It wins over epochs.", ge=1)
    max_steps_per_epoch: Whole | None = _key(None, "Optimisation", "End each epoch after this many.", ge=1)
    seed: Whole = _key(0, "Optimisation", "Fixes the adapter's start, the rows' order and dropout.")
    shuffle: bool = _key(True, "Optimisation", "Shuffle the rows in each epoch.")
    lr: Real = _key(2e-4, "Optimisation", "The peak learning rate.", gt=0)
    schedule: Literal["cosine", "linear", "constant"] = _key("cosine", "Optimisation", "The rate after warm-up.")
    warmup_ratio: Real = _key(0.03, "Optimisation", "The share of steps spent warming up.", ge=0, le=1)
    warmup_steps: Whole | None = _key(None, "Optimisation", "Warm-up steps. They win over the ratio.", ge=0)
    optimizer: Literal["adamw", "adamw8bit"] = _key(
        "adamw", "Optimisation", "AdamW with torch's betas and eps; its state may be in 8 bits."
    )
    weight_decay: Real = _key(0.0, "Optimisation", "AdamW's weight decay.", ge=0)
    max_grad_norm: Real = _key(1.0, "Optimisation", "Clip gradients to this norm; 0 turns that off.", ge=0)

    precision: Literal["auto", "bf16", "fp16", "fp32"] = _key("auto", "Hardware", "The compute dtype.")
    device: str = _key("auto", "Hardware", "auto, cpu, cuda, cuda:1, mps or xpu.")
    kernels: Literal["auto", "reference"] = _key("auto", "Hardware", "'reference' turns every fast path off.")
    tf32: bool = _key(False, "Hardware", "Round fp32 matmuls to tf32: faster, and lossy.")
    processes: Whole = _key(1, "Hardware", "Train in so many processes here, with a GPU each.", ge=1, le=65_536)
    shard: Literal["auto", "none", "fsdp"] = _key(
        "auto", "Hardware", "'fsdp' shares the model out among the processes; 'auto' does if it would not fit."
    )

    memory_limit: Annotated[str, PlainValidator(_size)] | None = _key(
        None, "Memory", "Such as 2GB: the process's peak on a CPU, the device's on a GPU. Default: what is free."
    )
    recompute: Literal["auto", "none", "all"] = _key("auto", "Memory", "What backward computes again to save memory.")
    share_prefix: bool = _key(True, "Memory", "Compute the tokens with which rows of a step start alike only once.")

    out: PathText | None = _key(None, "Run folder", "Where the adapter and metrics go.")
    resume: bool = _key(False, "Run folder", "Go on with the run in that folder, or start it if there is none.")
    overwrite: bool = _key(False, "Run folder", "Replace the run that is in that folder.")
    save_every: Annotated[int | str, PlainValidator(interval)] = _key(
        "10m", "Run folder", "Between checkpoints: steps such as 200, a time such as 30s or 2h, or 'epoch'."
    )
    keep_checkpoints: Whole = _key(2, "Run folder", "How many of the newest checkpoints stay.", ge=1)
    keep_best: bool = _key(False, "Run folder", "Make the state with the best held-out loss the result.")
    samples: Whole = _key(3, "Run folder", "Prompts that the report answers before and after training.", ge=0, le=100)
    log_to: Annotated[tuple[str, ...], PlainValidator(_loggers)] | None = _key(
        None, "Run folder", "Also send the metrics to tensorboard, wandb or both."
    )
    wandb_project: Name | None = _key(None, "Run folder", "wandb's project. Default: WANDB_PROJECT, or anytune.")
    wandb_entity: Name | None = _key(None, "Run folder", "wandb's team or user. Default: wandb's own setting.")
    wandb_name: Name | None = _key(None, "Run folder", "The run's name in wandb. Default: WANDB_NAME, or the folder's.")

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else _bytes_in(self.memory_limit)

    @property
    def system_prompt(self) -> str | None:
        """The system turn of a chat that has none. An empty `system` gives none, even where a run has its own."""
        return self.system if self.system or self.empty_system_turn else None

    @model_validator(mode="after")
    def _check_together(self) -> "Recipe":
        if self.eval_data is not None and self.eval_split is not None:
            raise ValueError("eval_data and eval_split are both set. Keep one")
        for key in ("eval_every", "keep_best"):
            if getattr(self, key) and self.eval_data is None and self.eval_split is None:
                raise ValueError(f"{key} is set, but there is nothing to evaluate on. Add eval_data or eval_split")
        for key in ("wandb_project", "wandb_entity", "wandb_name"):
            if getattr(self, key) and self.log_to is None:
                raise ValueError(f"{key} is set, but log_to is not. Pass --log-to wandb, or --log-to none")
        if self.resume and self.overwrite:
            raise ValueError("resume and overwrite are both set. Keep one")
        return self
