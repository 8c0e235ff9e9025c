"""How a request picks its tokens. No torch is imported, so bad flags are refused at once."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Self

from anytune.errors import InputError

# The default of the commands and of the library.
MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Sampling:
    """Top-k applies first, and top-p to what it leaves. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    # None draws differently each time.
    seed: int | None = None

    def for_sample(self, *key: int) -> Self:
        """The same settings with a seed of this sample's own, so that it depends on no other sample."""
        if self.seed is None:
            return self
        return replace(
            self, seed=int.from_bytes(hashlib.blake2b(repr((self.seed, key)).encode(), digest_size=8).digest())
        )


GREEDY = Sampling()


def sampling_for(
    temperature: float, top_p: float | None, top_k: int | None, seed: int | None, as_flags: bool = True
) -> Sampling:
    """The checked settings. Messages name flags, or else keywords."""
    names = ("--temperature", "--top-p", "--top-k", "--seed") if as_flags else ("temperature", "top_p", "top_k", "seed")
    if not 0 <= temperature < math.inf:
        raise InputError(f"{names[0]} is {temperature}, but should be 0 for greedy answers, or a number above it.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"{names[1]} is {top_p}, but should be above 0 and at most 1.")
    if top_k is not None and (top_k < 1 or top_k % 1):
        raise InputError(
            f"{names[2]} is {top_k}, but should be a whole number from 1. Leave it out to keep every token."
        )
    for name, value in zip(names[1:], (top_p, top_k, seed), strict=True):
        if value is not None and not temperature:
            raise InputError(f"{name} does nothing to greedy answers. Add a {names[0]}, such as 0.7.")
    return Sampling(temperature, top_p, top_k, seed)
