"""Mixins that give the fast path transformers' arguments and outputs, so that other training loops can call it.

`DecoderEntry` lays the batch flat for the fused blocks, and `LossEntry` computes the loss without all the logits.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from anytune.errors import InputError
from anytune.internals import attention_implementation, has_custom_loss
from anytune.model_types import CausalLM, TextDecoder
from anytune.models.fused.decoder import FlatDecoder
from anytune.models.fused.layer import needs_side_input, side_input_of
from anytune.models.linears import adopt, compute_of, matmul_dtype
from anytune.models.overflow import may_upcast, upcast
from anytune.models.own_layers import why_attention_is_quadratic
from anytune.models.rotary import rotary_of
from anytune.models.unpadding import Unpadded, along_one_axis, packed_rows, refuse_if_packed, run_rows_separately, unpad
from anytune.nn.foreign import refuse_stacked_adapters
from anytune.nn.instances import by_name, is_watched, parameter_names, running_device
from anytune.nn.linear import AdaptableLinear, FastLinear, LossRequest, open_request, requesting
from anytune.nn.recompute import replay_dropout
from anytune.nn.sharders import GATHERED_BY_LAYER, has_zero3_hooks, is_sharded, unwrapped, weight_of
from anytune.notices import notify_once
from anytune.ops.losses import LogitTransform

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
# Arguments that the flat path supports only while they are false.
_ONLY_IF_FALSE = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")
# Arguments that the flat path honours, or that mean nothing to a decoder.
_SUPPORTED_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    *("return_dict", "cache_position", "logits_to_keep"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
}


def _disable_default_cache(module: Any, arguments: dict[str, Any]) -> None:
    """Turn the KV cache off unless the caller asked for one. With a cache, no call could be fused."""
    if arguments.get("use_cache") is None and not _passes_cache(arguments) and "use_cache" in parameter_names(module):
        arguments["use_cache"] = False


@dataclass
class _FlatOutput(BaseModelOutputWithPast):
    """The decoder's output, with the fields that some families' heads read and a flat call never fills."""

    router_logits: None = None
    shared_kv_states: None = None


class _RawMask(dict[str, Any]):
    """Carries the caller's mask through a multimodal wrapper, which passes any dict on as finished masks."""


class WrapperEntry:
    """Mixin that keeps Gemma's multimodal wrappers from building square masks, which only images need."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(self, args, kwargs)
        mask = arguments.get("attention_mask")
        kinds = arguments.get("token_type_ids", arguments.get("mm_token_type_ids"))
        if not (_passes_cache(arguments) or isinstance(mask, dict) or (kinds is not None and kinds.any())):
            arguments["attention_mask"] = _RawMask(given=mask)
        return super().forward(**arguments)  # type: ignore[misc]


class DecoderEntry:
    """Mixin that chooses dtypes and flattens the batch. It is on the decoder, since TRL calls that directly."""

    @torch.compiler.disable
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(self, args, kwargs)
        if isinstance(mask := arguments.get("attention_mask"), _RawMask):
            arguments["attention_mask"] = mask["given"]
        if self.training and torch.is_grad_enabled():
            _disable_default_cache(self, arguments)
            refuse_stacked_adapters(self)
            replay_dropout(self, running_device(self.get_input_embeddings()))
        output = self._run(arguments)
        # A call with a cache cannot be repeated, since the overflowed values are in the cache.
        if may_upcast(self) and not _passes_cache(arguments) and not output[0].isfinite().all():
            if is_sharded(self):
                # The other processes would not join a second pass.
                notify_once("the model overflows fp16, and cannot go on in fp32 while sharded. Set precision='fp32'.")
            elif upcast(self):
                return self._run(arguments)
        return output

    def _run(self: Any, arguments: dict[str, Any]) -> Any:
        trains = torch.is_grad_enabled() and self.training
        if issubclass(type(self), FlatDecoder):
            rows = (_rows_under_zero3 if has_zero3_hooks(self) else _flat_rows)(self, arguments)
            if isinstance(rows, Unpadded):
                return _run_flat(self, arguments, rows)
            if trains:
                notify_once(f"a call runs the model's own layers, which are slower: {rows}.")
        embedding, dtype = self.get_input_embeddings(), matmul_dtype(self)
        stream = self.compute.stream(embedded := weight_of(embedding).dtype, dtype, fused=False)
        if trains:
            _notify_limits_of_own_layers(self, embedded, dtype)
        if arguments.get("inputs_embeds") is not None:
            arguments = arguments | {"inputs_embeds": arguments["inputs_embeds"].to(stream)}
        with self.compute.around_own_layers(embedded, dtype, running_device(embedding)):
            forward = super().forward  # type: ignore[misc]
            has_cache = bool(arguments.get("use_cache")) or _passes_cache(arguments)
            if not (self.carries_state and (packed := packed_rows(arguments, has_cache, _is_flash(self)))):
                return forward(**arguments)
            arguments = dict(arguments)
            _disable_default_cache(self, arguments)
            return _dict_or_tuple(
                run_rows_separately(forward, arguments, packed, at_once=is_sharded(self)), self, arguments
            )


def _passes_cache(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in _CACHE_ARGUMENTS)


def _is_flash(decoder: TextDecoder) -> bool:
    return "flash" in attention_implementation(decoder.config)


def _notify_limits_of_own_layers(decoder: TextDecoder, embedded: torch.dtype, dtype: torch.dtype) -> None:
    if reason := why_attention_is_quadratic(decoder):
        notify_once(f"the model's own attention runs, and {reason}.")
    if dtype == torch.float16 and not decoder.compute.runs_in_fp32(embedded, dtype):
        notify_once("this model's own layers cannot scale their fp16 gradients. Use a GradScaler.")


def _flat_rows(decoder: TextDecoder, arguments: dict[str, Any]) -> Unpadded | str:
    """The layout of the call's rows, or the reason why the call needs the model's own layers."""
    if (request := open_request.get()) is not None and request.layout is not None:
        # `anytune.logprobs` has laid the rows out itself, with their shared prefixes.
        return Unpadded(request.layout, None)
    family, given = decoder.family, {name: getattr(decoder.config, name, None) for name in _ONLY_IF_FALSE}
    given |= {name: value for name, value in arguments.items() if value is not None}
    given = {name: x for name, x in given.items() if x is not None and not (x is False and name in _ONLY_IF_FALSE)}
    if asked := [name for name in given if name not in _SUPPORTED_ARGUMENTS and name != family.side_input]:
        return f"it asks for {asked[0]}"
    input_ids, x = given.get("input_ids"), given.get("inputs_embeds")
    tokens = x if input_ids is None else input_ids
    if tokens is None or (x is not None and input_ids is not None) or tokens.ndim != (2 if x is None else 3):
        return "its input is not one batch"
    if input_ids is None and family.side_input not in given and needs_side_input(decoder, family):
        return f"it gives neither input_ids nor {family.side_input}"
    device = running_device(decoder.embed_tokens)
    if (positions := given.get("position_ids")) is not None and hasattr(rotary_of(decoder), "mrope_section"):
        given["position_ids"] = along_one_axis(positions)
    has_windows, is_flash = family.has_windows(decoder.config), _is_flash(decoder)
    rows = unpad(given, tokens.shape[:2], device, has_windows, family.recurrent is not None, is_flash)
    return rows if isinstance(rows, str) else decoder.why_not_flat(drops_padding=rows.indices is not None) or rows


def _rows_under_zero3(decoder: TextDecoder, arguments: dict[str, Any]) -> Unpadded | str:
    _gather_by_layer(decoder)
    rows = _flat_rows(decoder, arguments)
    is_flat = _is_true_on_all_ranks(decoder, isinstance(rows, Unpadded))
    return rows if is_flat or isinstance(rows, str) else "another process's call needs them"


def _gather_by_layer(decoder: TextDecoder) -> None:
    """Have ZeRO-3 gather a layer's weights around the layer's call, since fused blocks call no projection.

    DeepSpeed's leaf modules would do that too, but they reduce a gradient once for each forward pass that is summed.
    """
    for layer in map(unwrapped, decoder.layers):
        if GATHERED_BY_LAYER in vars(layer):
            continue
        for weight in layer.parameters():
            sys.modules["deepspeed"].zero.register_external_parameter(layer, weight)
        for module in layer.modules():
            vars(module)[GATHERED_BY_LAYER] = module is not layer


def _is_true_on_all_ranks(decoder: TextDecoder, fact: bool) -> bool:
    """Agree on `fact` across ranks. DeepSpeed prefetches by call order, so all must take the same path."""
    weight: Any = next(decoder.parameters())
    flag = torch.tensor(int(fact), device=weight.device)
    dist.all_reduce(flag, dist.ReduceOp.MIN, weight.ds_process_group)
    return bool(flag)


def _side_input(decoder: TextDecoder, arguments: dict[str, Any], rows: Unpadded) -> Tensor | None:
    if not needs_side_input(decoder, family := decoder.family):
        return None
    given = arguments.get(family.side_input)
    tokens = (arguments["input_ids"] if given is None else given).flatten(0, 1)
    tokens = tokens if rows.indices is None else tokens.index_select(0, rows.indices.to(tokens.device))
    return side_input_of(decoder, family, tokens) if given is None else tokens


def _run_flat(decoder: TextDecoder, arguments: dict[str, Any], rows: Unpadded) -> Any:
    x = arguments.get("inputs_embeds")
    x = (decoder.embed_tokens(arguments["input_ids"]) if x is None else x).to(rows.layout.positions.device)
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled() and not x.requires_grad:
        # Re-entrant checkpointing gives no gradients to a layer whose input needs none.
        x = x.detach().requires_grad_()
    side = _side_input(decoder, arguments, rows)
    if rows.indices is None:
        hidden = decoder.run_flat(x, rows.layout, side=side)
    else:
        flat = decoder.run_flat(x.flatten(0, 1).index_select(0, rows.indices), rows.layout, side=side)
        # In place, since bf16 autocast on a CPU refuses fp16 in `index_copy`.
        hidden = flat.new_zeros(x.flatten(0, 1).shape).index_copy_(0, rows.indices.to(flat.device), flat).view(x.shape)
    return _dict_or_tuple(_FlatOutput(last_hidden_state=hidden), decoder, arguments)


def _dict_or_tuple(output: Any, module: Any, arguments: dict[str, Any]) -> Any:
    wants_dict = module.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if wants_dict else output.to_tuple()


class LossEntry:
    """Mixin for a causal LM. In training, a call with labels gets its loss from the fused head, and no logits."""

    # None where the loss must come from the model's own logits.
    logit_transform: LogitTransform | None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments, head = by_name(self, args, kwargs), unwrapped(self.get_output_embeddings())
        if not isinstance(head, FastLinear):
            # Resizing the vocabulary makes a new head, and PEFT wraps the old one.
            adopt(head, compute_of(self))
        if "position_ids" not in parameter_names(self) and self.get_decoder().carries_state:
            refuse_if_packed(self, arguments)
        if (labels := arguments.get("labels")) is None:
            return super().forward(**arguments)  # type: ignore[misc]
        _disable_default_cache(self, arguments)
        ignored = arguments.get("ignore_index", -100)
        arguments["labels"] = labels = _ignore_labels_after_padding(labels, arguments.get("attention_mask"), ignored)
        if not self.training or self.logit_transform is None:
            return super().forward(**arguments)  # type: ignore[misc]
        if reason := _why_loss_needs_logits(self, head, arguments):
            notify_once(f"the loss is computed from all the logits, since {reason}.")
            return super().forward(**arguments)  # type: ignore[misc]

        shifted = arguments.get("shift_labels")
        shifted = F.pad(labels[..., 1:], (0, 1), value=ignored) if shifted is None else shifted
        request = LossRequest(head, shifted, ignored, self.logit_transform)
        with requesting(request):
            output = super().forward(**arguments | {"labels": None, "return_dict": True})  # type: ignore[misc]
        if request.result is None:
            raise InputError(f"labels are {tuple(labels.shape)}, which is not the shape of the input.")
        if (count := arguments.get("num_items_in_batch")) is None and not (count := request.label_count):
            notify_once("a batch has no trained token, so its loss is 0.")
        loss = request.result_behind(output.logits) / torch.as_tensor(count, device=request.result.device).clamp(min=1)
        output = type(output)(loss=loss, **{name: value for name, value in output.items() if name != "logits"})
        return _dict_or_tuple(output, self, arguments)


def _ignore_labels_after_padding(labels: Tensor, mask: Any, ignored: int) -> Tensor:
    """Drop the label of a left-padded row's first token, which would be predicted from padding."""
    if not isinstance(mask, Tensor) or mask.shape != labels.shape:
        return labels
    return labels.masked_fill(F.pad(mask[..., :-1] == 0, (1, 0)).to(labels.device), ignored)


def _why_loss_needs_logits(model: CausalLM, head: Any, arguments: dict[str, Any]) -> str:
    routed = arguments.get("output_router_logits")
    if has_custom_loss(model):
        return "the model has a loss_function of its own"
    if routed or (routed is None and getattr(model.config.get_text_config(), "output_router_logits", False)):
        return "it includes an expert-balancing loss"
    if isinstance(keep := arguments.get("logits_to_keep"), Tensor) or keep:
        return "the call asks for logits_to_keep"
    # anytune's layers always have a projection, and reading it here would make ZeRO-3 gather it.
    is_linear = isinstance(head, AdaptableLinear) or (isinstance(head, FastLinear) and head.projection() is not None)
    if not is_linear or is_watched(head):
        return "the head has a hook, or is more than a linear layer with plain LoRA"
    return ""
