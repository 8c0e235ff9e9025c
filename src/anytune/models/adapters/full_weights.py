"""Fully trained weights, kept as fp32 master copies: `modules_to_save`, biases, or all of a full fine-tune."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from anytune.model_types import CausalLM
from anytune.models.linears import compute_of
from anytune.models.towers import vision_towers
from anytune.models.vocabulary import embedding_and_head, is_tied
from anytune.nn.compute import CastsMasters, ComputesAsFrozen
from anytune.nn.embedding import AdaptableEmbedding
from anytune.nn.instances import extend, running_device
from anytune.nn.linear import AdaptableLinear


@dataclass(frozen=True)
class FullWeights:
    """The part of an adapter that replaces base weights outright, instead of adding low-rank matrices to them."""

    # By the parameter's name. A weight that stays tied is listed once.
    values: dict[str, Tensor] = field(default_factory=dict)
    # PEFT's `modules_to_save`, as full names. A tied module among them gets its own weight, unless `keeps_tie`.
    modules: tuple[str, ...] = ()
    bias: str = "none"
    keeps_tie: bool = False
    # Whether this is a full fine-tune, whose result is a model and not an adapter.
    is_model: bool = False

    def holds(self, name: str) -> bool:
        """Whether a module or parameter is among `modules`, or inside one."""
        return any(name == module or name.startswith(f"{module}.") for module in self.modules)

    def unties(self, model: CausalLM) -> bool:
        """Whether these weights give a tied head a weight of its own."""
        return is_tied(model) and not self.keeps_tie and any(map(self.holds, embedding_and_head(model)))

    def by_every_name(self, model: CausalLM) -> dict[str, Tensor]:
        """The values, with a tied weight under both its names. `model` is the base or its meta model."""
        if not is_tied(model) or self.unties(model):
            return self.values
        names = [f"{table}.weight" for table in embedding_and_head(model)]
        shared = next((self.values[name] for name in names if name in self.values), None)
        return self.values if shared is None else self.values | dict.fromkeys(names, shared)


def text_parameters(model: CausalLM) -> dict[str, Tensor]:
    """The parameters of the text decoder and the head, under each of their names."""
    # Some models have a norm or a dense layer between the two, and no tower beside them.
    is_text_only = model.config.get_text_config(decoder=True) is model.config
    parts = [model] if is_text_only else [model.get_decoder(), model.get_output_embeddings()]
    inside = {parameter for part in parts for parameter in part.parameters()}
    return {name: x for name, x in model.named_parameters(remove_duplicate=False) if x in inside}


def tower_parameters(model: CausalLM) -> dict[str, Tensor]:
    """The parameters of the vision tower and its projector, if the model has them."""
    return {name: x for path, tower in vision_towers(model).items() for name, x in tower.named_parameters(path)}


def biases_of(model: CausalLM, setting: str, adapted: Collection[str]) -> list[str]:
    """The parameters that PEFT's `bias` setting trains."""
    # A router's adapter goes by the name of its weight.
    owners, tower = {name.removesuffix(".weight") for name in adapted}, tower_parameters(model)
    trains_vision = any(f"{owner}.weight" in tower for owner in owners)
    names = [name for name in (*text_parameters(model), *(tower if trains_vision else ())) if name.endswith(".bias")]
    return [x for x in names if setting == "all" or (setting == "lora_only" and x.removesuffix(".bias") in owners)]


def why_full_weights_do_not_fit(model: CausalLM, full: FullWeights, vocabulary: int) -> str:
    """Why a model or meta model cannot take these weights; "" if it can."""
    own, resized = dict(model.named_parameters(remove_duplicate=False)), embedding_and_head(model)
    for name, value in full.values.items():
        if name not in own:
            return f"trains '{name}', which this model does not have"
        if not own[name].is_floating_point() or hasattr(own[name], "quant_state"):
            return f"fully trains '{name}', which is quantised in this model"
        shape = (vocabulary, *own[name].shape[1:]) if name.rpartition(".")[0] in resized else tuple(own[name].shape)
        if value.shape != shape:
            return f"expects '{name}' to be {tuple(value.shape)}, but it is {shape}"
    if kept := attached_full_weights(model).by_every_name(model).keys() - full.by_every_name(model).keys():
        return f"needs the base's '{min(kept)}', which an earlier adapter has replaced"
    return ""


def attach_full_weights(model: CausalLM, full: FullWeights) -> None:
    """Make the weights trainable one at a time, so that each frozen one is freed as its master is made.

    A meta value is skipped, for the caller to fill in with `make_master`.
    """
    if full.unties(model):
        _untie(model)
    for name, value in full.values.items():
        if not value.is_meta or model.get_parameter(name).is_meta:
            make_master(model, name, value)
    model.fully_trained = tuple(full.values), replace(full, values={})


def make_master(model: CausalLM, name: str, value: Tensor) -> None:
    """Give a parameter an fp32 copy of `value` to train. Its module still computes in the frozen dtype."""
    owner, _, attribute = name.rpartition(".")
    module, parameter = model.get_submodule(owner), model.get_parameter(name)
    _keep_compute_dtype(model, module, attribute, parameter.dtype)
    # The parameter stays the same object, which a tied module or an optimiser may hold.
    parameter.data = value.detach().to(running_device(module), torch.float32, copy=True).contiguous()
    parameter.requires_grad = True


def attached_full_weights(model: CausalLM) -> FullWeights:
    """The fully trained weights that are on a model. They are the model's live parameters, not copies."""
    names, full = getattr(model, "fully_trained", ((), FullWeights()))
    return replace(full, values={name: model.get_parameter(name) for name in names})


def _untie(model: CausalLM) -> None:
    """Give the head its own parameter, which shares the embedding's memory until either is replaced."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.data, requires_grad=False)
    # Otherwise transformers would tie them again.
    model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _keep_compute_dtype(model: CausalLM, module: Any, attribute: str, dtype: torch.dtype) -> None:
    """Have every module that uses the parameter `module.attribute` go on computing in `dtype` once it is in fp32."""
    if dtype == torch.float32:
        return
    embedding = model.get_input_embeddings()
    for linear in (module, model.get_output_embeddings()):
        if isinstance(linear, AdaptableLinear) and getattr(module, attribute) is linear.weight:
            extend(linear, ComputesAsFrozen)
            linear.register_buffer("like_frozen", linear.weight.new_empty(0), persistent=False)
    if isinstance(embedding, nn.Embedding) and getattr(module, attribute) is embedding.weight:
        extend(embedding, AdaptableEmbedding)
        embedding.frozen_dtype = dtype  # type: ignore[assignment]
    elif not isinstance(module, AdaptableLinear):
        extend(module, CastsMasters)
        module.compute = compute_of(model)
        module.frozen_dtypes = getattr(module, "frozen_dtypes", {}) | {attribute: dtype}
        if isinstance(module, nn.Conv1d) and attribute == "bias" and module.weight.dtype == dtype:
            # A mixer reads both without calling the module, and they must be of one dtype.
            module.weight.data, module.frozen_dtypes["weight"] = module.weight.data.float(), dtype
