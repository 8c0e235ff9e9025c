"""Puts a loaded transformers or PEFT model on the fast path, for other people's training loops."""

from typing import Any

import torch
from transformers import PreTrainedModel

from anytune.errors import InputError
from anytune.hardware.device import describe
from anytune.hardware.memory import reuse_freed_memory
from anytune.hardware.self_tests import attempt
from anytune.internals import attention_implementation, compiled_module
from anytune.model_types import CausalLM
from anytune.models import own_layers
from anytune.models.entry import DecoderEntry, LossEntry, WrapperEntry
from anytune.models.families import why_not_fused
from anytune.models.fused.decoder import FlatDecoder, fuse
from anytune.models.linears import adopt_model, bare_weights, compute_of
from anytune.models.overflow import keep_stream_in_range
from anytune.models.stand_ins import as_plain_model, is_shard, random_like, weights_by_name
from anytune.models.trl_trainers import TrlSupport
from anytune.models.unpadding import carries_state
from anytune.nn.compute import Compute, autocast_to
from anytune.nn.instances import class_name, evaluating, extend, running_device
from anytune.nn.sharders import is_dtensor, is_engine, is_under_fsdp1, is_wrapper, unwrapped
from anytune.notices import notify
from anytune.ops.losses import LogitTransform
from anytune.ops.precision import precision_for

# Multimodal wrappers that build square attention masks for their decoder.
_MASKING_WRAPPERS = (
    "gemma3.modeling_gemma3.Gemma3Model",
    "gemma4.modeling_gemma4.Gemma4Model",
    "gemma4_unified.modeling_gemma4_unified.Gemma4UnifiedModel",
)


def wrapper_chain(wrapped: Any) -> list[Any]:
    """The wrappers of torch.compile, DDP, DeepSpeed and FSDP1 from the outside in, and last the model."""
    if (compiled := compiled_module(wrapped)) is not None:
        return [wrapped, *wrapper_chain(compiled)]
    if is_engine(wrapped):
        return [wrapped, *wrapper_chain(wrapped.module)]
    return [wrapped, *wrapper_chain(unwrapped(wrapped))] if is_wrapper(wrapped) else [wrapped]


def transformers_model(model: object) -> CausalLM:
    """The transformers model inside any wrappers and any PEFT model."""
    bare = wrapper_chain(model)[-1]
    inner = bare.get_base_model() if hasattr(bare, "peft_config") and hasattr(bare, "get_base_model") else bare
    if not isinstance(inner, PreTrainedModel) or inner.config.is_encoder_decoder:
        raise InputError(
            f"A {type(bare).__name__} is not a decoder-only transformers model, or a PEFT model around one. "
            "Pass the model before anything else wraps it."
        )
    return inner


def speed_up(model: CausalLM, precision: str | None) -> None:
    """Change a transformers model in place. A second call only adopts new layers and sets a given precision."""
    if is_under_fsdp1(model):
        raise InputError("FSDP1 has already flattened the model's weights. Call speed_up before it wraps the model.")
    shards = {name: weight for name, weight in weights_by_name(model).items() if is_shard(weight)}
    if any(map(_is_tensor_parallel, shards.values())):
        raise InputError("The model is split by tensor parallelism, which anytune does not run. Shard it with FSDP2.")
    # Self-tests check code, not weights, so random values stand in for shards that would need gathering.
    with as_plain_model(model, random_like(shards)):
        _speed_up_plain(model, precision)


def _is_tensor_parallel(shard: Any) -> bool:
    return is_dtensor(shard) and "tp" in (shard.device_mesh.mesh_dim_names or ())


def _speed_up_plain(model: CausalLM, precision: str | None) -> None:
    decoder, device = model.get_decoder(), describe(running_device(model.get_input_embeddings()))
    compute = vars(decoder).get("compute") or Compute()
    attention = attention_implementation(decoder.config)
    is_flash = "flash" in attention
    if precision is not None:
        # Weights may be frozen after this call, so a full fine-tune matters only where int16 would displace bf16.
        is_full = precision == "auto" and device.native_bf16 and all(x.requires_grad for x in model.parameters())
        chosen = precision_for(device, precision, reference=compute.reference, is_full=is_full)
        if chosen.compute == torch.float32 and is_flash:
            raise InputError(
                f"precision '{chosen.name}' cannot be used with {attention}, which takes only 16 bits. "
                "Load the model with attn_implementation='sdpa'."
            )
        compute.precision, compute.may_upcast = chosen.compute, chosen.may_upcast and not is_flash
        compute.int16 = chosen.int16
    adopt_model(model, compute)
    keep_stream_in_range(model)
    compute.scales_gradients = True
    compute.own_layers_take_fp32 = not is_flash and set(bare_weights(model).values()) <= {torch.float32}
    is_first_call = not isinstance(decoder, DecoderEntry)
    reuse_freed_memory(device)
    with evaluating(model), autocast_to(device.torch_device, None):
        if is_first_call and not compute.reference and (reason := why_not_fused(decoder) or fuse(decoder)):
            notify(f"the model's own layers run, with anytune's linear layers: {reason}.")
        decoder.carries_state = carries_state(decoder)
        extend(decoder, DecoderEntry)
        if not isinstance(decoder, FlatDecoder):
            _fall_back_to_working_dtypes(model, precision)
        elif class_name(model.base_model).removeprefix("transformers.models.") in _MASKING_WRAPPERS:
            extend(model.base_model, WrapperEntry)
        if is_first_call and is_causal_lm(model):
            model.logit_transform = _fusable_head(model)
            extend(model, LossEntry)
            extend(model, TrlSupport)


def is_causal_lm(model: CausalLM) -> bool:
    return model.get_output_embeddings() is not None and model.can_generate()


def _fall_back_to_working_dtypes(model: CausalLM, request: str | None) -> None:
    """Undo our dtype choices one by one until the model runs, since its code may work only in its weights' dtype."""
    compute = compute_of(model)
    asked = compute.precision, compute.own_layers_take_fp32
    if not (failure := attempt(own_layers.runs, model).failure):
        return
    compute.own_layers_take_fp32 = False
    if not attempt(own_layers.runs, model).failure:
        return
    compute.precision = None
    if request is None or attempt(own_layers.runs, model).failure:
        # The dtypes are not at fault, and the caller's own call will show the real error.
        compute.precision, compute.own_layers_take_fp32 = asked
    elif request == "auto":
        compute.int16 = False
        notify(f"the model computes in its weights' dtype, since its own layers take no other: {failure}.")
    else:
        raise InputError(f"precision '{request}' cannot be used with this model: {failure}. Load it in that dtype.")


def _fusable_head(model: CausalLM) -> LogitTransform | None:
    """The model's scale and soft cap on its logits; None if its loss cannot come from the fused head."""
    if compute_of(model).reference:
        return None
    transform, reason = own_layers.probe_head(model)
    is_usual_loss = own_layers.loss_is_next_token_cross_entropy
    if transform is not None and (failure := own_layers.why_self_test_fails(is_usual_loss, model)):
        transform, reason = None, f"the fused loss is off: {failure}"
    if reason:
        notify(f"the loss is computed from all the logits: {reason}.")
    return transform
