"""An adapter names modules as the class that it was trained on does, and a multimodal checkpoint loads as several."""

from dataclasses import replace
from typing import Any, TypeVar

from anytune.models.lora import Lora
from anytune.models.towers import in_absent_tower
from anytune.models.vocabulary import tables

_Value = TypeVar("_Value")
# Where the decoder is beside a tower, where transformers 4 had it there, and where the text-only classes have it.
_DECODERS = ("model.language_model.", "language_model.model.", "model.")
_HEADS = ("lm_head", "language_model.lm_head")


def own_name(model: Any, name: str) -> str:
    """What `model` calls a module or a parameter of its checkpoint. Any other name stays as it is."""
    if _has(model, name):
        return name
    if in_absent_tower(model, in_base := f"{model.base_model_prefix}.{name}"):
        return in_base
    decoder, is_text_only = model.get_decoder(), model.config.get_text_config(decoder=True) is model.config
    if is_text_only and "language_model." not in name:
        return name
    prefix = next(path for path, module in model.named_modules() if module is decoder)
    head = list(tables(model))[-1]
    moved = [f"{prefix}.{name.removeprefix(old)}" for old in _DECODERS if name.startswith(old)]
    moved += [head + name.removeprefix(old) for old in _HEADS if f"{name}.".startswith(f"{old}.")]
    return next((new for new in moved if _has(model, new)), name)


def _has(model: Any, name: str) -> bool:
    for part in name.split("."):
        model = getattr(model, part, None)
    return model is not None


def by_own_names(model: Any, values: dict[str, _Value]) -> dict[str, _Value]:
    return {own_name(model, name): value for name, value in values.items()}


def with_own_names(model: Any, lora: Lora) -> Lora:
    tokens, whole = lora.tokens, lora.whole
    tokens = replace(tokens, trained=by_own_names(model, tokens.trained), resized=by_own_names(model, tokens.resized))
    modules = tuple(own_name(model, name) for name in whole.modules)
    whole = replace(whole, values=by_own_names(model, whole.values), modules=modules)
    return replace(lora, modules=by_own_names(model, lora.modules), tokens=tokens, whole=whole)
