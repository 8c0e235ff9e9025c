"""`anytune.add_lora` and `anytune.load_adapter`: put a new or a stored adapter on a model, which may be sharded."""

import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.internals import commit_hash, has_zero_master_copy, mark_as_adapted, set_keys_not_saved
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import MAGNITUDE, Lora, attach, attached_lora
from anytune.models.adapters.methods import Method, check_loftq
from anytune.models.adapters.switch import remember_start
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
from anytune.toolkit.saving import SavesAdapter, has_adapter, has_peft_adapter
from anytune.toolkit.shards import gathered, overwrite, require_all_ranks, unpartition

_CHOICES = {
    "method": ("lora", "dora"),
    "init": ("default", "loftq"),
    "bias": ("none", "all", "lora_only"),
    "rslora": (False, True),
}
_TOO_LATE = "DDP, FSDP or DeepSpeed already manages the model, and would not synchronise"


def add_lora(
    wrapped: nn.Module, method: Method, dropout: float, init_adapter: str | os.PathLike[str] | None, seed: int | None
) -> None:
    model = _causal_lm(wrapped)
    if has_adapter(model):
        raise InputError("The model already has an adapter. Train that one, or load the base again.")
    if _is_wrapped_or_sharded(wrapped):
        raise InputError(f"{_TOO_LATE} a new adapter. Call add_lora before the model is wrapped or sharded.")
    _check_values(method, dropout)
    if init_adapter is not None:
        folder = Path(init_adapter).expanduser()
        put_adapter(model, read_adapter(folder), folder, dropout)
        return
    method = replace(method, targets=_names(method.targets), modules_to_save=_names(method.modules_to_save or ()))
    if not method.targets:
        raise InputError("targets should name at least one layer.")
    with _without_shards(model):
        shapes = method.shapes(model)
    weights = weights_by_name(model)
    if quantized := [name for name in shapes.full.values if not weights[name].is_floating_point()]:
        raise InputError(f"modules_to_save includes '{quantized[0]}', which is quantised. Leave out one or the other.")
    unpartition(model, [weights[name] for name in shapes.full.values])
    source = _source_for_loftq(model) if method.init == "loftq" else None
    from_files = source and checkpoint_reader(source)

    def originals(name: str) -> Tensor:
        return from_files(name) if from_files and name not in shapes.full.values else model.get_parameter(name).data

    # Without a seed, the initialisation follows torch.manual_seed, as PEFT's does.
    seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
    magnitudes = _magnitudes_of_partitioned(model, shapes)
    with _without_shards(model):
        speed_up(model, None)
        lora = method.start(model, shapes, seed, originals, source.meta_model() if source else model)
        _attach(model, lora.with_tensors(lora.trained_tensors() | magnitudes), dropout)


def _magnitudes_of_partitioned(model: CausalLM, shapes: Lora) -> dict[str, Tensor]:
    """DoRA's initial magnitudes for the weights that ZeRO-3 has partitioned, whose random stand-ins would be wrong."""
    found, weights = {}, weights_by_name(model)
    for name, own in shapes.modules.items():
        if shapes.is_dora and is_partitioned(weight := weights[f"{name}.weight"]):
            is_by_column = own.is_embedding or is_transposed(model.get_submodule(name))
            found[f"{name}.{MAGNITUDE}"] = row_norms(gathered(weight).T if is_by_column else gathered(weight), None)
    return found


def _without_shards(
    model: CausalLM, also: Collection[str] = (), known: Mapping[str, Tensor] | None = None
) -> AbstractContextManager[None]:
    """Meanwhile, the model has no wrappers, and stand-ins replace its shards and the weights named in `also`.

    A stand-in is the tensor in `known`, or else a random one.
    """
    weights = {name: x for name, x in weights_by_name(model).items() if is_shard(x) or name in also}
    return as_plain_model(model, random_like(weights) | dict(known or {}))


def _is_wrapped_or_sharded(wrapped: nn.Module) -> bool:
    """Whether DDP, FSDP or DeepSpeed has fixed the set of parameters that it synchronises. `zero.Init` has not."""
    model = transformers_model(wrapped)
    if any(map(is_engine, wrapper_chain(wrapped))) or has_zero3_hooks(model) or is_under_fsdp1(model):
        return True
    has_managed_weight = any(is_dtensor(x) or has_zero_master_copy(x) for x in model.parameters())
    return has_managed_weight or any(map(is_fsdp_unit, model.modules()))


def _check_values(method: Method, dropout: float) -> None:
    if not _is_number(method.rank, numbers.Integral) or method.rank < 1:
        raise InputError(f"rank is {method.rank!r}, but should be a whole number from 1.")
    if not _is_number(method.alpha) or not 0 < method.alpha < math.inf:
        raise InputError(f"alpha is {method.alpha!r}, but should be above 0.")
    if not _is_number(dropout) or not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout!r}, but should be at least 0 and below 1.")
    if method.method == "full":
        raise InputError("method 'full' has no adapter to add. Load the model with transformers, and call speed_up.")
    for key, choices in _CHOICES.items():
        if (value := getattr(method, key)) not in choices:
            raise InputError(f"{key} is {value!r}, but should be {' or '.join(map(repr, choices))}.")


def _is_number(value: object, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _names(given: str | Sequence[str]) -> list[str]:
    entries = [given] if isinstance(given, str) else given
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _source_for_loftq(model: CausalLM) -> ModelSource:
    if not model.name_or_path:
        raise InputError("init 'loftq' reads the model's original weights, but it was not loaded from anywhere.")
    runs_own_code = not type(model).__module__.startswith("transformers.")
    revision = None if Path(model.name_or_path).exists() else commit_hash(model.config)
    source = find_model(model.name_or_path, revision, runs_own_code)
    # A multimodal checkpoint loads as several classes, each with its own names.
    source.config.architectures = [type(model).__name__]
    check_loftq(source, is_quantized=quantization_of(model) != "none")
    return source


def load_adapter(wrapped: nn.Module, path: str | os.PathLike[str]) -> None:
    folder = Path(path).expanduser()
    model, stored = _causal_lm(wrapped), read_adapter(folder)
    if _is_wrapped_or_sharded(wrapped):
        _overwrite_adapter(model, stored, folder)
    else:
        put_adapter(model, stored, folder)


def put_adapter(model: CausalLM, stored: StoredAdapter, folder: Path, dropout: float | None = None) -> None:
    """Put a stored adapter on a model that DDP, FSDP and DeepSpeed do not manage yet. `folder` is for messages."""
    with _without_shards(model):
        stored = stored.fitted_to(model, str(folder))
        changed = _base_weights_needed(model, stored)
    weights = weights_by_name(model)
    unpartition(model, [weights[name] for name in changed])
    with _without_shards(model):
        _check_against_base(model, stored, folder)
        speed_up(model, None)
        _attach(model, stored.lora, stored.dropout if dropout is None else dropout)
    _count_load(model)


def _count_load(model: CausalLM) -> None:
    """Count the loads, so that a TRL trainer can tell when its reference model has gone stale."""
    vars(model)["adapters_loaded"] = getattr(model, "adapters_loaded", 0) + 1


def _base_weights_needed(model: CausalLM, stored: StoredAdapter) -> list[str]:
    """The base model's weights that putting this adapter on will read or change."""
    lora, ends = stored.lora, embedding_and_head(model)
    touches_tables = lora.tokens.trained or lora.tokens.resized or lora.tokens.resizes(model) or stored.base_weights
    of_tables = [name for name in weights_by_name(model) if name.rpartition(".")[0] in ends] if touches_tables else []
    return [*lora.full.values, *of_tables]


def _overwrite_adapter(model: CausalLM, stored: StoredAdapter, folder: Path) -> None:
    """Copy a stored adapter into the parameters of the model's own, which must have the same names and shapes."""
    if is_under_fsdp1(model):
        raise InputError("FSDP1 has already flattened the model's weights. Call load_adapter before it wraps them.")
    weights = weights_by_name(model)
    with _without_shards(model):
        stored, own = stored.fitted_to(model, str(folder)), attached_lora(model)
        values, compared = stored.lora.trained_tensors(), [*stored.base_weights, *stored.lora.tokens.resized]
        if _structure(model, own) != _structure(model, stored.lora):
            raise InputError(
                f"{_TOO_LATE} adapter '{folder}', whose tensors are not those that the model has. "
                "Call load_adapter before the model is wrapped or sharded."
            )
    if is_sharded(model):
        require_all_ranks("load_adapter")
    with _without_shards(model, values, {name: gathered(weights[name]) for name in compared}):
        _check_against_base(model, stored, folder)
        # This sets the scale and the dropout. The tensors go into stand-ins, and are copied below.
        _attach(model, stored.lora, stored.dropout)
    for name, value in values.items():
        overwrite(weights[name], value)
    _count_load(model)


def _structure(model: CausalLM, lora: Lora) -> tuple[Any, ...]:
    shapes = {name: x.shape for name, x in lora.trained_tensors().items()}
    return shapes, {name: rows.ids for name, rows in lora.tokens.trained.items()}, lora.tokens.vocabulary_on(model)


def _check_against_base(model: CausalLM, stored: StoredAdapter, folder: Path) -> None:
    stored.check_base(model, str(folder))
    stored.note_if_base_differs(quantization_of(model), str(folder))
    stored.note_if_rope_differs(getattr(model, "added_rope_scaling", None), str(folder))


def _causal_lm(wrapped: nn.Module) -> CausalLM:
    """The transformers model inside any wrappers, if anytune can put an adapter on it."""
    model = transformers_model(wrapped)
    if has_peft_adapter(model):
        raise InputError("The model already has PEFT's adapters. Call speed_up on it instead.")
    if not is_causal_lm(model):
        raise InputError(
            f"A {type(model).__name__} is not a causal language model. Add its adapter with PEFT, then call speed_up."
        )
    return model


def _attach(model: CausalLM, lora: Lora, dropout: float) -> None:
    # Weights that the user has unfrozen beside an earlier adapter stay trainable.
    if not attached_lora(model).modules:
        model.requires_grad_(False)
    remember_start(model, lora)
    trained = attach(model, lora, dropout).trained_tensors()
    for parameter in trained.values():
        parameter.requires_grad = True
    extend(model, SavesAdapter)
    set_keys_not_saved(model, [name for name in model.state_dict() if name not in trained])
    if getattr(model, "is_quantized", False):
        mark_as_adapted(model)
