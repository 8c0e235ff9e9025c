"""Weighs int16 against fp32 or bf16, whichever `hardware/precision.py` has chosen for an x86 CPU.

Instruction sets do not tell which is the faster: some CPUs multiply 16-bit integers no faster than floats, and the
speed of native bf16 differs several times over. So `auto` times both once, and the result is cached.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from anytune.hardware import self_tests
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, choose_precision
from anytune.hardware.self_tests import Samples
from anytune.notices import notify_once
from anytune.ops.matmul import choose_matmul, multiply, why_no_int16

# The timed matmul takes a few milliseconds, so even on a busy machine some tries run undisturbed.
_TOKENS, _WIDTH, _TRIES = 384, 576, 30
# A step in bf16 lacks the fused projections and the engine's packed weights, so its matmul has to win by this factor.
_LEAD_OF_BF16 = 1.4


def precision_for(device: Device, request: str, *, reference: bool = False, is_full: bool = False) -> Precision:
    """The requested precision, or for `auto` the fastest.

    int16 is a fast path for frozen weights, so it is left out with `reference` kernels and in a full fine-tune.
    """
    chosen = choose_precision(device, request)
    unused = "kernels is 'reference'" if reference else "no weight is frozen" if is_full else ""
    if chosen.int16 and unused:
        notify_once(f"precision 'int16' is not used, since {unused}. All matmuls are in fp32.")
        return Precision(torch.float32, f"int16 is not used, since {unused}")
    if request != "auto" or not device.is_x86 or chosen.compute == torch.float16:
        return chosen
    if unused:
        return replace(chosen, reason=f"{chosen.reason}; int16 is not used, since {unused}")
    return _faster_of_int16_and(chosen, device)


def _faster_of_int16_and(rival: Precision, device: Device) -> Precision:
    if failure := why_no_int16(device):
        # Where there are no C kernels at all, the other ops say so.
        if choose_matmul(device, torch.float32).backend == "C":
            notify_once(f"{failure}. Matmuls are in {rival.name} instead.")
        return replace(rival, reason=f"{rival.reason}; {failure}")
    if not device.present:
        name = rival.name if device.native_bf16 else "int16"
        return replace(choose_precision(device, name), reason=f"if it times as the faster of int16 and {rival.name}")
    if (gain := _gain_of_int16(device.torch_device, rival.compute)) is None:
        return replace(rival, reason=f"{rival.reason}; int16 could not be timed")
    reason = f"int16 matmuls ran at {gain:.2f} times the speed of {rival.name} on this CPU"
    is_faster = gain * (_LEAD_OF_BF16 if rival.compute == torch.bfloat16 else 1) > 1
    return Precision(torch.float32, reason, int16=True) if is_faster else replace(rival, reason=reason)


@functools.cache
def _gain_of_int16(device: torch.device, dtype: torch.dtype) -> float | None:
    return self_tests.measured("int16's speed", _time_int16_against, device, dtype)


@torch.no_grad()
def _time_int16_against(device: torch.device, dtype: torch.dtype) -> float:
    """int16's speed as a multiple of `dtype`'s. It is taken on one thread, so it holds for any number of them."""

    def projection(dtype: torch.dtype, int16: bool) -> Callable[[], object]:
        make = Samples(device, dtype)
        out, x, weight = (make.normal(rows, _WIDTH) for rows in (_TOKENS, _TOKENS, _WIDTH))
        return functools.partial(multiply, out, x, weight.T, int16=int16)

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    ours, theirs = projection(torch.float32, int16=True), projection(dtype, int16=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        in_int16, in_dtype = zip(*[(seconds(ours), seconds(theirs)) for _ in range(_TRIES)], strict=True)
    finally:
        torch.set_num_threads(threads)
    return min(in_dtype) / min(in_int16)
