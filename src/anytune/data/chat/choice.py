"""Gives a tokenizer the chat template that the recipe asks for. The run saves it, so later use matches training.

`chat_template` may be a built-in template's name, a model family's name, a file or Jinja itself. For a family's name,
the model's own template is kept if it writes that format, since it also knows the family's tools and reasoning.
"""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.data.chat.generation import was_made_from
from anytune.data.chat.named import ALPACA_PREAMBLES, DEFAULT, FORMATS, by_name, literal, source_of, upgraded
from anytune.errors import InputError, did_you_mean
from anytune.model_types import Tokenizer
from anytune.notices import notify

OWN = "the model's own"
INLINE = "the recipe's own"
FOR_BASE_MODELS = f"{DEFAULT} (the default)"
NO_TEMPLATE = "the model has no chat template, so turns are written as 'User:' and 'Assistant:' lines."
# A name in `template_args` is taken for a misspelling if it is this similar to one that the template reads.
_MISSPELLED = 0.8

_OWN, _OWN_OR = "own", "own_or_"
_PROBE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
_CHATML = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
_COHERE = "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>Hello<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"
# How each family's template starts to write the probe, after BOS. An ellipsis stands for any text.
FAMILIES = {
    "qwen3": f"{_CHATML}<think>\n\n</think>\n\nHi<|im_end|>",
    "qwen2.5": f"<|im_start|>system\nYou are Qwen, created by Alibaba Cloud.…{_CHATML}Hi<|im_end|>",
    "qwen2-vl": f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{_CHATML}Hi<|im_end|>",
    "falcon-h1": f"{_CHATML}Hi<|im_end|>",
    "phi3": "<|user|>\nHello<|end|>\n<|assistant|>\nHi<|end|>",
    "phi4-reasoning": "<|im_start|>system<|im_sep|>You are Phi…Hello<|im_end|><|im_start|>assistant<|im_sep|>Hi",
    "gemma3": "<start_of_turn>user\nHello<end_of_turn>\n<start_of_turn>model\nHi<end_of_turn>",
    "gemma4": "<|turn>user\nHello<turn|>\n<|turn>model\nHi<turn|>",
    "llama3.2": "<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge…<|end_header_id|>\n\nHi<|eot_id|>",
    "llama4": "<|header_start|>user<|header_end|>\n\nHello<|eot|><|header_start|>assistant<|header_end|>\n\nHi<|eot|>",
    "mistral-v3": "[INST] Hello[/INST] Hi",
    "mistral-tekken": "[INST]Hello[/INST]Hi",
    "mistral-small3": "[SYSTEM_PROMPT]You are Mistral Small 3…[/SYSTEM_PROMPT][INST]Hello[/INST]Hi",
    "deepseek": "<\uff5cUser\uff5c>Hello<\uff5cAssistant\uff5c>Hi",
    "cohere": f"{_COHERE}Hi<|END_OF_TURN_TOKEN|>",
    "command-a": f"…# System Preamble…{_COHERE}<|START_RESPONSE|>Hi<|END_RESPONSE|>",
    "jamba": "…<|bom|><|user|> Hello<|eom|><|bom|><|assistant|> Hi<|eom|>",
    "exaone": "[|system|][|endofturn|]\n[|user|]Hello\n[|assistant|]Hi[|endofturn|]",
    "exaone4": "[|user|]\nHello[|endofturn|]\n[|assistant|]\n<think>\n\n</think>\n\nHi[|endofturn|]",
}
# Families whose format anytune writes under another name.
_WRITTEN_AS = {"gemma3": "gemma", "falcon-h1": "chatml"}


def set_template(
    tokenizer: Tokenizer, choice: str | None, arguments: Mapping[str, Any] | None, were_trained: bool = False
) -> str:
    """Sets the tokenizer's template, and returns its name: a built-in name, a file, OWN, INLINE or FOR_BASE_MODELS.

    `were_trained` says that the arguments are a resumed run's, which must keep them even if one is misspelled.
    """
    choice, stored = for_this_model(tokenizer, choice), str(tokenizer.chat_template)
    if choice is None and not tokenizer.chat_template and tokenizer.eos_token is not None:
        _set_named(tokenizer, DEFAULT)
        choice = FOR_BASE_MODELS
    elif choice is not None and choice.lower() in FORMATS:
        _set_named(tokenizer, choice := choice.lower())
    elif choice is not None and _is_inline(choice):
        tokenizer.chat_template, choice = _checked(choice, "chat_template"), INLINE
    elif choice is not None:
        tokenizer.chat_template = _read(choice)
    elif isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = upgraded(tokenizer.chat_template)
    if was_made_from(stored, str(tokenizer.chat_template)):
        tokenizer.chat_template = stored
    if arguments and tokenizer.chat_template:
        _set_arguments(tokenizer, arguments, stored, were_trained)
    return choice or OWN


def portable_template(choice: str) -> str:
    """The `chat_template` value with any file's path made absolute, so that it works from any folder."""
    is_file = not (choice.lower() in FORMATS or _depends_on_the_model(choice) or _is_inline(choice))
    return str(Path(choice).expanduser().resolve()) if is_file else choice


def _is_inline(choice: str) -> bool:
    """Whether the `chat_template` value is Jinja source, and not a name or a path."""
    return bool(re.search(r"\{[{%]", choice)) and not choice.endswith(".jinja")


def writes_alpaca(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer's template writes Alpaca's preamble itself."""
    return ALPACA_PREAMBLES[0] in str(tokenizer.chat_template)


def _set_named(tokenizer: Tokenizer, name: str) -> None:
    form = FORMATS[name]
    if form.needs_end_token and tokenizer.eos_token is None:
        raise InputError(
            f"chat_template '{name}' ends answers with the end token, and this model has none. Use chatml."
        )
    tokenizer.chat_template = source_of(name, adds_bos(tokenizer))
    if form.tokens:
        tokenizer.add_tokens(list(form.tokens), special_tokens=True)
        # Other programs stop generating at the end token.
        tokenizer.eos_token = form.tokens[-1]


def adds_bos(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer puts BOS before a text."""
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _read(choice: str) -> str:
    path = Path(choice).expanduser()
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"chat_template '{choice}' is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"chat_template '{choice[:200]}' is neither a file that can be read nor one of {', '.join(FORMATS)}."
            f"{did_you_mean(choice[:40].lower(), FORMATS)}"
        ) from error
    return _checked(text, f"chat_template '{choice}'")


def _checked(text: str, name: str) -> str:
    """Refuses a text that is JSON or does not use the messages, and normalises its line ends."""
    if text.lstrip().startswith('{"') or re.match(r'\s*\{\s*\n\s*"', text) or "messages" not in text:
        raise InputError(f"{name} should be a Jinja template that writes out 'messages'.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _set_arguments(tokenizer: Tokenizer, arguments: Mapping[str, Any], stored: str, were_trained: bool) -> None:
    """Makes `template_args` the template's defaults, so that a program which passes none gets them too.

    `stored` is the template that the tokenizer came with. A run's stored template already sets its arguments.
    """
    template = tokenizer.chat_template or ""
    words = set(re.findall(r"\w+", "\n".join(by_name(template).values())))
    for name in sorted(arguments.keys() - words):
        meant = difflib.get_close_matches(name, words, n=1, cutoff=_MISSPELLED)
        if meant and not were_trained and f"{{% set {name} = " not in stored:
            raise InputError(
                f"template_args sets '{name}', which the chat template does not read. Did you mean '{meant[0]}'? "
                "Correct it, or leave it out."
            )
        notify(f"template_args sets '{name}', which the chat template has no use for.")
    # The empty expression keeps a line break at the template's start from being trimmed.
    defaults = "".join(f"{{% set {x} = {x} if {x} is defined else {literal(arguments[x])} %}}" for x in arguments)
    defaults += "{{ '' }}"
    # A run's saved tokenizer has these defaults already.
    if isinstance(template, dict):
        tokenizer.chat_template = {name: defaults + source.removeprefix(defaults) for name, source in template.items()}
    else:
        tokenizer.chat_template = defaults + template.removeprefix(defaults)


def _depends_on_the_model(choice: str) -> bool:
    """Whether a `chat_template` value is `own`, `own_or_NAME` or a family's name."""
    return (name := choice.lower()) == _OWN or name in FAMILIES or bool(re.fullmatch(rf"{_OWN_OR}[\w-]+(\.\d)?", name))


def for_this_model(tokenizer: Tokenizer, choice: str | None) -> str | None:
    """Resolves a value that depends on the model to a built-in name, or to None for the model's own template."""
    if choice is None or not _depends_on_the_model(choice):
        return choice
    name, known = choice.lower().removeprefix(_OWN_OR), [*FORMATS, *FAMILIES]
    if name not in (_OWN, *known):
        raise InputError(
            f"chat_template '{choice}' falls back to no template that is known.{did_you_mean(name, known)}"
        )
    if name == _OWN or (tokenizer.chat_template and (name != choice.lower() or _writes(tokenizer, FAMILIES[name]))):
        return None
    if (written := _WRITTEN_AS.get(name, name)) in FORMATS:
        return written
    has, option = ("another", "own for this model's, ") if tokenizer.chat_template else ("none", "")
    raise InputError(
        f"chat_template asks for the format {name}, which anytune can write only with that family's own template, and "
        f"this model has {has}. Pass --chat-template with {option}a Jinja file, or one of {', '.join(FORMATS)}."
    )


def _writes(tokenizer: Tokenizer, start: str) -> bool:
    """Whether the tokenizer's template starts to write the probe chat with this text."""
    try:
        text = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return False
    pattern = ".*".join(map(re.escape, start.split("…")))
    return re.match(pattern, text.lstrip().removeprefix(tokenizer.bos_token or ""), re.DOTALL) is not None


def set_end_token(tokenizer: Tokenizer, token: str | None) -> None:
    """Applies the recipe's `eos_token`, once the template has added its own tokens."""
    if token is None or token == tokenizer.eos_token:
        return
    if token not in tokenizer.get_added_vocab():
        raise InputError(
            f"eos_token is {token!r}, which is not one of this model's special tokens. "
            f"Pass --eos-token with one that is; its own end token is {tokenizer.eos_token!r}."
        )
    tokenizer.eos_token = token
