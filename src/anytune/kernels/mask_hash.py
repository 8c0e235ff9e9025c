"""The constants of the hash that makes dropout masks, as signed 32-bit numbers."""

# 2^32 over the golden ratio, and the multipliers of Chris Wellons's lowbias32.
STRIDE = 0x9E3779B9 - 2**32
FIRST = 0x7FEB352D
SECOND = 0x846CA68B - 2**32


def least_kept(rate: float) -> int:
    """A value is dropped if its hash is lower."""
    return int(rate * 2**32) - 2**31
