"""Descriptions of the families whose decoder layers train through the fused halves."""

from dataclasses import dataclass
from typing import Any

import torch

from anytune.nn.instances import class_name
from anytune.ops.attend.choice import Need
from anytune.ops.inventory import LayerShape


@dataclass(frozen=True)
class Family:
    name: str
    # Whether the model honours `config.sliding_window`. Llama ignores it.
    windowed: bool = False

    def window(self, config: Any) -> int | None:
        return config.sliding_window if self.windowed else None


# Keyed by the decoder's exact class: a subclass or a model's own code may compute something else.
_FAMILIES = {
    "transformers.models.llama.modeling_llama.LlamaModel": Family("Llama"),
    "transformers.models.mistral.modeling_mistral.MistralModel": Family("Mistral", windowed=True),
}
_SILU = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def family_of(decoder: Any) -> Family | None:
    return vars(decoder).get("family") or _FAMILIES.get(class_name(decoder))


def why_not_fused(decoder: Any) -> str:
    """Why this decoder cannot take flat batches through the fused attention half; "" if it can."""
    config = decoder.config
    if family_of(decoder) is None:
        return f"there are fused halves for Llama and Mistral, and this is {config.model_type}"
    if config.attention_dropout:
        return "the fused attention half has no attention dropout"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return ""


def mlp_fits(layer: Any) -> bool:
    is_own = type(layer.mlp).__module__ == type(layer).__module__
    return is_own and class_name(layer.mlp.act_fn) in _SILU


def layer_shape(decoder: Any) -> LayerShape:
    config, head_dim = decoder.config, decoder.layers[0].self_attn.head_dim
    heads = config.num_attention_heads, config.num_key_value_heads
    return LayerShape(config.hidden_size, config.intermediate_size, *heads, head_dim)


def attention_need(decoder: Any, dtype: torch.dtype, shared: bool = False) -> Need:
    family = family_of(decoder)
    assert family is not None
    return Need(dtype, layer_shape(decoder).head_dim, family.window(decoder.config) is not None, shared=shared)
