"""Sorts the layers of a fused skeleton into kinds that take the same memory."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.models.adapters.lora import Lora
from anytune.models.experts import holds_experts, is_experts
from anytune.models.families import attention_need, known_family, layer_shape, layers_of, reuses_keys, why_own_mlp
from anytune.models.families import exports_keys as hands_on_keys
from anytune.nn.experts import gated_kernel_for
from anytune.ops.attend.choice import choose_attention
from anytune.ops.delta.choice import choose_delta_rule
from anytune.planner.layer_memory import Attention, Ends, Mlp, Recurrent, Routed


@dataclass(frozen=True)
class LayerKind:
    mixer: Attention | Recurrent
    mlp: Mlp
    hands_on_keys: bool
    has_n_grams: bool
    indices: tuple[int, ...]

    def before(self, index: int) -> int:
        """How many of them come before that layer."""
        return bisect_left(self.indices, index)


def chosen_experts(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2


def _routed(layer: Any, config: Any, ranks: dict[Any, int]) -> Routed | None:
    if (experts := next(filter(holds_experts, layer.modules()), None)) is None:
        return None
    up, down = (
        x.numel() // (len(x) * config.hidden_size) for x in experts.parameters() if is_experts(x) or x.ndim == 3
    )
    shared = next((x.down_proj.in_features for name, x in layer.named_modules() if name.endswith("shared_expert")), 0)
    is_kernel = gated_kernel_for(experts) is not None
    return Routed(experts.num_experts, chosen_experts(config), up, down, is_kernel, ranks.get(experts, 0), shared)


def layer_kinds(
    model: Any, ends: Ends, device: Device, dtype: torch.dtype, kernels: bool, lora: Lora
) -> list[LayerKind]:
    decoder = model.get_decoder()
    family, config, ranks = known_family(decoder), decoder.config, dict[Any, int]()
    for name, weights in lora.modules.items():
        if weights.is_parameter:
            owner = model.get_submodule(name.rpartition(".")[0])
            ranks[owner] = ranks.get(owner, 0) + weights.rank
    backends: dict[Any, str] = {}
    found: dict[tuple[Attention | Recurrent, Mlp, bool, bool], list[int]] = {}
    for index, layer in enumerate(layers_of(decoder)):
        shape = layer_shape(decoder, index)
        if shape not in backends and shape.heads:
            backends[shape] = choose_attention(device, attention_need(decoder, dtype, index=index)).backend
        elif shape not in backends:
            backends[shape] = "" if shape.delta is None else choose_delta_rule(device, dtype, shape.delta)[0].backend
        mixer: Attention | Recurrent = Recurrent(ends, shape.delta, backends[shape], device.is_cpu, kernels)
        if shape.heads:
            options = family.gates_attention, len(family.head_norms) == 3, reuses_keys(family, layer)
            picking = (
                (config.indexer_budget, config.indexer_n_heads / config.indexer_compress_ratio)
                if family.picks_keys
                else (None, 0)
            )
            mixer = Attention(ends, shape, backends[shape], *options, *picking)
        side = getattr(layer, "hidden_size_per_layer_input", 0)
        mlp = Mlp(
            ends, shape.intermediate, not why_own_mlp(family, layer), kernels, _routed(layer, config, ranks), side
        )
        key = mixer, mlp, hands_on_keys(family, layer), getattr(layer, "ple", None) is not None
        found.setdefault(key, []).append(index)
    return [LayerKind(*key, tuple(indices)) for key, indices in found.items()]
