"""The hash of `kernels/counter_hash.py`, on int32 values."""

import triton
import triton.language as tl

from anytune.kernels import counter_hash

STRIDE, _FIRST, _SECOND = (tl.constexpr(x) for x in (counter_hash.STRIDE, counter_hash.FIRST, counter_hash.SECOND))


@triton.jit
def mixed(bits: tl.tensor, salt: tl.tensor) -> tl.tensor:
    bits = ((bits ^ ((bits >> 16) & 0xFFFF)) * _FIRST) ^ salt
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _SECOND
