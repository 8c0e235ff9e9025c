"""Corrects what TRL's trainers assume of a model that is not a `PeftModel`. TRL itself is never imported.

The trainers load their reference model from the base's files, so without the adapter, quantisation and RoPE scaling.
"""

import copy
import inspect
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from anytune.errors import InputError
from anytune.internals import PREPARED_KEYS, is_trl_trainer
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import attached_lora
from anytune.models.linears import quantization_of
from anytune.models.stand_ins import is_shard
from anytune.models.trl_head import replace_head_of
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.embedding import token_adapter_of
from anytune.nn.linear import HoldsScales
from anytune.nn.sharders import is_sharded

_MERGE_ADVICE = "Merge the adapter with 'anytune export --to merged', load the result, and give that a new adapter."


class TrlSupport:
    """Mixin for a causal LM, through which it notices that a TRL trainer is being built around it."""

    def add_model_tags(self: Any, tags: list[str] | str) -> None:
        """Correct the calling TRL trainer, which tags its model after loading a reference and before using it."""
        super().add_model_tags(tags)  # type: ignore[misc]
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_locals
        del frame
        if is_trl_trainer(trainer := caller.get("self")) and "trl" in tags:
            _correct_trainer(trainer, self, has_given_reference=caller.get("ref_model") is not None)


class _NeedsTrainableWeights(TrainerCallback):
    """Refuses a frozen model. Under checkpointing its loss has a gradient, so TRL would train nothing."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not any(weight.requires_grad for weight in kwargs["model"].parameters()):
            raise InputError("The model is frozen, so nothing would be trained. Call anytune.add_lora on it first.")


class _NeedsSameAdapter(TrainerCallback):
    """Refuses an adapter that was loaded after the trainer took its reference from the model."""

    def __init__(self, model: CausalLM) -> None:
        self._model, self._loads = model, getattr(model, "adapters_loaded", 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if getattr(self._model, "adapters_loaded", 0) != self._loads:
            raise InputError(
                "An adapter was loaded after the trainer had taken its reference from the model. Call load_adapter "
                "before making the trainer, or pass the ref_model that you want."
            )


def _correct_trainer(trainer: Any, model: CausalLM, has_given_reference: bool) -> None:
    trainer.add_callback(_NeedsTrainableWeights)
    _refuse_what_trl_would_miss(model, trainer.args)
    replace_head_of(trainer, model)
    reference = getattr(trainer, "ref_model", None)
    if getattr(trainer.args, "disable_dropout", False):
        for each in filter(None, (model, reference)):
            _disable_dropout(each)
    if not has_given_reference and (reference is not None or getattr(trainer.args, "precompute_ref_log_probs", False)):
        trainer.add_callback(_NeedsSameAdapter(model))
    if reference is None:
        return
    is_synced = getattr(trainer.args, "sync_ref_model", False)
    if is_synced and not all(weight.is_floating_point() for weight in model.parameters()):
        raise InputError("sync_ref_model cannot average quantised weights. Turn it off, or load with quantize='none'.")
    if has_given_reference:
        return
    if is_sharded(model):
        _require_plain_base(model)
    else:
        # Syncing writes to the reference's weights, and DeepSpeed and FSDP shard them, so none can be shared.
        _become_copy(reference, model, not (is_synced or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled))


def _refuse_what_trl_would_miss(model: CausalLM, settings: Any) -> None:
    lora, reads_head = attached_lora(model), "TRL computes the loss from the head's weight, and would leave out"
    if (head := list(embedding_and_head(model))[-1]) in lora.modules:
        raise InputError(
            f"{reads_head} the adapter on '{head}'. For a new adapter, move '{head}' from targets to modules_to_save. "
            f"For a trained one: {_MERGE_ADVICE}"
        )
    if token_adapter_of(model.get_output_embeddings()) is not None:
        raise InputError(f"{reads_head} the rows that the adapter has for single tokens. {_MERGE_ADVICE}")
    is_quantized = any(isinstance(module, HoldsScales) for module in model.modules())
    if getattr(settings, "use_vllm", False) and (lora.modules or is_quantized):
        raise InputError(
            "TRL cannot send anytune's adapter or quantised weights to vLLM, which would sample from another model. "
            "Set use_vllm=False, or load the model with transformers and PEFT, and call speed_up."
        )


def _disable_dropout(model: CausalLM) -> None:
    """Turn off the adapters' dropout, which TRL misses since it looks only for `nn.Dropout` modules."""
    for module in model.modules():
        if isinstance(vars(module).get("lora_dropout"), float | int):
            vars(module)["lora_dropout"] = 0.0


def _require_plain_base(model: CausalLM) -> None:
    """Refuse a sharded model that differs from its base's files, since it cannot be copied as the reference."""
    lora = attached_lora(model)
    start_at_zero = [x.a if x.is_embedding else x.b for x in lora.modules.values()]
    is_trained = lora.full.values or lora.tokens.trained or any(is_shard(x) or x.any() for x in start_at_zero)
    if is_trained or quantization_of(model) != "none" or getattr(model, "added_rope_scaling", None):
        raise InputError(
            "TRL's reference would be the plain base, and a sharded model cannot be copied in its place. Load the "
            "model before making the trainer's config, and leave the sharding to the trainer."
        )


def _become_copy(reference: nn.Module, model: nn.Module, shares_frozen: bool) -> None:
    """Turn TRL's reference into a frozen copy of the model, in place, since TRL has bound a `forward` to it."""
    shared: dict[int, Any] = {}
    for weight in model.parameters() if shares_frozen else ():
        # bitsandbytes' parameters have state of their own, and never train.
        if not weight.requires_grad:
            shared[id(weight)] = nn.Parameter(weight.data, False) if type(weight) is nn.Parameter else weight
    # Trainers and accelerate bind these to the model itself.
    bound = ("forward", *PREPARED_KEYS)
    state = {name: x for name, x in vars(model).items() if name not in bound}
    with torch.no_grad():
        state = copy.deepcopy(state, shared | {id(model): reference})
    state |= {name: x for name, x in vars(reference).items() if name == "forward"}
    reference.__class__, reference.__dict__ = type(model), state
    reference.requires_grad_(False).eval()
