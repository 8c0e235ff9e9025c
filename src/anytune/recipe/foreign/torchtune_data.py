"""Translates a torchtune recipe's data sets, and the prompts that its tokenizer writes around their rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from anytune.recipe.foreign.translation import (
    FROM_THE_MODEL,
    SPEED,
    DataSet,
    Translation,
    if_misspelt,
    read_packing,
    set_data,
)

_Meaning = TypeVar("_Meaning")


@dataclass(frozen=True)
class _Tokenizer:
    """What one of torchtune's tokenizers writes around a chat's turns."""

    # anytune's template for the markup that the tokenizer always writes. None is the model's own.
    template: str | None
    # The tokenizer's default `prompt_template`, which a file may set to null.
    prompt_template: str | None = None


_LLAMA2, _MISTRAL = "torchtune.models.llama2.Llama2ChatTemplate", "torchtune.models.mistral.MistralChatTemplate"
_TOKENIZERS = {
    "torchtune.models.llama2.llama2_tokenizer": _Tokenizer("bare", _LLAMA2),
    "torchtune.models.mistral.mistral_tokenizer": _Tokenizer("bare", _MISTRAL),
    "torchtune.models.gemma.gemma_tokenizer": _Tokenizer("bare"),
    "torchtune.models.llama3.llama3_tokenizer": _Tokenizer("llama3"),
    "torchtune.models.qwen2.qwen2_tokenizer": _Tokenizer("chatml"),
    "torchtune.models.qwen2_5.qwen2_5_tokenizer": _Tokenizer("chatml"),
    "torchtune.models.phi3.phi3_mini_tokenizer": _Tokenizer(None),
    "torchtune.models.phi4.phi4_tokenizer": _Tokenizer(None),
}

# Early releases called these chat formats, and set them on the data set.
_CHAT_TEMPLATES = {_LLAMA2: "llama2", _MISTRAL: "mistral", "torchtune.data.ChatMLTemplate": "chatml"} | {
    f"{package}{name}Format": ours
    for package in ("", "torchtune.data.")
    for name, ours in (("Llama2Chat", "llama2"), ("MistralChat", "mistral"), ("ChatML", "chatml"))
}
# What each task template writes before and after the user's text.
_TASK_TEMPLATES = {
    "torchtune.data.GrammarErrorCorrectionTemplate": ("Correct this to standard English: ", "\n---\nCorrected: "),
    "torchtune.data.SummarizeTemplate": ("Summarize this dialogue:\n", "\n---\nSummary:\n"),
    "torchtune.data.QuestionAnswerTemplate": ("Question: ", "\n\nAnswer: "),
}


@dataclass(frozen=True)
class _Builder:
    """The defaults of one of torchtune's data set builders. `columns` go by torchtune's names for a row's parts."""

    shape: str
    source: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    subset: str | None = None
    # Early releases had the task's wording in the data set.
    early_template: str | None = None
    # The `data_dir` that the builder passes.
    folder: str | None = None


_GRAMMAR, _SUMMARIZE, _QUESTION = _TASK_TEMPLATES
_STACK_EXCHANGE = _Builder(
    "two answers",
    "lvwerra/stack-exchange-paired",
    {"prompt": "question", "chosen": "response_j", "rejected": "response_k"},
    early_template=_QUESTION,
    folder="data/rl",
)
_DATA_SETS = {
    f"torchtune.datasets.{name}_dataset": builder
    for name, builder in {
        "alpaca": _Builder("alpaca", "tatsu-lab/alpaca"),
        "alpaca_cleaned": _Builder("alpaca", "yahma/alpaca-cleaned"),
        "instruct": _Builder("pair"),
        "grammar": _Builder("pair", "liweili/c4_200m", early_template=_GRAMMAR),
        "samsum": _Builder("pair", "Samsung/samsum", {"input": "dialogue", "output": "summary"}, None, _SUMMARIZE),
        "chat": _Builder("chat"),
        "slimorca": _Builder("chat", "Open-Orca/SlimOrca-Dedup", early_template=_LLAMA2),
        "text_completion": _Builder("text"),
        "wikitext": _Builder("text", "EleutherAI/wikitext_document_level", {"text": "page"}, "wikitext-103-v1"),
        "cnn_dailymail_articles": _Builder("text", "ccdv/cnn_dailymail", {"text": "article"}, "3.0.0"),
        "preference": _Builder("two chats"),
        "hh_rlhf_helpful": _Builder("two chats", "RLHFlow/HH-RLHF-Helpful-standard"),
        "stack_exchange_paired": _STACK_EXCHANGE,
        # Its name before 0.3.
        "stack_exchanged_paired": _STACK_EXCHANGE,
    }.items()
}

# For each shape of row, anytune's name for each of torchtune's parts.
_PARTS = {
    "alpaca": {"instruction": "instruction", "input": "input", "output": "response"},
    "pair": {"input": "prompt", "output": "response"},
    "chat": {"conversations": "messages"},
    "text": {"text": "text"},
    "two answers": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
    "two chats": {"chosen": "chosen", "rejected": "rejected"},
    "unknown": {},
}
_UNKNOWN = _Builder("unknown")
_EARLY_ALPACA_LENGTH = 512


def read_data(file: Translation, is_early: bool) -> None:
    """`is_early` is for a file from before torchtune 0.3, which changed the defaults of prompts and lengths."""
    listed = file.get("dataset")
    keys = [f"dataset.{index}" for index in range(len(listed))] if isinstance(listed, list) else ["dataset"]
    tokenizer = look_up(file, "tokenizer", _TOKENIZERS, unless=("chat_template",))
    data_sets = [DataSet(file, key) for key in keys]
    builders = [look_up(file, key, _DATA_SETS, unless=("data",)) or _UNKNOWN for key in keys]
    for data_set, builder in zip(data_sets, builders, strict=True):
        if builder is not _UNKNOWN:
            _source(data_set, builder)
        shape = _rows(data_set, builder)
        if shape != "text":
            _prompts(data_set, builder, shape, tokenizer, is_early)
        _length(data_set, shape, is_early)
    set_data(file, data_sets)
    # Without --data, an unknown builder has been refused already.
    file.unused("--data replaces these", *(f"{key}.*" for key, x in zip(keys, builders, strict=True) if x is _UNKNOWN))
    file.unused(FROM_THE_MODEL, "tokenizer._component_")
    file.unused("these are for chats, and the data has none", "tokenizer.prompt_template")
    file.only("collate_fn", ("torchtune.data.padded_collate_sft",), "anytune imports no code that a recipe names")


def _source(data_set: DataSet, builder: _Builder) -> None:
    file, key = data_set.translation, data_set.key
    source = "yahma/alpaca-cleaned" if file.boolean(f"{key}.use_clean") else builder.source
    if builder.subset:
        data_set.set(f"{key}.subset", subset=file.text(f"{key}.subset", builder.subset))
    data_set.locate(f"{key}.source", file.text(f"{key}.source", source), usual_folder=builder.folder)
    own = f"{key}._component_", f"{key}.use_clean"
    if "data" in file.flags:
        file.unused("--data replaces these", *own, f"{key}.subset")
    else:
        data_set.origins["data"][:0] = own
    file.only(f"{key}.filter_fn", (), "anytune imports no code that a recipe names. Filter the data first")
    read_packing(file, f"{key}.packed", "max_steps_per_epoch", "max_steps_per_epoch")
    file.unused(SPEED, *(f"{key}.{name}" for name in ("packed", "split_across_pack", "num_proc", "cache_dir")))


def _rows(data_set: DataSet, builder: _Builder) -> str:
    """Set the columns and what is trained, and return the shape of the rows."""
    file, key = data_set.translation, data_set.key
    is_alpaca = file.text(f"{key}.template", "").endswith("AlpacaInstructTemplate")
    shape = "alpaca" if is_alpaca else builder.shape
    if shape == "alpaca":
        data_set.worded_as_alpaca_by = f"{key}.{'template' if is_alpaca else '_component_'}"
    parts, keys = _PARTS[shape], [f"{key}.column_map"]
    # A built-in data set's columns say nothing of the data that replaces it, and a column_map replaces them all.
    names = {} if "data" in file.flags or file.mapping(keys[0]) else dict(builder.columns)
    names |= {part: file.text(f"{key}.column_map.{part}", part) for part in file.mapping(keys[0])}
    if not names.keys() <= parts.keys():
        file.refuse(keys[0], f"it should name only {', '.join(parts)}", ("columns",))
    if shape == "text":
        keys.append(f"{key}.column")
        names["text"] = file.text(keys[-1], names.get("text", "text"))
        file.only(f"{key}.add_eos", (True,), "anytune ends every text with the end token")
    elif shape == "chat":
        keys += [f"{key}.conversation_column", f"{key}.conversation_style"]
        usual = "messages" if file.text(keys[2]) == "openai" else "conversations"
        names["conversations"] = file.text(keys[1], names.get("conversations", usual))
    # Alpaca's input is optional, unless the file names it.
    columns = {
        ours: names.get(part, part)
        for part, ours in parts.items()
        if part in names or (shape, part) != ("alpaca", "input")
    }
    if columns and (names or shape != "alpaca"):
        data_set.set(*keys, columns=columns)
    if "chosen" in parts:
        file.unused("a pair's prompt cancels out of DPO's loss, whatever these say", f"{key}.train_on_input")
    elif shape != "text":
        trains_all = file.boolean(f"{key}.train_on_input", builder.shape == "alpaca")
        data_set.set(f"{key}.train_on_input", train_on="all" if trains_all else "assistant")
    if shape != "text":
        data_set.set(f"{key}.new_system_prompt", system=file.text(f"{key}.new_system_prompt"))
        if shape in ("chat", "two chats") and data_set.settings["system"]:
            why = "it replaces a chat's own system prompt, and anytune gives one only to chats without"
            file.refuse(f"{key}.new_system_prompt", why, ("system",))
    return shape


def _prompts(data_set: DataSet, builder: _Builder, shape: str, tokenizer: _Tokenizer | None, is_early: bool) -> None:
    file = data_set.translation
    if is_early and not file.has("tokenizer.prompt_template"):
        key = f"{data_set.key}.{'chat_format' if shape == 'chat' else 'template'}"
        prompt = file.get(key, builder.early_template)
    else:
        key = "tokenizer.prompt_template"
        prompt = file.get(key) if file.has(key) else tokenizer and tokenizer.prompt_template
    template, name = tokenizer and tokenizer.template, str(prompt)
    name = f"torchtune.data.{name}" if f"torchtune.data.{name}" in _TASK_TEMPLATES else name
    around = _TASK_TEMPLATES.get(name)
    if isinstance(prompt, dict) and prompt.keys() == {"user"} and len(file.names(f"{key}.user", ())) == 2:
        around = prompt["user"]
    if name in _CHAT_TEMPLATES and template == "bare":
        template = _CHAT_TEMPLATES[name]
    elif around and "prompt" in _PARTS[shape].values():
        columns = data_set.settings["columns"]
        before, after = (text.replace("{", "{{").replace("}", "}}") for text in around)
        columns["prompt"] = f"{before}{{{columns['prompt']}}}{after}"
        data_set.set(key, columns=columns)
    elif prompt is not None and not name.endswith("AlpacaInstructTemplate"):
        file.refuse(key, "anytune has no template that writes this for these rows", ("chat_template",))
    # The alpaca template writes the same text as bare does here, and lets `anytune chat` write it too.
    template = "alpaca" if (template, shape) == ("bare", "alpaca") else template
    origin = f"{data_set.key}._component_" if template == "alpaca" else "tokenizer._component_"
    data_set.set(origin, key, chat_template=template)


def _length(data_set: DataSet, shape: str, is_early: bool) -> None:
    file, key = data_set.translation, data_set.key
    # Files with use_clean are older than the default limit on Alpaca rows.
    is_limited = is_early and shape == "alpaca" and not file.has(f"{key}.use_clean")
    usual = file.whole("tokenizer.max_seq_len", _EARLY_ALPACA_LENGTH if is_limited else None)
    length = file.whole(f"{key}.max_seq_len") if file.has(f"{key}.max_seq_len") else usual
    data_set.set(f"{key}.max_seq_len", "tokenizer.max_seq_len", max_length=length)
    # Without a length torchtune cuts nothing, and neither does anytune.
    if shape == "text" and length is not None:
        file.set(f"{key}.max_seq_len", "tokenizer.max_seq_len", long_text="cut")
    elif shape == "text":
        file.differs("a long text is split into several rows")


def look_up(
    file: Translation, key: str, table: Mapping[str, _Meaning], unless: Collection[str] = ()
) -> _Meaning | None:
    """The table's entry for a section's `_component_`. None if there is no such section, or if it is refused."""
    if not file.mapping(key):
        return None
    name = file.text(f"{key}._component_", "")
    if name not in table:
        why = f"anytune has nothing like it, and imports no code that a recipe names.{if_misspelt(name, table, 0.95)}"
        file.refuse(f"{key}._component_", why.removesuffix("."), unless)
    return table.get(name)
