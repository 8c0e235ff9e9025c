"""From the short names that users give to a model's modules, and back. The model may be a skeleton."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from anytune.errors import InputError, did_you_mean
from anytune.models.experts import expert_stacks, own_experts, routers
from anytune.models.linears import decoder_linears, find_linears
from anytune.models.towers import absent_modules
from anytune.models.unreached import without_gradient
from anytune.models.vocabulary import tables
from anytune.models.whole import text_parameters

_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


def matches(name: str, target: str) -> bool:
    """PEFT's rule: a target is a module's whole name, or its last parts."""
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The whole names of the modules to adapt, and then of the parameters."""
    in_decoder, linears, stacks = decoder_linears(model), find_linears(model), expert_stacks(model)
    routing = routers(model.get_decoder())
    ends = [name for name, module in tables(model).items() if name in linears or isinstance(module, nn.Embedding)]
    modules = dict(model.named_modules(remove_duplicate=False))
    offered = [x for x in modules if x in in_decoder or x in ends or (x in linears and modules[x] in routing)]
    # Each parameter, with the name of what it belongs to. `down_proj` alone means linear layers.
    parameters = {name: name.rpartition(".")[0] for name in (*stacks, *_routers_weights(modules, routing, linears))}
    unreached = without_gradient(model.get_decoder())
    learning = [name for name, module in in_decoder.items() if module not in unreached]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = list(learning) if target == "all-linear" else [x for x in offered if matches(x, target)]
        found += [
            x for x, owner in parameters.items() if matches(owner, target) or ("." in target and matches(x, target))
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


def resolve_modules(model: Any, wanted: Sequence[str]) -> tuple[str, ...]:
    """The whole names of `modules_to_save`, less those that lie inside another."""
    parts = [name.split(".") for name in text_parameters(model)]
    offered = list(dict.fromkeys(".".join(name[:end]) for name in parts for end in range(1, len(name))))
    for entry in wanted:
        if not any(matches(name, entry) for name in offered):
            raise InputError(
                f"modules_to_save has '{entry}', which matches no module with weights.{_choices(entry, offered)}"
            )
    chosen = [name for name in offered if any(matches(name, entry) for entry in wanted)]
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
