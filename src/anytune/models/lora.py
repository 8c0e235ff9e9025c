"""Chooses the layers to adapt, and puts adapters on them."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError, did_you_mean
from anytune.models.linears import decoder_linears, features, find_linears
from anytune.models.token_rows import TokenRows, attach_rows, attached_rows, why_rows_do_not_fit
from anytune.models.vocabulary import vocabulary_size
from anytune.nn.instances import running_device
from anytune.nn.linear import AdaptableLinear

ROWS_PARAMETER = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class LoraWeights:
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    alpha: float


@dataclass(frozen=True)
class Lora:
    """An adapter apart from any model: the matrices of each adapted module, by the module's name."""

    modules: dict[str, LoraWeights] = field(default_factory=dict)
    rslora: bool = False
    tokens: TokenRows = field(default_factory=TokenRows)

    def trained_tensors(self) -> dict[str, Tensor]:
        """By the names that they have on a model."""
        matrices = {
            f"{name}.lora_{letter}.weight": matrix
            for name, x in self.modules.items()
            for letter, matrix in (("A", x.a), ("B", x.b))
        }
        return matrices | {f"{name}.{ROWS_PARAMETER}": rows.values for name, rows in self.tokens.trained.items()}

    @torch.no_grad()
    def take_values(self, tensors: Mapping[str, Tensor]) -> None:
        for name, own in self.trained_tensors().items():
            own.copy_(tensors[name])

    def scale(self, weights: LoraWeights) -> float:
        return weights.alpha / (math.sqrt(len(weights.a)) if self.rslora else len(weights.a))


def matches(name: str, target: str) -> bool:
    """PEFT's rule: a target is a module's whole name, or its last parts."""
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The full names of the modules to adapt. `model` may be a skeleton."""
    in_decoder = decoder_linears(model)
    head = model.get_output_embeddings()
    offered = [name for name, module in find_linears(model).items() if name in in_decoder or module is head]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = list(in_decoder) if target == "all-linear" else [x for x in offered if matches(x, target)]
        if not found:
            known = sorted({name.rpartition(".")[2] for name in offered})
            raise InputError(
                f"Target '{target}' matches no linear layer of the model.{did_you_mean(target, known)} "
                f"Its linear layers are: {', '.join(known)}."
            )
        chosen.update(found)
    return [name for name in offered if name in chosen]


def new_lora(model: Any, names: Sequence[str], rank: int, alpha: float, seed: int) -> Lora:
    """PEFT's initialisation, drawn on the CPU from the seed and the module's name: the same on any device."""
    lora = Lora()
    for name in names:
        out_features, in_features = features(model.get_submodule(name))
        generator = torch.Generator().manual_seed(random.Random(f"{seed}:{name}").getrandbits(63))
        bound = 1 / math.sqrt(in_features)
        a = torch.empty(rank, in_features, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
        lora.modules[name] = LoraWeights(a, a.new_zeros(out_features, rank), alpha)
    return lora


def lora_shapes(model: Any, names: Sequence[str], rank: int, alpha: float) -> Lora:
    """An adapter without values, for planning."""
    lora = Lora()
    for name in names:
        out_features, in_features = features(model.get_submodule(name))
        a, b = (torch.empty(shape, device="meta") for shape in ((rank, in_features), (out_features, rank)))
        lora.modules[name] = LoraWeights(a, b, alpha)
    return lora


def check_fit(model: Any, lora: Lora, origin: str) -> None:
    """Refuse an adapter that was made for another model. `model` may be a skeleton."""
    linears, of_text = find_linears(model), {*model.get_decoder().modules(), model.get_output_embeddings()}
    advice = "Use the model that the adapter was trained on."
    if reason := why_rows_do_not_fit(model, lora.tokens):
        raise InputError(f"Adapter '{origin}' {reason}. {advice}")
    for name, weights in lora.modules.items():
        if name not in linears:
            raise InputError(f"Adapter '{origin}' adapts '{name}', which is no linear layer of this model. {advice}")
        if linears[name] not in of_text:
            raise InputError(f"Adapter '{origin}' adapts '{name}', but anytune adapts only the text decoder and head.")
        out, inner = features(linears[name])
        if linears[name] is model.get_output_embeddings():
            out += lora.tokens.vocabulary_on(model) - vocabulary_size(model)
        if (shape := (len(weights.b), weights.a.shape[1])) != (out, inner):
            raise InputError(f"Adapter '{origin}' expects '{name}' to be {shape}, but it is {out, inner}. {advice}")


def attach(model: Any, lora: Lora, dropout: float = 0.0) -> Lora:
    """Adapt the model, in place of any adapter that it had. The result follows training."""
    attach_rows(model, lora.tokens)
    for name, linear in list(model.named_modules()):
        if isinstance(linear, AdaptableLinear) and linear.is_adapted and name not in lora.modules:
            linear.remove_adapter()
    for name, weights in lora.modules.items():
        linear = model.get_submodule(name)
        linear.adapt(weights.a, weights.b, lora.scale(weights), dropout, running_device(linear))
        linear.lora_alpha, linear.lora_rslora = weights.alpha, lora.rslora
    return attached_lora(model)


def attached_lora(model: Any) -> Lora:
    """The adapter on a model, holding the model's own parameters."""
    linears: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, AdaptableLinear) and module.is_adapted
    }
    modules = {name: LoraWeights(x.lora_A.weight, x.lora_B.weight, x.lora_alpha) for name, x in linears.items()}
    return Lora(modules, any(linear.lora_rslora for linear in linears.values()), attached_rows(model))
