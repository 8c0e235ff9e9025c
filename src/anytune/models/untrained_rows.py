"""Tells from an embedding or a head which tokens it never learned, and where such a row should start.

Only a few hundred rows are ever read.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.models.vocabulary import vocabulary_size
from anytune.nn.instances import parameter_names, running_device

_SAMPLE = 256
# Reserved and spare rows lie at the ends of a vocabulary, or around the special tokens.
_AT_EACH_END, _AROUND, _AT_A_TIME = 128, 8, 32
# Of the typical norm. Trained rows of GPT-2 and SmolLM2 have more than half of it.
_NEAR_ZERO = 0.1
# Of the typical distance from the mean. Unused rows are within 0.07 of each other, and tuned ones 0.14 or more away.
_NEAR_COPY = 0.1
# One copy may be a token that was started from a trained one.
_LEAST_COPIES = 2
# Of each dimension's deviation: enough to tell rows apart, or to keep the meaning of the row that was copied.
_NOISE_ON_MEAN, _NOISE_ON_COPY = 0.5, 0.1
# Training pushes a token that it never sees far below an even share of the probability.
_EVEN_SHARES = 10


class Table:
    """An embedding's or a head's weight, and what its ordinary rows look like."""

    def __init__(self, weight: Tensor, initial_deviation: float | None = None, padding_id: int | None = None) -> None:
        self._weight, self._padding_id = weight.detach(), padding_id
        sample = self.rows(range(0, len(weight), -(-len(weight) // _SAMPLE)))
        self._mean, self._deviation = sample.mean(0), sample.std(0)
        self._norm = float(sample.norm(dim=1).median())
        self._spread = float((sample - self._mean).norm(dim=1).median())
        self._initial_norm = (initial_deviation or 0.0) * math.sqrt(weight.shape[1])

    def rows(self, ids: Iterable[int]) -> Tensor:
        return self._weight[list(ids)].to("cpu", torch.float32)

    def untrained(self, ids: Sequence[int]) -> dict[int, str]:
        """Those of the tokens that were never trained, each with the sign of it."""
        signs: dict[int, str] = {}
        for start in range(0, len(ids), _AT_A_TIME):
            some = ids[start : start + _AT_A_TIME]
            rows = self.rows(some)
            found = zip(some, rows.norm(dim=1).tolist(), self._copies(some, rows), strict=True)
            signs |= {token: sign for token, norm, copies in found if (sign := self._sign(token, norm, copies))}
        return signs

    def _copies(self, ids: Sequence[int], rows: Tensor) -> list[int]:
        """How many other rows each nearly equals."""
        size = len(self._weight)
        around = {token + step for token in ids for step in range(-_AROUND, _AROUND + 1)}
        others = sorted(x for x in {*range(_AT_EACH_END), *range(size - _AT_EACH_END, size), *around} if 0 <= x < size)
        distances = torch.cdist(rows - self._mean, self.rows(others) - self._mean)
        return ((distances < _NEAR_COPY * self._spread).sum(1) - 1).tolist()

    def _sign(self, token: int, norm: float, copies: int) -> str:
        # torch keeps this row at zero on purpose.
        if token == self._padding_id and not norm:
            return ""
        if norm < _NEAR_ZERO * self._norm:
            return "near zero"
        if copies >= _LEAST_COPIES:
            return "a near copy of unused rows"
        # A random row's norm varies by 1 / sqrt(2 * width) of itself. In a model that never trained, all rows have it.
        is_initial = abs(norm - self._initial_norm) < 4 * self._initial_norm / math.sqrt(2 * len(self._mean))
        return "still at its random start" if is_initial and self._norm > 2 * self._initial_norm else ""

    def start(self, token: int, like: int | None = None) -> Tensor:
        """Near the row of the token `like`, or else near the mean. It depends on nothing but the model."""
        noise = torch.randn(len(self._mean), generator=torch.Generator().manual_seed(token)) * self._deviation
        return self._mean + _NOISE_ON_MEAN * noise if like is None else self.rows([like])[0] + _NOISE_ON_COPY * noise


@torch.no_grad()
def is_expected(model: Any, token: int, context: Sequence[int]) -> bool:
    """Whether the model gives the token a real chance after the context."""
    size = vocabulary_size(model)
    if not (known := [x for x in context if x < size]):
        return False
    input_ids = torch.tensor([known], device=running_device(model.get_input_embeddings()))
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in parameter_names(model) else {}
    logits = model(input_ids=input_ids, use_cache=False, **only_last).logits[0, -1]
    return bool(logits.float().softmax(0)[token] > _EVEN_SHARES / size)
