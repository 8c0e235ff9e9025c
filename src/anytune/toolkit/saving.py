"""Saves a model's adapter, and whatever else it could not be used without."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.lora import Lora, attached_lora
from anytune.models.speed_up import transformers_model, without_compile
from anytune.models.vocabulary import base_vocabulary_size, tables, vocabulary_size
from anytune.nn.quantized import QuantizedLinear
from anytune.runs import atomic
from anytune.runs.adapter_files import write_adapter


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
            if any(isinstance(module, QuantizedLinear) for module in self.modules()) and not _has_pefts(self):
                raise InputError("A quantised base cannot be saved. Add an adapter; loading quantises the base again.")
            super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
        elif options.get("push_to_hub"):
            raise InputError("push_to_hub cannot be passed here. Call model.push_to_hub, which uploads the adapter.")
        elif is_main_process:
            save_adapter(self, save_directory, state_dict)

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        lora, ends = attached_lora(self), tables(self)
        if any(name in lora.modules or f"{name}.weight" in lora.whole.values for name in ends):
            raise InputError("Resizing would drop the adapter on the embedding or the head. Resize before add_lora.")
        if lora.tokens.trained:
            raise InputError("Resizing would drop the adapter's token rows. Resize before loading the adapter.")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


def _has_pefts(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def save_adapter(wrapped: Any, path: str | os.PathLike[str], gathered: Mapping[str, Tensor] | None = None) -> None:
    """`gathered` holds the whole tensors of a model that is sharded."""
    model, folder = transformers_model(wrapped), Path(path).expanduser()
    lora = attached_lora(model)
    if _has_pefts(model) and lora.modules:
        raise InputError("PEFT's adapter lies on top of one of anytune's, and one folder cannot hold both.")
    if _has_pefts(model):
        without_compile(wrapped).save_pretrained(folder)
        return
    if not lora.modules:
        raise InputError("The model has no adapter to save. Call add_lora first.")
    if (folder / "config.json").exists():
        raise InputError(f"'{folder}' holds a model, which an adapter beside it would change. Choose another folder.")
    lora = _with_other_changes(model, lora)
    tensors = {
        name: (gathered or {}).get(name, parameter).detach().to("cpu", copy=True)
        for name, parameter in lora.trained_tensors().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Trainer reads adapter files only into a PeftModel. For any other model, it resumes from this file.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        torch.save(tensors, content := io.BytesIO())
        atomic.write_bytes(folder / "pytorch_model.bin", content.getvalue())
    write_adapter(folder, model, lora.holding(tensors))


def _with_other_changes(model: Any, lora: Lora) -> Lora:
    """With the weights that the user has unfrozen, and the tables that they have resized."""
    own = lora.trained_tensors()
    unfrozen = {name: x for name, x in model.named_parameters() if x.requires_grad and name not in own}
    whole = replace(lora.whole, values=lora.whole.values | unfrozen)
    resized = {name: model.get_parameter(name) for name in _resized_weights(model) if name not in whole.values}
    return replace(lora, tokens=replace(lora.tokens, resized=lora.tokens.resized | resized), whole=whole)


def _resized_weights(model: Any) -> list[str]:
    """The embedding and the head, if the vocabulary is not just the base's and the adapter's."""
    revision = getattr(model.config, "_commit_hash", None)
    if (stored := getattr(model, "stored_vocabulary_size", None)) is None:
        try:
            base = type(model.config).from_pretrained(model.name_or_path, revision=revision, local_files_only=True)
        except (OSError, ValueError):
            return []  # The model was not loaded from anywhere that can still be read.
        stored = base.get_text_config().vocab_size
    from_adapter = vocabulary_size(model) - base_vocabulary_size(model)
    if stored + from_adapter == model.config.get_text_config().vocab_size:
        return []
    ends = {f"{name}.{kind}" for name in tables(model) for kind in ("weight", "bias")}
    return [name for name, _ in model.named_parameters() if name in ends]
