"""What a vision tower's own layers gain: recomputation, and on a CPU our attention kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from anytune.hardware import self_tests
from anytune.hardware.device import FOR_ANY_SHAPE, Device
from anytune.hardware.self_tests import Samples, agree
from anytune.kernels import why_no_kernels
from anytune.nn.recompute import checkpointed
from anytune.notices import notify_once
from anytune.ops.attend.fast import c_full_attention

# Our attention's name in transformers' registries.
C_ATTENTION = "anytune_tower"


class TowerLayer:
    """Mixin for a tower's layer, which then keeps only its arguments for backward.

    An image's patches outnumber its tokens many times, so no plan could keep all of a tower's activations.
    """

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Patches come transposed from their convolution, and every norm would copy them again.
        x, run = hidden_states.contiguous(), sdpa_kernel(FOR_ANY_SHAPE)(super().forward)  # type: ignore[misc]
        return checkpointed(run, x, *args, **kwargs) if torch.is_grad_enabled() else run(x, *args, **kwargs)


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
    """Called as transformers calls attention. Our kernel takes what has no mask, and SDPA the rest."""
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    is_plain = attention_mask is None and not (is_causal or options.get("dropout"))
    if not (is_plain and q.is_cpu and q.dtype == k.dtype == v.dtype):
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    scale = options.get("scaling") or q.shape[3] ** -0.5
    return c_full_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale), None


AttentionInterface.register(C_ATTENTION, _attend)
AttentionMaskInterface.register(C_ATTENTION, AttentionMaskInterface()["sdpa"])


def has_c_attention(device: Device, dtype: torch.dtype) -> bool:
    """Whether our kernel can replace SDPA in a tower. On a CPU it takes half the time."""
    if not device.is_cpu or why_no_kernels(device, dtype):
        return False
    if reason := self_tests.why_fails(title := "C attention in a tower", _matches_sdpa, device.torch_device, dtype):
        notify_once(f"{title} is off: {reason}. SDPA runs instead, with the same results.")
    return not reason


def _matches_sdpa(device: torch.device, dtype: torch.dtype) -> bool:
    make = Samples(device, dtype)
    for tokens, head_dim in ((203, 72), (5, 64)):
        joined, grad = make.normal(2, tokens, 3, 4, head_dim).requires_grad_(), make.normal(2, tokens, 4, head_dim)
        q, k, v = joined.unbind(2)
        theirs = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=0.1)
        outputs = c_full_attention(q, k, v, 0.1), theirs.transpose(1, 2)
        found, expected = ([x, *torch.autograd.grad(x, joined, grad, retain_graph=True)[0].unbind(2)] for x in outputs)
        if not agree(found, expected, dtype):
            return False
    return True
