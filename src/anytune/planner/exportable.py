"""Which export formats a run will allow, as a line of the plan, so that the user knows before training."""

from anytune.model_types import Tokenizer
from anytune.models.adapters.lora import Lora
from anytune.models.gguf_families import (
    exact_context,
    gguf_family,
    long_rope_start,
    why_no_projector,
    why_not_gguf,
    why_not_gguf_adapter,
)
from anytune.models.gguf_tokenizers import gguf_tokenizer
from anytune.models.loading.source import ModelSource
from anytune.planner.decisions import Decision, Plan


def describe_exports(source: ModelSource, lora: Lora, tokenizer: Tokenizer | None) -> Plan:
    """`lora` may hold meta tensors. Without a tokenizer, only the model and the adapter are judged."""
    obstacle = why_not_gguf(source, lora) or ("" if tokenizer is None else gguf_tokenizer(tokenizer).obstacle)
    formats, reasons = "merged" if lora.full.is_model else "merged, peft", []
    if obstacle:
        return {"exports": Decision(formats, f"no GGUF: {obstacle}")}
    formats += ", gguf"
    if source.sees and (obstacle := why_no_projector(source)):
        reasons.append(f"a GGUF is text only: {obstacle}")
    if obstacle := why_not_gguf_adapter(source, lora) or _why_tokens_are_new(lora, tokenizer):
        reasons.append(f"no gguf-adapter: {obstacle}")
    else:
        formats += ", gguf-adapter"
    context, why_shorter = exact_context(source.text_config, gguf_family(source))
    if why_shorter:
        reasons.append(f"a GGUF's context is {context:,} tokens: {why_shorter}")
    elif start := long_rope_start(source.text_config):
        reasons.append(
            f"a GGUF's context is {start:,} tokens: llama.cpp cannot switch RoPE factors as a text grows, "
            "so with a longer one it takes the long factors for every text"
        )
    return {"exports": Decision(formats, "; ".join(reasons))}


def _why_tokens_are_new(lora: Lora, tokenizer: Tokenizer | None) -> str:
    """A template's new tokens may take spare rows of the embedding, so `why_not_gguf_adapter` sees no growth."""
    if tokenizer is None or not lora.tokens.trained:
        return ""
    loaded = set(map(int, tokenizer.init_kwargs.get("added_tokens_decoder") or ()))
    is_new = any(tokenizer.vocab_size <= x < len(tokenizer) and x not in loaded for x in lora.tokens.ids)
    return "the tokenizer gains tokens, and a GGUF adapter cannot add any" if is_new else ""
