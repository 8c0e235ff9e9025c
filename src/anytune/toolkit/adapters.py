"""Puts a new or a stored adapter on a model."""

import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.adapters.lora import MAGNITUDE, Lora, attach, attached_lora
from anytune.models.adapters.methods import Method, check_loftq
from anytune.models.linears import is_transposed, quantization_of
from anytune.models.loading.source import ModelSource, find_model
from anytune.models.loading.stored import checkpoint_reader
from anytune.models.speed_up import is_causal_lm, speed_up, transformers_model, wrapper_chain
from anytune.models.stand_ins import as_plain_model, is_shard, random_like, weights_by_name
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.instances import extend
from anytune.nn.sharders import (
    has_zero3_hooks,
    is_dtensor,
    is_engine,
    is_fsdp_unit,
    is_partitioned,
    is_sharded,
    is_under_fsdp1,
)
from anytune.ops.dora import row_norms
from anytune.runs.adapter_files import StoredAdapter, read_adapter
from anytune.toolkit.meeting import meet_all
from anytune.toolkit.saving import SavesAdapter, has_adapter
from anytune.toolkit.shards import gathered, has_master, leave_whole, overwrite

_CHOICES = {"method": ("lora", "dora"), "init": ("default", "loftq"), "bias": ("none", "all", "lora_only")}
_TOO_LATE = "DDP, FSDP or DeepSpeed already holds the model, and would not keep the processes in step on"


def add_lora(
    model: Any, method: Method, dropout: float, init_adapter: str | os.PathLike[str] | None, seed: int | None
) -> None:
    is_managed, model = _is_managed(model), _checked(model)
    if has_adapter(model):
        raise InputError("The model already has an adapter. Train that one, or load the base again.")
    if is_managed:
        raise InputError(f"{_TOO_LATE} a new adapter. Call add_lora before the model is wrapped or sharded.")
    _check_values(method, dropout)
    if init_adapter is not None:
        folder = Path(init_adapter).expanduser()
        put_adapter(model, read_adapter(folder), folder, dropout)
        return
    method = replace(method, targets=_names(method.targets), modules_to_save=_names(method.modules_to_save or ()))
    if not method.targets:
        raise InputError("targets should name at least one layer.")
    with _as_plain(model):
        shapes = method.shapes(model)
    weights = weights_by_name(model)
    if quantized := [name for name in shapes.whole.values if not weights[name].is_floating_point()]:
        raise InputError(f"modules_to_save takes in '{quantized[0]}', which is quantised. Leave out one or the other.")
    leave_whole(model, [weights[name] for name in shapes.whole.values])
    source = _source_for_loftq(model) if method.init == "loftq" else None
    from_files = source and checkpoint_reader(source)

    def originals(name: str) -> Tensor:
        return from_files(name) if from_files and name not in shapes.whole.values else model.get_parameter(name).data

    # Without a seed, the start follows torch.manual_seed, as PEFT's does.
    seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
    magnitudes = _magnitudes_of_partitioned(model, shapes)
    with _as_plain(model):
        speed_up(model, None)
        lora = method.start(model, shapes, seed, originals, source.meta_model() if source else model)
        _attach(model, lora.holding(lora.trained_tensors() | magnitudes), dropout)


def _magnitudes_of_partitioned(model: Any, shapes: Lora) -> dict[str, Tensor]:
    """DoRA starts from the lengths of each weight's rows, which stand-ins do not have."""
    found, weights = {}, weights_by_name(model)
    for name, own in shapes.modules.items():
        if shapes.is_dora and is_partitioned(weight := weights[f"{name}.weight"]):
            turned = own.is_embedding or is_transposed(model.get_submodule(name))
            found[f"{name}.{MAGNITUDE}"] = row_norms(gathered(weight).T if turned else gathered(weight), None)
    return found


def _as_plain(
    model: Any, also: Collection[str] = (), known: Mapping[str, Tensor] | None = None
) -> AbstractContextManager[None]:
    """Without wrappers, and with stand-ins for shards and for the weights in `also`: `known`, or else random ones."""
    weights = {name: x for name, x in weights_by_name(model).items() if is_shard(x) or name in also}
    return as_plain_model(model, random_like(weights) | dict(known or {}))


def _is_managed(wrapped: Any) -> bool:
    """Whether DDP, FSDP or DeepSpeed has settled which parameters it keeps in step. `zero.Init` alone has not."""
    model = transformers_model(wrapped)
    if any(map(is_engine, wrapper_chain(wrapped))) or has_zero3_hooks(model) or is_under_fsdp1(model):
        return True
    return any(map(is_fsdp_unit, model.modules())) or any(is_dtensor(x) or has_master(x) for x in model.parameters())


def _check_values(method: Method, dropout: float) -> None:
    limits = {
        "rank": (method.rank, numbers.Integral, lambda: method.rank >= 1, "a whole number from 1"),
        "alpha": (method.alpha, numbers.Real, lambda: 0 < method.alpha < float("inf"), "above 0"),
        "dropout": (dropout, numbers.Real, lambda: 0 <= dropout < 1, "at least 0 and below 1"),
    }
    for key, (value, kind, is_allowed, allowed) in limits.items():
        if isinstance(value, bool) or not isinstance(value, kind) or not is_allowed():
            raise InputError(f"{key} is {value!r}, but should be {allowed}.")
    if method.method == "full":
        raise InputError("method 'full' has no adapter to add. Load the model with transformers, and call speed_up.")
    for key, choices in (_CHOICES | {"rslora": (False, True)}).items():
        if (value := getattr(method, key)) not in choices:
            raise InputError(f"{key} is {value!r}, but should be {' or '.join(map(repr, choices))}.")


def _names(given: str | Sequence[str]) -> list[str]:
    entries = [given] if isinstance(given, str) else given
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _source_for_loftq(model: Any) -> ModelSource:
    if not model.name_or_path:
        raise InputError("init 'loftq' reads the model's original weights, but it was not loaded from anywhere.")
    runs_own_code = not type(model).__module__.startswith("transformers.")
    revision = None if Path(model.name_or_path).exists() else getattr(model.config, "_commit_hash", None)
    source = find_model(model.name_or_path, revision, runs_own_code)
    # A multimodal checkpoint loads as several classes, each with its own names.
    source.config.architectures = [type(model).__name__]
    check_loftq(source, is_quantized=quantization_of(model) != "none")
    return source


def load_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    folder = Path(path).expanduser()
    (_overwrite_adapter if _is_managed(model) else put_adapter)(_checked(model), read_adapter(folder), folder)


def put_adapter(model: Any, stored: StoredAdapter, folder: Path, dropout: float | None = None) -> None:
    with _as_plain(model):
        stored = stored.fitted_to(model, str(folder))
        changed = _read_or_changed(model, stored)
    weights = weights_by_name(model)
    leave_whole(model, [weights[name] for name in changed])
    with _as_plain(model):
        _check_against_base(model, stored, folder)
        speed_up(model, None)
        _attach(model, stored.lora, stored.dropout if dropout is None else dropout)
    _count_load(model)


def _count_load(model: Any) -> None:
    """A trainer that has taken its reference from the model can then tell that it is stale."""
    model.adapters_loaded = getattr(model, "adapters_loaded", 0) + 1


def _read_or_changed(model: Any, stored: StoredAdapter) -> list[str]:
    """The base's weights whose values matter to putting this adapter on."""
    lora, ends = stored.lora, embedding_and_head(model)
    touches_tables = lora.tokens.trained or lora.tokens.resized or lora.tokens.resizes(model) or stored.base_weights
    of_tables = [name for name in weights_by_name(model) if name.rpartition(".")[0] in ends] if touches_tables else []
    return [*lora.whole.values, *of_tables]


def _overwrite_adapter(model: Any, stored: StoredAdapter, folder: Path) -> None:
    """Keeps every parameter, so only an adapter with the same tensors will do."""
    if is_under_fsdp1(model):
        raise InputError("FSDP1 has already flattened the model's weights. Call load_adapter before it wraps them.")
    weights = weights_by_name(model)
    with _as_plain(model):
        stored, own = stored.fitted_to(model, str(folder)), attached_lora(model)
        values, compared = stored.lora.trained_tensors(), [*stored.base_weights, *stored.lora.tokens.resized]
        if _outline(model, own) != _outline(model, stored.lora):
            raise InputError(
                f"{_TOO_LATE} adapter '{folder}', whose tensors are not those that the model has. "
                "Call load_adapter before the model is wrapped or sharded."
            )
    if is_sharded(model):
        meet_all("load_adapter")
    with _as_plain(model, values, {name: gathered(weights[name]) for name in compared}):
        _check_against_base(model, stored, folder)
        # For its scale and dropout.
        _attach(model, stored.lora, stored.dropout)
    for name, value in values.items():
        overwrite(weights[name], value)
    _count_load(model)


def _outline(model: Any, lora: Lora) -> tuple[Any, ...]:
    shapes = {name: x.shape for name, x in lora.trained_tensors().items()}
    return shapes, {name: rows.ids for name, rows in lora.tokens.trained.items()}, lora.tokens.vocabulary_on(model)


def _check_against_base(model: Any, stored: StoredAdapter, folder: Path) -> None:
    stored.check_base(model, str(folder))
    stored.note_if_base_differs(quantization_of(model), str(folder))
    stored.note_if_rope_differs(getattr(model, "added_rope_scaling", None), str(folder))


def _checked(model: Any) -> Any:
    model = transformers_model(model)
    if getattr(model, "peft_config", None):
        raise InputError("The model already has PEFT's adapters. Call speed_up on it instead.")
    if not is_causal_lm(model):
        raise InputError(
            f"A {type(model).__name__} is not a causal language model. Add its adapter with PEFT, then call speed_up."
        )
    return model


def _attach(model: Any, lora: Lora, dropout: float) -> None:
    # What the user has unfrozen beside an adapter stays so.
    if not attached_lora(model).modules:
        model.requires_grad_(False)
    trained = attach(model, lora, dropout).trained_tensors()
    for parameter in trained.values():
        parameter.requires_grad = True
    extend(model, SavesAdapter)
    # Otherwise Trainer lists every frozen weight as missing when it resumes.
    model._keys_to_ignore_on_save = [name for name in model.state_dict() if name not in trained]
    if getattr(model, "is_quantized", False):
        # Trainer refuses a bitsandbytes base unless this says that it has an adapter.
        model._hf_peft_config_loaded = True
