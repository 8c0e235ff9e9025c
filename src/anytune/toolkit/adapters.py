"""Puts a new or a stored adapter on a model."""

import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.linears import quantization_of
from anytune.models.lora import Lora, attach, attached_lora, check_fit, new_lora, resolve_targets
from anytune.models.speed_up import is_causal_lm, speed_up, transformers_model
from anytune.nn.instances import extend
from anytune.nn.linear import AdaptableLinear
from anytune.nn.token_rows import token_adapter_of
from anytune.notices import notify_once
from anytune.runs.adapter_files import StoredAdapter, read_adapter, read_other_weights
from anytune.toolkit.saving import SavesAdapter


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    dropout: float,
    targets: str | Sequence[str],
    init_adapter: str | os.PathLike[str] | None,
    seed: int | None,
) -> None:
    model = _checked(model)
    if attached_lora(model).modules:
        raise InputError("The model already has an adapter. Train that one, or load the base again.")
    limits = {
        "rank": (rank, numbers.Integral, lambda: rank >= 1, "a whole number from 1"),
        "alpha": (alpha, numbers.Real, lambda: 0 < alpha < float("inf"), "above 0"),
        "dropout": (dropout, numbers.Real, lambda: 0 <= dropout < 1, "at least 0 and below 1"),
    }
    for key, (value, kind, is_allowed, allowed) in limits.items():
        if isinstance(value, bool) or not isinstance(value, kind) or not is_allowed():
            raise InputError(f"{key} is {value!r}, but should be {allowed}.")
    if init_adapter is not None:
        folder = Path(init_adapter).expanduser()
        put_adapter(model, read_adapter(folder), folder, dropout)
        return
    names = [
        name.strip() for entry in ([targets] if isinstance(targets, str) else targets) for name in entry.split(",")
    ]
    if not any(names):
        raise InputError("targets should name at least one layer.")
    # Without a seed, the start follows torch.manual_seed, as PEFT's does.
    seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
    _attach(model, new_lora(model, resolve_targets(model, list(filter(None, names))), rank, alpha, seed), dropout)


def load_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    folder = Path(path).expanduser()
    put_adapter(_checked(model), read_adapter(folder), folder)


def put_adapter(model: Any, stored: StoredAdapter, folder: Path, dropout: float | None = None) -> None:
    others = read_other_weights(folder)
    _fit_vocabulary(model, others)
    check_fit(model, stored.lora, str(folder))
    parameters = dict(model.named_parameters())
    if misfits := [name for name, x in others.items() if name not in parameters or parameters[name].shape != x.shape]:
        raise InputError(f"Adapter '{folder}' brings '{misfits[0]}', which does not fit this model.")
    stored.check_base(model, str(folder))
    stored.tell_if_base_differs(quantization_of(model), str(folder))
    for name, tensor in others.items():
        parameters[name].data.copy_(tensor)
    _attach(model, stored.lora, stored.dropout if dropout is None else dropout)
    model.changed_weights = {*model.changed_weights, *others}


def _fit_vocabulary(model: Any, others: dict[str, Tensor]) -> None:
    embedding = model.get_input_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is embedding)
    if name in others and len(others[name]) != len(embedding) and others[name].shape[1:] == embedding.shape[1:]:
        model.resize_token_embeddings(len(others[name]), mean_resizing=False)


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
    speed_up(model, None)
    if outside := [name for name in lora.modules if not isinstance(model.get_submodule(name), AdaptableLinear)]:
        raise InputError(f"The adapter is on '{outside[0]}', which is not in the text decoder or the head.")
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
    if any(model.get_submodule(name) is model.get_output_embeddings() for name in lora.modules):
        notify_once("TRL's trainers read the head's weight directly, so they would not train the adapter on the head.")
    if token_adapter_of(model.get_output_embeddings()) is not None:
        notify_once("TRL's trainers read the head's weight directly, so they would pass by its trained token rows.")
