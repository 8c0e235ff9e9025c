"""How many tokens run at once, and what is recomputed. Neither changes results."""

from dataclasses import dataclass
from typing import Any

from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device
from anytune.hardware.memory import free_bytes
from anytune.models.linears import decoder_linears, features
from anytune.models.network import Network

# Beyond these, matmuls get no faster and memory only grows.
_CPU_TOKENS = 1024
_GPU_TOKENS = 16384
# The share of free memory that activations may take; the rest covers temporaries and fragmentation.
_USABLE = 0.7


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    recompute: bool
    reason: str


def plan_memory(network: Network, device: Device, longest_row: int) -> MemoryPlan:
    """Call it with the adapted model loaded, so that what is free is what training can use."""
    model = network.model
    vocabulary = model.get_input_embeddings().weight
    # The fused halves keep about one value per output of a linear layer, and a model's own layers three times that.
    values = sum(features(linear)[0] for linear in decoder_linears(model).values())
    per_token = values * network.dtype.itemsize * (1.25 if network.packing == "flat" else 3.5)
    # Own logits exist in fp32 three times over: as they are, as log-probabilities and as gradients.
    head_per_token = 12 * len(vocabulary) if network.logit_transform is None else 0
    # Gradients and AdamW's two moments.
    optimizer = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    dismiss_child()
    room = (free_bytes(device) - optimizer) * _USABLE

    fastest = _CPU_TOKENS if device.is_cpu else _GPU_TOKENS
    fits = int(room / (per_token + head_per_token))
    if fits >= max(fastest, longest_row):
        return MemoryPlan(fastest, False, "enough for full speed")
    if fits >= longest_row:
        return MemoryPlan(fits, False, "what the free memory holds")
    shortage = f"the longest row, {longest_row:,} tokens, may not fit in the free memory"
    return MemoryPlan(min(longest_row, fastest), model.supports_gradient_checkpointing, shortage)


def recompute_layers(model: Any) -> None:
    # transformers is renaming this method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # Only re-entrant checkpointing needs a gradient at the frozen embedding, which transformers has just asked for.
    model.disable_input_require_grads()
