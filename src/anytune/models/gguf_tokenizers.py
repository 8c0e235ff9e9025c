"""The tokenizers that llama.cpp runs as transformers does. Each is recognised by its structure, never by its name."""

import json
from dataclasses import dataclass
from typing import Any

from anytune.model_types import Tokenizer

SPACE_MARK = "\u2581"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SIGNS_BUT_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(*alternatives: str) -> str:
    return "|".join((*alternatives, r"\s*[\r\n]+|\s+(?!\S)|\s+"))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _SIGNS)
# By llama.cpp's name: the patterns that split a text in turn, and the tokenizer's `ignore_merges`.
PRE_TOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_DIGIT, _GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "dbrx": ((_LLAMA3,), False),
    "qwen2": ((_words(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS),), False),
    "qwen35": ((_words(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, _SIGNS_BUT_MARKS),), False),
    "tekken": ((_words(*_CASED, _DIGIT, _SIGNS_AND_SLASHES),), True),
    "gpt-4o": ((_words(*(f"{x}{_CONTRACTION}?" for x in _CASED), _DIGITS, _SIGNS_AND_SLASHES),), False),
}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}


@dataclass(frozen=True)
class GgufTokenizer:
    """The tokenizer of llama.cpp's that matches a given one."""

    # "gpt2" is byte-level BPE, and "llama" is SentencePiece's BPE with byte fallback.
    model: str = ""
    pre_tokenizer: str = "default"
    # Where a space is put before a text: "never", "first" (only at the start), or also after each added token. In that
    # case "always" adds none to a text that has one, and "regardless" does.
    space_prefix: str = "never"
    composes_accents: bool = False
    # Why llama.cpp has no such tokenizer.
    obstacle: str = ""


def gguf_tokenizer(tokenizer: Tokenizer) -> GgufTokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return GgufTokenizer(obstacle="its tokenizer has no tokenizer.json")
    model = backend.model
    if type(model).__name__ != "BPE":
        return GgufTokenizer(obstacle=f"its tokenizer is {type(model).__name__}, and only BPE is exported")
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return GgufTokenizer(obstacle="its tokenizer marks parts of words or drops merges, and llama.cpp's does not")
    normalisers, splits = _pipeline_steps(backend.normalizer), _pipeline_steps(backend.pre_tokenizer)
    if splits and splits[-1]["type"] == "ByteLevel":
        return _byte_level(normalisers, splits, model.ignore_merges)
    if not model.byte_fallback or model.ignore_merges:
        return GgufTokenizer(obstacle="its tokenizer is neither byte-level BPE nor SentencePiece's with byte fallback")
    return _sentence_piece(normalisers, splits)


def _pipeline_steps(stage: Any) -> list[dict[str, Any]]:
    def flat(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        return [x for inner in step.get("normalizers") or step.get("pretokenizers") or () for x in flat(inner)]

    try:
        return [] if stage is None else flat(json.loads(stage.__getstate__()))
    except Exception:  # tokenizers raises the bare class for a step that is written in Python.
        return [{"type": "Python code"}]


def _unknown(stage: str, steps: list[dict[str, Any]]) -> GgufTokenizer:
    kinds = ", ".join(step["type"] for step in steps) or "none"
    return GgufTokenizer(obstacle=f"its tokenizer's {stage} ({kinds}) is not one that llama.cpp is known to match")


def _byte_level(normalisers: list[dict[str, Any]], splits: list[dict[str, Any]], ignores_merges: bool) -> GgufTokenizer:
    if normalisers not in ([], [{"type": "NFC"}]):
        return _unknown("normaliser", normalisers)
    *earlier, last = splits
    if last["add_prefix_space"]:
        return GgufTokenizer(obstacle="its tokenizer puts a space before each text, and llama.cpp's does not")
    patterns = (*map(_pattern, earlier), *([_GPT2] if last["use_regex"] else []))
    name = next((name for name, known in PRE_TOKENIZERS.items() if known == (patterns, ignores_merges)), None)
    if name is None:
        return _unknown("way of cutting words", splits)
    return GgufTokenizer("gpt2", name, composes_accents=bool(normalisers))


def _pattern(step: dict[str, Any]) -> str | None:
    if step == {"type": "Digits", "individual_digits": True}:
        return _DIGIT
    if step["type"] != "Split":
        return None
    pattern, how = step["pattern"].get("Regex"), (step["behavior"], step["invert"])
    # Keeping only the matches gives the same pieces, for a pattern that covers all text.
    return pattern if how == ("Isolated", False) or (how == ("Removed", True) and pattern != _DIGIT) else None


def _sentence_piece(normalisers: list[dict[str, Any]], splits: list[dict[str, Any]]) -> GgufTokenizer:
    if normalisers in ([_MARK_SPACES], [_PREPEND, _MARK_SPACES]):
        # Gemma's pre-tokenizer splits at spaces, of which its normaliser leaves none.
        if all(step.get("pattern") == {"String": " "} and not step["invert"] for step in splits):
            return GgufTokenizer("llama", space_prefix="regardless" if _PREPEND in normalisers else "never")
    elif normalisers:
        return _unknown("normaliser", normalisers)
    elif [(x["type"], x.get("replacement"), x.get("split")) for x in splits] == [("Metaspace", SPACE_MARK, False)]:
        return GgufTokenizer("llama", space_prefix=splits[0]["prepend_scheme"])
    return _unknown("way of cutting words", splits)
