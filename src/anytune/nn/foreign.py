"""Runs PEFT's and bitsandbytes' layers on our ops, by reading their tensors. Neither package is imported here."""

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.nn.compute import AdapterSwitch
from anytune.nn.experts import FastExperts, as_stacks, stack_names
from anytune.nn.instances import class_name, must_be_called, package_of
from anytune.nn.linear import AdaptableLinear, FastLinear
from anytune.nn.sharders import weight_of
from anytune.ops.adapters import Adapter, Projection

# PEFT's layers are known by their class names and attributes, so they have no static type.
_PeftLayer: TypeAlias = Any


def is_peft_lora(module: nn.Module) -> bool:
    return class_name(module) in ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")


def refuse_stacked_adapters(model: nn.Module) -> None:
    """Refuse PEFT's adapter on top of ours: PEFT would save it as an adapter for the bare base."""
    modules = list(model.modules())
    has_ours = any(isinstance(module, AdapterSwitch) and getattr(module, "is_adapted", False) for module in modules)
    if has_ours and any(package_of(module).startswith("peft.") for module in modules):
        raise InputError(
            "PEFT's adapter lies on top of one of anytune's, which PEFT would not save. Leave out PEFT and train on "
            "the adapter that the model has, or merge that one with 'anytune export --to merged' and load the result."
        )


def is_bitsandbytes_4bit(module: nn.Module) -> bool:
    if class_name(module) != "bitsandbytes.nn.modules.Linear4bit":
        return False
    # On some CPUs, a call in evaluation mode repacks the weight into a form that only its own kernel reads.
    state = getattr(module.weight, "quant_state", None)
    return state is not None and not getattr(state, "packing_format_for_cpu", False)


@dataclass(frozen=True)
class _FourBitWeight:
    packed: Tensor
    state: Any
    shape: tuple[int, int]

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        return out.copy_(sys.modules["bitsandbytes"].functional.dequantize_4bit(self.packed, self.state))


class FourBitLinear(AdaptableLinear):
    """A mixin for bitsandbytes' `Linear4bit`."""

    def stored_dtype(self: Any) -> torch.dtype:
        return self.compute_dtype or weight_of(self).quant_state.dtype

    def base_weight(self: Any) -> _FourBitWeight:
        return _FourBitWeight(self.weight.data, self.weight.quant_state, (self.out_features, self.in_features))


class PeftLinear(FastLinear):
    """A mixin for PEFT's LoRA layer."""

    def stored_dtype(self: Any) -> torch.dtype:
        return self.base_layer.stored_dtype()

    def projection(self) -> Projection | None:
        return _peft_projection(self)


def _peft_projection(layer: _PeftLayer) -> Projection | None:
    """The tensors of PEFT's layer, or None if the layer does more than apply one LoRA or DoRA adapter."""
    if not isinstance(layer.base_layer, AdaptableLinear) or (base := projection_of(layer.base_layer)) is None:
        return None
    if base.adapter is not None:
        return None
    if layer.merged and layer.disable_adapters:
        return None
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or not active:
        return base
    name = active[0]
    a, b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if len(active) > 1 or b.bias is not None or a.weight.is_meta:
        return None
    magnitude, is_training = None, dropout.training
    if (variant := getattr(layer, "lora_variant", {}).get(name)) is not None:
        if class_name(variant) != "peft.tuners.lora.variants.DoraLinearVariant":
            return None
        holder = layer.lora_magnitude_vector[name]
        # PEFT may keep the magnitude on the CPU.
        if must_be_called(holder) or holder.weight.device != a.weight.device:
            return None
        magnitude, is_training = holder.weight, is_training and layer.training
    rate = dropout.p if type(dropout) is nn.Dropout and is_training else 0.0
    if type(dropout) not in (nn.Dropout, nn.Identity) or rate == 1 or any(map(must_be_called, (a, b, dropout))):
        return None
    adapter = Adapter(a.weight, b.weight, layer.scaling[name], rate, magnitude)
    return Projection(base.weight, base.bias, adapter, rows=base.rows, int16=base.int16)


def wraps_parameter(module: nn.Module) -> bool:
    return class_name(module) == "peft.tuners.lora.layer.ParamWrapper"


class PeftExperts(nn.Module):
    """A mixin for PEFT's wrapper of experts, whose own code adds each adapter to a copy of the whole stack."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "adapter_names" in kwargs or (found := _peft_experts(self)) is None:
            return super().forward(x, *args, **kwargs)
        return found[0].forward_with(found[1], x, *args, **kwargs)


def _peft_experts(layer: _PeftLayer) -> tuple[FastExperts, dict[str, Adapter]] | None:
    """The experts inside PEFT's wrappers with their adapters, or None unless each stack has at most one plain one."""
    adapters, experts = {}, layer.get_base_layer()
    if not isinstance(experts, FastExperts) or experts.is_adapted or experts.compute.reference:
        return None
    while wraps_parameter(layer):
        active = [name for name in layer.active_adapters if name in layer.lora_A]
        if (
            layer.merged
            or layer.disable_adapters
            or len(active) != 1
            or layer.parameter_name not in stack_names(experts)
        ):
            return None
        a, b = layer.lora_A[active[0]], layer.lora_B[active[0]]
        if any(map(must_be_called, (a, b, layer.base_layer))) or a.weight.is_meta:
            return None
        adapters[layer.parameter_name] = Adapter(
            *as_stacks(a.weight, b.weight, experts.num_experts), layer.scaling[active[0]]
        )
        layer = layer.base_layer
    return (experts, adapters) if layer is experts else None


def projection_of(module: nn.Module) -> Projection | None:
    """A linear layer's tensors, read without calling it. None if it has to be called, as when it is offloaded."""
    if must_be_called(module):
        return None
    if is_peft_lora(module):
        return _peft_projection(module)
    return module.projection() if isinstance(module, AdaptableLinear) and not module.weight.is_meta else None
