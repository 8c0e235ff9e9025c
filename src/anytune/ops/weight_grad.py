"""The gradient of a weight that trains: a matmul in the compute dtype, summed in fp32."""

import functools

import torch
from torch import Tensor

from anytune.hardware import trials
from anytune.hardware.device import describe
from anytune.hardware.samples import Samples, agree
from anytune.notices import notify_once

# Values of the gradient that are made at a time where they need a 16-bit temporary. A CPU's then stay in its cache.
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 25


def weight_grad(grad: Tensor, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad' x` in fp32, [out, in]. It is added to `onto` in place, if that is given."""
    out = x.new_empty((grad.shape[1], x.shape[1]), dtype=torch.float32) if onto is None else onto
    if x.dtype == torch.float32 and describe(x.device).multiplies_into_views:
        return torch.addmm(out, grad.T, x, beta=int(onto is not None), out=out)
    if _matmul_widens(x.device, x.dtype):
        return _widening(out, grad, x, onto is not None)
    rows = max((_CPU_PIECE if x.is_cpu else _GPU_PIECE) // x.shape[1], 1)
    for piece, columns in zip(out.split(rows), grad.split(rows, 1), strict=True):
        (piece.copy_ if onto is None else piece.add_)(columns.T @ x)
    return out


def _widening(out: Tensor, grad: Tensor, x: Tensor, accumulate: bool) -> Tensor:
    """The sums are never rounded to 16 bits, so they cannot overflow fp16."""
    return torch.addmm(out, grad.T, x, torch.float32, beta=int(accumulate), out=out)


@functools.cache
def _matmul_widens(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    if failure := trials.verdict("matmul into fp32", _widens_rightly, device, dtype):
        notify_once(f"a {dtype} matmul into fp32 is off: {failure}. Weights' gradients are rounded before each sum.")
    return not failure


@torch.no_grad()
def _widens_rightly(device: torch.device, dtype: torch.dtype) -> bool:
    make = Samples(device, dtype)
    grad, x = make.normal(37, 80)[:, 8:72], make.normal(37, 48)
    once = _widening(x.new_full((64, 48), torch.nan, dtype=torch.float32), grad, x, False)
    expected = grad.float().T @ x.float()
    return agree([once, _widening(once.clone(), grad, x, True)], [expected, 2 * expected], dtype)
