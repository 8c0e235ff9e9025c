"""Device code that several kernels share."""

import triton
import triton.language as tl

from anytune.kernels import counter_hash

STRIDE, _FIRST, _SECOND = (tl.constexpr(x) for x in (counter_hash.STRIDE, counter_hash.FIRST, counter_hash.SECOND))


@triton.jit
def load_row(row_ptr: tl.tensor, columns: tl.tensor, stride: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Columns of one strided row in fp32, with zeros past its end."""
    return tl.load(row_ptr + columns.to(tl.int64) * stride, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit
def mixed(bits: tl.tensor, salt: tl.tensor) -> tl.tensor:
    """The hash of `kernels/counter_hash.py`, on int32 values."""
    bits = ((bits ^ ((bits >> 16) & 0xFFFF)) * _FIRST) ^ salt
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _SECOND


@triton.jit
def is_kept(rows: tl.tensor, columns: tl.tensor, key_ptr: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The dropout mask of a key, as `ops.adapters.kept_by` makes it."""
    first, second = tl.load(key_ptr), tl.load(key_ptr + 1)
    start, salt = mixed(rows * STRIDE + first, second), mixed(rows * STRIDE + second, first)
    return mixed(start + columns * STRIDE, salt) >= threshold
