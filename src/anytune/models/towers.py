"""Leaves out the parts of a multimodal model that text never reaches: its towers, and what joins them to the decoder.

The model keeps its class, and so the names that PEFT and vLLM know its decoder by.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from anytune.errors import InputError
from anytune.nn.instances import extend, package_of

# By class. These lie beside the decoder, but every call runs them.
_READ_BY_TEXT = ("Gemma3nMultimodalEmbedder",)
# These lie inside it.
_INNER_TOWERS = ("Phi4MultimodalImageEmbedding", "Phi4MultimodalAudioEmbedding", "GitVisionModel", "GitProjection")


class _AbsentError(InputError, AttributeError):
    """`hasattr` takes it for a no, and anyone else is told why."""


class AbsentTower(nn.Module):
    # Qwen2-Audio asks before it knows whether a call has audio.
    device = torch.device("cpu")

    def __init__(self, name: str, tower: nn.Module) -> None:
        super().__init__()
        # An adapter's targets must match none of these when someone puts it on the whole model.
        self.module_names = tuple(inner for inner, _ in tower.named_modules(prefix=name, remove_duplicate=False))
        self.left_out_values = sum(parameter.numel() for parameter in tower.parameters())

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise _AbsentError(
            "anytune loads only the text model, and this call needs one of its towers. For images, audio or video, "
            "load the model with transformers."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self.forward()


def _tower_names(model: Any) -> list[str]:
    """Code of a model's own may call anything, so it is taken to have none."""
    if not package_of(model).startswith("transformers.models."):
        return []
    inner = [name for name, module in model.named_modules() if type(module).__name__ in _INNER_TOWERS]
    if model.config.get_text_config(decoder=True) is model.config:
        return inner
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    return inner + list(_beside(text, model, ""))


def _beside(text: set[nn.Module], parent: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in parent.named_children():
        if child in text or type(child).__name__ in _READ_BY_TEXT:
            continue
        if text.intersection(child.modules()):
            yield from _beside(text, child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name


def leave_out_towers(model: Any) -> None:
    """Before its weights load."""
    mend_lookups(model)
    for name in (names := _tower_names(model)):
        model.set_submodule(name, AbsentTower(name, model.get_submodule(name)))
    if names:
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {one: other for one, other in ties if not in_absent_tower(model, one)}


def absent_towers(model: Any) -> dict[str, AbsentTower]:
    return {name: module for name, module in model.named_modules() if isinstance(module, AbsentTower)}


def absent_modules(model: Any) -> list[str]:
    """The names of the modules that the whole model has, and this one has not."""
    return [name for tower in absent_towers(model).values() for name in tower.module_names]


def in_absent_tower(model: Any, name: str) -> bool:
    """`name` is a module's or a parameter's."""
    for part in name.split("."):
        if (model := model._modules.get(part)) is None or isinstance(model, AbsentTower):
            return model is not None
    return False


def tower_key_test(model: Any) -> Callable[[str], bool]:
    """Whether a key of the model's checkpoint belongs to a tower that it has left out."""
    if not absent_towers(model):
        return lambda key: False
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def test(key: str) -> bool:
        names = key, rename_source_key(key, renamings, converters)[0]
        return any(in_absent_tower(model, x) for name in names for x in (name, f"{model.base_model_prefix}.{name}"))

    return test


def without_towers(tensors: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """`tensors` are by their keys in the checkpoint."""
    is_of_tower = tower_key_test(model)
    return {key: tensor for key, tensor in tensors.items() if not is_of_tower(key)}


# MERGED from anytune.models.towers: transformers finds a model's decoder and head by the names of attributes, which mislead it in a few families.
class _HoldsCausalLm:
    """For a wrapper that takes the whole language model inside it for its decoder, and so finds no head."""

    def get_decoder(self: Any) -> Any:
        return self.language_model.get_decoder()

    def get_output_embeddings(self: Any) -> Any:
        return self.language_model.get_output_embeddings()


class _CallsItsHeadDecoder:
    def get_decoder(self: Any) -> Any:
        return self.base_model


def mend_lookups(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is None and hasattr(getattr(model, "language_model", None), "lm_head"):
        extend(model, _HoldsCausalLm)
    elif model.get_decoder() is head:
        extend(model, _CallsItsHeadDecoder)
