"""Which of a model's weights its adapter's folder holds, and writing it. The model may be wrapped or sharded."""

import io
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.adapters.lora import Lora, attached_lora
from anytune.models.speed_up import transformers_model
from anytune.models.stand_ins import as_plain_model, weights_by_name
from anytune.models.vocabulary import base_vocabulary_size, embedding_and_head, vocabulary_size
from anytune.runs import atomic
from anytune.runs.adapter_files import write_adapter


def has_pefts(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


class Contents:
    """Of a transformers or PEFT model. `shapes` are the whole ones of its shards."""

    def __init__(self, model: Any, shapes: Mapping[str, torch.Size]) -> None:
        weights = weights_by_name(model)
        self._model = model
        self._blanks = {name: torch.empty(x, dtype=weights[name].dtype, device="meta") for name, x in shapes.items()}
        with as_plain_model(model, self._blanks):
            self.names = self._names_of_pefts() if has_pefts(model) else list(_stored(_with_other_changes(model)))

    def _names_of_pefts(self) -> list[str]:
        """PEFT renames the tensors that it picks."""
        weights, chosen = weights_by_name(self._model), set()
        for adapter in self._model.peft_config:
            chosen |= {*sys.modules["peft"].get_peft_model_state_dict(self._model, dict(weights), adapter).values()}
        return [name for name, weight in weights.items() if weight in chosen or weight.requires_grad]

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """`tensors` has a whole one for each of `names`."""
        with as_plain_model(self._model, self._blanks | tensors):
            if has_pefts(transformers_model(self._model)):
                state = dict(self._model.named_buffers()) | weights_by_name(self._model)
                self._model.save_pretrained(folder, state_dict={name: x.detach() for name, x in state.items()})
            else:
                _write_ours(self._model, folder)


def _stored(lora: Lora) -> dict[str, Tensor]:
    return lora.tokens.resized | lora.trained_tensors()


def _write_ours(model: Any, folder: Path) -> None:
    if (folder / "config.json").exists():
        raise InputError(f"'{folder}' holds a model, which an adapter beside it would change. Choose another folder.")
    lora = _with_other_changes(model)
    tensors = {name: x.detach() for name, x in lora.trained_tensors().items()}
    folder.mkdir(parents=True, exist_ok=True)
    # Trainer reads adapter files only into a PeftModel. For any other model, it resumes from this file.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        torch.save(tensors, content := io.BytesIO())
        atomic.write_bytes(folder / "pytorch_model.bin", content.getvalue())
    write_adapter(folder, model, lora.holding(tensors))


def _with_other_changes(model: Any) -> Lora:
    """The adapter, with the weights that the user has unfrozen, and the tables that they have resized."""
    lora = attached_lora(model)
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
    ends = {f"{name}.{kind}" for name in embedding_and_head(model) for kind in ("weight", "bias")}
    return [name for name, _ in model.named_parameters() if name in ends]
