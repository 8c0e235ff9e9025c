"""From the short names that users give to a model's modules, and back. The model may be a skeleton."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from anytune.errors import InputError, did_you_mean
from anytune.models.adapters.full_weights import text_parameters
from anytune.models.adapters.lora import Lora
from anytune.models.experts import expert_stacks, own_experts, routers
from anytune.models.linears import decoder_linears, find_linears, without_gradient
from anytune.models.towers import absent_modules, in_absent_tower
from anytune.models.vocabulary import embedding_and_head

_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


def matches_target(name: str, target: str) -> bool:
    """PEFT's rule: a target is a module's whole name, or its last parts."""
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The whole names of the modules to adapt, and then of the parameters."""
    in_decoder, linears, stacks = decoder_linears(model), find_linears(model), expert_stacks(model)
    routing = routers(model.get_decoder())
    ends = [
        name
        for name, module in embedding_and_head(model).items()
        if name in linears or isinstance(module, nn.Embedding)
    ]
    modules = dict(model.named_modules(remove_duplicate=False))
    offered = [x for x in modules if x in in_decoder or x in ends or (x in linears and modules[x] in routing)]
    # Each parameter, with the name of what it belongs to. `down_proj` alone means linear layers.
    parameters = {name: name.rpartition(".")[0] for name in (*stacks, *_routers_weights(modules, routing, linears))}
    unreached = without_gradient(model.get_decoder())
    learning = [name for name, module in in_decoder.items() if module not in unreached]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = list(learning) if target == "all-linear" else [x for x in offered if matches_target(x, target)]
        found += [
            x
            for x, owner in parameters.items()
            if matches_target(owner, target) or ("." in target and matches_target(x, target))
        ]
        if target == "experts":
            found += stacks
            if own := own_experts(model):
                raise InputError(f"Target 'experts' cannot be used: '{min(own)}' takes no adapter, as {own[min(own)]}.")
        if not found:
            choices = _choices(target, [*offered, *parameters.values()])
            if stacks and target in _OF_EXPERTS:
                choices = f" Its experts have that projection, and the target 'experts' adapts them.{choices}"
            raise InputError(f"Target '{target}' matches no linear layer of the model.{choices}")
        chosen.update(found)
    return [name for name in (*offered, *parameters) if name in chosen]


def _routers_weights(modules: dict[str, nn.Module], routing: set[nn.Module], linears: Collection[str]) -> list[str]:
    weights = {name: x._parameters.get("weight") for name, x in modules.items() if x in routing and name not in linears}
    return [f"{name}.weight" for name, weight in weights.items() if weight is not None and weight.ndim == 2]


def resolve_modules_to_save(model: Any, wanted: Sequence[str]) -> tuple[str, ...]:
    """The whole names of `modules_to_save`, less those that lie inside another."""
    parts = [name.split(".") for name in text_parameters(model)]
    offered = list(dict.fromkeys(".".join(name[:end]) for name in parts for end in range(1, len(name))))
    for entry in wanted:
        if not any(matches_target(name, entry) for name in offered):
            raise InputError(
                f"modules_to_save has '{entry}', which matches no module with weights.{_choices(entry, offered)}"
            )
    chosen = [name for name in offered if any(matches_target(name, entry) for entry in wanted)]
    return tuple(name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen))


def _choices(given: str, offered: Sequence[str]) -> str:
    known = sorted({last for name in offered if not (last := name.rpartition(".")[2]).isdigit()})
    return f"{did_you_mean(given, known)} It may be any of: {', '.join(known)}."


def short_names(model: Any, chosen: Collection[str]) -> list[str]:
    """Names such as `q_proj` where they select just the chosen modules or parameters, and whole names elsewhere."""
    modules = dict(model.named_modules())
    # PEFT takes these for the experts' too, so they need their parent's name.
    widened = _OF_EXPERTS if any(name.endswith(".experts") for name in modules) else ()

    def ending(name: str) -> str:
        parts = name.split(".")
        return ".".join(parts[-1 if name in modules and parts[-1] not in widened else -2 :])

    others = [
        name for name in (*modules, *dict(model.named_parameters()), *absent_modules(model)) if name not in chosen
    ]
    # Older releases of PEFT match any ending, so that `norm` would take `input_layernorm` too.
    exact = {last for last in set(map(ending, chosen)) if not any(other.endswith(last) for other in others)}
    return sorted(exact | {name for name in chosen if ending(name) not in exact})


def last_names(names: Collection[str]) -> list[str]:
    """For people. A weight goes by its module's name, and a stack of experts by both names."""
    ends = (name.removesuffix(".weight").split(".")[-2:] for name in names)
    return sorted({".".join(end) if end[0] == "experts" else end[-1] for end in ends})


# MERGED from anytune.models.adapters.targets: An adapter names modules as the class that it was trained on does, and a multimodal checkpoint loads as several.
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
    head = list(embedding_and_head(model))[-1]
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
