"""Dropout whose mask is a hash of a key and each value's place, so that backward makes it again and nothing is kept.

A key is drawn from the device's own generator and stays on the device. Seeds and recomputation therefore treat it as
they treat torch's dropout.
"""

from typing import Any

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.kernels.counter_hash import STRIDE, least_kept, mixed
from anytune.ops.dispatch import with_kernel


def draw_key(x: Tensor) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=x.device)


def kept_by(key: Tensor, rows: int, width: int, rate: float) -> Tensor:
    """True where a value is kept. Each row has 64 bits of its own, so that no two rows share a run of the mask."""
    row, column = (torch.arange(size, dtype=torch.int32, device=key.device) * STRIDE for size in (rows, width))
    start, salt = mixed(row + key[0], key[1]), mixed(row + key[1], key[0])
    return mixed(start[:, None] + column, salt[:, None]) >= least_kept(rate)


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    key = (make.integers(2**32, 2) - 2**31).int()
    return [
        (make.normal(5, 1100), key, 0.3, 1.0, 0.0, None),
        (make.normal(5, 1104), key, 0.7, 0.5, -1.0, make.normal(5, 1104)),
    ]


@with_kernel(_examples, sized=False)
def masked(x: Tensor, key: Tensor, rate: float, if_kept: float, if_dropped: float, onto: Tensor | None) -> Tensor:
    """`x` [rows, width], each value times one of two factors. With contiguous `onto`, it is added to that in place."""
    result = torch.where(kept_by(key, x.shape[0], x.shape[1], rate), x * if_kept, x * if_dropped)
    return result if onto is None else onto.add_(result)
