"""The optimisers that a recipe can name."""

from collections.abc import Iterable


def state_bytes(optimizer: str, sizes: Iterable[int]) -> int:
    """For parameters with so many values each."""
    return 8 * sum(sizes)
