"""Which rows make each step."""

import itertools
import math
import random
from collections.abc import Iterator


def steps_per_epoch(rows: int, batch_size: int, limit: int | None) -> int:
    """A short last step counts: no row is left out."""
    return min(math.ceil(rows / batch_size), limit or rows)


def step_rows(
    rows: int, batch_size: int, per_epoch: int, seed: int | None, first_epoch: int = 0
) -> Iterator[list[int]]:
    """The row indices of every step, without end. With no seed, rows keep their order."""
    for epoch in itertools.count(first_epoch):
        order = list(range(rows))
        if seed is not None:
            random.Random(f"{seed}:{epoch}").shuffle(order)
        for step in range(per_epoch):
            yield order[step * batch_size : (step + 1) * batch_size]
