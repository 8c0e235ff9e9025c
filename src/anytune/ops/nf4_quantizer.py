"""Chooses between the C quantiser and the plain one. Its trial asks for equal bytes, not for near values."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.device import describe
from anytune.hardware.samples import Samples
from anytune.kernels import KernelUnavailableError, kernels_for
from anytune.notices import notify_once
from anytune.ops.nf4 import NF4Weight, nf4_quantize, quantize_with

Quantizer = Callable[[Tensor], NF4Weight]


def choose_quantizer(device: torch.device, compute: torch.dtype) -> Quantizer:
    """`compute` only picks the library that training will load anyway."""
    record = describe(device)
    if not record.is_cpu:
        # A GPU runs the plain form faster than a disk delivers the weights.
        return nf4_quantize
    build = compute if compute == torch.bfloat16 else torch.float32
    try:
        kernels_for(record, build)
    except KernelUnavailableError as error:
        reason = str(error)
    else:
        if not (failure := trials.verdict("nf4_quantize", _matches_plain, device, build)):
            return c_quantizer(build)
        reason = f"the C kernel nf4_quantize is off: {failure}"
    notify_once(f"{reason}. Plain PyTorch runs instead.")
    return nf4_quantize


def c_quantizer(build: torch.dtype) -> Quantizer:
    from anytune.kernels.cpu.nf4_quantize import quantize_scales, quantize_values

    stages = functools.partial(quantize_values, build), functools.partial(quantize_scales, build)
    return functools.partial(quantize_with, *stages)


def are_identical(one: NF4Weight, other: NF4Weight) -> bool:
    assert one.group_scales is not None and other.group_scales is not None
    tensors = (one.packed, other.packed), (one.scales, other.scales), (one.group_scales, other.group_scales)
    return (one.offset, one.shape) == (other.offset, other.shape) and all(torch.equal(*pair) for pair in tensors)


def _matches_plain(device: torch.device, build: torch.dtype) -> bool:
    # Enough to start threads, with a block of zeros, a short last block and an odd number of values.
    weight = Samples(device, torch.float32).normal(521, 513)
    weight[1] = 0
    return all(are_identical(c_quantizer(build)(x), nf4_quantize(x)) for x in (weight, weight.bfloat16()))
