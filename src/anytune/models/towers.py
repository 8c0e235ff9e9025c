"""Leaves out the parts of a multimodal model that a job never reaches: its towers and projectors, or those for audio.

The model keeps its class, and so the module names by which PEFT and vLLM know its decoder.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from anytune.errors import InputError
from anytune.images.families import vision_family
from anytune.internals import own_children
from anytune.model_types import CausalLM
from anytune.nn.instances import extend, package_of

# Classes that lie beside the decoder like a tower, but that text needs too.
_READ_BY_TEXT = ("Gemma3nMultimodalEmbedder",)
# Classes of towers that lie inside the decoder.
_INNER_TOWERS = ("Phi4MultimodalImageEmbedding", "Phi4MultimodalAudioEmbedding", "GitVisionModel", "GitProjection")


class _AbsentError(InputError, AttributeError):
    """Raised on any use of a tower that was left out. As an AttributeError, it makes `hasattr` return false."""


class _AbsentTower(nn.Module):
    """Takes the place of a tower, and remembers the tower's module names and size."""

    # Qwen2-Audio reads its tower's device before it knows whether a call has audio.
    device = torch.device("cpu")

    def __init__(self, name: str, tower: nn.Module) -> None:
        super().__init__()
        # An adapter's targets must match none of these when the adapter is loaded on the full model.
        self.module_names = tuple(inner for inner, _ in tower.named_modules(prefix=name, remove_duplicate=False))
        self.left_out_values = sum(parameter.numel() for parameter in tower.parameters())

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise _AbsentError(
            "anytune loads only the text model, and this call needs one of its towers. For images, audio or video, "
            "load the model with transformers."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self.forward()


def _tower_names(model: CausalLM) -> list[str]:
    """The names of the model's towers. Remote code may call any module, so it is taken to have none."""
    if not package_of(model).startswith("transformers.models."):
        return []
    inner = [name for name, module in model.named_modules() if type(module).__name__ in _INNER_TOWERS]
    if model.config.get_text_config(decoder=True) is model.config:
        return inner
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    return inner + list(_names_outside(text, model, ""))


def _names_outside(text: set[nn.Module], parent: nn.Module, prefix: str) -> Iterator[str]:
    """The names of the largest modules with weights under `parent` that contain none of the `text` modules."""
    for name, child in parent.named_children():
        if child in text or type(child).__name__ in _READ_BY_TEXT:
            continue
        if text.intersection(child.modules()):
            yield from _names_outside(text, child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name


def _vision_names(model: CausalLM) -> list[str]:
    family = vision_family(model.config)
    names = [f"{model.base_model_prefix}.{name}" for name in family.towers] if family else []
    # Some checkpoints keep the config of a multimodal model for a class that has only its decoder.
    return names if family and own_children(model.base_model).keys() >= set(family.towers) else []


def vision_towers(model: CausalLM) -> dict[str, nn.Module]:
    """By name, the vision tower and its projector; empty unless the model was built with them."""
    towers = {name: model.get_submodule(name) for name in _vision_names(model)}
    return {name: tower for name, tower in towers.items() if not isinstance(tower, _AbsentTower)}


def tower_layers(model: CausalLM) -> list[nn.Module]:
    """The vision tower's transformer layers. Gemma 4's unified models have none, only projections."""
    modules = (module for tower in vision_towers(model).values() for module in tower.modules())
    stacks = [x for x in modules if isinstance(x, nn.ModuleList)]
    return list(max(stacks, key=len, default=()))


def in_vision_tower(model: CausalLM, name: str) -> bool:
    """Whether the module or parameter with this name lies in the vision tower or its projector, left out or not."""
    return any(f"{name}.".startswith(f"{tower}.") for tower in _vision_names(model))


def leave_out_towers(model: CausalLM, keeps_vision: bool = False) -> None:
    """Replace the towers with placeholders. Call this before the weights load."""
    _fix_lookups(model)
    for name in (names := [x for x in _tower_names(model) if not (keeps_vision and in_vision_tower(model, x))]):
        model.set_submodule(name, _AbsentTower(name, model.get_submodule(name)))
    if names:
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {one: other for one, other in ties if not in_absent_tower(model, one)}


def absent_towers(model: CausalLM) -> dict[str, _AbsentTower]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _AbsentTower)}


def absent_modules(model: CausalLM) -> list[str]:
    """The names of all modules inside the towers that were left out."""
    return [name for tower in absent_towers(model).values() for name in tower.module_names]


def in_absent_tower(model: nn.Module, name: str) -> bool:
    """Whether the module or parameter with this name lies in a tower that was left out."""
    module: nn.Module | None = model
    for part in name.split("."):
        module = own_children(module).get(part)
        if isinstance(module, _AbsentTower):
            return True
    return False


def without_towers(tensors: Mapping[str, Any], model: CausalLM) -> dict[str, Any]:
    """The entries of a mapping by checkpoint key, less those of the towers that the model has left out."""
    if not absent_towers(model):
        return dict(tensors)
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def is_in_tower(key: str) -> bool:
        names = key, rename_source_key(key, renamings, converters)[0]
        return any(in_absent_tower(model, x) for name in names for x in (name, f"{model.base_model_prefix}.{name}"))

    return {key: tensor for key, tensor in tensors.items() if not is_in_tower(key)}


class _WrapsCausalLm:
    """Mixin for a wrapper that mistakes the causal LM inside it for its decoder, and so finds no head."""

    def get_decoder(self: Any) -> Any:
        return self.language_model.get_decoder()

    def get_output_embeddings(self: Any) -> Any:
        return self.language_model.get_output_embeddings()


class _HeadIsNamedDecoder:
    """Mixin for a model whose head is named `decoder`, which `get_decoder` would return."""

    def get_decoder(self: Any) -> Any:
        return self.base_model


def _fix_lookups(model: CausalLM) -> None:
    """Correct `get_decoder` and `get_output_embeddings`, which go by attribute names and fail in a few families."""
    head: nn.Module | None = model.get_output_embeddings()
    if head is None and hasattr(getattr(model, "language_model", None), "lm_head"):
        extend(model, _WrapsCausalLm)
    elif model.get_decoder() is head:
        extend(model, _HeadIsNamedDecoder)
