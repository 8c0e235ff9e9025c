"""Matmuls into a given output. In fp32 on a CPU they are our own, which read narrower weights as stored."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.device import Device, describe
from anytune.hardware.samples import Samples, agree
from anytune.kernels import cpu, why_no_kernels
from anytune.notices import notify_once
from anytune.ops.dispatch import Choice
from anytune.ops.int8 import Int8Weight, int8_quantize
from anytune.ops.nf4 import NF4Weight, nf4_quantize, sample_of_checkpoint

# With fewer rows, as in generation, ordering an fp32 weight's values costs more than the kernel wins.
_LEAST_ROWS = 12
_PLAIN = (Tensor, torch.nn.Parameter)
STORED_DTYPES = (torch.float32, torch.bfloat16)
QuantizedWeight = NF4Weight | Int8Weight


@dataclass(frozen=True)
class Transposed:
    weight: QuantizedWeight


Matrix = Tensor | QuantizedWeight | Transposed
# An adapter's share of a product: `scale * low @ up`, as (low, up, scale). The rows of `low` are dense.
Update = tuple[Tensor, Tensor, float]


def transposed(matrix: Tensor | QuantizedWeight) -> Matrix:
    return matrix.T if isinstance(matrix, Tensor) else Transposed(matrix)


def multiply(out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    """`out = onto + alpha * a @ b`. `onto` may be `out` or a bias. `b` has their dtype, unless `reads_as_stored`."""
    if _needs_own_output(out):
        return out.copy_(multiply(out.new_empty(out.shape), a, b, onto, alpha))
    if _takes_c(out, a, b):
        return _multiply_in_c(out, a, b, onto, alpha)
    dense = _dense(b, out.dtype)
    return torch.addmm(out if onto is None else onto, a, dense, beta=int(onto is not None), alpha=alpha, out=out)


def multiply_updated(out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None, update: Update | None) -> Tensor:
    """`out = onto + a @ b + scale * low @ up`. Our kernel adds the update to sums that are still in registers."""
    if update is None:
        return multiply(out, a, b, onto)
    low, up, scale = update
    is_thin = 0 < up.shape[0] <= cpu.MOST_RANK and (low.stride(1) == 1 and low.shape == (a.shape[0], up.shape[0]))
    if is_thin and up.shape[1] == out.shape[1] and a.shape[1] and _takes_c(out, a, b) and _takes_c(out, low, up):
        return _multiply_in_c(out, a, b, onto, 1.0, update)
    return multiply(out, low, up, multiply(out, a, b, onto), scale)


def _takes_c(out: Tensor, a: Tensor, b: Matrix) -> bool:
    if not out.is_cpu or _is_watched(a) or out.stride(1) != 1:
        return False
    is_small = a.shape[0] < _LEAST_ROWS and isinstance(b, Tensor) and b.dtype == out.dtype
    return not is_small and reads_as_stored(b, out.dtype)


def _is_watched(a: Tensor) -> bool:
    """By a tracer, a dispatch mode or a subclass, none of which would see a call of C."""
    return type(a) not in _PLAIN or torch._C._is_tracing() or bool(torch._C._len_torch_dispatch_stack())


def _dense(b: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(b, Transposed):
        return _dense(b.weight, dtype).T
    return b.to(dtype) if isinstance(b, Tensor) else b.decode_into(b.packed.new_empty(b.shape, dtype=dtype))


def _needs_own_output(out: Tensor) -> bool:
    if (device := describe(out.device)).is_cpu:
        return out.stride(1) != 1
    return not (device.multiplies_into_views or (out.is_contiguous() and not out.storage_offset()))


def reads_as_stored(matrix: object, dtype: torch.dtype) -> bool:
    """Whether `multiply` takes this weight with no copy in the compute dtype."""
    if isinstance(matrix, Tensor):
        is_plain = type(matrix) in _PLAIN and matrix.is_cpu and 1 in matrix.stride()
        return is_plain and matrix.dtype in STORED_DTYPES and _is_own(dtype)
    weight = matrix.weight if isinstance(matrix, Transposed) else matrix
    return isinstance(weight, QuantizedWeight) and weight.packed.is_cpu and _is_own(dtype)


def _multiply_in_c(
    out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None, alpha: float, update: Update | None = None
) -> Tensor:
    (m, k), (depth, n) = a.shape, b.weight.shape[::-1] if isinstance(b, Transposed) else b.shape
    if k != depth or out.shape != (m, n) or a.dtype != out.dtype or not a.is_cpu:
        raise RuntimeError(f"shapes {(m, k)} and {(depth, n)} cannot be multiplied into {tuple(out.shape)}")
    if onto is not None and onto is not out:
        out.copy_(onto)
    if not m * n * k:
        return out.zero_() if onto is None else out
    if isinstance(b, Tensor):
        cpu.matmul(out, a, b, b.stride(1) != 1, alpha, onto is not None, update)
    else:
        weight = b.weight if isinstance(b, Transposed) else b
        cpu.matmul(out, a, weight.kernel_arguments(), weight is not b, alpha, onto is not None, update)
    return out


def choose_matmul(device: Device, dtype: torch.dtype) -> Choice:
    """torch's matmul is the one for matrix units: a GPU's, a CPU's for bf16, and Apple's."""
    if not device.is_cpu or dtype != torch.float32 or device.system == "Darwin":
        return Choice(torch.addmm, "PyTorch")
    if reason := why_no_kernels(device, dtype):
        return Choice(torch.addmm, "PyTorch", reason)
    if device.present and (failure := trials.verdict("matmul", _matches_torch, device.torch_device)):
        return Choice(torch.addmm, "PyTorch", f"the C kernel matmul is off: {failure}")
    return Choice(_multiply_in_c, "C")


@functools.cache
def _is_own(dtype: torch.dtype) -> bool:
    choice = choose_matmul(describe(torch.device("cpu")), dtype)
    if choice.reason:
        notify_once(f"{choice.reason}. Plain PyTorch runs instead.")
    return choice.backend == "C"


@torch.no_grad()
def _matches_torch(device: torch.device) -> bool:
    """Each kind of weight from both sides, at sizes that leave a rest of every tile and block."""
    make = Samples(device, torch.float32)
    dense = make.normal(215, 611).bfloat16().float()
    stored: list[tuple[Tensor | QuantizedWeight, Tensor]] = [(dense, dense), (dense.bfloat16(), dense)]
    for packed in (nf4_quantize(dense), sample_of_checkpoint(make, (215, 611), 32, False), int8_quantize(dense)):
        stored.append((packed, packed.decode_into(torch.empty_like(dense), reference=True)))
    actual, expected = [], []
    for weight, exact in stored:
        for b, whole in ((weight, exact), (transposed(weight), exact.T)):
            for a in (make.normal(23, len(whole)), make.normal(len(whole), 23).T):
                for onto in (None, make.normal(whole.shape[1])):
                    low, up = make.normal(23, 5), make.normal(5, whole.shape[1])
                    update = low, up if onto is None else up.T.contiguous().T, 3.0
                    actual.append(_multiply_in_c(make.normal(23, whole.shape[1]), a, b, onto, 0.5, update))
                    expected.append(0.5 * (a @ whole + 3 * low @ up) + (0 if onto is None else onto))
    return agree(actual, expected, torch.float32)
