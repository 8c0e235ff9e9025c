"""Translates an Axolotl recipe's data sets, their chat templates, and the tokens that the file adds."""

import re
from collections.abc import Callable

from anytune.recipe.foreign.translation import ALREADY_SO, SPEED, DataSet, Translation, set_data

_CHAT_TYPES = ("chat_template", "sharegpt")
_HELD_OUT_SPLITS = ("test", "validation")
_USUAL_ROLES = {"user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "system": {"system"}}
_USUAL_ROLES |= {"tool": {"tool"}}
# The keys by which a turn may say whether it is trained, and which anytune's reader honours.
_TURN_MARKS, _TURN_DETAILS = ("train", "training", "weight", "loss", "loss_scale"), ("train_detail", "training_detail")
# Separates a column template's alternatives, of which a row takes the first whose columns it has.
OR_ELSE = "{|}"

# anytune's `chat_template` for each of Axolotl's. A family's name is later checked against the model's own template.
TEMPLATES = {
    **{name: name for name in ("chatml", "llama3", "llama4", "gemma", "qwen3", "jamba", "exaone", "exaone4")},
    **dict.fromkeys(("gemma3", "gemma3n"), "gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_unified"), "gemma4"),
    **dict.fromkeys(("phi_3", "phi_35"), "phi3"),
    **dict.fromkeys(("mistral_v1", "inst"), "mistral"),
    **dict.fromkeys(("mistral_v3_tekken", "pixtral"), "mistral-tekken"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek"),
    **dict.fromkeys(("cohere", "aya"), "cohere"),
    **dict.fromkeys(("command_a", "command_a_tool_use", "command_a_rag"), "command-a"),
    # Axolotl's alpaca template has no preamble.
    "alpaca": "instruct",
    "falcon_h1": "falcon-h1",
    "llama3_2_vision": "llama3.2",
    "mistral_v2v3": "mistral-v3",
    "mistral_v7_tekken": "mistral-small3",
    "nemotron_h": "chatml",
    "phi_4": "phi4-reasoning",
    "qwen_25": "qwen2.5",
    "qwen2_vl": "qwen2-vl",
    "qwen3_5": "qwen3",
}
# The `conversation` of the type `sharegpt`, which later releases dropped.
_CONVERSATIONS = TEMPLATES | {"llama-3": "llama3", "llama-2": "llama2", "vicuna_v1.1": "vicuna"}
_CONVERSATIONS |= {name: name for name in ("mistral", "alpaca", "zephyr")}
_MODELS_OWN = "tokenizer_default"
# The tokens that anytune's templates add to a tokenizer. The last becomes the end token.
_CHATML, _GEMMA = ["<|im_start|>", "<|im_end|>"], ["<start_of_turn>", "<end_of_turn>"]
_TOKENS = {"chatml": _CHATML, "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "gemma": _GEMMA}
# These templates add their tokens only if the model's own template is not used.
_TOKENS_IF_WRITTEN = {f"own_or_{name}": tokens for name, tokens in _TOKENS.items()}
_TOKENS_IF_WRITTEN |= {"qwen3": _CHATML, "qwen2.5": _CHATML, "gemma3": _GEMMA}
# Files often repeat the tokens that their model has anyway.
_USUAL_TOKENS = ("<s>", "<unk>", "<bos>", "<|endoftext|>", "<|begin_of_text|>")

# Translates a data set's `type`. The text is anytune's key whose flag would replace that data set.
_TypeReader = Callable[[DataSet, str], None]


def read_supervised_data(file: Translation) -> None:
    data_sets = read_data(file, _read_type)
    trains_all = file.boolean("train_on_inputs")
    file.set("train_on_inputs", train_on="all" if trains_all else "assistant")
    if not data_sets or any(file.get(f"{x.key}.type") in _CHAT_TYPES for x in data_sets):
        file.copy("default_system_message", "system", file.text)
    file.unused("these are for chats, and the data has none", "default_system_message")
    file.set("chat_template_kwargs", template_args=file.mapping("chat_template_kwargs") or None)


def read_data(file: Translation, read_type: _TypeReader) -> list[DataSet]:
    """Translate what supervised and preference data have in common, and return the data sets that are trained on."""
    data_sets = _data_sets(file, "datasets", "data", read_type)
    set_data(file, data_sets)
    _held_out(file, data_sets, _data_sets(file, "test_datasets", "eval_data", read_type))
    if not data_sets:
        file.set("chat_template", "chat_template_jinja", chat_template=template_of(file, ""))
    file.unused("these are for the type chat_template, which no data set has", "chat_template", "chat_template_jinja")
    file.copy("sequence_len", "max_length", file.whole, 512)
    # Axolotl splits only rows of the type completion, as anytune splits plain text by default.
    if (strategy := file.text("excess_length_strategy", "drop").lower()) in ("drop", "truncate"):
        file.set("excess_length_strategy", long_rows="drop" if strategy == "drop" else "cut")
    else:
        file.refuse("excess_length_strategy", "anytune cuts or drops a row that is too long", ("long_rows",))
    _added_tokens(file)
    return data_sets


def _data_sets(file: Translation, key: str, ours: str, read_type: _TypeReader) -> list[DataSet]:
    listed = file.get(key, [])
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        file.refuse(key, "it should be a list of entries with a path and a type", (ours,))
        return []
    data_sets = [DataSet(file, f"{key}.{index}") for index in range(len(listed))]
    for data_set in data_sets:
        entry = data_set.key
        data_set.locate(f"{entry}.path", file.text(f"{entry}.path"), ours)
        read_type(data_set, ours)
        file.only(f"{entry}.shards", (1,), "anytune reads all rows, or the first", ("max_rows",))
        file.unused("a file's name and content settle these", f"{entry}.ds_type")
        file.unused(SPEED, f"{entry}.preprocess_shards")
        file.only(f"{entry}.trust_remote_code", (False,), "anytune runs no data set's code", (ours,))
    return data_sets


def _read_type(data_set: DataSet, replaced_by: str) -> None:
    file, entry = data_set.translation, data_set.key
    kind = file.get(f"{entry}.type")
    if kind in _CHAT_TYPES:
        _chat(data_set)
    elif kind in ("alpaca", "alpaca:instruct"):
        data_set.set(f"{entry}.type", chat_template="alpaca")
        data_set.worded_as_alpaca_by = f"{entry}.type"
    elif kind == "completion":
        data_set.set(f"{entry}.type", f"{entry}.field", columns={"text": file.text(f"{entry}.field", "text")})
    elif isinstance(kind, dict):
        _own_format(data_set)
    else:
        why = "anytune reads the types chat_template, sharegpt, alpaca and completion, and formats of your own"
        file.refuse(f"{entry}.type", why, ("columns", replaced_by))


def turn_keys(file: Translation, entry: str) -> tuple[list[str], dict[str, str]]:
    """The data set's keys that name a turn's role and content, and the `columns` that they give."""
    keys, columns = [], {}
    for part in ("role", "content"):
        keys += [f"{entry}.message_property_mappings.{part}", f"{entry}.message_field_{part}"]
        if name := file.text(keys[-2], file.text(keys[-1])):
            columns[part] = name
    return keys, columns


def read_roles(file: Translation, entry: str) -> None:
    roles = {role: set(file.names(f"{entry}.roles.{role}", ())) for role in file.mapping(f"{entry}.roles")}
    if not all(names <= _USUAL_ROLES.get(role, set()) for role, names in roles.items()):
        file.refuse(f"{entry}.roles", "anytune knows only the usual names of roles. Rename them in the data")
    file.unused(ALREADY_SO, f"{entry}.roles")


def _chat(data_set: DataSet) -> None:
    file, key = data_set.translation, data_set.key
    is_sharegpt = file.get(f"{key}.type") == "sharegpt"
    keys, of_turns = turn_keys(file, key)
    columns = {"messages": file.text(f"{key}.field_messages", "conversations" if is_sharegpt else "messages")}
    columns |= of_turns
    if (tools := file.text(f"{key}.field_tools", "tools")) != "tools":
        columns["tools"] = tools
    data_set.set(f"{key}.type", f"{key}.field_messages", *keys, f"{key}.field_tools", columns=columns)
    own = [f"{key}.chat_template", f"{key}.chat_template_jinja", f"{key}.conversation"]
    if is_sharegpt:
        template = _conversation_of(file, key)
        if template == "chatml" and "chat_template" not in file.flags:
            data_set.set("default_system_message", system="You are a helpful assistant.")
    else:
        template = template_of(file, f"{key}." if any(map(file.get, own[:2])) else "")
    data_set.set(*own, "chat_template", "chat_template_jinja", chat_template=template)
    read_roles(file, key)
    file.unused("anytune finds reasoning between <think> tags by itself, and keeps other tags", f"{key}.split_thinking")
    file.only(f"{key}.drop_system_message", (False,), "anytune keeps a chat's system prompt")
    fields = ("reasoning_content", "thinking", "reasoning")
    file.only(f"{key}.field_thinking", fields, "anytune reads reasoning_content. Rename it in the data")
    _trained_turns(file, key)


def _trained_turns(file: Translation, key: str) -> None:
    for name, usual in (("message_field_training", _TURN_MARKS), ("message_field_training_detail", _TURN_DETAILS)):
        file.only(f"{key}.{name}", usual, f"anytune reads a turn's {' or '.join(usual)}. Rename it in the data")
    # With train_on_inputs, Axolotl trains every role's turns, and so their ends.
    trains_all, roles = file.boolean("train_on_inputs"), file.names(f"{key}.roles_to_train", ["assistant"])
    if not trains_all and not (roles and set(roles) <= _USUAL_ROLES["assistant"]):
        why = "anytune trains either everything, or each answer that is not marked 'train: false'"
        file.refuse(f"{key}.roles_to_train", why, ("train_on",))
    file.unused(ALREADY_SO, f"{key}.roles_to_train")
    endings = ("turn", "all") if trains_all else ("turn",)
    for name in ("train_on_eos", "train_on_eot"):
        file.only(f"{key}.{name}", endings, "anytune trains the end of each turn that it trains")


def _own_format(data_set: DataSet) -> None:
    """Translate a data set whose `type` is a prompt format of the user's own, with the answer straight after it."""
    file, key = data_set.translation, f"{data_set.key}.type"
    fields = {name: file.text(f"{key}.field_{name}", name) for name in ("instruction", "input", "output", "system")}

    def with_columns(wording: str) -> str:
        return re.sub(r"\{(instruction|input|system)\}", lambda match: f"{{{fields[match[1]]}}}", wording)

    with_input, plain = file.text(f"{key}.format", "{instruction} {input} "), file.text(f"{key}.no_input_format")
    if "{input}" in with_input:
        wording = with_input + OR_ELSE + (plain or "{instruction} ")
    else:
        wording = plain or with_input
        if wording != with_input and file.get(f"{key}.field_input"):
            file.refuse(f"{key}.format", "it differs from no_input_format, and has no {input}", ("columns",))
    file.differs("a prompt and its answer are tokenised as one text")
    columns = {"prompt": with_columns(wording), "response": fields["output"]}
    frame, system = file.text(f"{key}.system_format", "{system}"), file.text(f"{key}.system_prompt")
    # A column called system is found by itself. A row without one gets system_prompt.
    if with_columns(frame) != "{system}":
        columns["system"] = with_columns(frame) + OR_ELSE
    if system:
        data_set.set(f"{key}.system_prompt", f"{key}.system_format", system=frame.replace("{system}", system))
    names = *(f"field_{name}" for name in fields), "format", "no_input_format", "system_prompt", "system_format"
    data_set.set(*(f"{key}.{name}" for name in names), columns=columns)
    data_set.set(f"{key}.format", chat_template="bare")


def _held_out(file: Translation, training: list[DataSet], held_out: list[DataSet]) -> None:
    """Translate `test_datasets`. anytune reads them with the training data's settings, apart from an entry's keys."""
    for data_set in held_out:
        for name, value in list(data_set.settings.items()):
            # anytune takes a held-out data set's validation or test split by itself.
            usual = (None, *_HELD_OUT_SPLITS) if name == "split" else [x.settings.get(name) for x in training]
            is_found = name == "columns" and data_set.has_usual_columns
            # The recipe's max_rows does not apply to held-out rows.
            if (value in usual and name != "max_rows") or is_found or (name == "chat_template" and name in file.flags):
                continue
            if data_set.can_keep(name):
                if name == "max_rows":
                    data_set.own.setdefault("split", data_set.settings.get("split") or "train")
                data_set.keep(name)
            else:
                why = f"held-out rows cannot have a {name} of their own"
                file.refuse(data_set.key, why, ("eval_data", "eval_split"))
        trained = [(x.settings | x.own).get("split") for x in training if x.data and x.data == data_set.data]
        if "split" not in data_set.own and any(str(x).partition("[")[0] in _HELD_OUT_SPLITS for x in trained):
            why = "anytune would hold out its validation or test split, and one of those is trained on"
            file.refuse(f"{data_set.key}.path", why, ("eval_data", "eval_split"))
        file.set(*data_set.origins.pop("data", [data_set.key]), eval_data=data_set.entries or None)
        reason = "held-out rows are read as the training rows are, from a validation or else a test split"
        file.unused(reason, *(key for keys in data_set.origins.values() for key in keys))
    if names := [entry for data_set in held_out for entry in data_set.entries]:
        file.values["eval_data"] = names


def template_of(file: Translation, prefix: str) -> str | None:
    """The chat template, or None for the model's own. `prefix` is a data set's key and a dot, or empty for the file."""
    name, jinja = file.text(f"{prefix}chat_template"), file.text(f"{prefix}chat_template_jinja")
    if name != "jinja" and (name or not jinja):
        return _template_named(file, f"{prefix}chat_template", name or _MODELS_OWN, TEMPLATES)
    if not (text := jinja or file.text("chat_template_jinja")):
        file.refuse(f"{prefix}chat_template_jinja", "chat_template is jinja, which needs it", ("chat_template",))
    return text or None


def _conversation_of(file: Translation, entry: str) -> str | None:
    """The chat template of a data set of the type `sharegpt`: its `conversation`, or else the file's template."""
    key = f"{entry}.conversation" if file.get(f"{entry}.conversation") else "chat_template"
    return _template_named(file, key, file.text(key, "vicuna_v1.1"), _CONVERSATIONS)


def _template_named(file: Translation, key: str, name: str, known: dict[str, str]) -> str | None:
    theirs = name.removeprefix(f"{_MODELS_OWN}_fallback_")
    if theirs in known:
        return known[theirs] if theirs == name else f"own_or_{known[theirs]}"
    if name != _MODELS_OWN:
        file.refuse(key, "anytune cannot write a template of that name", ("chat_template",))
    return None


def _added_tokens(file: Translation) -> None:
    """Account for the tokens that the file adds or renames. anytune adds only those of its own templates."""
    template = str(file.flags.get("chat_template", file.values.get("chat_template")))
    added = (_TOKENS | _TOKENS_IF_WRITTEN).get(template, [])
    why = "anytune adds only the tokens of the templates chatml, llama3 and gemma"
    for key in ("tokens", "special_tokens.additional_special_tokens"):
        if not set(file.names(key, ())) <= set(added):
            file.refuse(key, why)
        file.unused("the chat template adds these", key)
    if "model" in file.flags:
        file.unused("--model replaces these", *(f"special_tokens.{name}_token" for name in ("bos", "eos", "unk")))
    else:
        _special_tokens(file, has_own_ending=template in _TOKENS)
    file.unused("anytune pads nothing, and does not need these", "special_tokens.pad_token")


def _special_tokens(file: Translation, has_own_ending: bool) -> None:
    if has_own_ending:
        file.unused(
            "the chat template ends each answer with its own token, in place of these", "special_tokens.eos_token"
        )
    else:
        file.copy("special_tokens.eos_token", "eos_token", file.text)
    for key in ("special_tokens.bos_token", "special_tokens.unk_token"):
        if file.text(key) not in (None, *_USUAL_TOKENS):
            file.refuse(key, "anytune starts a row as the model's own tokenizer does")
        file.unused("the tokenizer's own tokens are used, which as a rule are these", key)
