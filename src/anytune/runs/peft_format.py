"""Between an adapter and PEFT's config and tensor names."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from anytune.models.adapters.full_weights import FullWeights
from anytune.models.adapters.lora import MAGNITUDE, MATRICES, ROWS_PARAMETER, Lora, LoraWeights
from anytune.models.adapters.targets import matches_target, short_names
from anytune.models.adapters.token_rows import Rows, TokenRows, rows_by_table
from anytune.models.linears import is_transposed
from anytune.runs.peft_parameters import alpha_of, by_pattern, flat_matrices, wrappers_around

_PREFIX = "base_model.model."
# The config's fields that anytune honours, or that leave what the stored matrices compute as it is. Any other, such as
# use_qalora or one from a later PEFT, may change that unless it is empty.
_KNOWN = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    # How the adapter ran. The first is of PEFT 0.2 and before.
    *("merge_weights", "runtime_config", "megatron_config", "megatron_core"),
    # Settings of an option that has a field of its own.
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Other initialisations, such as PiSSA and PEFT's LoftQ, also rewrite the base's weights.
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none", None, "all", "lora_only"),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "nora"),
}
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)")


def usual_rank_and_alpha(lora: Lora) -> tuple[int, float]:
    return Counter((weights.rank, weights.alpha) for weights in lora.modules.values()).most_common(1)[0][0]


def as_pefts(model: Any, lora: Lora) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, less the base and the dropout, and the tensors. `model` may be a skeleton."""
    rank, alpha = usual_rank_and_alpha(lora)
    layers = {name: weights for name, weights in lora.modules.items() if not weights.is_parameter}
    config: dict[str, Any] = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": short_names(model, layers),
        "rank_pattern": {name: x.rank for name, x in lora.modules.items() if x.rank != rank},
        "alpha_pattern": {name: x.alpha for name, x in lora.modules.items() if x.alpha != alpha},
        "use_rslora": lora.rslora,
        "bias": lora.whole.bias,
        "fan_in_fan_out": any(is_transposed(model.get_submodule(name)) for name in layers),
    }
    # Older releases warn of a field that they do not know, so these are left out unless they are used.
    optional = {
        "target_parameters": short_names(model, lora.modules.keys() - layers.keys()),
        "use_dora": lora.is_dora,
        "modules_to_save": short_names(model, lora.whole.modules),
        "ensure_weight_tying": lora.whole.keeps_tie,
        "trainable_token_indices": {_inside_lora(lora, name): list(x.ids) for name, x in lora.tokens.trained.items()},
    }
    tensors = Lora(layers).trained_tensors() | flat_matrices(model, lora)
    tensors |= {f"{_inside_lora(lora, name)}.{ROWS_PARAMETER}": x.values for name, x in lora.tokens.trained.items()}
    whole = lora.whole.by_every_name(model) if lora.whole.keeps_tie else lora.whole.values
    with_rows = rows_by_table(model, lora.tokens)
    for parameter, value in (lora.tokens.resized | whole).items():
        name, _, kind = parameter.rpartition(".")
        tensors[f"{_inside_lora(lora, name)}{'.token_adapter.base_layer' * (name in with_rows)}.{kind}"] = value
    return config | {key: x for key, x in optional.items() if x}, {_PREFIX + key: x for key, x in tensors.items()}


def _inside_lora(lora: Lora, name: str) -> str:
    """In PEFT, LoRA wraps the layer of token rows, which wraps the base's."""
    return name + wrappers_around(lora, name)


def unsupported_options(config: dict[str, Any]) -> list[str]:
    found = [key for key, value in config.items() if value and key not in _KNOWN and key not in _ALLOWED]
    return found + [f"{key}={config.get(key)}" for key, allowed in _ALLOWED.items() if config.get(key) not in allowed]


def check_values(config: dict[str, Any]) -> None:
    """Raises ValueError for one that would be misread, or fail only later."""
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
    """Where a reader that goes by the config would not get these matrices; "" if there is no such place."""
    if config.get("target_parameters"):
        # Until the base is known, a stack's matrices cannot be told from a layer's.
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
        if (rank := by_pattern(config.get("rank_pattern"), name, config.get("r", weights.rank))) != weights.rank:
            return f"'{name}' has rank {weights.rank}, not {rank}"
    return ""


def from_pefts(
    config: dict[str, Any], stored: dict[str, Tensor], also_whole: Collection[str]
) -> tuple[Lora, dict[str, Tensor]]:
    """The adapter, and the other tensors by their names on the model. Raises ValueError for a damaged one.

    `also_whole` names weights that were trained, though the config does not say so.
    """
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}
    indices = config.get("trainable_token_indices")
    rows = _take_rows(indices, tensors) if indices else {}
    modules = _take_matrices(config, tensors)
    # Of a module that is saved whole, PEFT may also store the frozen original.
    rest = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items() if ".original_module." not in key}
    whole = _take_whole(config, rest, modules, also_whole)
    resized = {name: rest.pop(name) for name in list(rest) if rows and name.endswith((".weight", ".bias"))}
    return Lora(modules, bool(config.get("use_rslora")), TokenRows(rows, resized), whole), rest


def _take_matrices(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, LoraWeights]:
    modules = {}
    for is_embedding, (first, second) in MATRICES.items():
        for name in [key.removesuffix(f".{first}") for key in tensors if key.endswith(f".{first}")]:
            a, b = tensors.pop(f"{name}.{first}"), tensors.pop(f"{name}.{second}")
            if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"the matrices of '{name}' are misshapen or not finite")
            magnitude = _take_magnitude(name, len(b), tensors) if config.get("use_dora") else None
            modules[name] = LoraWeights(a, b, alpha_of(config, name), magnitude, is_embedding)
    return modules


def _take_magnitude(name: str, width: int, tensors: dict[str, Tensor]) -> Tensor:
    key = f"{name}.{MAGNITUDE}"
    # DeepSpeed and torchtune have written it under the name that it has in memory.
    magnitude = tensors.pop(key, None) if key in tensors else tensors.pop(f"{key}.weight", None)
    if magnitude is None or magnitude.shape != (width,) or not magnitude.isfinite().all():
        raise ValueError(f"DoRA's magnitude of '{name}' is missing, misshapen or not finite")
    return magnitude


def _take_whole(
    config: dict[str, Any], tensors: dict[str, Tensor], adapted: Collection[str], also: Collection[str]
) -> FullWeights:
    entries, bias = tuple(config.get("modules_to_save") or ()), config.get("bias") or "none"
    modules: dict[str, None] = {}
    for parts in (name.split(".") for name in tensors):
        owners = (".".join(parts[:end]) for end in range(1, len(parts)))
        if outermost := next((owner for owner in owners if owner.endswith(entries)), None):
            modules[outermost] = None
    whole = FullWeights({}, tuple(modules), bias, bool(config.get("ensure_weight_tying")))

    def is_trained(name: str) -> bool:
        owner, _, kind = name.rpartition(".")
        is_bias = kind == "bias" and (bias == "all" or (bias == "lora_only" and owner in adapted))
        return is_bias or whole.holds(name) or name in also

    values = {name: tensors.pop(name) for name in list(tensors) if is_trained(name)}
    if bad := [name for name, value in values.items() if not value.isfinite().all()]:
        raise ValueError(f"its '{bad[0]}' is not finite")
    return replace(whole, values=values)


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
