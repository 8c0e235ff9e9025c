"""Saves a model's adapter from one process or from many, of which one writes."""

import hashlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError, TrainingError, first_line
from anytune.models.adapters.lora import attached_lora
from anytune.models.speed_up import transformers_model, wrapper_chain
from anytune.models.stand_ins import is_shard, unsharded_shape, weights_by_name
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.linear import HoldsScales
from anytune.nn.sharders import has_zero3_hooks, is_fsdp1_unit, is_sharded, is_under_fsdp1
from anytune.notices import notify, notify_once
from anytune.toolkit.contents import Contents, has_pefts
from anytune.toolkit.meeting import SECONDS_FOR_ALL, board, in_turn, meet, meet_all, process_count, rank
from anytune.toolkit.shards import gathered, gathered_by_name, whole_shapes

_Path = str | os.PathLike[str]
# Replicas are often saved by one process alone, which must not wait long for the others.
_SECONDS_FOR_REPLICAS = 2.0
_POSTPONED = "postponed save"


class SavesAdapter:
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
            if any(isinstance(module, HoldsScales) for module in self.modules()) and not has_pefts(self):
                raise InputError("A quantised base cannot be saved. Add an adapter; loading quantises the base again.")
            super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
        elif options.get("push_to_hub"):
            raise InputError("push_to_hub cannot be passed here. Call model.push_to_hub, which uploads the adapter.")
        elif state_dict is None:
            if is_main_process or is_sharded(self):
                save_adapter(self, folder)
        elif not is_main_process or (not state_dict and rank() != 0 and is_sharded(self)):
            return  # Gathering a state dict leaves it empty in all processes but the first.
        elif not state_dict and has_zero3_hooks(self):
            _postpone(self, folder)
        else:
            with in_turn(str(folder.resolve())):
                _write_from(_checked(self), folder, state_dict)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_zero3_hooks(self) and process_count() > 1 and (store := board(_POSTPONED)).check(["folder"]):
            folder = store.get("folder").decode()
            try:
                meet_all("state_dict")
            finally:
                store.delete_key("folder")
            save_adapter(self, folder)
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        lora, ends = attached_lora(self), embedding_and_head(self)
        if any(name in lora.modules or f"{name}.weight" in lora.whole.values for name in ends):
            raise InputError("Resizing would drop the adapter on the embedding or the head. Resize before add_lora.")
        if lora.tokens.trained:
            raise InputError("Resizing would drop the adapter's token rows. Resize before loading the adapter.")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


def _postpone(model: Any, folder: Path) -> None:
    """Unless ZeRO-3 is told to gather the whole model, Trainer hands the first process an empty state dict.

    Next, every process asks for the model's state for DeepSpeed's own checkpoint. There they can gather the adapter.
    """
    if process_count() == 1:
        save_adapter(model, folder)
        return
    board(_POSTPONED).set("folder", str(folder.resolve()))
    notify_once("the state_dict is empty, so the adapter is written when DeepSpeed next saves its checkpoint.")


def has_adapter(model: Any) -> bool:
    """Of anytune's."""
    return any(getattr(module, "is_adapted", False) for module in model.modules())


def _checked(wrapped: Any) -> Any:
    """The transformers or PEFT model."""
    model = transformers_model(wrapped)
    if has_pefts(model) and has_adapter(model):
        raise InputError("PEFT's adapter lies on top of one of anytune's, and one folder cannot hold both.")
    if not (has_pefts(model) or has_adapter(model)):
        raise InputError("The model has no adapter to save. Call add_lora first.")
    return wrapper_chain(wrapped)[-1]


def save_adapter(wrapped: Any, path: _Path) -> None:
    model, folder = _checked(wrapped), Path(path).expanduser()
    root, sharded = next(filter(is_fsdp1_unit, wrapper_chain(wrapped)), None), is_sharded(model)
    if root is None and is_under_fsdp1(model):
        raise InputError("Only FSDP1's outermost wrapper can gather the adapter. Pass that to save_adapter.")
    if sharded:
        meet_all("save_adapter")
    contents = Contents(model, whole_shapes(model, root))
    tensors = gathered_by_name(model, root, set(contents.names))
    topic, seconds = ("gathered", SECONDS_FOR_ALL) if sharded else (str(folder.resolve()), _SECONDS_FOR_REPLICAS)
    if (digests := meet(topic, seconds, _digest(tensors) if process_count() > 1 else "")) is None:
        with in_turn(topic):
            contents.write(folder, tensors)
        return
    if drifted := [str(other) for other, digest in enumerate(digests) if digest != digests[0]]:
        notify(
            f"the replicas have drifted apart: the adapter of process {', '.join(drifted)} is not that of process 0, "
            "which is the one saved. Add the adapter before the model is wrapped, and train through the wrapper."
        )
    _write_in_first_process(contents, folder, tensors)


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _write_in_first_process(contents: Contents, folder: Path, tensors: dict[str, Tensor]) -> None:
    """The others return when it has written, and fail if it has."""
    failure = ""
    try:
        if rank() == 0:
            contents.write(folder, tensors)
    except BaseException as error:
        failure = first_line(error)
        raise
    finally:
        words = meet("written", math.inf, failure)
    if words and words[0]:
        raise TrainingError(f"Process 0 could not save the adapter to '{folder}': {words[0]}.")


def _write_from(model: Any, folder: Path, state: Mapping[str, Tensor]) -> None:
    """With no other process. What `state` lacks comes from the model, if that has it whole."""
    weights, is_flat = weights_by_name(model), is_under_fsdp1(model)
    whole = {name: x for name, x in state.items() if name in weights and _is_whole(x, weights[name], is_flat)}
    shards = {name: x for name, x in weights.items() if is_flat or is_shard(x)}
    contents = Contents(model, {name: unsharded_shape(whole.get(name, x)) for name, x in shards.items()})
    # FSDP1's shards do not tell the size of the vocabulary.
    needed = [*contents.names, *(weights if is_flat else ())]
    if lacking := [name for name in needed if name not in whole and (name in shards or name in state)]:
        raise InputError(
            f"The state_dict does not hold all of '{lacking[0]}'. Pass a full one, or call anytune.save_adapter "
            "in every process."
        )
    contents.write(folder, {name: gathered(whole.get(name, weights[name])) for name in contents.names})


def _is_whole(given: Tensor, own: Tensor, is_flat: bool) -> bool:
    is_plain = type(given) in (Tensor, torch.nn.Parameter) and not given.is_meta
    return is_plain and (bool(given.numel()) if is_flat else given.shape == unsharded_shape(own))
