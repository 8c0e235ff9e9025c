"""Random bits that are a function of a counter, for dropout's masks and stochastic rounding.

`cpu/csrc/counter_hash.h` and `triton/common.py` give the same bits.
"""

from torch import Tensor

# As signed 32-bit numbers: 2^32 over the golden ratio, and the multipliers of Chris Wellons's lowbias32.
STRIDE = 0x9E3779B9 - 2**32
FIRST = 0x7FEB352D
SECOND = 0x846CA68B - 2**32


def mixed(bits: Tensor, salt: Tensor | int) -> Tensor:
    """Hash int32 values. Products wrap around, and the masks remove the sign bits that torch's shift brings in."""
    bits = (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits).mul_(FIRST).bitwise_xor_(salt)
    return bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(SECOND)


def drop_threshold(rate: float) -> int:
    """Dropout drops each value whose hash, as a signed number, is below this."""
    return int(rate * 2**32) - 2**31
