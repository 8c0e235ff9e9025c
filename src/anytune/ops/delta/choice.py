"""Picks the best back end of the delta rule that is right for a device, a dtype and a shape of heads."""

import functools
import importlib.metadata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.device import Device, describe
from anytune.hardware.samples import Samples, agree
from anytune.kernels import why_no_kernels
from anytune.notices import notify_once
from anytune.ops.delta.chunked import chunked_backward, chunked_forward
from anytune.ops.delta.fast import c_backward, c_forward, fla_backward, fla_forward
from anytune.ops.delta.heads import DeltaHeads
from anytune.ops.layout import Layout


@dataclass(frozen=True)
class DeltaRule:
    """`forward` takes [tokens, width], and g and beta as fp32 [tokens, value heads]. `backward` gives gradients."""

    backend: str
    forward: Callable[[Tensor, Tensor, Tensor, DeltaHeads, Layout], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor, DeltaHeads, Layout, Tensor], tuple[Tensor, Tensor, Tensor]]


CHUNKED = DeltaRule("chunked PyTorch", chunked_forward, chunked_backward)
_FAST = {"C": DeltaRule("C", c_forward, c_backward), "fla": DeltaRule("fla", fla_forward, fla_backward)}


def _version(*packages: str) -> str:
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(package)
    return ""


def _fla_version() -> str:
    return _version("fla-core", "flash-linear-attention")


def _why_not_fla(device: Device, dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "its matmuls would round fp32"
    if not (device.present and _fla_version()):
        return "it is not installed; anytune's 'fla' extra has it"
    return why_no_kernels(device, dtype)


def choose_delta_rule(device: Device, dtype: torch.dtype, heads: DeltaHeads) -> tuple[DeltaRule, str]:
    """Also why a faster one was not chosen."""
    name, why_not = ("C", why_no_kernels) if device.is_cpu else ("fla", _why_not_fla)
    reason = why_not(device, dtype)
    if not reason and device.present:
        # On some GPUs fla needs TileLang for its backward pass.
        versions = () if device.is_cpu else (_fla_version(), _version("tilelang"))
        title = f"the {name} delta rule"
        if reason := trials.verdict(title, _matches_reference, device.torch_device, name, dtype, heads, *versions):
            notify_once(f"{title} is off: {reason}.")
    return (CHUNKED, f"not {name}: {reason}") if reason else (_FAST[name], "")


@functools.cache
def delta_rule_for(device: torch.device, dtype: torch.dtype, heads: DeltaHeads) -> DeltaRule:
    return choose_delta_rule(describe(device), dtype, heads)[0]


def _matches_reference(device: torch.device, name: str, dtype: torch.dtype, heads: DeltaHeads, *_: str) -> bool:
    """On uneven rows, with decays slow enough for a state to outlast a chunk. The last arguments key the verdict."""
    make, layout = Samples(device, dtype), Layout.of((137, 1, 70), device)
    qkv, grad = make.normal(layout.tokens, heads.width), make.normal(layout.tokens, heads.value_heads, heads.value_dim)
    g, beta = make.normal(2, layout.tokens, heads.value_heads, dtype=torch.float32)
    inputs = qkv, F.softplus(g) / -50, beta.sigmoid(), heads, layout

    def results(rule: DeltaRule) -> list[Tensor]:
        qkv_grad, *others = rule.backward(*inputs, grad)
        return [rule.forward(*inputs), *heads.split(qkv_grad), *others]

    return agree(results(_FAST[name]), results(CHUNKED), dtype)
