"""Loads a model tensor by tensor, switches its linear layers and experts to our ops, and checks that it runs.

transformers knows each family's checkpoint names, so it drives the loading. A quantiser in its public registry receives
each linear weight and stack of experts as it is read, and keeps only the stored form.
"""

import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from anytune.errors import InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.host import collector_paused
from anytune.hardware.self_tests import attempt
from anytune.internals import modules_kept_in_fp32, set_commit_hash
from anytune.model_types import CausalLM
from anytune.models.experts import adopt_experts, expert_stacks
from anytune.models.families import why_not_fused
from anytune.models.fused.decoder import join_weights
from anytune.models.linears import adopt_model, find_linears
from anytune.models.loading.checkpoint import files_by_tensor, group_keys, lazy_tensors, weight_files
from anytune.models.loading.companion_files import fetch_companions
from anytune.models.loading.model_class import SEES_AHEAD
from anytune.models.loading.source import ModelSource, untrainable
from anytune.models.loading.storage import Storage, StoredWeight, take_packed, weights_to_store
from anytune.models.overflow import keep_stream_in_range, upcast_if_probe_overflows
from anytune.models.own_layers import probe_batch, runs
from anytune.models.parts import Parts
from anytune.models.towers import leave_out_towers, without_towers
from anytune.models.vision import Vision, narrow_tower_weights
from anytune.models.vocabulary import place_large_tables
from anytune.nn.compute import Compute
from anytune.nn.linear import QuantizedLinear
from anytune.notices import count, notify
from anytune.ops.grouped import Stack
from anytune.ops.quantized import Quantizer

_METHOD = "anytune"


def load_model(source: ModelSource, storage: Storage, may_upcast: bool = False, reference: bool = False) -> CausalLM:
    """Load the frozen model onto its device, in evaluation mode. `may_upcast` and `reference` go to `Compute`."""
    model = read_model(source, storage, may_upcast, reference)
    probe_model(source, model, storage)
    return model


def probe_model(source: ModelSource, model: CausalLM, storage: Storage) -> None:
    """Run a few tokens, to refuse a model that fails when quantised and to upcast one that overflows fp16."""
    if storage.is_quantized and why_not_fused(model.get_decoder()):
        _check_runs_quantized(source, model, storage.quantize)
    upcast_if_probe_overflows(model)


@collector_paused()
def read_model(
    source: ModelSource, storage: Storage, may_upcast: bool, reference: bool, parts: Parts | None = None
) -> CausalLM:
    """Load the model without running it. With `parts`, which shards it, large weights become placeholders."""
    meta_model = source.meta_model()
    if storage.device.type != "cpu":
        # A GPU in exclusive mode takes one process at a time.
        dismiss_child()
    # Quantised weights are made from the checkpoint's own values, so they are the same for any compute dtype.
    read_as = torch.promote_types(source.checkpoint_dtype, storage.compute) if storage.is_quantized else storage.compute
    # SDPA has no soft cap.
    capped = getattr(source.text_config, "attn_logit_softcapping", None)
    files, owners, quantize = weight_files(source), weights_to_store(meta_model), storage.quantizer(reference)
    with lazy_tensors(files, not_upcast=_checkpoint_keys(owners, meta_model, files)) as tensors:
        taken = take_packed(source, tensors, owners, storage.device, read_as)
        packed = {name: parts.set_aside(name, weight) if parts else weight for name, weight in taken}
        model, report = type(meta_model).from_pretrained(
            None,
            config=meta_model.config,
            state_dict=without_towers(tensors, meta_model),
            dtype=read_as,
            quantization_config=_StorageConfig(storage, quantize, set(packed), parts, source.sees),
            # On a GPU, transformers would otherwise download kernels that have had no self-test.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **({"attn_implementation": "eager"} if capped else {}),
        )
    storer = model.hf_quantizer
    # transformers 5.18 checks no shapes when there is a quantiser.
    shapes = {name: parameter.shape for name, parameter in meta_model.named_parameters()}
    misshapen = [name for name, x in model.named_parameters() if x.shape != shapes.get(name, x.shape)]
    _check_complete(source, report, storer.misshapen + misshapen)
    storer.remove_quantization_config(model)
    model.requires_grad_(False)
    compute = Compute(storage.compute, may_upcast, reference, storage.int16)
    adopt_experts(model, compute)
    placed = _put_weights(model, storer.stored | packed)
    # `join_weights` replaces weights, and these references would keep the old ones alive.
    storer.stored.clear()
    adopt_model(model, compute)
    if source.sees:
        vars(model)["vision"] = Vision(model, source.processor, storage.device)
    _cast_and_move_the_rest(model, read_as, storage, placed)
    if storage.narrow_vocabulary:
        for weight in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
            weight.data = storage.narrowed(weight.data)
    if parts is None and not why_not_fused(model.get_decoder()):
        join_weights(model.get_decoder())
    model.config.name_or_path = model.name_or_path = source.name
    set_commit_hash(model.config, source.commit)
    model.added_rope_scaling = source.rope_scaling
    # Saving compares with this size, and the original Llama format has no config to read it from again.
    model.stored_vocabulary_size = getattr(source.text_config, "vocab_size", None)
    if file := source.file("generation_config.json", trusts_cache=True):
        model.generation_config = GenerationConfig.from_pretrained(file.parent)
    fetch_companions(source)
    keep_stream_in_range(model)
    return model.eval()


@register_quantization_config(_METHOD)
class _StorageConfig(QuantizationConfigMixin):
    """Carries the `Storage` through `from_pretrained` to `_Storer`."""

    def __init__(
        self, storage: Storage, quantize: Quantizer, packed: set[str], parts: Parts | None, sees: bool
    ) -> None:
        self.quant_method, self.storage, self.quantize, self.packed = _METHOD, storage, quantize, packed
        # A closure, since transformers would deep-copy `parts` along with this config.
        self.set_aside = lambda name, stored: parts.set_aside(name, stored) if parts else stored
        self.in_parts, self.sees = set(parts.owners if parts else ()), sees

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Storer(HfQuantizer, ConversionOps):
    """Takes each large weight from transformers as it is read, and gives back a placeholder without memory."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: CausalLM, **_: Any) -> None:
        leave_out_towers(model, self.quantization_config.sees)
        self.owners, self.in_tower = weights_to_store(model), set(narrow_tower_weights(model))
        self.shapes = {name: model.get_parameter(name).shape for name in (*self.owners, *self.in_tower)}
        self.stored: dict[str, StoredWeight] = {}
        self.misshapen: list[str] = []

    def param_needs_quantization(self, model: CausalLM, param_name: str, **_: Any) -> bool:
        return param_name in self.shapes or param_name in self.quantization_config.in_parts

    def get_quantize_ops(self) -> "_Storer":
        return self

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        results, config = {}, self.quantization_config
        for name, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            if name in self.shapes:
                if weight.shape != self.shapes[name]:
                    self.misshapen.append(name)
                elif name in self.in_tower:
                    self.stored[name] = config.storage.unquantized(weight)
                elif name not in config.packed:
                    stored = config.storage.store(self.owners[name], weight, config.quantize)
                    self.stored[name] = config.set_aside(name, stored)
                weight = weight.new_zeros(()).expand(self.shapes[name])
            elif name in config.in_parts:
                self.stored[name] = config.set_aside(name, weight.to(config.storage.device, config.storage.compute))
                weight = weight.new_zeros(()).expand(weight.shape)
            results[name] = weight
        return results


def _checkpoint_keys(names: Collection[str], meta_model: CausalLM, files: list[Path]) -> set[str]:
    """`names`, plus the checkpoint's keys from which transformers makes stacks of experts."""
    stacks = expert_stacks(meta_model)
    groups = group_keys(meta_model, files_by_tensor(files)) if stacks else {}
    return {*names, *(key for name in stacks.keys() & groups for key in groups[name].keys)}


def _check_complete(source: ModelSource, report: dict[str, Any], misshapen: list[str]) -> None:
    """Refuse a checkpoint with missing or misshapen weights, which transformers would fill with random numbers."""
    wrong = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"]), *misshapen])
    if wrong:
        raise InputError(
            f"The weights of '{source.name}' do not fit its config: {count(len(wrong), 'tensor')} missing or of "
            f"another shape, such as '{wrong[0]}'. Use a complete checkpoint of a causal language model."
        )
    if unused := sorted(report["unexpected_keys"]):
        notify(
            f"the model has no use for {count(len(unused), 'tensor')} of its checkpoint, such as '{unused[0]}'. "
            "transformers leaves out the same ones."
        )


def _put_weights(model: CausalLM, stored: dict[str, StoredWeight]) -> set[Tensor]:
    """Put the stored weights on the model, and return the parameters that hold them."""
    quantized = {}
    for name, weight in stored.items():
        owner, _, last = name.rpartition(".")
        module: Any = model.get_submodule(owner)
        if isinstance(weight, Tensor):
            setattr(module, last, nn.Parameter(weight, requires_grad=False))
        elif isinstance(weight, Stack):
            module.hold(last, weight)
        else:
            quantized[module] = weight
    # A module may have several names.
    modules: dict[str, Any] = find_linears(model)
    for name, module in modules.items():
        if module in quantized:
            model.set_submodule(name, QuantizedLinear(quantized[module], module.bias))
    return {model.get_parameter(name) for name in stored}


def _check_runs_quantized(source: ModelSource, model: CausalLM, kind: str) -> None:
    """Refuse a model whose code reads a weight instead of calling its layer, and so finds packed bytes."""
    if failure := attempt(_runs_on_floats, model).failure:
        advice = "Use the unquantised model" if source.quantization else "Leave out quantize"
        raise InputError(f"Model '{source.name}' does not run on {kind.upper()} weights: {failure}. {advice}.")


def _runs_on_floats(model: CausalLM) -> bool:
    """Run the model, and raise if it casts a layer's input to the packed weight's dtype, which is silent."""

    def check(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and not inputs[0].is_floating_point():
            raise TypeError("the model casts a layer's input to the dtype of its packed weight")

    with ExitStack() as hooks:
        for layer in (x for x in model.modules() if isinstance(x, QuantizedLinear)):
            hooks.enter_context(layer.register_forward_pre_hook(check))
        return runs(model)


def _cast_and_move_the_rest(model: CausalLM, read_as: torch.dtype, storage: Storage, done: set[Tensor]) -> None:
    keep_fp32 = modules_kept_in_fp32(model, in_fp16=storage.compute == torch.float16)
    for name, parameter in model.named_parameters():
        if parameter not in done and parameter.dtype == read_as and not any(re.search(x, name) for x in keep_fp32):
            parameter.data = parameter.data.to(storage.compute)
    place_large_tables(model, storage.tables_in_host, storage.narrowed if storage.narrow_vocabulary else None)
    model.to(storage.device)


def refuse_if_not_causal(source: ModelSource, model: CausalLM) -> None:
    """Refuse a loaded model whose tokens see later ones, which the config of remote code need not tell.

    Such a model's loss would fall fast, and mean nothing. A probe that raises proves nothing either way.
    """
    if why_not_fused(model.get_decoder()) and not attempt(_sees_ahead, model).failure:
        raise untrainable(source.name, source.config, SEES_AHEAD)


def _sees_ahead(model: CausalLM) -> bool:
    """Whether early logits depend on later tokens. Gradients tell, since rounding cannot make a false one."""
    input_ids, embedded = probe_batch(model, 8).input_ids[None], []

    def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        logits = model(input_ids=input_ids, use_cache=False).logits
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits[0, :4].float(), input_ids[0, 1:5]), embedded[0])
    earlier, later = gradient.float().reshape(2, 4 * gradient.shape[-1]).norm(dim=1)
    return bool(later > 1e-3 * earlier)
