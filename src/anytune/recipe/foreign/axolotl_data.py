"""Axolotl's data sets."""

import re

from anytune.recipe.foreign.axolotl_templates import conversation_of, read_tokens, template_of
from anytune.recipe.foreign.data_sets import DataSet, set_data
from anytune.recipe.foreign.translation import SPEED, Translation

_CHAT_TYPES = ("chat_template", "sharegpt")
_HELD_OUT_SPLITS = ("test", "validation")
_USUAL_ROLES = {"user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "system": {"system"}}
_USUAL_ROLES |= {"tool": {"tool"}}
# The keys of a turn that the reader of rows honours.
_TURN_MARKS, _TURN_DETAILS = ("train", "training", "weight", "loss", "loss_scale"), ("train_detail", "training_detail")
# Separates a column template's alternatives, of which a row takes the first whose columns it has.
_OR_ELSE = "{|}"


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
        read.set("chat_template", "chat_template_jinja", chat_template=template_of(read, ""))
    read.unused("these are for the type chat_template, which no data set has", "chat_template", "chat_template_jinja")
    read.copy("sequence_len", "max_length", read.whole, 512)
    # Only the type completion goes on in further rows, as anytune's text does by default.
    if (strategy := read.text("excess_length_strategy", "drop").lower()) in ("drop", "truncate"):
        read.set("excess_length_strategy", long_rows="drop" if strategy == "drop" else "cut")
    else:
        read.refuse("excess_length_strategy", "anytune cuts or drops a row that is too long", ("long_rows",))
    read_tokens(read)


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
            data_set.worded_as_alpaca_by = f"{entry}.type"
        elif kind == "completion":
            data_set.set(f"{entry}.type", f"{entry}.field", columns={"text": read.text(f"{entry}.field", "text")})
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
        template = conversation_of(read, key)
        if template == "chatml" and "chat_template" not in read.flags:
            data_set.set("default_system_message", system="You are a helpful assistant.")
    else:
        template = template_of(read, f"{key}." if any(map(read.get, own[:2])) else "")
    data_set.set(*own, "chat_template", "chat_template_jinja", chat_template=template)

    roles = {role: set(read.names(f"{key}.roles.{role}", ())) for role in read.mapping(f"{key}.roles")}
    if not all(names <= _USUAL_ROLES.get(role, set()) for role, names in roles.items()):
        read.refuse(f"{key}.roles", "anytune knows only the usual names of roles. Rename them in the data")
    read.unused("these ask for what anytune does anyway", f"{key}.roles")
    read.unused("anytune finds reasoning between <think> tags by itself, and keeps other tags", f"{key}.split_thinking")
    read.only(f"{key}.drop_system_message", (False,), "anytune keeps a chat's system prompt")
    fields = ("reasoning_content", "thinking", "reasoning")
    read.only(f"{key}.field_thinking", fields, "anytune reads reasoning_content. Rename it in the data")
    _trained_turns(read, key)


def _trained_turns(read: Translation, key: str) -> None:
    for name, usual in (("message_field_training", _TURN_MARKS), ("message_field_training_detail", _TURN_DETAILS)):
        read.only(f"{key}.{name}", usual, f"anytune reads a turn's {' or '.join(usual)}. Rename it in the data")
    # With train_on_inputs, Axolotl trains every role's turns, and so their ends.
    trains_all, roles = read.boolean("train_on_inputs"), read.names(f"{key}.roles_to_train", ["assistant"])
    if not trains_all and not (roles and set(roles) <= _USUAL_ROLES["assistant"]):
        why = "anytune trains either everything, or each answer that is not marked 'train: false'"
        read.refuse(f"{key}.roles_to_train", why, ("train_on",))
    read.unused("these ask for what anytune does anyway", f"{key}.roles_to_train")
    for name in ("train_on_eos", "train_on_eot"):
        read.only(
            f"{key}.{name}", ("turn", *["all"] * trains_all), "anytune trains the end of each turn that it trains"
        )


def _own_format(data_set: DataSet) -> None:
    """A prompt that the file words itself, with the answer straight after it."""
    read, key = data_set.translation, f"{data_set.key}.type"
    fields = {name: read.text(f"{key}.field_{name}", name) for name in ("instruction", "input", "output", "system")}

    def with_columns(wording: str) -> str:
        return re.sub(r"\{(instruction|input|system)\}", lambda match: f"{{{fields[match[1]]}}}", wording)

    with_input, plain = read.text(f"{key}.format", "{instruction} {input} "), read.text(f"{key}.no_input_format")
    if "{input}" in with_input:
        wording = with_input + _OR_ELSE + (plain or "{instruction} ")
    else:
        wording = plain or with_input
        if wording != with_input and read.get(f"{key}.field_input"):
            read.refuse(f"{key}.format", "it differs from no_input_format, and has no {input}", ("columns",))
    read.differs("a prompt and its answer are tokenised as one text")
    columns = {"prompt": with_columns(wording), "response": fields["output"]}
    frame, system = read.text(f"{key}.system_format", "{system}"), read.text(f"{key}.system_prompt")
    # A column called system is found by itself. A row without one gets system_prompt.
    if with_columns(frame) != "{system}":
        columns["system"] = with_columns(frame) + _OR_ELSE
    if system:
        data_set.set(f"{key}.system_prompt", f"{key}.system_format", system=frame.replace("{system}", system))
    names = *(f"field_{name}" for name in fields), "format", "no_input_format", "system_prompt", "system_format"
    data_set.set(*(f"{key}.{name}" for name in names), columns=columns)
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
