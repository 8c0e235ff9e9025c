"""Axolotl's chat templates, and the tokens that its files add."""

from anytune.recipe.foreign.translation import Translation

# Our `chat_template` for each of their names. `data/chat/choice.py` checks a family's against the model's own.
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
    # Theirs has no preamble.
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
_OWN = "tokenizer_default"
# What our templates add to a tokenizer. The last becomes its end token.
_CHATML, _GEMMA = ["<|im_start|>", "<|im_end|>"], ["<start_of_turn>", "<end_of_turn>"]
_TOKENS = {"chatml": _CHATML, "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "gemma": _GEMMA}
# These add them only where the model's own template does not serve.
_TOKENS_IF_WRITTEN = {f"own_or_{name}": tokens for name, tokens in _TOKENS.items()}
_TOKENS_IF_WRITTEN |= {"qwen3": _CHATML, "qwen2.5": _CHATML, "gemma3": _GEMMA}
# Files often repeat the tokens that their model has anyway.
_USUAL_TOKENS = ("<s>", "<unk>", "<bos>", "<|endoftext|>", "<|begin_of_text|>")


def template_of(read: Translation, holder: str) -> str | None:
    """`holder` is empty for the whole file, or a data set's key and a dot. None is the model's own."""
    name, jinja = read.text(f"{holder}chat_template"), read.text(f"{holder}chat_template_jinja")
    if name != "jinja" and (name or not jinja):
        return _named(read, f"{holder}chat_template", name or _OWN, TEMPLATES)
    if not (text := jinja or read.text("chat_template_jinja")):
        read.refuse(f"{holder}chat_template_jinja", "chat_template is jinja, which needs it", ("chat_template",))
    return text or None


def conversation_of(read: Translation, entry: str) -> str | None:
    """For the type `sharegpt`, where the file's template stood in for a conversation that was not named."""
    key = f"{entry}.conversation" if read.get(f"{entry}.conversation") else "chat_template"
    return _named(read, key, read.text(key, "vicuna_v1.1"), _CONVERSATIONS)


def _named(read: Translation, key: str, name: str, known: dict[str, str]) -> str | None:
    theirs = name.removeprefix(f"{_OWN}_fallback_")
    if theirs in known:
        return "own_or_" * (theirs != name) + known[theirs]
    if name != _OWN:
        read.refuse(key, "anytune cannot write a template of that name", ("chat_template",))
    return None


def read_tokens(read: Translation) -> None:
    template = str(read.flags.get("chat_template", read.values.get("chat_template")))
    added = (_TOKENS | _TOKENS_IF_WRITTEN).get(template, [])
    why = "anytune adds only the tokens of the templates chatml, llama3 and gemma"
    for key in ("tokens", "special_tokens.additional_special_tokens"):
        if not set(read.names(key, ())) <= set(added):
            read.refuse(key, why)
        read.unused("the chat template adds these", key)
    if "model" in read.flags:
        read.unused("--model replaces these", *(f"special_tokens.{name}_token" for name in ("bos", "eos", "unk")))
    else:
        _special_tokens(read, has_own_ending=template in _TOKENS)
    read.unused("anytune pads nothing, and does not need these", "special_tokens.pad_token")


def _special_tokens(read: Translation, has_own_ending: bool) -> None:
    if has_own_ending:
        read.unused(
            "the chat template ends each answer with its own token, in place of these", "special_tokens.eos_token"
        )
    else:
        read.copy("special_tokens.eos_token", "eos_token", read.text)
    for key in ("special_tokens.bos_token", "special_tokens.unk_token"):
        if read.text(key) not in (None, *_USUAL_TOKENS):
            read.refuse(key, "anytune starts a row as the model's own tokenizer does")
        read.unused("the tokenizer's own tokens are used, which as a rule are these", key)
