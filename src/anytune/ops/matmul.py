"""Matmuls into a given output, and weights in the form that those matmuls take.

In fp32 on most CPUs the matmul is our own C kernel, which reads 16-bit, NF4 and int8 weights as they are stored.
With `int16`, that kernel's products are of 16-bit integers, as `ops/int16.py` describes. Elsewhere the matmul is
torch's, and weights are first cast or decoded to the compute dtype.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.device import Device, describe
from anytune.hardware.self_tests import Samples, agree
from anytune.internals import has_dispatch_mode
from anytune.kernels import why_no_kernels
from anytune.kernels.cpu import products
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
STORED_DTYPES = tuple(products.DENSE_KINDS)
QuantizedWeight = NF4Weight | Int8Weight
# Values of a weight's gradient that are made at a time in a 16-bit temporary. On a CPU they then stay in cache.
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 25


@dataclass(frozen=True)
class Transposed:
    """The transpose of a quantised weight, which has no `.T` of its own."""

    weight: QuantizedWeight


Matrix = Tensor | QuantizedWeight | Transposed
Matrices = Sequence[Tensor | QuantizedWeight]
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
    if _needs_own_output(out):
        return out.copy_(multiply(out.new_empty(out.shape), a, b, onto, alpha, int16))
    weight, is_transposed = _untransposed(b)
    if runs_in_c(out, a, [weight], int16):
        return multiply_in_c(out, a, [weight], is_transposed, onto, [None], alpha, int16)
    dense = _dense(b, out.dtype)
    if int16 and out.is_cpu and out.dtype == torch.float32:
        product = alpha * int16_product(a, dense)
        return out.copy_(product if onto is None else product + onto)
    return torch.addmm(out if onto is None else onto, a, dense, beta=int(onto is not None), alpha=alpha, out=out)


def multiply_updated(
    out: Tensor, a: Tensor, b: Matrix, onto: Tensor | None, update: Update | None, int16: bool = False
) -> Tensor:
    """`out = onto + a @ b + scale * low @ up`."""
    if update is None:
        return multiply(out, a, b, onto, int16=int16)
    weight, is_transposed = _untransposed(b)
    if runs_in_c(out, a, [weight], int16):
        return multiply_in_c(out, a, [weight], is_transposed, onto, [update], 1.0, int16)
    low, up, scale = update
    return multiply(out, low, up, multiply(out, a, b, onto, int16=int16), scale)


def _untransposed(b: Matrix) -> tuple[Tensor | QuantizedWeight, bool]:
    return (b.weight, True) if isinstance(b, Transposed) else (b, False)


def runs_in_c(out: Tensor, a: Tensor, weights: Matrices, int16: bool = False) -> bool:
    """Whether `multiply_in_c` is the way to multiply `a` by these weights or their transposes."""
    if not out.is_cpu or _is_traced(a) or out.stride(1) != 1 or not _has_c_matmul(out.dtype, int16):
        return False
    first = weights[0]
    is_small = not int16 and a.shape[0] < _MIN_C_ROWS and isinstance(first, Tensor) and first.dtype == out.dtype
    return not is_small and all(map(_is_stored_form, weights))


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
    weight = matrix.weight if isinstance(matrix, Transposed) else matrix
    return _is_stored_form(weight) and _has_c_matmul(dtype, False)


def _is_stored_form(weight: object) -> bool:
    if isinstance(weight, Tensor):
        return type(weight) in _PLAIN_TYPES and weight.is_cpu and weight.dtype in STORED_DTYPES and 1 in weight.stride()
    return isinstance(weight, QuantizedWeight) and weight.packed.is_cpu


def multiply_in_c(
    out: Tensor,
    a: Tensor,
    weights: Matrices,
    is_transposed: bool,
    onto: Tensor | None,
    updates: Sequence[Update | None],
    alpha: float = 1.0,
    int16: bool = False,
) -> Tensor:
    """`out = onto + alpha * (a @ b + updates)`, where `b` is the weights one above another, or the transpose of that.

    Each weight has an update or None, as wide as that weight's part of `out`. The kernel adds a thin update to sums
    that are still in registers.
    """
    (m, k), n, shapes = a.shape, out.shape[1], [weight.shape for weight in weights]
    height, width = (n, k) if is_transposed else (k, n)
    fits = sum(x[0] for x in shapes) == height and all(x[1] == width for x in shapes) and out.shape[0] == m
    if not (fits and a.dtype == out.dtype and a.is_cpu):
        raise RuntimeError(f"shapes {(m, k)} and {list(map(tuple, shapes))} cannot be multiplied into {(len(out), n)}")
    if onto is not None and not (onto.shape in ((n,), (m, n)) and onto.stride(-1) == 1 and is_plain_fp32(onto)):
        onto = out.copy_(onto)
    fields, later, start = [], [], 0
    for update, (size, _) in zip(updates, shapes, strict=True):
        first, size = (start, size) if is_transposed else (0, n)
        start += size
        if update and k and _is_thin(update, m, size):
            fields.append(products.update_fields(*update))
        else:
            fields.append(products.NO_UPDATE)
            later += [(out[:, first : first + size], *update)] if update else []
    if int16:
        # The kernel starts again if a weight has changed, so it must not overwrite its addend.
        onto = onto.clone() if onto is not None and onto.data_ptr() == out.data_ptr() else onto
        a = a if a.stride(1) == 1 else a.contiguous()
    if m * n * k:
        products.run(products.matmul(out, a, weights, is_transposed, onto, fields, alpha, int16))
    else:
        out.copy_(torch.zeros(()) if onto is None else onto)
    for part, low, up, scale in later:
        multiply(part, low, up, part, alpha * scale)
    return out


def is_plain_fp32(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.dtype == torch.float32 and tensor.is_cpu


def _is_thin(update: Update, m: int, n: int) -> bool:
    low, up, _ = update
    fits = 0 < (rank := up.shape[0]) <= products.MAX_RANK and low.shape == (m, rank) and up.shape[1] == n
    return fits and low.stride(1) == 1 and 1 in up.stride() and is_plain_fp32(low) and is_plain_fp32(up)


def choose_matmul(device: Device, dtype: torch.dtype) -> Choice:
    """Our C matmul for fp32 on a CPU, and torch's wherever it uses matrix units: on GPUs, for bf16, and on Macs."""
    if not device.is_cpu or dtype != torch.float32 or device.system == "Darwin":
        return Choice(torch.addmm, "PyTorch")
    if reason := why_no_kernels(device, dtype):
        return Choice(torch.addmm, "PyTorch", reason)
    if device.present and (failure := self_tests.why_fails("matmul", _matches_torch, device.torch_device)):
        return Choice(torch.addmm, "PyTorch", f"the C kernel matmul is off: {failure}")
    return Choice(multiply_in_c, "C")


def why_no_int16(device: Device) -> str:
    """Why the device has no kernel for int16 matmuls, or "" if it has."""
    if not device.is_cpu or "avx2" not in device.features:
        return "int16 needs an x86 CPU with AVX2"
    if (fp32 := choose_matmul(device, torch.float32)).backend != "C":
        return fp32.reason or f"there is no int16 kernel for {device.system}"
    failure = device.present and self_tests.why_fails("int16 matmul", _matches_torch, device.torch_device, True)
    return f"the C kernel int16 matmul is off: {failure}" if failure else ""


@functools.cache
def _has_c_matmul(dtype: torch.dtype, int16: bool) -> bool:
    """Whether our C kernel does the CPU's matmuls in this dtype, with these products."""
    device = describe(torch.device("cpu"))
    choice = choose_matmul(device, dtype)
    if reason := why_no_int16(device) if int16 and dtype == torch.float32 else choice.reason:
        notify_fallback(reason)
    return choice.backend == "C" and not reason


@torch.no_grad()
def _matches_torch(device: torch.device, int16: bool = False) -> bool:
    """The C matmul's self-test: each kind of weight, both ways round, at sizes that fill no tile or block evenly."""
    make, product = Samples(device, torch.float32), int16_product if int16 else torch.mm
    dense = (make.normal(215, 611) * make.normal(611).exp() + make.normal(611) + make.normal(215, 1)).bfloat16().float()
    stored: list[tuple[Tensor | QuantizedWeight, Tensor]] = [(dense, dense), (dense.bfloat16(), dense)]
    stored.append((dense.half(), dense.half().float()))
    for packed in (nf4_quantize(dense), sample_of_checkpoint(make, (215, 611), 32, False), int8_quantize(dense)):
        stored.append((packed, packed.decode_into(torch.empty_like(dense), reference=True)))
    actual, expected = [], []
    for weight, exact in stored:
        for is_transposed, whole in ((False, exact), (True, exact.T)):
            k, n = whole.shape
            for a, onto in ((make.normal(47, k), None), (make.normal(k, 11).T, make.normal(n))):
                low, up = make.normal(len(a), 5), make.normal(5, n) if onto is None else make.normal(n, 5).T
                out, updates = make.normal(len(a), n), [(low, up, 3.0)]
                actual.append(multiply_in_c(out, a, [weight], is_transposed, onto, updates, 0.5, int16))
                expected.append(0.5 * (product(a, whole) + 3 * low @ up) + (0 if onto is None else onto))
    # An adapter's gradients.
    grad, x, low, b = make.normal(47, 215), make.normal(47, 611), make.normal(47, 11), make.normal(200, 11)
    actual += (grads := [torch.empty_like(low), x.new_empty(11, 611), torch.empty_like(b)])
    products.run(*products.adapter_grads(grads[0], grads[1:2], grads[2:], grad, x, low, [(b, 15, 3.0)]))
    expected += [low_grad := 3 * grad[:, 15:] @ b, low_grad.T @ x, 3 * grad[:, 15:].T @ low]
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
    """The weights as a matmul in `dtype` takes them: stacked into one matrix, unless only that would need a copy.

    The C kernel takes several weights in one call, so it gets them as they are.
    """
    if all(map(_is_stored_form, weights)) and _has_c_matmul(dtype, False):
        return cast(Matrices, weights)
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
