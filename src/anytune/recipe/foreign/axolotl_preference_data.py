"""Translates the types of an Axolotl recipe's preference data: pairs of answers, and for KTO labelled answers."""

import functools
import json
import re

from anytune.recipe.foreign.axolotl_data import OR_ELSE, read_data, read_roles, template_of, turn_keys
from anytune.recipe.foreign.translation import DataSet, Translation
from anytune.recipe.values import COLUMN_IN_TEMPLATE

_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_SECOND_TURNS = {"chosen": "chosen.1.content", "rejected": "rejected.1.content"}
_LABELLED = {"response": "completion", "label": "label"}
# For the types that do not read that column. `ignore` cannot be set for them, since it needs the column to exist.
_READS_SYSTEM = "a column called system, if there is one, gives the system prompt; ignore in --columns leaves it out"

# The columns of the types `chatml.NAME` and `llama3.NAME`. None leaves them to be detected, as Axolotl does.
_PAIR_COLUMNS = {
    "default": None,
    "argilla": {"prompt": "instruction", "chosen": "chosen_response", "rejected": "rejected_response"},
    "argilla_chat": {"prompt": "chosen.0.content", **_SECOND_TURNS},
    "icr": {"prompt": "input", **_PAIR},
    "intel": {"prompt": "question", **_PAIR},
    "prompt_pairs": {"prompt": "prompt", **_PAIR},
    "ultra": {"prompt": "prompt", **_SECOND_TURNS},
}
_KTO_COLUMNS: dict[str, dict[str, str] | None] = {
    "argilla": {"prompt": "instruction", **_LABELLED},
    "argilla_chat": {"messages": "completion", "label": "label"},
    "intel": {"prompt": "question", **_LABELLED},
    "prompt_pairs": {"prompt": "prompt", **_LABELLED},
    "ultra": {"prompt": "prompt", **_LABELLED},
}
_NECTAR_COLUMNS = {"prompt": "prompt", "chosen": "answers.-1.answer", "rejected": "answers.-2.answer"}
_END_TOKENS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>")
# Text that may be a control token, such as <|im_start|> or [INST].
_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Tokenizers whose BOS token is their end token do not, as a rule, start a text with it.
_JINJA = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "{{ turn.content ~ eos_token if turn.role == 'assistant' else PROMPT }}{% endfor %}"
)


def read_preference_data(file: Translation, loss: str) -> None:
    unread = "train_on_inputs", "default_system_message", "chat_template_kwargs", "max_prompt_len"
    file.unused("as in Axolotl 0.21, preference training does not read these", *unread)
    read_data(file, functools.partial(_read_type, is_kto=loss == "kto"))


def _read_type(data_set: DataSet, replaced_by: str, is_kto: bool) -> None:
    file, key = data_set.translation, f"{data_set.key}.type"
    kind = file.get(key, "passthrough")
    family, _, name = str(kind).partition(".")
    name, known = name or "default", _KTO_COLUMNS if is_kto else _PAIR_COLUMNS
    if isinstance(kind, dict) or (family, name) == ("passthrough", "default"):
        _own_format(data_set, is_kto)
    elif family in ("chatml", "llama3") and name in known:
        data_set.set(key, chat_template=family, columns=known[name])
        file.differs("an answer ends with the template's end token alone, even if the tokenizer has another")
        if name == "argilla_chat":
            file.differs(_READS_SYSTEM)
    elif family == "chat_template" and name in ("default", "argilla", "argilla_chat") and not is_kto:
        _chats(data_set, name)
    elif kind == "zephyr.nectar" and not is_kto:
        data_set.set(key, chat_template="zephyr", columns=_NECTAR_COLUMNS)
        file.differs("answers are not sorted by rank: a row's last is chosen, and the one before it is rejected")
        file.differs("a prompt does not start with an empty system turn")
        file.differs(_READS_SYSTEM)
    else:
        others = "" if is_kto else ", chat_template with default, argilla or argilla_chat, zephyr.nectar"
        why = f"anytune reads the types chatml and llama3 with {', '.join(known)}{others}, and formats of your own"
        file.refuse(key, why, ("columns", replaced_by))


def _chats(data_set: DataSet, name: str) -> None:
    """The type `default` has a chat and two answers to it. The others have two whole chats."""
    file, entry = data_set.translation, data_set.key
    keys, columns = turn_keys(file, entry)
    # In anytune, `prompt` takes a text too, as Axolotl's field does. Only `messages` takes other keys of a turn.
    columns = {part: key for part, key in columns.items() if key != part}
    fields = {"chosen": "chosen", "rejected": "rejected"}
    if name == "default":
        fields = {"messages" if columns else "prompt": "messages", **fields}
    for use, field in fields.items():
        keys.append(f"{entry}.field_{field}")
        columns[use] = file.text(keys[-1], field)
    data_set.set(f"{entry}.type", *keys, columns=columns)
    if name != "argilla":
        file.differs(_READS_SYSTEM)
    own = f"{entry}.chat_template", f"{entry}.chat_template_jinja"
    template = template_of(file, f"{entry}." if any(map(file.get, own)) else "")
    data_set.set(*own, "chat_template", "chat_template_jinja", chat_template=template)
    read_roles(file, entry)


def _own_format(data_set: DataSet, is_kto: bool) -> None:
    """A format of the user's own, with each answer straight after the prompt. Without one, the texts are as given."""
    file, key = data_set.translation, f"{data_set.key}.type"
    answers = {"response": "completion"} if is_kto else _PAIR
    names = "prompt", "system", *answers.values(), *(["label"] if is_kto else [])
    fields = {name: file.text(f"{key}.field_{name}", name) for name in names}

    def with_columns(wording: str) -> str:
        wording = COLUMN_IN_TEMPLATE.sub(lambda x: f"{{{fields[x[1]]}}}" if x[1] in fields else x[0], wording)
        return wording[1:-1] if re.fullmatch(r"\{[^{}]+\}", wording) else wording

    prompt = file.text(f"{key}.prompt_format") or "{prompt}"
    has_system, template = "{system}" in prompt, "bare"
    columns = {"prompt": with_columns(prompt + OR_ELSE + prompt.replace("{system}", "") if has_system else prompt)}
    # A control token inside a turn stays text, so a template has to write it.
    if _MARKUP.search(prompt):
        template, columns = _as_jinja(file, f"{key}.prompt_format"), {"prompt": fields["prompt"]}
        if has_system and fields["system"] != "system":
            columns["system"] = with_columns("{system}" + OR_ELSE)
    file.differs("a control token in a row's own text stays text")
    for use, name in answers.items():
        columns[use] = with_columns(_without_end_token(file, file.text(f"{key}.{name}_format") or f"{{{name}}}"))
    if is_kto:
        columns["label"] = fields["label"]
    if not has_system or fields["system"] != "system":
        file.differs(_READS_SYSTEM)
    keys = [f"{key}.field_{name}" for name in names] + [f"{key}.{x}_format" for x in ("prompt", *answers.values())]
    data_set.set(*(keys if isinstance(file.get(key), dict) else [key]), columns=columns)
    data_set.set(f"{key}.prompt_format", chat_template=template)


def _as_jinja(file: Translation, key: str) -> str:
    """A chat template that writes each user turn in the prompt's format."""
    variables, pieces = {"{prompt}": "turn.content", "{system}": "system"}, []
    for piece in filter(None, re.split(r"(\{\{|\}\}|\{[^{}]*\})", file.text(key))):
        if piece not in variables and re.fullmatch(r"\{[^{}]*\}", piece):
            file.refuse(key, "it may name only {prompt} and {system}", ("chat_template",))
        text = piece[0] if piece in ("{{", "}}") else piece
        pieces.append(variables.get(piece) or json.dumps(text, ensure_ascii=False))
    file.differs("a prompt starts with the BOS token whenever the tokenizer has one apart from its end token")
    return _JINJA.replace("PROMPT", " ~ ".join(pieces))


def _without_end_token(file: Translation, wording: str) -> str:
    """An answer's format, less an end token that the template would write a second time."""
    for token in (file.text("special_tokens.eos_token"), *_END_TOKENS):
        if token and wording.endswith(token):
            file.differs(f"an answer ends with the run's end token, in place of the format's {token}")
            return wording.removesuffix(token)
    return wording
