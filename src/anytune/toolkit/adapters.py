"""Puts a new or a stored adapter on a model."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.linears import quantization_of
from anytune.models.lora import Lora, attach, attached_lora
from anytune.models.methods import Method, check_loftq
from anytune.models.source import ModelSource, find_model
from anytune.models.speed_up import is_causal_lm, speed_up, transformers_model
from anytune.models.stored import originals_of
from anytune.models.vocabulary import tables
from anytune.nn.instances import extend
from anytune.nn.token_rows import token_adapter_of
from anytune.notices import notify_once
from anytune.runs.adapter_files import StoredAdapter, read_adapter
from anytune.toolkit.saving import SavesAdapter

_CHOICES = {"method": ("lora", "dora"), "init": ("default", "loftq"), "bias": ("none", "all", "lora_only")}


def add_lora(
    model: Any, method: Method, dropout: float, init_adapter: str | os.PathLike[str] | None, seed: int | None
) -> None:
    model = _checked(model)
    if attached_lora(model).modules:
        raise InputError("The model already has an adapter. Train that one, or load the base again.")
    _check_values(method, dropout)
    if init_adapter is not None:
        folder = Path(init_adapter).expanduser()
        put_adapter(model, read_adapter(folder), folder, dropout)
        return
    method = replace(method, targets=_names(method.targets), modules_to_save=_names(method.modules_to_save or ()))
    if not method.targets:
        raise InputError("targets should name at least one layer.")
    shapes = method.shapes(model)
    if quantized := [name for name in shapes.whole.values if not model.get_parameter(name).is_floating_point()]:
        raise InputError(f"modules_to_save takes in '{quantized[0]}', which is quantised. Leave out one or the other.")
    source = _source_for_loftq(model) if method.init == "loftq" else None
    from_files = source and originals_of(source)

    def originals(name: str) -> Tensor:
        return from_files(name) if from_files and name not in shapes.whole.values else model.get_parameter(name).data

    speed_up(model, None)
    # Without a seed, the start follows torch.manual_seed, as PEFT's does.
    seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
    _attach(model, method.start(model, shapes, seed, originals, source.skeleton() if source else model), dropout)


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
    check_loftq(source, is_quantized=quantization_of(model) != "none")
    return source


def load_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    folder = Path(path).expanduser()
    put_adapter(_checked(model), read_adapter(folder), folder)


def put_adapter(model: Any, stored: StoredAdapter, folder: Path, dropout: float | None = None) -> None:
    stored = stored.fitted_to(model, str(folder))
    stored.check_base(model, str(folder))
    stored.tell_if_base_differs(quantization_of(model), str(folder))
    stored.tell_if_rope_differs(getattr(model, "added_rope_scaling", None), str(folder))
    speed_up(model, None)
    _attach(model, stored.lora, stored.dropout if dropout is None else dropout)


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
    if list(tables(model))[-1] in lora.modules:
        notify_once("TRL's trainers read the head's weight directly, so they would not train the adapter on the head.")
    if token_adapter_of(model.get_output_embeddings()) is not None:
        notify_once("TRL's trainers read the head's weight directly, so they would pass by its trained token rows.")
