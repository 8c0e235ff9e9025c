"""Random bits that are a function of a counter, for dropout's masks and stochastic rounding.

`cpu/counter_hash.h` and `triton/counter_hash.py` give the same bits.
"""

from torch import Tensor

# As signed 32-bit numbers: 2^32 over the golden ratio, and the multipliers of Chris Wellons's lowbias32.
STRIDE = 0x9E3779B9 - 2**32
FIRST = 0x7FEB352D
SECOND = 0x846CA68B - 2**32


def mixed(bits: Tensor, salt: Tensor | int) -> Tensor:
    """Products wrap around. torch shifts an int32's sign in, and the masks take it out again."""
    bits = (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits).mul_(FIRST).bitwise_xor_(salt)
    return bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(SECOND)


def least_kept(rate: float) -> int:
    """Dropout drops a value whose bits, as a signed number, are lower."""
    return int(rate * 2**32) - 2**31
