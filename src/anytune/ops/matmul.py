"""Matmuls into a given output, and weights in the form that those matmuls take.

In fp32 on most CPUs the matmul is our own C kernel, which reads bf16, NF4 and int8 weights as they are stored.
Elsewhere it is torch's, and weights are first cast or decoded to the compute dtype.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.device import Device, describe
from anytune.hardware.self_tests import Samples, agree
from anytune.internals import has_dispatch_mode
from anytune.kernels import why_no_kernels
from anytune.kernels.cpu import matmuls
from anytune.notices import notify_once
from anytune.ops.dispatch import Choice, notify_fallback
from anytune.ops.int16 import int16_product
from anytune.ops.quantized import (
    Int8Weight,
    NF4Weight,
    decode_joined,
    int8_quantize,
    nf4_quantize,
    sample_of_checkpoint,
)

# With fewer rows, as in generation, packing an fp32 weight costs more time than the C kernel saves.
_MIN_C_ROWS = 12
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The dense dtypes and quantised formats that the C kernel reads as stored.
STORED_DTYPES = (torch.float32, torch.bfloat16)
QuantizedWeight = NF4Weight | Int8Weight
# Values of a weight's gradient that are made at a time in a 16-bit temporary. On a CPU they then stay in cache.
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 25


@dataclass(frozen=True)
class Transposed:
    """The transpose of a quantised weight, which has no `.T` of its own."""

    weight: QuantizedWeight


Matrix = Tensor | QuantizedWeight | Transposed
# An adapter's share of a product: `scale * low @ up`, as (low, up, scale). The rows of `low` are dense.
Update = tuple[Tensor, Tensor, float]


def transposed(matrix: Tensor | QuantizedWeight) -> Matrix:
    return matrix.T if isinstance(matrix, Tensor) else Transposed(matrix)


def multiply(
    out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None = None, alpha: float = 1.0, int16: bool = False
) -> Tensor:
    """`out = onto + alpha * a @ b`, where `onto` may be `out`, a bias or None.

    `b` has the dtype of the others, unless `reads_as_stored` is true of it. With `int16`, `b` is a frozen weight, and
    an fp32 matmul on a CPU is made of 16-bit integer products.
    """
    if int16 and out.is_cpu and out.dtype == torch.float32:
        product = alpha * int16_product(a, _dense(b, out.dtype))
        return out.copy_(product if onto is None else product + onto)
    if _needs_own_output(out):
        return out.copy_(multiply(out.new_empty(out.shape), a, b, onto, alpha))
    if _runs_in_c(out, a, b):
        return _multiply_in_c(out, a, b, onto, alpha)
    dense = _dense(b, out.dtype)
    return torch.addmm(out if onto is None else onto, a, dense, beta=int(onto is not None), alpha=alpha, out=out)


def multiply_updated(
    out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None, update: Update | None, int16: bool = False
) -> Tensor:
    """`out = onto + a @ b + scale * low @ up`. The C kernel adds the update to sums that are still in registers."""
    if update is None:
        return multiply(out, a, b, onto, int16=int16)
    low, up, scale = update
    if int16:
        return multiply(out, low, up, multiply(out, a, b, onto, int16=True), scale)
    is_thin = 0 < up.shape[0] <= matmuls.MAX_RANK and low.stride(1) == 1 and low.shape == (a.shape[0], up.shape[0])
    if is_thin and up.shape[1] == out.shape[1] and a.shape[1] and _runs_in_c(out, a, b) and _runs_in_c(out, low, up):
        return _multiply_in_c(out, a, b, onto, 1.0, update)
    return multiply(out, low, up, multiply(out, a, b, onto), scale)


def _runs_in_c(out: Tensor, a: Tensor, b: Matrix) -> bool:
    if not out.is_cpu or _is_traced(a) or out.stride(1) != 1:
        return False
    is_small = a.shape[0] < _MIN_C_ROWS and isinstance(b, Tensor) and b.dtype == out.dtype
    return not is_small and reads_as_stored(b, out.dtype)


def _is_traced(a: Tensor) -> bool:
    """Whether a tracer, a dispatch mode or a tensor subclass follows the ops on `a`. None would see a call into C."""
    return type(a) not in _PLAIN_TYPES or torch.jit.is_tracing() or has_dispatch_mode()


def _dense(b: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(b, Transposed):
        return _dense(b.weight, dtype).T
    return b.to(dtype) if isinstance(b, Tensor) else b.decode_into(b.packed.new_empty(b.shape, dtype=dtype))


def _needs_own_output(out: Tensor) -> bool:
    """Whether the device's matmul cannot write to a tensor that is laid out like `out`."""
    if (device := describe(out.device)).is_cpu:
        return out.stride(1) != 1
    return not (device.multiplies_into_views or (out.is_contiguous() and not out.storage_offset()))


def reads_as_stored(matrix: object, dtype: torch.dtype) -> bool:
    """Whether `multiply` takes this weight with no copy in the compute dtype."""
    if isinstance(matrix, Tensor):
        is_plain = type(matrix) in _PLAIN_TYPES and matrix.is_cpu and 1 in matrix.stride()
        return is_plain and matrix.dtype in STORED_DTYPES and _has_c_matmul(dtype)
    weight = matrix.weight if isinstance(matrix, Transposed) else matrix
    return isinstance(weight, QuantizedWeight) and weight.packed.is_cpu and _has_c_matmul(dtype)


def _multiply_in_c(
    out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None, alpha: float, update: Update | None = None
) -> Tensor:
    m, k = a.shape
    depth, n = b.weight.shape[::-1] if isinstance(b, Transposed) else b.shape
    if k != depth or out.shape != (m, n) or a.dtype != out.dtype or not a.is_cpu:
        raise RuntimeError(f"shapes {(m, k)} and {(depth, n)} cannot be multiplied into {tuple(out.shape)}")
    if onto is not None and onto is not out:
        out.copy_(onto)
    if not m * n * k:
        return out.zero_() if onto is None else out
    if isinstance(b, Tensor):
        matmuls.matmul(out, a, b, b.stride(1) != 1, alpha, onto is not None, update)
    else:
        weight = b.weight if isinstance(b, Transposed) else b
        matmuls.matmul(out, a, weight.kernel_arguments(), weight is not b, alpha, onto is not None, update)
    return out


def choose_matmul(device: Device, dtype: torch.dtype) -> Choice:
    """Our C matmul for fp32 on a CPU, and torch's wherever it uses matrix units: on GPUs, for bf16, and on Macs."""
    if not device.is_cpu or dtype != torch.float32 or device.system == "Darwin":
        return Choice(torch.addmm, "PyTorch")
    if reason := why_no_kernels(device, dtype):
        return Choice(torch.addmm, "PyTorch", reason)
    if device.present and (failure := self_tests.why_fails("matmul", _matches_torch, device.torch_device)):
        return Choice(torch.addmm, "PyTorch", f"the C kernel matmul is off: {failure}")
    return Choice(_multiply_in_c, "C")


def why_no_int16(device: Device) -> str:
    """Why the device has no kernel for int16 matmuls, or "" if it has."""
    return "" if choose_matmul(device, torch.float32).backend == "C" else "int16 needs the C kernels on an x86 CPU"


def multiply_in_int16(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`out = a @ b` as int16 computes it, for timing."""
    return multiply(out, a, b, int16=True)


@functools.cache
def _has_c_matmul(dtype: torch.dtype) -> bool:
    """Whether our C kernel does the CPU's matmuls in this dtype."""
    choice = choose_matmul(describe(torch.device("cpu")), dtype)
    if choice.reason:
        notify_fallback(choice.reason)
    return choice.backend == "C"


@torch.no_grad()
def _matches_torch(device: torch.device) -> bool:
    """The C matmul's self-test: each kind of weight, both ways round, at sizes that fill no tile or block evenly."""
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


class PackedWeight(Protocol):
    """A quantised weight in any format."""

    @property
    def packed(self) -> Tensor: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def device(self) -> torch.device: ...

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor: ...


Weight = Tensor | PackedWeight
Matrices = Sequence[Tensor | QuantizedWeight]


class DecodeBuffers:
    """One buffer of decoded values for each shape of weight, which all layers take turns in.

    A buffer remembers which weights it holds, so tiles and a recomputed layer's backward decode nothing twice. Only a
    loop that never changes its frozen weights may therefore use these buffers.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], tuple[Tensor, list[Any]]] = {}

    def decoded(self, weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
        key = dtype, weights[0].device, *(tuple(weight.shape) for weight in weights)
        sources = [_place(x if isinstance(x, Tensor) else x.packed) for x in weights]
        buffer, contents = self._buffers.pop(key, (None, None))
        if buffer is None or contents != sources:
            buffer = _decoded(weights, dtype, buffer)
        self._buffers[key] = buffer, sources
        return buffer


def matrices_of(weights: Sequence[Weight], dtype: torch.dtype, buffers: DecodeBuffers | None) -> Matrices:
    """The weights as a matmul in `dtype` takes them: stacked into one matrix, unless only that would need a copy."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    ready: list[Any] = [x for x in weights if (isinstance(x, Tensor) and x.dtype == dtype) or reads_as_stored(x, dtype)]
    if len(ready) == len(weights):
        joined = _as_one_matrix(dense) if len(dense) == len(weights) else None
        return ready if joined is None else [joined]
    if buffers is None or any(weight.requires_grad for weight in dense):
        return [_decoded(weights, dtype)]
    return [buffers.decoded(weights, dtype)]


def _place(tensor: Tensor) -> tuple[torch.UntypedStorage, int]:
    """Where a tensor starts. Two storages compare equal only if they are the same object."""
    return tensor.untyped_storage(), int(tensor.storage_offset())


def _as_one_matrix(weights: Sequence[Tensor]) -> Tensor | None:
    """The weights stacked without a copy, if they lie one after another in the same storage."""
    first = weights[0]
    for above, below in itertools.pairwise(weights):
        follows = _place(below) == (_place(above)[0], above.storage_offset() + above.numel())
        if not (follows and below.dtype == above.dtype and above.is_contiguous() and below.is_contiguous()):
            return None
    return first.as_strided((sum(len(weight) for weight in weights), first.shape[1]), first.stride())


def _decoded(weights: Sequence[Weight], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = torch.empty(sum(x.shape[0] for x in weights), weights[0].shape[1], dtype=dtype, device=weights[0].device)
    return decode_joined(weights, out)


def weight_grad(grad: Tensor, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad.T @ x`, the gradient of a trained weight, summed in fp32. It is added to `onto` in place, if given."""
    out = x.new_empty((grad.shape[1], x.shape[1]), dtype=torch.float32) if onto is None else onto
    if x.dtype == torch.float32 and describe(x.device).multiplies_into_views:
        return torch.addmm(out, grad.T, x, beta=int(onto is not None), out=out)
    if _has_matmul_into_fp32(x.device, x.dtype):
        return _matmul_into_fp32(out, grad, x, onto is not None)
    rows = max((_CPU_PIECE if x.is_cpu else _GPU_PIECE) // x.shape[1], 1)
    for piece, columns in zip(out.split(rows), grad.split(rows, 1), strict=True):
        (piece.copy_ if onto is None else piece.add_)(columns.T @ x)
    return out


def _matmul_into_fp32(out: Tensor, grad: Tensor, x: Tensor, accumulate: bool) -> Tensor:
    """A 16-bit matmul whose sums are never rounded to 16 bits, so that they cannot overflow fp16."""
    return torch.addmm(out, grad.T, x, torch.float32, beta=int(accumulate), out=out)


@functools.cache
def _has_matmul_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    if failure := self_tests.why_fails("matmul into fp32", _matmul_into_fp32_matches, device, dtype):
        notify_once(
            f"a {dtype} matmul into fp32 is off: {failure}. "
            "Gradients of weights are still summed in fp32, but each term is rounded first, as under autocast."
        )
    return not failure


@torch.no_grad()
def _matmul_into_fp32_matches(device: torch.device, dtype: torch.dtype) -> bool:
    make = Samples(device, dtype)
    grad, x = make.normal(37, 80)[:, 8:72], make.normal(37, 48)
    once = _matmul_into_fp32(x.new_full((64, 48), torch.nan, dtype=torch.float32), grad, x, False)
    expected = grad.float().T @ x.float()
    return agree([once, _matmul_into_fp32(once.clone(), grad, x, True)], [expected, 2 * expected], dtype)
