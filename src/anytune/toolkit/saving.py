"""Saves a model's adapter, from one process or from many. The model may be wrapped or sharded."""

import hashlib
import io
import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from anytune.errors import InputError, TrainingError, first_line
from anytune.internals import commit_hash
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora, attached_lora
from anytune.models.speed_up import transformers_model, wrapper_chain
from anytune.models.stand_ins import as_plain_model, is_shard, unsharded_shape, weights_by_name
from anytune.models.vocabulary import base_vocabulary_size, embedding_and_head, vocabulary_size
from anytune.nn.linear import HoldsScales
from anytune.nn.sharders import has_zero3_hooks, is_fsdp1_unit, is_sharded, is_under_fsdp1
from anytune.notices import notify, notify_once
from anytune.runs import atomic
from anytune.runs.adapter_files import write_adapter
from anytune.toolkit.shards import (
    SECONDS_FOR_ALL,
    gathered,
    gathered_by_name,
    one_rank_at_a_time,
    rank,
    require_all_ranks,
    shared_store,
    try_all_gather,
    unsharded_shapes,
    world_size,
)

_Path = str | os.PathLike[str]
# Replicas are often saved by one process alone, which must not wait long for the others.
_SECONDS_FOR_REPLICAS = 2.0
_POSTPONED = "postponed save"


def save_adapter(wrapped: nn.Module, path: _Path) -> None:
    """Rank 0 writes if all ranks call this, as they must for a sharded model. Otherwise each caller writes in turn."""
    model, folder = _model_to_save(wrapped), Path(path).expanduser()
    root, sharded = next(filter(is_fsdp1_unit, wrapper_chain(wrapped)), None), is_sharded(model)
    if root is None and is_under_fsdp1(model):
        raise InputError("Only FSDP1's outermost wrapper can gather the adapter. Pass that to save_adapter.")
    if sharded:
        require_all_ranks("save_adapter")
    writer = _AdapterWriter(model, unsharded_shapes(model, root))
    tensors = gathered_by_name(model, root, set(writer.names))
    topic, seconds = ("gathered", SECONDS_FOR_ALL) if sharded else (str(folder.resolve()), _SECONDS_FOR_REPLICAS)
    digests = try_all_gather(topic, _digest(tensors) if world_size() > 1 else "", seconds)
    if digests is None:
        with one_rank_at_a_time(topic):
            writer.write(folder, tensors)
        return
    if drifted := [str(other) for other, digest in enumerate(digests) if digest != digests[0]]:
        notify(
            f"the replicas have drifted apart: the adapter of process {', '.join(drifted)} is not that of process 0, "
            "which is the one saved. Add the adapter before the model is wrapped, and train through the wrapper."
        )
    _write_in_rank_0(writer, folder, tensors)


class SavesAdapter:
    """A mixin for a transformers model, whose `save_pretrained` then writes the adapter."""

    def save_pretrained(
        self: Any,
        save_directory: _Path,
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Write the adapter in PEFT's format if there is one, and otherwise the model."""
        folder = Path(save_directory).expanduser()
        if not has_adapter(self):
            if any(isinstance(module, HoldsScales) for module in self.modules()) and not has_peft_adapter(self):
                raise InputError("A quantised base cannot be saved. Add an adapter; loading quantises the base again.")
            super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
        elif options.get("push_to_hub"):
            raise InputError("push_to_hub cannot be passed here. Call model.push_to_hub, which uploads the adapter.")
        elif state_dict is None:
            if is_main_process or is_sharded(self):
                save_adapter(self, folder)
        elif not is_main_process or (not state_dict and rank() != 0 and is_sharded(self)):
            return  # A gathered state dict is empty in every rank but 0.
        elif not state_dict and has_zero3_hooks(self):
            _postpone(self, folder)
        else:
            with one_rank_at_a_time(str(folder.resolve())):
                _write_from_state_dict(_model_to_save(self), folder, state_dict)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The usual state dict, after finishing any save that `_postpone` has put off."""
        if has_zero3_hooks(self) and world_size() > 1 and (store := shared_store(_POSTPONED)).check(["folder"]):
            folder = store.get("folder").decode()
            try:
                require_all_ranks("state_dict")
            finally:
                store.delete_key("folder")
            save_adapter(self, folder)
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        lora, ends = attached_lora(self), embedding_and_head(self)
        if any(name in lora.modules or f"{name}.weight" in lora.full.values for name in ends):
            raise InputError("Resizing would drop the adapter on the embedding or the head. Resize before add_lora.")
        if lora.tokens.trained:
            raise InputError("Resizing would drop the adapter's token rows. Resize before loading the adapter.")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


def _postpone(model: CausalLM, folder: Path) -> None:
    """Put off a save until all ranks can gather the adapter.

    Unless ZeRO-3 is told to gather the whole model, Trainer calls `save_pretrained` in rank 0 alone, with an empty
    state dict. Next, every rank calls `state_dict` for DeepSpeed's own checkpoint, and the adapter is saved there.
    """
    if world_size() == 1:
        save_adapter(model, folder)
        return
    shared_store(_POSTPONED).set("folder", str(folder.resolve()))
    notify_once(
        "the state_dict is empty, so the adapter is gathered and written when DeepSpeed next saves its checkpoint."
    )


def has_adapter(model: nn.Module) -> bool:
    """Whether the model has an adapter of anytune's, as from `add_lora`."""
    return any(getattr(module, "is_adapted", False) for module in model.modules())


def has_peft_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _model_to_save(wrapped: nn.Module) -> CausalLM:
    """The transformers or PEFT model inside any wrappers, which must have just one kind of adapter."""
    model = transformers_model(wrapped)
    if has_peft_adapter(model) and has_adapter(model):
        raise InputError("PEFT's adapter lies on top of one of anytune's, and one folder cannot hold both.")
    if not (has_peft_adapter(model) or has_adapter(model)):
        raise InputError("The model has no adapter to save. Call add_lora first.")
    return cast(CausalLM, wrapper_chain(wrapped)[-1])


class _AdapterWriter:
    """Writes the adapter of a transformers or PEFT model, given the weights that it lists in `names`.

    `shapes` has the unsharded shape of each sharded weight, for which a meta tensor stands in.
    """

    def __init__(self, model: CausalLM, shapes: Mapping[str, torch.Size]) -> None:
        weights = weights_by_name(model)
        self._model = model
        self._meta_weights = {
            name: torch.empty(shape, dtype=weights[name].dtype, device="meta") for name, shape in shapes.items()
        }
        with as_plain_model(model, self._meta_weights):
            self.names = _peft_weight_names(model) if has_peft_adapter(model) else _own_weight_names(model)

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """`tensors` has an unsharded tensor for each of `names`."""
        with as_plain_model(self._model, self._meta_weights | tensors):
            if has_peft_adapter(transformers_model(self._model)):
                state = dict(self._model.named_buffers()) | weights_by_name(self._model)
                self._model.save_pretrained(folder, state_dict={name: x.detach() for name, x in state.items()})
            else:
                _write_own_adapter(self._model, folder)


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _write_in_rank_0(writer: _AdapterWriter, folder: Path, tensors: dict[str, Tensor]) -> None:
    """Write in rank 0. The other ranks wait for that, and raise an error if it failed."""
    failure = ""
    try:
        if rank() == 0:
            writer.write(folder, tensors)
    except BaseException as error:
        failure = first_line(error)
        raise
    finally:
        failures = try_all_gather("written", failure, math.inf)
    if failures and failures[0]:
        raise TrainingError(f"Process 0 could not save the adapter to '{folder}': {failures[0]}.")


def _write_from_state_dict(model: CausalLM, folder: Path, state: Mapping[str, Tensor]) -> None:
    """Write with no help from other ranks. A weight that `state` lacks comes from the model, unless it is sharded."""
    weights, is_flat = weights_by_name(model), is_under_fsdp1(model)
    given = {name: x for name, x in state.items() if name in weights and _is_unsharded(x, weights[name], is_flat)}
    shards = {name: x for name, x in weights.items() if is_flat or is_shard(x)}
    writer = _AdapterWriter(model, {name: unsharded_shape(given.get(name, x)) for name, x in shards.items()})
    # FSDP1's shards do not tell the size of the vocabulary.
    needed = [*writer.names, *(weights if is_flat else ())]
    if lacking := [name for name in needed if name not in given and (name in shards or name in state)]:
        raise InputError(
            f"The state_dict does not hold all of '{lacking[0]}'. Pass a full one, or call anytune.save_adapter "
            "in every process."
        )
    writer.write(folder, {name: gathered(given.get(name, weights[name])) for name in writer.names})


def _is_unsharded(given: Tensor, own: Tensor, is_flat: bool) -> bool:
    is_plain = type(given) in (Tensor, torch.nn.Parameter) and not given.is_meta
    return is_plain and (bool(given.numel()) if is_flat else given.shape == unsharded_shape(own))


def _peft_weight_names(model: CausalLM) -> list[str]:
    """The weights that PEFT saves. They are matched by identity, since PEFT renames them."""
    weights, chosen = weights_by_name(model), set()
    for adapter in getattr(model, "peft_config", ()):
        chosen |= {*sys.modules["peft"].get_peft_model_state_dict(model, dict(weights), adapter).values()}
    return [name for name, weight in weights.items() if weight in chosen or weight.requires_grad]


def _own_weight_names(model: CausalLM) -> list[str]:
    lora = _adapter_with_other_changes(model)
    return list(lora.tokens.resized | lora.trained_tensors())


def _write_own_adapter(model: CausalLM, folder: Path) -> None:
    if (folder / "config.json").exists():
        raise InputError(f"'{folder}' holds a model, which an adapter beside it would change. Choose another folder.")
    lora = _adapter_with_other_changes(model)
    tensors = {name: x.detach() for name, x in lora.trained_tensors().items()}
    folder.mkdir(parents=True, exist_ok=True)
    # Trainer reads adapter files only into a PeftModel. For any other model, it resumes from this file.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        torch.save(tensors, content := io.BytesIO())
        atomic.write_bytes(folder / "pytorch_model.bin", content.getvalue())
    write_adapter(folder, model, lora.with_tensors(tensors))


def _adapter_with_other_changes(model: CausalLM) -> Lora:
    """The adapter, with the weights that the user has unfrozen, and any embedding and head that they have resized."""
    lora = attached_lora(model)
    own = lora.trained_tensors()
    unfrozen = {name: x for name, x in model.named_parameters() if x.requires_grad and name not in own}
    whole = replace(lora.full, values=lora.full.values | unfrozen)
    resized = {name: model.get_parameter(name) for name in _resized_weights(model) if name not in whole.values}
    return replace(lora, tokens=replace(lora.tokens, resized=lora.tokens.resized | resized), full=whole)


def _resized_weights(model: CausalLM) -> list[str]:
    """The weights of the embedding and the head, if the vocabulary is not just the base's plus the adapter's tokens."""
    config_class, revision = cast(Any, type(model.config)), commit_hash(model.config)
    if (stored := getattr(model, "stored_vocabulary_size", None)) is None:
        try:
            base = config_class.from_pretrained(model.name_or_path, revision=revision, local_files_only=True)
        except (OSError, ValueError):
            return []  # The model was not loaded from anywhere that can still be read.
        stored = base.get_text_config().vocab_size
    from_adapter = vocabulary_size(model) - base_vocabulary_size(model)
    if stored + from_adapter == model.config.get_text_config().vocab_size:
        return []
    ends = {f"{name}.{kind}" for name in embedding_and_head(model) for kind in ("weight", "bias")}
    return [name for name, _ in model.named_parameters() if name in ends]
