"""A tokenizer, in the keys that llama.cpp reads."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from anytune.errors import InputError
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.reading import Reading
from anytune.exports.gguf.stops import Stops
from anytune.models.gguf_tokenizers import SPACE_MARK, gguf_tokenizer
from anytune.notices import count, notify

TOKENS, SPLITTER, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.pre", "tokenizer.chat_template"
ADDS_BOS, ADDS_SPACES = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_space_prefix"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp hides control tokens, and these are part of a reply.
_SHOWN = re.compile(r'think|tool_call|channel|\|"\|', re.IGNORECASE)


def tokens_of(tokenizer: Any, size: int) -> list[str]:
    """One for each row of the embedding. llama.cpp needs them all to differ."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    return [by_id.get(index) or f"[unused row {index}]" for index in range(size)]


def vocabulary_metadata(
    prompts: Prompts, reading: Reading, stops: Stops, size: int, architecture: str
) -> dict[str, Any]:
    tokenizer = prompts.tokenizer
    kind, tokens = gguf_tokenizer(tokenizer), tokens_of(tokenizer, size)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    if not merges:
        raise InputError("llama.cpp needs a tokenizer with merges, and this one has none. Use --to merged.")
    types = _types(tokenizer, tokens, model["vocab"], stops, has_bytes=kind.model == "llama")
    metadata: dict[str, Any] = {
        "tokenizer.ggml.model": kind.model,
        SPLITTER: kind.splitter,
        TOKENS: tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.add_eos_token": False,
        **prompt_metadata(prompts, reading, stops),
    }
    if kind.model == "llama":
        metadata["tokenizer.ggml.scores"] = _scores(tokens, types, merges)
    # Ollama reads Gemma 4's merges, whatever the kind.
    if kind.model != "llama" or architecture == "gemma4":
        metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in merges]
    # Without a BOS token, llama.cpp would take an ordinary one for it.
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    named = {"bos": bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    return metadata | {f"tokenizer.ggml.{name}_token_id": x for name, x in named.items() if x is not None and x < size}


def prompt_metadata(prompts: Prompts, reading: Reading, stops: Stops) -> dict[str, Any]:
    """The keys that follow from the chat template."""
    start = {ADDS_BOS: reading.adds_bos, ADDS_SPACES: reading.adds_spaces}
    return {**start, **stops.metadata, **template_metadata(prompts, reading)}


def template_metadata(prompts: Prompts, reading: Reading) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    templates = prompts.templates(reading.lead)
    if "default" in templates:
        metadata[TEMPLATE] = templates.pop("default")
    if others := {re.sub(r"\W", "_", name, flags=re.ASCII): source for name, source in templates.items()}:
        metadata |= {f"{TEMPLATE}s": list(others), **{f"{TEMPLATE}.{name}": x for name, x in others.items()}}
    return metadata


def _types(tokenizer: Any, tokens: Sequence[str], own: Mapping[str, int], stops: Stops, has_bytes: bool) -> list[int]:
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id

    def kind(index: int, token: str) -> TokenType:
        if has_bytes and _BYTE.fullmatch(token):
            return TokenType.BYTE
        if index not in added:
            return TokenType.NORMAL if token in own else TokenType.UNUSED
        if index in stops.tokens or (added[index].special and not _SHOWN.search(token)):
            return TokenType.UNKNOWN if has_bytes and index == unknown else TokenType.CONTROL
        # Gemma's runs of spaces are reached by merges, and llama.cpp would print their marks as they are.
        return TokenType.NORMAL if has_bytes and SPACE_MARK in token and token in own else TokenType.USER_DEFINED

    return [int(kind(index, token)) for index, token in enumerate(tokens)]


def _scores(tokens: Sequence[str], types: Sequence[int], merges: Sequence[tuple[str, ...]]) -> list[float]:
    """llama.cpp joins any two neighbours that make a token, the best score first."""
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    normal, known = {x for x, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}, set(merges)
    cuts = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    if unlisted := sum(pair not in known for pair in cuts if pair[0] in normal and pair[1] in normal):
        notify(
            f"llama.cpp joins {count(unlisted, 'pair')} of tokens that the tokenizer's merges do not list, "
            "so it may cut some words differently."
        )
    return [float(-ranks.get(token, len(ranks))) for token in tokens]
