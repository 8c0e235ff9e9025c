"""What each `_component_` of torchtune stands for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from anytune.recipe.foreign.translation import Translation, if_misspelt

_Meaning = TypeVar("_Meaning")


def look_up(
    read: Translation, key: str, table: Mapping[str, _Meaning], unless: Collection[str] = ()
) -> _Meaning | None:
    """None if the file has no such section, or if it is refused."""
    if not read.mapping(key):
        return None
    name = read.text(f"{key}._component_", "")
    if name not in table:
        why = f"anytune has nothing like it, and imports no code that a recipe names.{if_misspelt(name, table, 0.95)}"
        read.refuse(f"{key}._component_", why.removesuffix("."), unless)
    return table.get(name)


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
# The family, the method, and whether the name gives the size.
MODELS = {
    f"torchtune.models.{family}.{prefix}{family}{size and '_'}{size}": (family, kind, bool(size))
    for family, sizes in _SIZES.items()
    for size in ("", *sizes)
    for prefix, kind in (("", "full"), ("lora_", "lora"), ("qlora_", "qlora"))
}
# transformers keeps their projections joined.
JOINED_FAMILIES = ("phi3", "phi4")

CHECKPOINTERS = {
    f"torchtune.{package}.FullModel{name}Checkpointer": name.lower()
    for package in ("utils", "training")
    for name in ("HF", "Meta")
}

OPTIMIZERS = {
    "torch.optim.Adam": "adam",
    "torch.optim.AdamW": "adamw",
    **{f"bitsandbytes.optim.{paged}AdamW{bits}": "adamw" for paged in ("", "Paged") for bits in ("", "32bit")},
    **{f"bitsandbytes.optim.{paged}AdamW8bit": "adamw8bit" for paged in ("", "Paged")},
    **{f"torchao.{package}.AdamW8bit": "adamw8bit" for package in ("optim", "prototype.low_bit_optim")},
}

SCHEDULES = {
    f"torchtune.{package}.get_cosine_schedule_with_warmup": "cosine"
    for package in ("modules", "training", "training.lr_schedulers")
}

LOSSES = dict.fromkeys(("torch.nn.CrossEntropyLoss", "torchtune.modules.loss.CEWithChunkedOutputLoss"), True)

# Every run writes metrics.jsonl.
_LOGGERS = {"Disk": "", "Stdout": "", "Comet": "", "MLFlow": "", "WandB": "wandb", "TensorBoard": "tensorboard"}
LOGGERS = {
    f"torchtune.{package}.metric_logging.{name}Logger": ours
    for package in ("utils", "training")
    for name, ours in _LOGGERS.items()
}


@dataclass(frozen=True)
class Tokenizer:
    # Our template for what it writes around turns by itself. None is the model's own.
    template: str | None
    # The prompt template that it has unless the file sets that to null.
    prompt_template: str | None = None


_LLAMA2, _MISTRAL = "torchtune.models.llama2.Llama2ChatTemplate", "torchtune.models.mistral.MistralChatTemplate"
TOKENIZERS = {
    "torchtune.models.llama2.llama2_tokenizer": Tokenizer("bare", _LLAMA2),
    "torchtune.models.mistral.mistral_tokenizer": Tokenizer("bare", _MISTRAL),
    "torchtune.models.gemma.gemma_tokenizer": Tokenizer("bare"),
    "torchtune.models.llama3.llama3_tokenizer": Tokenizer("llama3"),
    "torchtune.models.qwen2.qwen2_tokenizer": Tokenizer("chatml"),
    "torchtune.models.qwen2_5.qwen2_5_tokenizer": Tokenizer("chatml"),
    "torchtune.models.phi3.phi3_mini_tokenizer": Tokenizer(None),
    "torchtune.models.phi4.phi4_tokenizer": Tokenizer(None),
}

# Early releases called these chat formats, and set them on the data set.
CHAT_TEMPLATES = {_LLAMA2: "llama2", _MISTRAL: "mistral", "torchtune.data.ChatMLTemplate": "chatml"} | {
    f"{package}{name}Format": ours
    for package in ("", "torchtune.data.")
    for name, ours in (("Llama2Chat", "llama2"), ("MistralChat", "mistral"), ("ChatML", "chatml"))
}
# What each writes before and after the user's text.
TASK_TEMPLATES = {
    "torchtune.data.GrammarErrorCorrectionTemplate": ("Correct this to standard English: ", "\n---\nCorrected: "),
    "torchtune.data.SummarizeTemplate": ("Summarize this dialogue:\n", "\n---\nSummary:\n"),
    "torchtune.data.QuestionAnswerTemplate": ("Question: ", "\n\nAnswer: "),
}


@dataclass(frozen=True)
class Builder:
    """A data set's builder. `columns` go by torchtune's names for the parts of a row."""

    shape: str
    source: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    subset: str | None = None
    # Early releases had the task's wording in the data set.
    early_template: str | None = None


_GRAMMAR, _SUMMARIZE, _ = TASK_TEMPLATES
DATA_SETS = {
    f"torchtune.datasets.{name}_dataset": builder
    for name, builder in {
        "alpaca": Builder("alpaca", "tatsu-lab/alpaca"),
        "alpaca_cleaned": Builder("alpaca", "yahma/alpaca-cleaned"),
        "instruct": Builder("pair"),
        "grammar": Builder("pair", "liweili/c4_200m", early_template=_GRAMMAR),
        "samsum": Builder("pair", "Samsung/samsum", {"input": "dialogue", "output": "summary"}, None, _SUMMARIZE),
        "chat": Builder("chat"),
        "slimorca": Builder("chat", "Open-Orca/SlimOrca-Dedup", early_template=_LLAMA2),
        "text_completion": Builder("text"),
        "wikitext": Builder("text", "EleutherAI/wikitext_document_level", {"text": "page"}, "wikitext-103-v1"),
        "cnn_dailymail_articles": Builder("text", "ccdv/cnn_dailymail", {"text": "article"}, "3.0.0"),
    }.items()
}
