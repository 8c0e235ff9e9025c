"""`Lora` holds everything that trains, separately from any model. The functions here make, check and attach one."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.internals import own_parameters
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import (
    FullWeights,
    attach_full_weights,
    attached_full_weights,
    why_full_weights_do_not_fit,
)
from anytune.models.adapters.token_rows import Rows, TokenRows, attach_rows, attached_rows, why_rows_do_not_fit
from anytune.models.linears import features, find_linears
from anytune.models.towers import in_absent_tower, vision_towers
from anytune.models.vocabulary import embedding_and_head, is_tied, vocabulary_size
from anytune.nn.embedding import AdaptableEmbedding
from anytune.nn.experts import AdaptableParameters, FastExperts, is_stored_transposed, stack_names
from anytune.nn.instances import extend, running_device
from anytune.nn.linear import AdaptableLinear
from anytune.notices import notify_once
from anytune.ops.adapters import Adapter

ROWS_PARAMETER = "token_adapter.trainable_tokens_delta"
MAGNITUDE = "lora_magnitude_vector"
# The names of A and B, by whether the module is an embedding.
MATRICES = {False: ("lora_A.weight", "lora_B.weight"), True: ("lora_embedding_A", "lora_embedding_B")}


@dataclass(frozen=True)
class LoraWeights:
    """The low-rank matrices of one adapted module or parameter."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    alpha: float
    magnitude: Tensor | None = None  # DoRA's, [out]
    # On an embedding, `in` is the size of the vocabulary.
    is_embedding: bool = False
    # Whether this adapts a bare parameter, and goes by its name. For a stack of experts, A and B are stacks too.
    is_parameter: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def named(self, module: str) -> dict[str, Tensor]:
        """The tensors by the names that they have on a model, given the name of the adapted module."""
        if self.is_parameter:
            owner, _, name = module.rpartition(".")
            return {f"{owner}.lora_A.{name}": self.a, f"{owner}.lora_B.{name}": self.b}
        tensors = zip((*MATRICES[self.is_embedding], MAGNITUDE), (self.a, self.b, self.magnitude), strict=True)
        return {f"{module}.{name}": tensor for name, tensor in tensors if tensor is not None}


@dataclass(frozen=True)
class Lora:
    """LoRA matrices by module name, rows of single tokens, and fully trained weights. Any of them may be empty."""

    modules: dict[str, LoraWeights] = field(default_factory=dict)
    rslora: bool = False
    tokens: TokenRows = field(default_factory=TokenRows)
    full: FullWeights = field(default_factory=FullWeights)

    @property
    def is_dora(self) -> bool:
        return any(weights.magnitude is not None for weights in self.modules.values())

    @property
    def adapts_parameters(self) -> bool:
        return any(weights.is_parameter for weights in self.modules.values())

    def adapted_weights(self) -> dict[str, str]:
        """Maps the name of each adapted base weight to its key in `modules`."""
        return {name if x.is_parameter else f"{name}.weight": name for name, x in self.modules.items()}

    def trained_tensors(self) -> dict[str, Tensor]:
        """Every tensor that trains, by the name that it has on a model."""
        matrices = {name: x for module, weights in self.modules.items() for name, x in weights.named(module).items()}
        rows = {f"{name}.{ROWS_PARAMETER}": rows.values for name, rows in self.tokens.trained.items()}
        return matrices | rows | self.full.values

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Lora":
        """The same adapter with other tensors, named as in `trained_tensors`."""
        modules = {}
        for module, weights in self.modules.items():
            a, b, *magnitude = (tensors[name] for name in weights.named(module))
            modules[module] = replace(weights, a=a, b=b, magnitude=next(iter(magnitude), None))
        rows = {name: Rows(x.ids, tensors[f"{name}.{ROWS_PARAMETER}"]) for name, x in self.tokens.trained.items()}
        full = replace(self.full, values={name: tensors[name] for name in self.full.values})
        return Lora(modules, self.rslora, replace(self.tokens, trained=rows), full)

    def scale(self, weights: LoraWeights) -> float:
        return weights.alpha / (math.sqrt(weights.rank) if self.rslora else weights.rank)


def _is_parameter(model: CausalLM, name: str) -> bool:
    owner, _, last = name.rpartition(".")
    return own_parameters(model.get_submodule(owner)).get(last) is not None


def adapter_shape(model: CausalLM, name: str) -> tuple[int, ...]:
    """The (out, in) of a module or parameter, or (experts, out, in). An embedding's `in` is its vocabulary."""
    if not _is_parameter(model, name):
        module = model.get_submodule(name)
        return (module.embedding_dim, module.num_embeddings) if isinstance(module, nn.Embedding) else features(module)
    owner, _, last = name.rpartition(".")
    module, shape = model.get_submodule(owner), tuple(model.get_parameter(name).shape)
    if isinstance(module, FastExperts) and last in stack_names(module):
        return module.num_experts, *module.stack(last).features
    return (shape[0], shape[2], shape[1]) if is_stored_transposed(module, len(shape)) else shape


def generator_for(seed: int, name: str) -> torch.Generator:
    """A random generator for one named tensor. It is on the CPU, so that values are the same on any device."""
    return torch.Generator().manual_seed(random.Random(f"{seed}:{name}").getrandbits(63))


def new_lora(model: CausalLM, names: Sequence[str], rank: int, alpha: float, seed: int) -> Lora:
    """A new adapter with PEFT's initialisation, drawn from the seed and each module's name."""
    lora = lora_shapes(model, names, rank, alpha)
    for name, shapes in lora.modules.items():
        a, b = (torch.zeros(matrix.shape, dtype=torch.float32) for matrix in (shapes.a, shapes.b))
        if shapes.is_embedding:
            b.normal_(generator=generator_for(seed, name))
        else:
            bound = 1 / math.sqrt(a.shape[-1])
            a.uniform_(-bound, bound, generator=generator_for(seed, name))
        lora.modules[name] = replace(shapes, a=a, b=b)
    return lora


def lora_shapes(model: CausalLM, names: Sequence[str], rank: int, alpha: float, dora: bool = False) -> Lora:
    """An adapter of meta tensors, for planning."""
    lora = Lora()
    for name in names:
        *experts, out, inner = adapter_shape(model, name)
        a, b, magnitude = (torch.empty(*experts, *x, device="meta") for x in ((rank, inner), (out, rank), (out,)))
        is_parameter = _is_parameter(model, name)
        is_embedding = not is_parameter and isinstance(model.get_submodule(name), nn.Embedding)
        lora.modules[name] = LoraWeights(a, b, alpha, magnitude if dora else None, is_embedding, is_parameter)
    return lora


def why_no_token_rows(model: CausalLM, lora: Lora) -> str:
    """Why this adapter cannot have rows for single tokens beside it. `model` may be a meta model."""
    names, full = list(embedding_and_head(model)), lora.full.by_every_name(model)
    if names[0] in lora.modules:
        return "PEFT could not load them beside an adapter on the embedding"
    if lora.is_dora and names[-1] in lora.modules:
        return "DoRA on the head would rescale them"
    if is_tied(model) and len({f"{name}.weight" in full for name in names}) > 1:
        return "modules_to_save has only one of its tied embedding and head"
    return ""


def beyond_plain_lora(model: CausalLM, lora: Lora) -> str:
    """What the adapter has, apart from token rows, that servers of plain LoRA cannot apply; "" if nothing."""
    if lora.is_dora:
        return "DoRA"
    if lora.full.values:
        if lora.full.modules:
            return "modules_to_save"
        return "fully trained weights" if lora.full.bias == "none" else "trained biases"
    return "a resized vocabulary" if lora.tokens.resizes(model) and not lora.tokens.trained else ""


def check_fit(model: CausalLM, lora: Lora, origin: str) -> None:
    """Refuse an adapter that was made for another model. `model` may be a meta model."""
    text_modules = {*model.get_decoder().modules(), *embedding_and_head(model).values()}
    text_modules.update(module for tower in vision_towers(model).values() for module in tower.modules())
    outside = [name for name, x in find_linears(model).items() if x not in text_modules]
    owners = {name.rpartition(".")[0]: name for name, weights in lora.modules.items() if weights.is_parameter}
    outside += [owners[name] for name, x in model.named_modules() if name in owners and x not in text_modules]
    if towers := [name for name in lora.modules if name in outside or in_absent_tower(model, name)]:
        raise InputError(
            f"Adapter '{origin}' adapts '{towers[0]}', in a tower that anytune does not run here. "
            "Merge it with PEFT's merge_and_unload, and give the result as the model."
        )
    if reason := _why_it_does_not_fit(model, lora):
        raise InputError(f"Adapter '{origin}' {reason}. Use the model that the adapter was trained on.")


def _why_it_does_not_fit(model: CausalLM, lora: Lora) -> str:
    size, embeddings = lora.tokens.vocabulary_on(model), embedding_and_head(model)
    if lora.tokens.trained and (reason := why_no_token_rows(model, lora)):
        return f"has rows for single tokens, which anytune cannot load, since {reason}"
    full = lora.full.by_every_name(model)
    if reason := why_rows_do_not_fit(model, lora.tokens, full) or why_full_weights_do_not_fit(model, lora.full, size):
        return reason
    linears, parameters = find_linears(model), dict(model.named_parameters())
    for name, weights in lora.modules.items():
        module = (embeddings if weights.is_embedding else linears).get(name)
        if weights.is_parameter:
            if name not in parameters or isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
                return f"adapts '{name}', which is no matrix of this model's layers"
        elif module is None or isinstance(module, nn.Embedding) != weights.is_embedding:
            kind = "not the token embedding" if weights.is_embedding else "no linear layer"
            return f"adapts '{name}', which is {kind} of this model"
        *experts, out, inner = adapter_shape(model, name)
        grown = size - vocabulary_size(model) if name in embeddings else 0
        own = (out, inner + grown) if weights.is_embedding else (*experts, out + grown, inner)
        if (shape := (*weights.b.shape[:-1], weights.a.shape[-1])) != own:
            return f"expects '{name}' to be {shape}, but it is {own}"
    return ""


def attach(model: CausalLM, lora: Lora, dropout: float = 0.0) -> Lora:
    """Put the adapter on the model in place of any other. The result holds the model's live parameters."""
    attach_rows(model, lora.tokens, lora.full.by_every_name(model))
    attach_full_weights(model, lora.full)
    remove_matrices(model, keep=lora.modules)
    if dropout and lora.adapts_parameters:
        notify_once("dropout is for linear layers. Adapters on experts and routers have none, as in PEFT.")
    for name, weights in lora.modules.items():
        if weights.is_parameter:
            _adapt_parameter(model, name, lora)
            continue
        module: Any = model.get_submodule(name)
        if weights.is_embedding:
            extend(module, AdaptableEmbedding)
        adapter = Adapter(weights.a, weights.b, lora.scale(weights), dropout, weights.magnitude)
        module.adapt(adapter, running_device(module))
        module.lora_alpha, module.lora_rslora = weights.alpha, lora.rslora
    return attached_lora(model)


def _adapt_parameter(model: CausalLM, name: str, lora: Lora) -> None:
    """Adapt a bare parameter, without dropout, as PEFT does."""
    owner, _, last = name.rpartition(".")
    module: Any = model.get_submodule(owner)
    weights = lora.modules[name]
    extend(module, AdaptableParameters)
    module.adapt(last, Adapter(weights.a, weights.b, lora.scale(weights)), weights.alpha, running_device(module))
    module.lora_rslora = lora.rslora


def remove_matrices(model: CausalLM, keep: Collection[str] = ()) -> None:
    """Take the LoRA matrices off every module and parameter whose name is not in `keep`."""
    for path, module in _adapted_modules(model).items():
        if isinstance(module, AdaptableParameters):
            for name in module.adapted_parameters:
                if f"{path}.{name}" not in keep:
                    module.remove_adapter(name)
        elif path not in keep:
            module.remove_adapter()


def attached_dropout(model: CausalLM) -> float:
    return next((x.lora_dropout for x in _adapted_modules(model).values() if hasattr(x, "lora_dropout")), 0.0)


def attached_lora(model: CausalLM) -> Lora:
    """The adapter that is on a model. It holds the model's live parameters, not copies."""
    modules, adapted = {}, _adapted_modules(model)
    for name, module in adapted.items():
        if isinstance(module, AdaptableParameters):
            for last, (_, alpha) in module.lora_settings.items():
                own = module.adapter(last)
                modules[f"{name}.{last}"] = LoraWeights(own.a, own.b, alpha, is_parameter=True)
            continue
        own, is_embedding = module.adapter(), isinstance(module, AdaptableEmbedding)
        modules[name] = LoraWeights(own.a, own.b, module.lora_alpha, own.magnitude, is_embedding)
    rslora = any(x.lora_rslora for x in adapted.values())
    return Lora(modules, rslora, attached_rows(model), attached_full_weights(model))


def _adapted_modules(model: CausalLM) -> dict[str, Any]:
    kinds = AdaptableLinear, AdaptableEmbedding, AdaptableParameters
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds) and module.is_adapted}
