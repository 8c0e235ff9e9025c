"""Between adapters on bare parameters and PEFT's `target_parameters`.

PEFT wraps a module once for each of its adapted parameters, in the module's own order, so only the depth of a key
tells which parameter it is for. It keeps a stack's matrices flat.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.models.adapters.lora import MATRICES, Lora, LoraWeights, adapter_shape
from anytune.models.adapters.targets import matches_target, own_name
from anytune.models.experts import routers
from anytune.models.linears import find_linears
from anytune.nn.parameters import as_stacks

_WRAPPED = ".base_layer"
# As transformers 4 had them, a linear layer for each expert and projection.
_OF_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_JOINED = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}


def alpha_of(config: Mapping[str, Any], name: str) -> float:
    return float(by_pattern(config.get("alpha_pattern"), name, config["lora_alpha"]))


def by_pattern(patterns: Mapping[str, Any] | None, name: str, usual: Any) -> Any:
    return next((x for pattern, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), usual)


def wrappers_around(lora: Lora, module: str) -> str:
    """What PEFT puts between a module's name and those of its own weights."""
    owners = [name.rpartition(".")[0] if x.is_parameter else name for name, x in lora.modules.items()]
    return _WRAPPED * owners.count(module)


def flat_matrices(model: Any, lora: Lora) -> dict[str, Tensor]:
    """Of the adapted parameters, under PEFT's names."""
    tensors: dict[str, Tensor] = {}
    for owner in dict.fromkeys(name.rpartition(".")[0] for name, x in lora.modules.items() if x.is_parameter):
        adapted = [x for name in model.get_submodule(owner)._parameters if (x := f"{owner}.{name}") in lora.modules]
        for depth, name in enumerate(reversed(adapted)):
            a, b = lora.modules[name].a, lora.modules[name].b
            flat = a.flatten(0, -2), b.permute(1, 2, 0).flatten(1) if b.ndim == 3 else b
            tensors |= {f"{owner}{_WRAPPED * depth}.{key}": x for key, x in zip(MATRICES[False], flat, strict=True)}
    return tensors


def on_parameters(model: Any, lora: Lora, config: Mapping[str, Any]) -> Lora:
    """`lora` as it was read, with the matrices that are for parameters under those ones' names.

    Any that fit no parameter stay as they are, for `check_fit` to refuse.
    """
    owners, linears, routing = dict(model.named_modules()), find_linears(model), routers(model)
    targets, modules = config.get("target_parameters") or (), {}
    shapes: dict[str, tuple[int, ...]] = {}
    for key, weights in _with_experts_joined(owners, lora).items():
        given, depth = key.replace(_WRAPPED, ""), key.count(_WRAPPED)
        owner = own_name(model, given)
        if not weights.is_parameter and owner in owners and owner not in linears and weights.magnitude is None:
            # A router was a linear layer in transformers 4.
            wanted = [*targets, *["weight"] * (owners[owner] in routing)]
            own = [name for name, x in owners[owner]._parameters.items() if x is not None]
            adapted = [name for name in own if any(matches_target(f"{given}.{name}", x) for x in wanted)]
            if depth < len(adapted) and len(shape := adapter_shape(model, f"{owner}.{adapted[-1 - depth]}")) >= 2:
                key = f"{given}.{adapted[-1 - depth]}"
                alpha = alpha_of(config, key) if any(matches_target(key, x) for x in targets) else weights.alpha
                weights, shapes[key] = _stacked(replace(weights, alpha=alpha, is_parameter=True), shape), shape
        elif any(matches_target(f"{key}.weight", x) for x in targets):
            weights = replace(weights, alpha=alpha_of(config, f"{key}.weight"))
        modules[key] = weights
    return replace(lora, modules=modules | _turned_back(modules, shapes))


def _turned_back(modules: Mapping[str, LoraWeights], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LoraWeights]:
    """Before 0.19.1, PEFT could take a stack's inputs for its outputs. Those that are not square tell for all."""
    stacks = {key: modules[key] for key in shapes if modules[key].a.ndim == 3}
    found = {key: (x.a.shape[2], x.b.shape[1]) for key, x in stacks.items()}
    if any(found[key] != shapes[key][1:] for key in stacks) or all(out == inner for out, inner in found.values()):
        return {}
    return {key: replace(x, a=x.b.mT.contiguous(), b=x.a.mT.contiguous()) for key, x in stacks.items()}


def _stacked(flat: LoraWeights, shape: tuple[int, ...]) -> LoraWeights:
    if len(shape) != 3 or len(flat.a) % (count := shape[0]):
        return flat
    a, b = as_stacks(flat.a, flat.b, count)
    return replace(flat, a=a, b=b)


def _with_experts_joined(owners: Mapping[str, Any], lora: Lora) -> dict[str, LoraWeights]:
    """Single experts' adapters as those of stacks. As in PEFT, gate's and up's become one of both their ranks."""
    modules = {}
    for key, weights in lora.modules.items():
        is_renamed = key.partition(".block_sparse_moe.")[0] + ".block_sparse_moe" not in owners
        modules[key.replace(".block_sparse_moe.", ".mlp.") if is_renamed else key] = weights
    found: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_OF_ONE_EXPERT.fullmatch, modules)):
        if match[0] not in owners and hasattr(owners.get(match[1]), "num_experts") and not lora.is_dora:
            found[match[1]].add(match[3])
    for owner, projections in found.items():
        for stack, parts in ((x, parts) for x, forms in _JOINED.items() for parts in forms if projections >= {*parts}):
            keys = [[f"{owner}.{index}.{part}" for part in parts] for index in range(owners[owner].num_experts)]
            kinds = {(x.a.shape, x.b.shape, x.alpha) if (x := modules.get(k)) else None for own in keys for k in own}
            if len(kinds) == 1 and None not in kinds:
                each = [[modules.pop(key) for key in own] for own in keys]
                a = torch.stack([torch.cat([x.a for x in own]) for own in each])
                b = torch.stack([torch.block_diag(*(x.b for x in own)) for own in each])
                # The scale stays what it was.
                alpha = each[0][0].alpha * len(parts) ** (0.5 if lora.rslora else 1)
                modules[f"{owner}.{stack}"] = LoraWeights(a, b, alpha, is_parameter=True)
    return modules
