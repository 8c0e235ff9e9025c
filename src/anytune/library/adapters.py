"""Adds, saves and loads the adapter of a model."""

import io
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.linears import quantization_of
from anytune.models.lora import Lora, LoraWeights, attach, attached_lora, check_fit, new_lora, resolve_targets
from anytune.models.speed_up import speed_up, transformers_model
from anytune.nn.instances import extend
from anytune.nn.linear import AdaptableLinear, NF4Linear
from anytune.notices import count, notify_once
from anytune.runs import atomic
from anytune.runs.adapter_files import StoredAdapter, read_adapter, write_adapter

_OTHER_WEIGHTS_FILE = "other_trained_weights.safetensors"


class SavesAdapter:
    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Write the adapter in PEFT's format if there is one, and otherwise the model."""
        if not attached_lora(self).modules:
            if any(isinstance(module, NF4Linear) for module in self.modules()):
                raise InputError("A quantised base cannot be saved. Add an adapter; loading quantises the base again.")
            super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
        elif options.get("push_to_hub"):
            raise InputError("push_to_hub cannot be passed here. Call model.push_to_hub, which uploads the adapter.")
        elif is_main_process:
            save_adapter(self, save_directory, state_dict)


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    dropout: float,
    targets: str | Sequence[str],
    init_adapter: str | os.PathLike[str] | None,
    seed: int | None,
) -> None:
    _refuse_peft(model)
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
        put_adapter(model, read_adapter(Path(init_adapter).expanduser()), os.fspath(init_adapter), dropout)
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
    _refuse_peft(model)
    put_adapter(model, read_adapter(Path(path).expanduser()), os.fspath(path))


def put_adapter(model: Any, stored: StoredAdapter, origin: str, dropout: float | None = None) -> None:
    check_fit(model, stored.lora, origin)
    stored.check_base(model, origin)
    stored.tell_if_base_differs(quantization_of(model), origin)
    _attach(model, stored.lora, stored.dropout if dropout is None else dropout)


def _refuse_peft(model: Any) -> None:
    if transformers_model(model) is not model or getattr(model, "peft_config", None):
        raise InputError("The model already has PEFT's adapters. Call speed_up on it instead.")


def _attach(model: Any, lora: Lora, dropout: float) -> None:
    model.requires_grad_(False)
    speed_up(model, None)
    if outside := [name for name in lora.modules if not isinstance(model.get_submodule(name), AdaptableLinear)]:
        raise InputError(f"The adapter is on '{outside[0]}', which is not in the text decoder or the head.")
    for weights in attach(model, lora, dropout).modules.values():
        weights.a.requires_grad = weights.b.requires_grad = True
    extend(model, SavesAdapter)
    # Otherwise Trainer lists every frozen weight as missing when it resumes.
    model._keys_to_ignore_on_save = [name for name in model.state_dict() if ".lora_" not in name]
    if any(model.get_submodule(name) is model.get_output_embeddings() for name in lora.modules):
        notify_once("TRL's trainers read the head's weight directly, so they would not train the adapter on the head.")


def save_adapter(model: Any, path: str | os.PathLike[str], gathered: Mapping[str, Tensor] | None = None) -> None:
    """`gathered` holds the whole tensors of a model that is sharded."""
    if transformers_model(model) is not model:
        model.save_pretrained(path)
        return
    folder, lora = Path(path).expanduser(), attached_lora(model)
    if not lora.modules:
        raise InputError("The model has no adapter to save. Call add_lora first.")
    if (folder / "config.json").exists():
        raise InputError(f"'{folder}' holds a model, which an adapter beside it would change. Choose another folder.")
    trained = {
        name: (gathered or {}).get(name, parameter).detach().to("cpu", copy=True)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or ".lora_" in name
    }
    for name, weights in lora.modules.items():
        lora.modules[name] = LoraWeights(
            trained[f"{name}.lora_A.weight"], trained[f"{name}.lora_B.weight"], weights.alpha
        )
    folder.mkdir(parents=True, exist_ok=True)
    if others := {name: tensor.contiguous() for name, tensor in trained.items() if ".lora_" not in name}:
        atomic.write_bytes(folder / _OTHER_WEIGHTS_FILE, safetensors.torch.save(others))
        notify_once(
            f"a LoRA adapter cannot hold {count(len(others), 'other trainable weight')}, such as '{min(others)}'. "
            f"They are saved beside it in {_OTHER_WEIGHTS_FILE}, for load_state_dict."
        )
    # Trainer reads adapter files only into a PeftModel. For any other model, it resumes from this file.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        torch.save(trained, content := io.BytesIO())
        atomic.write_bytes(folder / "pytorch_model.bin", content.getvalue())
    write_adapter(folder, model, lora)
