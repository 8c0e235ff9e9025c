"""Chooses the fastest attention back end that suits the device and the model, and passes its self-test.

Which flash kernel is fastest depends on the GPU and the heads, so those that pass are timed, once.
"""

import dataclasses
import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anytune.hardware import self_tests
from anytune.hardware.device import Device, describe, wait_for
from anytune.hardware.self_tests import Samples, agree
from anytune.kernels import why_no_kernels
from anytune.notices import notify_once
from anytune.ops.attend.both_ways import with_images_both_ways
from anytune.ops.attend.fast import (
    c_attention,
    flash_attn_attention,
    flex_attention,
    triton_attention,
    varlen_attention,
)
from anytune.ops.attend.plain import Scoring, sdpa_attention, tiled_attention
from anytune.ops.dispatch import Choice
from anytune.ops.layout import Layout

_NO_CAP, _NO_SINKS, _ONLY_16_BITS = "it has no soft cap", "it has no sinks", "it takes only 16 bits"
_NO_MATRIX_UNITS = "Triton would use no matrix units here"
# The back ends that are timed. Flex attention takes long to compile and SDPA pads its rows, so neither could win.
_FLASH_KERNELS = ("varlen_attn", "flash-attn", "Triton")
# Our kernel gives the same bits on each run and copies no shared prefix, so another must be this much faster.
_CLEARLY_FASTER = 1.1
# The rows of a timing, which repeat until a micro-batch has about so many values of queries.
_TIMED_ROWS, _TIMED_VALUES = (2011, 1050, 530, 301, 204), 1 << 25
_TIMED_ROUNDS, _TIMED_CALLS = 8, 4


@dataclass(frozen=True)
class Need:
    """What a model's attention asks of a back end."""

    dtype: torch.dtype
    head_dim: int
    windowed: bool = False
    capped: bool = False
    # Rows share prefixes, and so have more keys than queries.
    shared: bool = False
    sinks: bool = False
    # Only timings depend on the numbers of heads.
    heads: int = 4
    kv_heads: int = 2


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Attention on the best back end. `q`, `k` and `v` are in the compute dtype, which no back end changes."""
    windowed, capped, sinks = scoring.window is not None, scoring.cap is not None, scoring.sinks is not None
    need = Need(q.dtype, q.shape[-1], windowed, capped, bool(layout.shared), sinks, q.shape[1], k.shape[1])
    function = _chosen(q.device, need)
    if scoring.window is not None and scoring.window >= layout.longest:
        scoring = dataclasses.replace(scoring, window=None)
    out = function(q, k, v, layout, scoring)
    return with_images_both_ways(out, q, k, v, layout, scoring) if scoring.both_ways else out


def _why_not_c(device: Device, need: Need) -> str:
    return why_no_kernels(device, need.dtype)


def _why_not_triton(device: Device, need: Need) -> str:
    if need.dtype not in (torch.float16, torch.bfloat16):
        return _ONLY_16_BITS
    if need.head_dim > 512:
        return f"it cannot train heads of {need.head_dim}"
    # Without matrix units, the kernel's tiles fit neither the registers nor the shared memory.
    return why_no_kernels(device, need.dtype) or ("" if device.native_bf16 else _NO_MATRIX_UNITS)


def _why_not_flash(device: Device, need: Need) -> str:
    if not device.flash_capable:
        return f"it does not run on {device.architecture}"
    if need.dtype not in (torch.float16, torch.bfloat16):
        return _ONLY_16_BITS
    if need.head_dim % 8 or need.head_dim > 256 or need.head_dim in device.flash_gaps:
        return f"it cannot train heads of {need.head_dim} here"
    return _NO_SINKS if need.sinks else ""


def _why_not_varlen(device: Device, need: Need) -> str:
    if device.flash_capable and not device.flash_in_torch:
        return f"torch for {device.system} is built without it"
    return _why_not_flash(device, need) or (_NO_CAP if need.capped else "")


def _why_not_flash_attn(device: Device, need: Need) -> str:
    installed = device.present and ("flash_attn" in sys.modules or importlib.util.find_spec("flash_attn"))
    return _why_not_flash(device, need) or ("" if installed else "it is not installed")


def _why_not_flex(device: Device, need: Need) -> str:
    if need.head_dim < 16:
        return "it needs heads of at least 16"
    # Where Triton would use no matrix units, flex attention serves only what SDPA's own kernels cannot.
    uses_matrix_units = device.native_bf16 and need.dtype != torch.float32
    if not (uses_matrix_units or _why_not_sdpa(device, need)):
        return _NO_MATRIX_UNITS
    return _NO_SINKS if need.sinks else why_no_kernels(device, need.dtype)


def _why_not_sdpa(device: Device, need: Need) -> str:
    if not device.fused_sdpa:
        return f"on {device.architecture} its memory is quadratic"
    return _NO_CAP if need.capped else _NO_SINKS if need.sinks else ""


# Each back end, with the function that says why it is not even worth a self-test.
_BACKENDS: dict[str, tuple[Callable[..., Tensor], Callable[[Device, Need], str]]] = {
    "C": (c_attention, _why_not_c),
    "varlen_attn": (varlen_attention, _why_not_varlen),
    "flash-attn": (flash_attn_attention, _why_not_flash_attn),
    "Triton": (triton_attention, _why_not_triton),
    "flex": (flex_attention, _why_not_flex),
    "SDPA": (sdpa_attention, _why_not_sdpa),
}


def _best_first(device: Device) -> tuple[str, ...]:
    return ("C", "SDPA") if device.is_cpu else (*_FLASH_KERNELS, "flex", "SDPA")


def why_not_backend(name: str, device: Device, need: Need) -> str:
    """Why a back end cannot be used, or "" if it can. On a device that is present, this runs its self-test."""
    reason = _BACKENDS[name][1](device, need)
    if not reason and device.present:
        title = f"{name} attention with shared prefixes" if need.shared else f"{name} attention"
        tested = dataclasses.replace(need, heads=Need.heads, kv_heads=Need.kv_heads)
        if reason := self_tests.why_fails(title, _matches_reference, device.torch_device, name, tested):
            notify_once(f"{title} is off: {reason}. Another back end runs instead, with the same results.")
    return reason


def choose_attention(device: Device, need: Need) -> Choice:
    passed: list[str] = []
    reasons: list[str] = []
    for name in _best_first(device):
        if passed and name not in _FLASH_KERNELS:
            break
        if not (reason := why_not_backend(name, device, need)):
            passed.append(name)
        elif not passed:
            reasons.append(f"not {name}: {reason}")
    if not passed:
        return Choice(tiled_attention, "tiled", "; ".join(reasons))
    name, reason = _fastest(device, need, passed) if len(passed) > 1 else (passed[0], "")
    return Choice(_BACKENDS[name][0], name, "; ".join(filter(None, [*reasons, reason])))


def _fastest(device: Device, need: Need, names: Sequence[str]) -> tuple[str, str]:
    """The back end to take among several that work, and why. Without timings it is the first."""
    if not device.present:
        return names[0], f"a run times it against {' and '.join(names[1:])}, and takes the faster"
    # One timing serves all batches of a model, so the memory plan and the passes agree on the back end.
    timed = dataclasses.replace(need, windowed=False, shared=False)
    seconds = self_tests.measured("attention", _time_backends, device.torch_device, tuple(names), timed)
    if seconds is None:
        return names[0], f"it could not be timed against {' and '.join(names[1:])}"
    best = min(names, key=lambda name: seconds[name] * (1 if name == "Triton" else _CLEARLY_FASTER))
    reason = "forward and backward took " + ", ".join(f"{1000 * seconds[name]:.2f} ms in {name}" for name in names)
    if seconds[best] > min(seconds.values()):
        reason += "; Triton is nearly as fast, and deterministic"
    return best, reason


def _time_backends(device: torch.device, names: Sequence[str], need: Need) -> dict[str, float]:
    """Each back end's least seconds for a forward and a backward pass. They take turns, so noise slows all alike."""
    copies = min(max(_TIMED_VALUES // (sum(_TIMED_ROWS) * need.heads * need.head_dim), 1), 8)
    make, layout = Samples(device, need.dtype), Layout.of(_TIMED_ROWS * copies, device)
    sinks = make.normal(need.heads) if need.sinks else None
    scoring = Scoring(need.head_dim**-0.5, None, 50.0 if need.capped else None, sinks)
    counts = [need.heads, need.kv_heads, need.kv_heads]
    joined = make.normal(sum(_TIMED_ROWS), sum(counts), need.head_dim).repeat(copies, 1, 1)
    qkv = [x.requires_grad_() for x in joined.split(counts, dim=1)]
    grad = qkv[0].detach().clone(memory_format=torch.contiguous_format)

    def seconds(name: str) -> float:
        wait_for(device)
        start = time.perf_counter()
        for _ in range(_TIMED_CALLS):
            torch.autograd.grad(_BACKENDS[name][0](*qkv, layout, scoring), qkv, grad)
        wait_for(device)
        return (time.perf_counter() - start) / _TIMED_CALLS

    # The first round also compiles, and so is never the least.
    rounds = [{name: seconds(name) for name in names} for _ in range(_TIMED_ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in names}


@functools.cache
def _chosen(device: torch.device, need: Need) -> Callable[..., Tensor]:
    return choose_attention(describe(device), need).function


def _matches_reference(device: torch.device, name: str, need: Need) -> bool:
    """A back end's self-test: output and gradients on uneven rows with grouped queries, in batches of two sizes.

    A shared prefix gets a long row after it, since our Triton kernel then cuts its work into parts.
    """
    make = Samples(device, need.dtype)
    # SDPA must manage without its math kernel, whose memory is quadratic.
    fused_only = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    batches = [((137, 1, 909 if need.shared else 9), (0, 130, 3), None), ((5, 270), (70, 72), 20)]
    for lengths, prefixes, window in batches:
        layout = Layout.of(lengths, device, prefixes if need.shared else ())
        sinks = make.normal(4) + 2 if need.sinks else None
        scoring = Scoring(need.head_dim**-0.5, window if need.windowed else None, 2.0 if need.capped else None, sinks)
        joined = make.normal(layout.cached + layout.tokens, 8, need.head_dim).requires_grad_()
        grad, results = make.normal(layout.tokens, 4, need.head_dim), []
        for function in (_BACKENDS[name][0], tiled_attention):
            with sdpa_kernel(fused_only) if name == "SDPA" else nullcontext():
                q, k, v = joined.split([4, 2, 2], dim=1)
                out = function(q[layout.cached :], k, v, layout, scoring)
                results.append((out, *torch.autograd.grad(out, joined, grad)[0].split([4, 2, 2], dim=1)))
        if not agree(results[0], results[1], need.dtype):
            return False
    return True
