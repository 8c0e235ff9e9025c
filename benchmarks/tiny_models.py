"""A tiny random model of any type in transformers, made by shrinking its default config."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

from anytune.errors import first_line
from benchmarks.tiny_sizes import BY_TYPE, HEAD, SIZES, VOCABULARY

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# Where a type is in both, this is the class of its published checkpoints.
CLASSES = {**CAUSAL, **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}
_MOST_VALUES, _LAYERS = 50_000_000, 4
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "num_blocks")
_SPECIAL = {"<s>": 0, "<|start|>": 1, "<|end|>": 2, "<pad>": 3}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


class NotBuiltError(Exception):
    pass


def tokenizer() -> Any:
    """A token for each byte."""
    letters = enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()), len(_SPECIAL))
    backend = Tokenizer(models.BPE(_SPECIAL | {letter: index for index, letter in letters}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL))
    tokens = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **tokens)


def save_tiny(kind: str, folder: Path) -> Any:
    """Returns the model, which has run. Raises NotBuiltError if transformers takes none of the configs tried."""
    failures = []
    for layers in ("one of each kind", "the first", "all"):
        try:
            model = built(kind, CONFIG_MAPPING[kind](**shrunk(CONFIG_MAPPING[kind](), layers)))
            model.save_pretrained(folder)
        except Exception as error:  # Each model rejects sizes in its own way.
            failures.append(f"{type(error).__name__}: {first_line(error.__cause__ or error)}")
        else:
            tokenizer().save_pretrained(folder)
            return model
    raise NotBuiltError(failures[0])


def built(kind: str, config: Any) -> Any:
    model_class = getattr(transformers, CLASSES[kind])
    with torch.device("meta"):
        values = sum(x.numel() for x in model_class._from_config(copy.deepcopy(config)).parameters())
    if values > _MOST_VALUES:
        raise ValueError(f"it still has {values:,} values")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        # The usual start has zero biases, norms of one and flat attention, which would hide faults.
        for parameter in (x for x in model.parameters() if x.is_floating_point()):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        if not model(input_ids=torch.arange(5, 45)[None], use_cache=False).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return model


def shrunk(config: Any, layers: str) -> dict[str, Any]:
    """The arguments of a config like this one, but small and with nothing random in training."""
    given = {x.name: vars(config)[x.name] for x in dataclasses.fields(config) if x.name in vars(config)}
    values = {}
    for name, value in given.items():
        if isinstance(value, PreTrainedConfig):
            values[name] = shrunk(value, layers) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in SIZES and type(value) is int and value > 0:
            values[name] = SIZES[name]
        elif re.search("drop|jitter|pdrop", name) and type(value) is float:
            values[name] = 0.0
    if "is_decoder" in given:
        values["is_decoder"] = True
    if given.get("num_key_value_heads", 0) == given.get("num_attention_heads"):
        values["num_key_value_heads"] = values.get("num_attention_heads")
    return values | dict(_tokens(given)) | _rope(config) | _depth(given, layers) | BY_TYPE.get(config.model_type, {})


def _tokens(given: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Those that stand for images and the like get ids that no text has."""
    own = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 3}
    others = [x for x in given if re.search("_token_(id|index)$", x) and x not in own and type(given[x]) is int]
    yield from ((name, token) for name, token in own.items() if name in given)
    yield from ((name, VOCABULARY - 1 - index) for index, name in enumerate(others))


def _rope(config: Any) -> dict[str, Any]:
    """Multimodal RoPE shares a head's pairs out among time, height and width."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return {}
    if "mrope_section" in rope or "mrope_section" in (config.ignore_keys_at_rope_validation or ()):
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        rope = rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]}
    return {"rope_parameters": copy.deepcopy(rope)}


def _depth(given: dict[str, Any], layers: str) -> dict[str, Any]:
    name = next((x for x in _DEPTHS if type(given.get(x)) is int), None)
    if name is None or layers == "all":
        return {}
    depth = given[name]
    lists = {key: x for key, x in given.items() if isinstance(x, (list, tuple)) and len(x) == depth}
    if layers == "the first":
        return {name: min(depth, _LAYERS)}
    # These name other layers, which may be gone.
    lists.pop("kv_source_layers", None)
    kinds = [repr([x[index] for x in lists.values()]) for index in range(depth)]
    chosen = sorted({*sorted(map(kinds.index, set(kinds)))[:_LAYERS], depth - 1})
    return {name: len(chosen)} | {key: [x[index] for index in chosen] for key, x in lists.items()}
