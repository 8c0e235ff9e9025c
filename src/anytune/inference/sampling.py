"""Samples tokens with a temperature, top-k and top-p. No torch is imported, so bad flags are refused at once."""

import math
import random
from typing import TYPE_CHECKING

from anytune.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


class Sampler:
    """Draws tokens from a random state of its own, on the host, so that a seed draws alike on every device."""

    def __init__(self, temperature: float, top_p: float | None, top_k: int | None, seed: int | None) -> None:
        self.temperature, self.top_p, self.top_k = temperature, top_p or 1.0, top_k
        # As text, since Python takes -1 and 1 for the same seed.
        self._random = random.Random(None if seed is None else str(seed))

    def draw(self, logits: "Tensor") -> int:
        """One token from `logits` [vocabulary]. Top-k applies first, and top-p to what it leaves."""
        logits, tokens = logits.cpu().double().sort(descending=True, stable=True)
        summed = ((logits[: self.top_k] - logits[0]) / self.temperature).exp().cumsum(0)
        kept = summed[: int((summed < self.top_p * summed[-1]).sum()) + 1]
        return int(tokens[int((kept < self._random.random() * kept[-1]).sum())])


def sampler_for(temperature: float, top_p: float | None, top_k: int | None, seed: int | None) -> Sampler | None:
    """The sampler for these flags, or None for greedy generation."""
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature is {temperature}, but should be 0 for greedy answers, or a number above it.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p is {top_p}, but should be above 0 and at most 1.")
    if top_k is not None and top_k < 1:
        raise InputError(f"--top-k is {top_k}, but should be at least 1. Leave it out to keep every token.")
    if temperature:
        return Sampler(temperature, top_p, top_k, seed)
    for flag, value in (("--top-p", top_p), ("--top-k", top_k), ("--seed", seed)):
        if value is not None:
            raise InputError(f"{flag} does nothing to greedy answers. Add --temperature, such as --temperature 0.7.")
    return None
