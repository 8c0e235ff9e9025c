"""torchtune's data sets, and the prompts that its tokenizers write around their rows."""

from anytune.recipe.foreign import torchtune_components as known
from anytune.recipe.foreign.data_sets import DataSet, read_packing, set_data
from anytune.recipe.foreign.torchtune_components import Builder, look_up
from anytune.recipe.foreign.translation import SPEED, Translation

# For each shape, our name for each of their parts.
_PARTS = {
    "alpaca": {"instruction": "instruction", "input": "input", "output": "response"},
    "pair": {"input": "prompt", "output": "response"},
    "chat": {"conversations": "messages"},
    "text": {"text": "text"},
    "unknown": {},
}
_UNKNOWN = Builder("unknown")
_EARLY_ALPACA_LENGTH = 512


def read_data(read: Translation, is_early: bool) -> None:
    listed = read.get("dataset")
    keys = [f"dataset.{index}" for index in range(len(listed))] if isinstance(listed, list) else ["dataset"]
    tokenizer = look_up(read, "tokenizer", known.TOKENIZERS, unless=("chat_template",))
    data_sets = [DataSet(read, key) for key in keys]
    builders = [look_up(read, key, known.DATA_SETS, unless=("data",)) or _UNKNOWN for key in keys]
    for data_set, builder in zip(data_sets, builders, strict=True):
        if builder is not _UNKNOWN:
            _source(data_set, builder)
        shape = _rows(data_set, builder)
        if shape != "text":
            _prompts(data_set, builder, shape, tokenizer, is_early)
        _length(data_set, shape, is_early)
    set_data(read, data_sets)
    # Without --data, these have been refused.
    read.unused("--data replaces these", *(f"{key}.*" for key, x in zip(keys, builders, strict=True) if x is _UNKNOWN))
    read.unused("the model's own files settle these", "tokenizer._component_")
    read.unused("these are for chats, and the data has none", "tokenizer.prompt_template")
    read.only("collate_fn", ("torchtune.data.padded_collate_sft",), "anytune imports no code that a recipe names")


def _source(data_set: DataSet, builder: Builder) -> None:
    read, key = data_set.translation, data_set.key
    source = "yahma/alpaca-cleaned" if read.boolean(f"{key}.use_clean") else builder.source
    if builder.subset:
        data_set.set(f"{key}.subset", subset=read.text(f"{key}.subset", builder.subset))
    data_set.locate(f"{key}.source", read.text(f"{key}.source", source))
    own = f"{key}._component_", f"{key}.use_clean"
    if "data" in read.flags:
        read.unused("--data replaces these", *own, f"{key}.subset")
    else:
        data_set.origins["data"][:0] = own
    read.only(f"{key}.filter_fn", (), "anytune imports no code that a recipe names. Filter the data first")
    read_packing(read, f"{key}.packed", "max_steps_per_epoch", "max_steps_per_epoch")
    read.unused(SPEED, *(f"{key}.{name}" for name in ("packed", "split_across_pack", "num_proc", "cache_dir")))


def _rows(data_set: DataSet, builder: Builder) -> str:
    """Sets the columns and what is trained, and returns the shape."""
    read, key = data_set.translation, data_set.key
    is_alpaca = read.text(f"{key}.template", "").endswith("AlpacaInstructTemplate")
    shape = "alpaca" if is_alpaca else builder.shape
    if shape == "alpaca":
        data_set.worded_as_alpaca_by = f"{key}.{'template' if is_alpaca else '_component_'}"
    parts, keys = _PARTS[shape], [f"{key}.column_map"]
    # A built-in data set's columns say nothing of the data that replaces it.
    names = {} if "data" in read.flags else dict(builder.columns)
    names |= {part: read.text(f"{key}.column_map.{part}", part) for part in read.mapping(keys[0])}
    if not names.keys() <= parts.keys():
        read.refuse(keys[0], f"it should name only {', '.join(parts)}", ("columns",))
    if shape == "text":
        keys.append(f"{key}.column")
        names["text"] = read.text(keys[-1], names.get("text", "text"))
        read.only(f"{key}.add_eos", (True,), "anytune ends every text with the end token")
    elif shape == "chat":
        keys += [f"{key}.conversation_column", f"{key}.conversation_style"]
        usual = "messages" if read.text(keys[2]) == "openai" else "conversations"
        names["conversations"] = read.text(keys[1], names.get("conversations", usual))
    # Alpaca's input is optional, unless the file names it.
    columns = {
        ours: names.get(part, part)
        for part, ours in parts.items()
        if part in names or (shape, part) != ("alpaca", "input")
    }
    if columns and (names or shape != "alpaca"):
        data_set.set(*keys, columns=columns)
    if shape != "text":
        trains_all = read.boolean(f"{key}.train_on_input", builder.shape == "alpaca")
        data_set.set(f"{key}.train_on_input", train_on="all" if trains_all else "assistant")
        data_set.set(f"{key}.new_system_prompt", system=read.text(f"{key}.new_system_prompt"))
        if shape == "chat" and data_set.settings["system"]:
            why = "it replaces a chat's own system prompt, and anytune gives one only to chats without"
            read.refuse(f"{key}.new_system_prompt", why, ("system",))
    return shape


def _prompts(
    data_set: DataSet, builder: Builder, shape: str, tokenizer: known.Tokenizer | None, is_early: bool
) -> None:
    read = data_set.translation
    if is_early and not read.has("tokenizer.prompt_template"):
        key = f"{data_set.key}.{'chat_format' if shape == 'chat' else 'template'}"
        prompt = read.get(key, builder.early_template)
    else:
        key = "tokenizer.prompt_template"
        prompt = read.get(key) if read.has(key) else tokenizer and tokenizer.prompt_template
    template, name = tokenizer and tokenizer.template, str(prompt)
    name = f"torchtune.data.{name}" if f"torchtune.data.{name}" in known.TASK_TEMPLATES else name
    around = known.TASK_TEMPLATES.get(name)
    if isinstance(prompt, dict) and prompt.keys() == {"user"} and len(read.names(f"{key}.user", ())) == 2:
        around = prompt["user"]
    if name in known.CHAT_TEMPLATES and template == "bare":
        template = known.CHAT_TEMPLATES[name]
    elif around and shape == "pair":
        columns = data_set.settings["columns"]
        before, after = (text.replace("{", "{{").replace("}", "}}") for text in around)
        columns["prompt"] = f"{before}{{{columns['prompt']}}}{after}"
        data_set.set(key, columns=columns)
    elif prompt is not None and not name.endswith("AlpacaInstructTemplate"):
        read.refuse(key, "anytune has no template that writes this for these rows", ("chat_template",))
    # The same text, which `anytune chat` can write too.
    template = "alpaca" if (template, shape) == ("bare", "alpaca") else template
    origin = f"{data_set.key}._component_" if template == "alpaca" else "tokenizer._component_"
    data_set.set(origin, key, chat_template=template)


def _length(data_set: DataSet, shape: str, is_early: bool) -> None:
    read, key = data_set.translation, data_set.key
    # The form with use_clean is older than the limit.
    is_limited = is_early and shape == "alpaca" and not read.has(f"{key}.use_clean")
    usual = read.whole("tokenizer.max_seq_len", _EARLY_ALPACA_LENGTH if is_limited else None)
    length = read.whole(f"{key}.max_seq_len") if read.has(f"{key}.max_seq_len") else usual
    data_set.set(f"{key}.max_seq_len", "tokenizer.max_seq_len", max_length=length)
    # Without a length torchtune cuts nothing, and neither does anytune.
    if shape == "text" and length is not None:
        read.set(f"{key}.max_seq_len", "tokenizer.max_seq_len", long_text="cut")
    elif shape == "text":
        read.differs("a long text goes on in further rows")
