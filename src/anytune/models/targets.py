"""From the short names that users give to a model's modules, and back. The model may be a skeleton."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from anytune.errors import InputError, did_you_mean
from anytune.models.linears import decoder_linears, find_linears
from anytune.models.towers import absent_modules
from anytune.models.vocabulary import tables
from anytune.models.whole import text_parameters


def matches(name: str, target: str) -> bool:
    """PEFT's rule: a target is a module's whole name, or its last parts."""
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The whole names of the modules to adapt."""
    in_decoder, linears = decoder_linears(model), find_linears(model)
    ends = [name for name, module in tables(model).items() if name in linears or isinstance(module, nn.Embedding)]
    offered = [name for name, _ in model.named_modules(remove_duplicate=False) if name in in_decoder or name in ends]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = list(in_decoder) if target == "all-linear" else [x for x in offered if matches(x, target)]
        if not found:
            raise InputError(f"Target '{target}' matches no linear layer of the model.{_choices(target, offered)}")
        chosen.update(found)
    return [name for name in offered if name in chosen]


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
    """Names such as `q_proj` where they select just the chosen modules, and whole names elsewhere."""
    others = [name for name, _ in model.named_modules() if name not in chosen] + absent_modules(model)
    # Older releases of PEFT match any ending, so that `norm` would take `input_layernorm` too.
    exact = {last for last in last_names(chosen) if not any(other.endswith(last) for other in others)}
    return sorted(exact | {name for name in chosen if name.rpartition(".")[2] not in exact})


def last_names(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})
