"""Saves a model's adapter, and whatever else it could not be used without."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.lora import ROWS_PARAMETER, LoraWeights, attached_lora
from anytune.models.speed_up import transformers_model, without_compile
from anytune.models.token_rows import Rows
from anytune.models.vocabulary import base_vocabulary_size, vocabulary_size
from anytune.nn.quantized import QuantizedLinear
from anytune.notices import count, notify_once
from anytune.runs import atomic
from anytune.runs.adapter_files import OTHER_WEIGHTS_FILE, write_adapter


class SavesAdapter:
    # Frozen weights that are no longer the base's, by name.
    changed_weights: frozenset[str] = frozenset()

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
        if getattr(self.get_output_embeddings(), "is_adapted", False):
            raise InputError("Resizing would drop the adapter on the head. Resize before add_lora.")
        if attached_lora(self).tokens.trained:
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
    changed, own = {*model.changed_weights, *_resized_weights(model)}, lora.trained_tensors()
    tensors = {
        name: (gathered or {}).get(name, parameter).detach().to("cpu", copy=True)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or name in own or name in changed
    }
    folder.mkdir(parents=True, exist_ok=True)
    _write_other_weights(folder, {name: x.contiguous() for name, x in tensors.items() if name not in own})
    # Trainer reads adapter files only into a PeftModel. For any other model, it resumes from this file.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        torch.save(tensors, content := io.BytesIO())
        atomic.write_bytes(folder / "pytorch_model.bin", content.getvalue())
    for name, weights in lora.modules.items():
        a, b = (tensors[f"{name}.lora_{letter}.weight"] for letter in "AB")
        lora.modules[name] = LoraWeights(a, b, weights.alpha)
    for name, rows in lora.tokens.trained.items():
        lora.tokens.trained[name] = Rows(rows.ids, tensors[f"{name}.{ROWS_PARAMETER}"])
    write_adapter(folder, model, lora)


def _resized_weights(model: Any) -> list[str]:
    """The embedding and the head, if the vocabulary is not just the base's and the adapter's."""
    revision = getattr(model.config, "_commit_hash", None)
    try:
        base = type(model.config).from_pretrained(model.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return []  # The model was not loaded from anywhere that can still be read.
    from_adapter = vocabulary_size(model) - base_vocabulary_size(model)
    if base.get_text_config().vocab_size + from_adapter == model.config.get_text_config().vocab_size:
        return []
    ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, parameter in model.named_parameters() if parameter in ends]


def _write_other_weights(folder: Path, others: dict[str, Tensor]) -> None:
    if not others:
        (folder / OTHER_WEIGHTS_FILE).unlink(missing_ok=True)
        return
    atomic.write_bytes(folder / OTHER_WEIGHTS_FILE, safetensors.torch.save(others))
    notify_once(
        f"a LoRA adapter cannot hold {count(len(others), 'other changed weight')}, such as '{min(others)}'. "
        f"They are saved beside it in {OTHER_WEIGHTS_FILE}, which anytune reads and PEFT does not."
    )
