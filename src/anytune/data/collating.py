"""From a micro-batch's rows to its tensors."""

from collections import Counter

import torch
from torch import Tensor

from anytune.data.examples import IGNORED
from anytune.data.grouping import Group
from anytune.hardware.device import send
from anytune.ops.layout import FlatBatch, Layout


def collate(group: Group, device: torch.device) -> FlatBatch:
    """A row that ends inside the one before it brings targets, but no segment."""
    held = group.starts[0]
    input_ids: list[int] = []
    # Where the current row's tokens lie, from the first that is not held.
    places: list[int] = []
    targets: Counter[tuple[int, int]] = Counter()
    for row, start, end in zip(group.rows, group.starts, group.ends, strict=True):
        places[start - held :] = range(len(input_ids), len(input_ids) + end - start)
        input_ids += row.input_ids[start:end]
        # Each row is shifted by itself, so that its last token never predicts the next row's first.
        pairs = zip(places, row.labels[held + 1 : end + 1], strict=False)
        targets.update(pair for pair in pairs if pair[1] != IGNORED)

    def tensor(values: list[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return send(torch.tensor(values, dtype=dtype, device="cpu"), device)

    segments = [(end - start, start) for start, end in zip(group.starts, group.ends, strict=True) if end > start]
    return FlatBatch(
        tensor(input_ids),
        Layout.of([length for length, _ in segments], device, [start for _, start in segments]),
        tensor([place for place, _ in targets]),
        tensor([target for _, target in targets]),
        tensor(list(targets.values()), torch.float32) if targets.total() > len(targets) else None,
        tuple(collate(continuation, device) for continuation in group.continuations),
    )
