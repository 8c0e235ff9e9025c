"""Values of `chat_template` whose meaning depends on the model: a family's format, and a fallback.

A family's own template also knows its tools and its reasoning, so it is kept wherever it writes the format asked for.
"""

import re
from typing import Any

from anytune.data.chat.named import FORMATS
from anytune.errors import InputError, did_you_mean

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


def depends_on_the_model(choice: str) -> bool:
    return (name := choice.lower()) == _OWN or name in FAMILIES or bool(re.fullmatch(rf"{_OWN_OR}[\w-]+(\.\d)?", name))


def for_this_model(tokenizer: Any, choice: str | None) -> str | None:
    """The name of the format to write, or None for the model's own template. Any other choice comes back as it is."""
    if choice is None or not depends_on_the_model(choice):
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
    has, way_on = ("another", "own for this model's, ") if tokenizer.chat_template else ("none", "")
    raise InputError(
        f"chat_template asks for the format {name}, which anytune can write only with that family's own template, and "
        f"this model has {has}. Pass --chat-template with {way_on}a Jinja file, or one of {', '.join(FORMATS)}."
    )


def _writes(tokenizer: Any, start: str) -> bool:
    try:
        text = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return False
    pattern = ".*".join(map(re.escape, start.split("…")))
    return re.match(pattern, text.lstrip().removeprefix(tokenizer.bos_token or ""), re.DOTALL) is not None


def set_end_token(tokenizer: Any, token: str | None) -> None:
    """Applies the recipe's `eos_token`, once the template has added its own tokens."""
    if token is None or token == tokenizer.eos_token:
        return
    if token not in tokenizer.get_added_vocab():
        raise InputError(
            f"eos_token is {token!r}, which is not one of this model's special tokens. "
            f"Pass --eos-token with one that is; its own end token is {tokenizer.eos_token!r}."
        )
    tokenizer.eos_token = token
