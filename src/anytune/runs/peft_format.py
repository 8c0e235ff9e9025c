"""Converts between a `Lora` and PEFT's config and tensor names.

For `target_parameters`, PEFT wraps a module once for each adapted parameter, in the module's own order, so only the
depth of a key tells which parameter it is for. PEFT also flattens the matrices of stacked experts.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from anytune.internals import own_parameters
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import FullWeights
from anytune.models.adapters.lora import MAGNITUDE, MATRICES, ROWS_PARAMETER, Lora, LoraWeights, adapter_shape
from anytune.models.adapters.targets import matches_target, model_name_for, short_names
from anytune.models.adapters.token_rows import Rows, TokenRows, rows_by_table
from anytune.models.experts import routers
from anytune.models.linears import find_linears, is_transposed
from anytune.nn.experts import as_stacks

_PREFIX = "base_model.model."
# The config's fields that anytune honours, or that do not change what the stored matrices compute. Any other field,
# such as use_qalora or one from a later PEFT, is refused unless it is empty.
_KNOWN_FIELDS = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    # These only say how the adapter ran. merge_weights is in files from PEFT 0.2 and before.
    *("merge_weights", "runtime_config", "megatron_config", "megatron_core"),
    # These apply only when another field turns their option on.
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Other initialisations, such as PiSSA and PEFT's LoftQ, also rewrite the base's weights.
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none", None, "all", "lora_only"),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "nora"),
}
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")

_BASE_LAYER = ".base_layer"
# Adapters from transformers 4 have a linear layer for each expert and projection.
_EXPERT_LINEAR = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_STACK_OF_PROJECTIONS = {
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("down_proj",): "down_proj",
    ("w2",): "down_proj",
}


def usual_rank_and_alpha(lora: Lora) -> tuple[int, float]:
    """The most common rank and alpha among the adapter's modules."""
    return Counter((weights.rank, weights.alpha) for weights in lora.modules.values()).most_common(1)[0][0]


def to_peft(model: CausalLM, lora: Lora) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """PEFT's config, without the base and the dropout, and its tensors. `model` may be a meta model."""
    rank, alpha = usual_rank_and_alpha(lora)
    layers = {name: weights for name, weights in lora.modules.items() if not weights.is_parameter}
    config: dict[str, Any] = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": short_names(model, layers),
        "rank_pattern": {name: x.rank for name, x in lora.modules.items() if x.rank != rank},
        "alpha_pattern": {name: x.alpha for name, x in lora.modules.items() if x.alpha != alpha},
        "use_rslora": lora.rslora,
        "bias": lora.full.bias,
        "fan_in_fan_out": any(is_transposed(model.get_submodule(name)) for name in layers),
    }
    # Older releases of PEFT warn of unknown fields, so these are written only when they are used.
    optional = {
        "target_parameters": short_names(model, lora.modules.keys() - layers.keys()),
        "use_dora": lora.is_dora,
        "modules_to_save": short_names(model, lora.full.modules),
        "ensure_weight_tying": lora.full.keeps_tie,
        "trainable_token_indices": {_inside_lora(lora, name): list(x.ids) for name, x in lora.tokens.trained.items()},
    }
    tensors = Lora(layers).trained_tensors() | _flat_matrices(model, lora)
    tensors |= {f"{_inside_lora(lora, name)}.{ROWS_PARAMETER}": x.values for name, x in lora.tokens.trained.items()}
    full = lora.full.by_every_name(model) if lora.full.keeps_tie else lora.full.values
    with_rows = rows_by_table(model, lora.tokens)
    for parameter, value in (lora.tokens.resized | full).items():
        name, _, kind = parameter.rpartition(".")
        wrapper = ".token_adapter.base_layer" if name in with_rows else ""
        tensors[f"{_inside_lora(lora, name)}{wrapper}.{kind}"] = value
    return config | {key: x for key, x in optional.items() if x}, {_PREFIX + key: x for key, x in tensors.items()}


def _inside_lora(lora: Lora, module: str) -> str:
    """PEFT's name for the module beneath its LoRA wrappers. Trained token rows wrap the base's layer below those."""
    owners = [name.rpartition(".")[0] if x.is_parameter else name for name, x in lora.modules.items()]
    return module + _BASE_LAYER * owners.count(module)


def unsupported_options(config: dict[str, Any]) -> list[str]:
    """The config's fields with which PEFT would compute something that anytune does not."""
    found = [key for key, value in config.items() if value and key not in _KNOWN_FIELDS and key not in _ALLOWED_VALUES]
    return found + [
        f"{key}={config.get(key)}" for key, allowed in _ALLOWED_VALUES.items() if config.get(key) not in allowed
    ]


def check_values(config: dict[str, Any]) -> None:
    """Raises ValueError for a value in the config that would be misread, or would fail only later."""
    kinds = {"use_rslora": bool, "use_dora": bool, "modules_to_save": list, "target_parameters": list}
    for key, kind in (kinds | dict.fromkeys(("base_model_name_or_path", "revision"), str)).items():
        if (value := config.get(key)) is not None and not isinstance(value, kind):
            raise ValueError(f"its {key} is {value!r}, which is not a {kind.__name__}")
    if not all(isinstance(name, str) for name in config.get("target_parameters") or ()):
        raise ValueError("its target_parameters are not all names")
    for pattern in config.get("alpha_pattern") or ():
        re.compile(rf"(.*\.)?({pattern})")
    if not 0 <= float(dropout := config.get("lora_dropout") or 0) < 1:
        raise ValueError(f"its lora_dropout is {dropout!r}, but should be at least 0 and below 1")
    for alpha in (config["lora_alpha"], *(config.get("alpha_pattern") or {}).values()):
        if not math.isfinite(float(alpha)):
            raise ValueError(f"it has an alpha of {alpha!r}")


def disagreement(config: dict[str, Any], lora: Lora) -> str:
    """Describes where the config contradicts the stored matrices, or returns ""."""
    if config.get("target_parameters"):
        # Without the base, the matrices of stacked experts cannot be told from a linear layer's.
        return ""
    targets = config.get("target_modules")
    for name, weights in lora.modules.items():
        if isinstance(targets, str):
            is_target = targets == "all-linear" or re.fullmatch(targets, name) is not None
        else:
            is_target = not targets or any(matches_target(name, target) for target in targets)
        # PEFT lists only the embedding, and gives a tied head its adapter too.
        is_tied_end = config.get("ensure_weight_tying") and not re.search(r"\.\d+\.", name)
        if not (is_target or is_tied_end):
            return f"its target_modules leave out '{name}'"
        if (rank := _by_pattern(config.get("rank_pattern"), name, config.get("r", weights.rank))) != weights.rank:
            return f"'{name}' has rank {weights.rank}, not {rank}"
    return ""


def from_peft(
    config: dict[str, Any], stored: dict[str, Tensor], also_trained: Collection[str]
) -> tuple[Lora, dict[str, Tensor]]:
    """The adapter, and the remaining tensors by their names on the model. Raises ValueError if it is damaged.

    `also_trained` names fully trained weights that the config does not list.
    """
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}
    indices = config.get("trainable_token_indices")
    rows = _take_rows(indices, tensors) if indices else {}
    modules = _take_matrices(config, tensors)
    # For a module in modules_to_save, PEFT may also store the frozen original.
    rest = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items() if ".original_module." not in key}
    full = _take_full_weights(config, rest, modules, also_trained)
    resized = {name: rest.pop(name) for name in list(rest) if rows and name.endswith((".weight", ".bias"))}
    return Lora(modules, bool(config.get("use_rslora")), TokenRows(rows, resized), full), rest


def _take_matrices(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, LoraWeights]:
    modules = {}
    for is_embedding, (first, second) in MATRICES.items():
        for name in [key.removesuffix(f".{first}") for key in tensors if key.endswith(f".{first}")]:
            a, b = tensors.pop(f"{name}.{first}"), tensors.pop(f"{name}.{second}")
            if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"the matrices of '{name}' are misshapen or not finite")
            magnitude = _take_magnitude(name, len(b), tensors) if config.get("use_dora") else None
            modules[name] = LoraWeights(a, b, _alpha_of(config, name), magnitude, is_embedding)
    return modules


def _take_magnitude(name: str, width: int, tensors: dict[str, Tensor]) -> Tensor:
    key = f"{name}.{MAGNITUDE}"
    # DeepSpeed and torchtune save the magnitude under its name in memory, which ends in ".weight".
    magnitude = tensors.pop(key, None) if key in tensors else tensors.pop(f"{key}.weight", None)
    if magnitude is None or magnitude.shape != (width,) or not magnitude.isfinite().all():
        raise ValueError(f"DoRA's magnitude of '{name}' is missing, misshapen or not finite")
    return magnitude


def _take_full_weights(
    config: dict[str, Any], tensors: dict[str, Tensor], adapted: Collection[str], also: Collection[str]
) -> FullWeights:
    entries, bias = tuple(config.get("modules_to_save") or ()), config.get("bias") or "none"
    modules: dict[str, None] = {}
    for parts in (name.split(".") for name in tensors):
        owners = (".".join(parts[:end]) for end in range(1, len(parts)))
        if outermost := next((owner for owner in owners if owner.endswith(entries)), None):
            modules[outermost] = None
    full = FullWeights({}, tuple(modules), bias, bool(config.get("ensure_weight_tying")))

    def is_trained(name: str) -> bool:
        owner, _, kind = name.rpartition(".")
        is_bias = kind == "bias" and (bias == "all" or (bias == "lora_only" and owner in adapted))
        return is_bias or full.holds(name) or name in also

    values = {name: tensors.pop(name) for name in list(tensors) if is_trained(name)}
    if bad := [name for name, value in values.items() if not value.isfinite().all()]:
        raise ValueError(f"its '{bad[0]}' is not finite")
    return replace(full, values=values)


def _take_rows(indices: list[int] | dict[str, list[int]], tensors: dict[str, Tensor]) -> dict[str, Rows]:
    trained = {}
    stored = {
        key.removesuffix(f".{ROWS_PARAMETER}"): tensors.pop(key)
        for key in list(tensors)
        if key.endswith(ROWS_PARAMETER)
    }
    if isinstance(indices, list):
        # A list is for the embedding, and for a tied head if its copy is stored too.
        indices = dict.fromkeys(stored or ["the embedding"], indices)
    names = {target: next((name for name in stored if name.endswith(target)), None) for target in indices}
    for target, ids in indices.items():
        if (name := names[target]) is None and any(found and indices[other] == ids for other, found in names.items()):
            continue  # A tied head's rows are stored as the embedding's.
        if name is None or not ids or len(set(ids)) < len(ids) or any(type(x) is not int or x < 0 for x in ids):
            raise ValueError(f"its trainable_token_indices for '{target}' are not distinct ids with stored rows")
        if (values := stored[name]).ndim != 2 or len(values) != len(ids) or not values.isfinite().all():
            raise ValueError(f"the token rows of '{name}' are misshapen or not finite")
        trained[name.removesuffix(".base_layer")] = Rows(tuple(ids), values)
    return trained


def _alpha_of(config: Mapping[str, Any], name: str) -> float:
    return float(_by_pattern(config.get("alpha_pattern"), name, config["lora_alpha"]))


def _by_pattern(patterns: Mapping[str, Any] | None, name: str, usual: Any) -> Any:
    return next((x for pattern, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), usual)


def _flat_matrices(model: CausalLM, lora: Lora) -> dict[str, Tensor]:
    """The matrices of the adapter's `target_parameters`, flattened and under PEFT's names."""
    tensors: dict[str, Tensor] = {}
    for owner in dict.fromkeys(name.rpartition(".")[0] for name, x in lora.modules.items() if x.is_parameter):
        adapted = [x for name in own_parameters(model.get_submodule(owner)) if (x := f"{owner}.{name}") in lora.modules]
        for depth, name in enumerate(reversed(adapted)):
            a, b = lora.modules[name].a, lora.modules[name].b
            flat = a.flatten(0, -2), b.permute(1, 2, 0).flatten(1) if b.ndim == 3 else b
            tensors |= {f"{owner}{_BASE_LAYER * depth}.{key}": x for key, x in zip(MATRICES[False], flat, strict=True)}
    return tensors


def on_parameters(model: CausalLM, lora: Lora, config: Mapping[str, Any]) -> Lora:
    """Renames the matrices that are for `target_parameters` after those parameters, and stacks them by expert.

    Matrices that fit no parameter stay as they are, for `check_fit` to refuse.
    """
    owners, linears, routing = dict(model.named_modules()), find_linears(model), routers(model)
    targets, modules = config.get("target_parameters") or (), {}
    shapes: dict[str, tuple[int, ...]] = {}
    for key, weights in _with_experts_joined(owners, lora).items():
        given, depth = key.replace(_BASE_LAYER, ""), key.count(_BASE_LAYER)
        owner = model_name_for(model, given)
        if not weights.is_parameter and owner in owners and owner not in linears and weights.magnitude is None:
            # A router was a linear layer in transformers 4.
            wanted = [*targets, "weight"] if owners[owner] in routing else targets
            own = [name for name, x in own_parameters(owners[owner]).items() if x is not None]
            adapted = [name for name in own if any(matches_target(f"{given}.{name}", x) for x in wanted)]
            if depth < len(adapted) and len(shape := adapter_shape(model, f"{owner}.{adapted[-1 - depth]}")) >= 2:
                key = f"{given}.{adapted[-1 - depth]}"
                alpha = _alpha_of(config, key) if any(matches_target(key, x) for x in targets) else weights.alpha
                weights, shapes[key] = _stacked(replace(weights, alpha=alpha, is_parameter=True), shape), shape
        elif any(matches_target(f"{key}.weight", x) for x in targets):
            weights = replace(weights, alpha=_alpha_of(config, f"{key}.weight"))
        modules[key] = weights
    return replace(lora, modules=modules | _untransposed(modules, shapes))


def _untransposed(modules: Mapping[str, LoraWeights], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LoraWeights]:
    """Corrects files from PEFT before 0.19.1, which could swap the inputs and outputs of stacked experts.

    The stacks that are not square show whether all of them were swapped.
    """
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


def _with_experts_joined(owners: Mapping[str, nn.Module], lora: Lora) -> dict[str, LoraWeights]:
    """Stacks the adapters of single experts. As in PEFT, gate's and up's become one with the sum of their ranks."""
    modules = {}
    for key, weights in lora.modules.items():
        is_renamed = key.partition(".block_sparse_moe.")[0] + ".block_sparse_moe" not in owners
        modules[key.replace(".block_sparse_moe.", ".mlp.") if is_renamed else key] = weights
    found: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_EXPERT_LINEAR.fullmatch, modules)):
        if match[0] not in owners and hasattr(owners.get(match[1]), "num_experts") and not lora.is_dora:
            found[match[1]].add(match[3])
    for owner, projections in found.items():
        experts = range(cast(int, owners[owner].num_experts))
        for parts, stack in _STACK_OF_PROJECTIONS.items():
            if not projections.issuperset(parts):
                continue
            keys = [[f"{owner}.{index}.{part}" for part in parts] for index in experts]
            kinds = {(x.a.shape, x.b.shape, x.alpha) if (x := modules.get(k)) else None for own in keys for k in own}
            if len(kinds) == 1 and None not in kinds:
                each = [[modules.pop(key) for key in own] for own in keys]
                a = torch.stack([torch.cat([x.a for x in own]) for own in each])
                b = torch.stack([torch.block_diag(*(x.b for x in own)) for own in each])
                # The rank has grown, and the scale must not change.
                alpha = each[0][0].alpha * len(parts) ** (0.5 if lora.rslora else 1)
                modules[f"{owner}.{stack}"] = LoraWeights(a, b, alpha, is_parameter=True)
    return modules
