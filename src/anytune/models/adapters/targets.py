"""Converts between the module names that users and adapter files give, and those of a model or meta model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import nn

from anytune.errors import InputError, did_you_mean
from anytune.internals import own_parameters
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import text_parameters, tower_parameters
from anytune.models.adapters.lora import Lora
from anytune.models.experts import expert_stacks, routers, unsupported_experts
from anytune.models.linears import decoder_linears, find_linears, tower_linears, without_gradient
from anytune.models.towers import absent_modules, in_absent_tower
from anytune.models.vocabulary import embedding_and_head

_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
_Value = TypeVar("_Value")
# The decoder's path in a multimodal class, in such a class of transformers 4, and in a text-only class.
_DECODERS = ("model.language_model.", "language_model.model.", "model.")
_HEADS = ("lm_head", "language_model.lm_head")


def matches_target(name: str, target: str) -> bool:
    """Whether a target selects a module by PEFT's rule: it is the module's full name, or its last parts."""
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: CausalLM, targets: str | Sequence[str]) -> list[str]:
    """The full names of the modules that the targets select, and then of the parameters.

    `all-linear` selects the decoder's linear layers that get a gradient, and so neither the head, routers nor experts.
    """
    in_decoder, linears, stacks = decoder_linears(model), find_linears(model), expert_stacks(model)
    routing = routers(model.get_decoder())
    ends = [name for name, x in embedding_and_head(model).items() if name in linears or isinstance(x, nn.Embedding)]
    modules = dict(model.named_modules(remove_duplicate=False))
    adaptable = [x for x in modules if x in in_decoder or x in ends or (x in linears and modules[x] in routing)]
    # Each adaptable parameter with its module's name. A bare `down_proj` selects linear layers, never experts.
    parameters = {name: name.rpartition(".")[0] for name in (*stacks, *_routers_weights(modules, routing, linears))}
    no_gradient = without_gradient(model.get_decoder())
    all_linear = [name for name, module in in_decoder.items() if module not in no_gradient]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = list(all_linear) if target == "all-linear" else [x for x in adaptable if matches_target(x, target)]
        found += [
            x
            for x, owner in parameters.items()
            if matches_target(owner, target) or ("." in target and matches_target(x, target))
        ]
        if target == "experts":
            found += stacks
            if own := unsupported_experts(model):
                raise InputError(f"Target 'experts' cannot be used: '{min(own)}' takes no adapter, as {own[min(own)]}.")
        if not found:
            choices = _choices(target, [*adaptable, *parameters.values()])
            if stacks and target in _EXPERT_PROJECTIONS:
                choices = f" Its experts have that projection, and the target 'experts' adapts them.{choices}"
            raise InputError(f"Target '{target}' matches no linear layer of the model.{choices}")
        chosen.update(found)
    return [name for name in (*adaptable, *parameters) if name in chosen]


def tower_targets(model: CausalLM, with_parameters: bool) -> list[str]:
    """What `train_vision` adapts: the linear layers of the tower and its projector, and Gemma 3's bare projection."""
    projections = [name for name in tower_parameters(model) if name.endswith("projection_weight")]
    return [*tower_linears(model), *(projections if with_parameters else ())]


def _routers_weights(modules: dict[str, nn.Module], routing: set[nn.Module], linears: Collection[str]) -> list[str]:
    """The names of the routers' matrices that are bare parameters, not linear layers."""
    weights = {name: own_parameters(x).get("weight") for name, x in modules.items() if x in routing}
    return [f"{name}.weight" for name, x in weights.items() if name not in linears and x is not None and x.ndim == 2]


def resolve_modules_to_save(model: CausalLM, wanted: Sequence[str]) -> tuple[str, ...]:
    """The full names of the modules that `modules_to_save` selects, less any inside another."""
    parts = [name.split(".") for name in text_parameters(model)]
    adaptable = list(dict.fromkeys(".".join(name[:end]) for name in parts for end in range(1, len(name))))
    for entry in wanted:
        if not any(matches_target(name, entry) for name in adaptable):
            choices = _choices(entry, adaptable)
            raise InputError(f"modules_to_save has '{entry}', which matches no module with weights.{choices}")
    chosen = [name for name in adaptable if any(matches_target(name, entry) for entry in wanted)]
    return tuple(name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen))


def _choices(given: str, adaptable: Sequence[str]) -> str:
    known = sorted({last for name in adaptable if not (last := name.rpartition(".")[2]).isdigit()})
    return f"{did_you_mean(given, known)} It may be any of: {', '.join(known)}."


def short_names(model: CausalLM, chosen: Collection[str]) -> list[str]:
    """Names such as `q_proj` where they select just the chosen modules or parameters, and full names elsewhere."""
    modules = dict(model.named_modules())
    # PEFT applies these names to experts too, so a linear layer's needs its parent's name.
    ambiguous = _EXPERT_PROJECTIONS if any(name.endswith(".experts") for name in modules) else ()

    def ending(name: str) -> str:
        parts = name.split(".")
        return ".".join(parts[-1 if name in modules and parts[-1] not in ambiguous else -2 :])

    others = {*modules, *dict(model.named_parameters()), *absent_modules(model)}.difference(chosen)
    # Older PEFT releases, which may load this adapter, match any ending: `norm` would select `input_layernorm`.
    exact = {last for last in set(map(ending, chosen)) if not any(other.endswith(last) for other in others)}
    return sorted(exact | {name for name in chosen if ending(name) not in exact})


def last_names(names: Collection[str]) -> list[str]:
    """Short names for messages. A weight goes by its module's name, and a stack of experts by both names."""
    ends = (name.removesuffix(".weight").split(".")[-2:] for name in names)
    return sorted({".".join(end) if end[0] == "experts" else end[-1] for end in ends})


def model_name_for(model: CausalLM, name: str) -> str:
    """The model's name for a module or parameter that an adapter names; unchanged if the model has none.

    An adapter uses the names of the class that it was trained on, and a multimodal checkpoint loads as several classes.
    """
    if _has(model, name):
        return name
    if in_absent_tower(model, in_base := f"{model.base_model_prefix}.{name}"):
        return in_base
    decoder, is_text_only = model.get_decoder(), model.config.get_text_config(decoder=True) is model.config
    if is_text_only and "language_model." not in name:
        return name
    prefix = next(path for path, module in model.named_modules() if module is decoder)
    head = list(embedding_and_head(model))[-1]
    moved = [f"{prefix}.{name.removeprefix(old)}" for old in _DECODERS if name.startswith(old)]
    moved += [head + name.removeprefix(old) for old in _HEADS if f"{name}.".startswith(f"{old}.")]
    return next((new for new in moved if _has(model, new)), name)


def _has(owner: object, name: str) -> bool:
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner is not None


def by_model_names(model: CausalLM, values: dict[str, _Value]) -> dict[str, _Value]:
    return {model_name_for(model, name): value for name, value in values.items()}


def with_model_names(model: CausalLM, lora: Lora) -> Lora:
    """The adapter with `model_name_for` applied to every name in it."""
    tokens, full = lora.tokens, lora.full
    tokens = replace(
        tokens, trained=by_model_names(model, tokens.trained), resized=by_model_names(model, tokens.resized)
    )
    modules = tuple(model_name_for(model, name) for name in full.modules)
    full = replace(full, values=by_model_names(model, full.values), modules=modules)
    return replace(lora, modules=by_model_names(model, lora.modules), tokens=tokens, full=full)
