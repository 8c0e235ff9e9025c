"""Axolotl's data sets, chat templates and tokens."""

import re

from anytune.recipe.foreign.data_sets import DataSet, set_data
from anytune.recipe.foreign.translation import SPEED, Translation

_TEMPLATES = {"chatml": "chatml", "llama3": "llama3", "gemma": "gemma", "mistral_v1": "mistral"}
# The `conversation` of the type `sharegpt`, which later releases dropped.
_TEMPLATES |= {"llama-3": "llama3", "llama-2": "llama2", "mistral": "mistral", "vicuna_v1.1": "vicuna"}
# These are copies of a family's own template.
_OF_A_FAMILY = re.compile(r"(mistral_v|gemma\d|llama\d|phi_|qwen|deepseek_|cohere|command_|jamba|falcon_|nemotron).*")
# What our templates add to a tokenizer. The last becomes its end token.
_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
}
# Files often repeat the tokens that their model has anyway.
_USUAL_TOKENS = (
    *("<s>", "</s>", "<unk>", "<bos>", "<eos>", "<|endoftext|>"),
    *("<|begin_of_text|>", "<|end_of_text|>", *(tokens[-1] for tokens in _TOKENS.values())),
)
_CHAT_TYPES = ("chat_template", "sharegpt")
_HELD_OUT_SPLITS = ("test", "validation")
_USUAL_ROLES = {"user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "system": {"system"}}
_USUAL_ROLES |= {"tool": {"tool"}}


def read_data(read: Translation) -> None:
    data_sets = _data_sets(read, "datasets", "data")
    set_data(read, data_sets)
    _held_out(read, data_sets)
    trains_all = read.boolean("train_on_inputs")
    read.set("train_on_inputs", train_on="all" if trains_all else "assistant")
    if not data_sets or any(read.get(f"{x.key}.type") in _CHAT_TYPES for x in data_sets):
        read.copy("default_system_message", "system", read.text)
    read.unused("these are for chats, and the data has none", "default_system_message")
    read.set("chat_template_kwargs", template_args=read.mapping("chat_template_kwargs") or None)
    if not data_sets:
        read.set("chat_template", "chat_template_jinja", chat_template=_template(read, ""))
    read.unused("these are for the type chat_template, which no data set has", "chat_template", "chat_template_jinja")
    read.copy("sequence_len", "max_length", read.whole, 512)
    read.only("excess_length_strategy", ("truncate",), "anytune cuts a row that is too long")
    if read.get("excess_length_strategy") is None:
        read.differs("a row that is too long is cut and reported, and not dropped")
    _tokens(read)


def _data_sets(read: Translation, key: str, ours: str) -> list[DataSet]:
    listed = read.get(key, [])
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        read.refuse(key, "it should be a list of entries with a path and a type", (ours,))
        return []
    data_sets = [DataSet(read, f"{key}.{index}") for index in range(len(listed))]
    for data_set in data_sets:
        entry = data_set.key
        data_set.locate(f"{entry}.path", read.text(f"{entry}.path"), ours, is_axolotl=True)
        kind = read.get(f"{entry}.type")
        if kind in _CHAT_TYPES:
            _chat(data_set)
        elif kind in ("alpaca", "alpaca:instruct"):
            data_set.set(f"{entry}.type", chat_template="alpaca")
        elif kind == "completion":
            data_set.set(f"{entry}.type", f"{entry}.field", columns={"text": read.text(f"{entry}.field", "text")})
            read.differs("a long text is cut, and does not go on in further rows")
        elif isinstance(kind, dict):
            _own_format(data_set)
        else:
            why = "anytune reads the types chat_template, sharegpt, alpaca and completion, and formats of your own"
            read.refuse(f"{entry}.type", why, ("columns", ours))
        read.only(f"{entry}.shards", (1,), "anytune reads all rows, or the first", ("max_rows",))
        read.unused("a file's name and content settle these", f"{entry}.ds_type")
        read.unused(SPEED, f"{entry}.preprocess_shards")
        read.only(f"{entry}.trust_remote_code", (False,), "anytune runs no data set's code", (ours,))
    return data_sets


def _chat(data_set: DataSet) -> None:
    read, key = data_set.translation, data_set.key
    is_old = read.get(f"{key}.type") == "sharegpt"
    keys = [f"{key}.type", f"{key}.field_messages"]
    columns = {"messages": read.text(keys[1], "conversations" if is_old else "messages")}
    for part in ("role", "content"):
        keys += [f"{key}.message_property_mappings.{part}", f"{key}.message_field_{part}"]
        if name := read.text(keys[-2], read.text(keys[-1])):
            columns[part] = name
    if (tools := read.text(f"{key}.field_tools", "tools")) != "tools":
        columns["tools"] = tools
    data_set.set(*keys, f"{key}.field_tools", columns=columns)
    own = [f"{key}.chat_template", f"{key}.chat_template_jinja", f"{key}.conversation"]
    if is_old:
        # The file's template stood in for a conversation that was not named.
        named_by = own[2] if read.get(own[2]) else "chat_template"
        template = _named(read, named_by, read.text(named_by, "vicuna_v1.1"))
        if template == "chatml" and "chat_template" not in read.flags:
            data_set.set("default_system_message", system="You are a helpful assistant.")
    else:
        template = _template(read, f"{key}." if any(map(read.get, own[:2])) else "")
    data_set.set(*own, "chat_template", "chat_template_jinja", chat_template=template)

    roles = {role: set(read.names(f"{key}.roles.{role}", ())) for role in read.mapping(f"{key}.roles")}
    if not all(names <= _USUAL_ROLES.get(role, set()) for role, names in roles.items()):
        read.refuse(f"{key}.roles", "anytune knows only the usual names of roles. Rename them in the data")
    if not set(read.names(f"{key}.roles_to_train", ["assistant"]) or [""]) <= _USUAL_ROLES["assistant"]:
        read.refuse(f"{key}.roles_to_train", "anytune trains answers, or everything", ("train_on",))
    read.unused("these ask for what anytune does anyway", f"{key}.roles", f"{key}.roles_to_train")
    read.unused("anytune finds reasoning between think tags by itself", f"{key}.split_thinking")
    for name, usual, why in (
        ("train_on_eos", ("turn",), "anytune trains the end of each answer"),
        ("train_on_eot", ("turn",), "anytune trains the end of each answer"),
        ("drop_system_message", (False,), "anytune keeps a chat's system prompt"),
        ("field_thinking", ("reasoning_content", "thinking", "reasoning"), "anytune reads reasoning_content"),
        ("message_field_training", ("weight", "train", "loss"), "anytune reads a turn's weight, train or loss"),
        ("message_field_training_detail", (), "anytune trains whole turns"),
    ):
        read.only(f"{key}.{name}", usual, why)


def _template(read: Translation, holder: str) -> str | None:
    name, jinja = read.text(f"{holder}chat_template"), read.text(f"{holder}chat_template_jinja")
    if jinja is None or name not in ("jinja", None):
        return _named(read, f"{holder}chat_template", name or "tokenizer_default")
    if re.search(r"\{[{%]", jinja):
        read.refuse(f"{holder}chat_template_jinja", "anytune reads a template from a file", ("chat_template",))
        return None
    return jinja


def _named(read: Translation, key: str, name: str) -> str | None:
    if name in _TEMPLATES or name == "tokenizer_default" or "chat_template" in read.flags:
        return _TEMPLATES.get(name)
    if _OF_A_FAMILY.fullmatch(name) or name.startswith("tokenizer_default_fallback_"):
        read.differs(f"'{name}' stands for the model's own template")
    elif name == "alpaca":
        read.differs("the alpaca template starts with Alpaca's preamble")
        return name
    else:
        read.refuse(key, "anytune has no template of that name", ("chat_template",))
    return None


def _own_format(data_set: DataSet) -> None:
    """A prompt that the file words itself, with the answer straight after it."""
    read, key = data_set.translation, f"{data_set.key}.type"
    fields = {name: read.text(f"{key}.field_{name}", name) for name in ("instruction", "input", "output", "system")}
    plain, with_input = read.text(f"{key}.no_input_format"), read.text(f"{key}.format")
    has_input = "{input}" in with_input if with_input else read.get(f"{key}.field_input") is not None
    wording = (with_input or "{instruction} {input} ") if has_input else plain or with_input or "{instruction} "
    if has_input or (plain and with_input and plain != with_input):
        read.differs("one format serves all rows, whether or not they have an input")
    read.differs("a prompt and its answer are tokenised as one text")
    prompt = re.sub(r"\{(instruction|input)\}", lambda match: f"{{{fields[match[1]]}}}", wording)
    columns = {"prompt": prompt, "response": fields["output"]}
    frame, system = read.text(f"{key}.system_format", "{system}"), read.text(f"{key}.system_prompt")
    # A column called system is found where there is one, and a column that is named must be there.
    if fields["system"] != "system" or (frame != "{system}" and not system):
        columns["system"] = frame.replace("{system}", f"{{{fields['system']}}}")
        if frame != "{system}":
            read.differs("system_format is also written around a system prompt that is empty")
    elif frame != "{system}":
        read.differs("system_format is written around system_prompt, and not around a row's own system prompt")
    if system:
        data_set.set(f"{key}.system_prompt", f"{key}.system_format", system=frame.replace("{system}", system))
    names = *(f"field_{name}" for name in fields), "format", "no_input_format", "system_prompt", "system_format"
    keys = [f"{key}.{name}" for name in names]
    data_set.set(*keys, columns=columns)
    data_set.set(f"{key}.format", chat_template="bare")


def _held_out(read: Translation, training: list[DataSet]) -> None:
    """They are read with the training data's settings, so they must ask for no others."""
    held_out = _data_sets(read, "test_datasets", "eval_data")
    for data_set in held_out:
        for name, value in data_set.settings.items():
            # anytune takes a held-out data set's validation or test split by itself.
            usual = (None, *_HELD_OUT_SPLITS) if name == "split" else [x.settings.get(name) for x in training]
            is_found = name == "columns" and data_set.has_usual_columns
            if value not in usual and not is_found and not (name == "chat_template" and name in read.flags):
                why = f"held-out rows cannot have a {name} of their own"
                read.refuse(data_set.key, why, ("eval_data", "eval_split"))
        if any(x.data == data_set.data and x.settings.get("split") in _HELD_OUT_SPLITS for x in training if x.data):
            why = "anytune would hold out its validation or test split, and one of those is trained on"
            read.refuse(f"{data_set.key}.path", why, ("eval_data", "eval_split"))
        read.set(*data_set.origins.pop("data", [data_set.key]), eval_data=data_set.data or None)
        reason = "held-out rows are read as the training rows are, from a validation or else a test split"
        read.unused(reason, *(key for keys in data_set.origins.values() for key in keys))
    if names := [name for data_set in held_out for name in data_set.data]:
        read.values["eval_data"] = names


def _tokens(read: Translation) -> None:
    added = _TOKENS.get(read.flags.get("chat_template", read.values.get("chat_template")), [])
    why = "anytune adds only the tokens of the templates chatml, llama3 and gemma"
    for key in ("tokens", "special_tokens.additional_special_tokens"):
        if not set(read.names(key, ())) <= set(added):
            read.refuse(key, why)
        read.unused("the chat template adds these", key)
    if added[-1:] == [read.text("special_tokens.eos_token")]:
        read.unused("the chat template adds these", "special_tokens.eos_token")
    for key in ("special_tokens.bos_token", "special_tokens.eos_token", "special_tokens.unk_token"):
        if read.text(key) not in (None, *_USUAL_TOKENS):
            read.refuse(key, why)
        read.unused("the tokenizer's own tokens are used, which as a rule are these", key)
    if (end := read.text("special_tokens.eos_token")) and added[-1:] != [end]:
        own = f"the template's {added[-1]}" if added else f"the tokenizer's own, even if that is not {end}"
        read.differs(f"the end token is {own}")
    read.unused("anytune pads nothing, and does not need these", "special_tokens.pad_token")
