"""Handles activations that overflow fp16. Under precision `auto`, compute moves to fp32 and storage stays as it is."""

import torch
from torch import nn

from anytune.model_types import CausalLM
from anytune.models.families import family_of
from anytune.models.linears import compute_of
from anytune.models.own_layers import label_logits, probe_batch
from anytune.nn.experts import FastExperts
from anytune.nn.linear import AdaptableLinear
from anytune.notices import notify

OVERFLOW_REASON = "the model overflows fp16 in forward"


def has_large_stream(model: CausalLM) -> bool:
    family = family_of(model.get_decoder())
    return family is not None and family.large_stream


def keep_stream_in_range(model: CausalLM) -> None:
    """Keep the residual stream in fp32 in families where it overflows fp16, so that matmuls can stay in fp16."""
    compute = compute_of(model)
    compute.large_stream = has_large_stream(model) and not compute.reference


def may_upcast(model: CausalLM) -> bool:
    compute = compute_of(model)
    return compute.may_upcast and compute.precision == torch.float16


def upcast(model: CausalLM) -> bool:
    """After an overflow in forward, switch to fp32 if that is allowed. Returns whether it did."""
    if not may_upcast(model):
        return False
    compute_of(model).precision = torch.float32
    # Linear layers, experts and embeddings upcast their weights as they go. Other modules do not.
    for module in model.modules():
        if not isinstance(module, (AdaptableLinear, FastExperts, nn.Embedding)):
            for parameter in module.parameters(recurse=False):
                if parameter.dtype == torch.float16:
                    parameter.data = parameter.data.float()
    notify(f"{OVERFLOW_REASON}, so it computes in fp32 from here on. Its weights stay as they are stored.")
    return True


@torch.no_grad()
def upcast_if_probe_overflows(model: CausalLM) -> None:
    """Run a few tokens, and switch to fp32 if the logits are not finite."""
    if may_upcast(model) and not label_logits(model, probe_batch(model, 16)).isfinite().all():
        upcast(model)
