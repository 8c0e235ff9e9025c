"""Turns the units of a step into micro-batches of tensors on a device."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.data.batching import Limits, MicroBatch, Packing, StepUnits
from anytune.data.examples import IGNORED, Example, Unit
from anytune.hardware.device import describe, send
from anytune.ops.layout import FlatBatch, Layout, rounded_size

# A position in the flat batch, and the token that it should predict.
_Prediction = tuple[int, int]


@dataclass(frozen=True, eq=False)
class CollatedBatch:
    """A micro-batch with its tensors."""

    source: MicroBatch
    tensors: FlatBatch
    # The labels that are predicted here. A label that several rows share counts once for each.
    label_count: int
    # If this batch is a cached prefix, the batches that run between its forward and its backward.
    continuations: tuple["CollatedBatch", ...]

    def by_row(self, values: Tensor, rows: Sequence[Example]) -> list[Tensor]:
        """From a value for each of `tensors.labels`, the values of each of `rows`, in the order of its tokens.

        A label that several rows share goes to each of them.
        """
        indices = [self._label_indices[id(row)] for row in rows]
        gather = _sent([index for of_row in indices for index in of_row], values.device)
        return list(values.index_select(0, gather).split(list(map(len, indices))))

    def by_label(self, values: Mapping[int, Tensor]) -> Tensor:
        """The inverse of `by_row`: from values for all labels of each row, by its `id`, one for each label here."""
        parts, sources, size = [], [0] * len(self.tensors.labels), 0
        for row in self.source.rows:
            # Earlier labels were predicted in a cached prefix.
            first = sum(label != IGNORED for label in row.labels[1 : self.source.starts[0] + 1])
            parts.append(values[id(row)][first : first + len(indices := self._label_indices[id(row)])])
            for place, index in enumerate(indices, size):
                sources[index] = place
            size += len(indices)
        return torch.cat(parts).index_select(0, _sent(sources, parts[0].device))

    def counts_of(self, rows: Sequence[Example]) -> Tensor:
        """For each of `tensors.labels`, how many of these rows have it."""
        counts = Counter(index for row in rows for index in self._label_indices[id(row)])
        labels = self.tensors.labels
        return _sent([counts[index] for index in range(len(labels))], labels.device, torch.float32)

    @functools.cached_property
    def _label_indices(self) -> dict[int, list[int]]:
        """By the `id` of each row, which of `tensors.labels` are its own."""
        indices: dict[_Prediction, int] = {}
        of_rows = ([indices.setdefault(x, len(indices)) for x in of_row] for of_row in _predictions(self.source))
        return dict(zip(map(id, self.source.rows), of_rows, strict=True))


def lay_out(units: Sequence[Unit], packing: Packing, limits: Limits, device: torch.device) -> list[CollatedBatch]:
    """The micro-batches of these units. Nothing here waits for the device."""
    return [collate(batch, packing, device) for batch in StepUnits(units, packing).micro_batches(limits)]


def collate(batch: MicroBatch, packing: Packing, device: torch.device) -> CollatedBatch:
    input_ids: list[int] = []
    for row, start, end in _pieces(batch):
        input_ids += row.input_ids[start:end]
    predictions: Counter[_Prediction] = Counter()
    for of_row in _predictions(batch):
        predictions.update(of_row)

    # A row that ends inside the one before it brings labels, but no segment.
    segments = [(start, end) for _, start, end in _pieces(batch) if end > start]
    images = [row.images for row, start, end in _pieces(batch) if end > start]
    label_count, predicted, counts = predictions.total(), list(predictions), list(predictions.values())
    if describe(device).compiles_each_shape and packing.kind != "single":
        # Labels that count for nothing make up the labels.
        spare = rounded_size(len(predicted)) - len(predicted)
        predicted, counts = predicted + predicted[:1] * spare, counts + [0] * spare
        # A cached prefix keeps its length, since its continuations read all of its keys.
        if packing.kind == "flat" and not batch.continuations:
            # Rows without labels make up the tokens. None is longer than the longest, which some kinds of RoPE read.
            spare, longest = rounded_size(len(input_ids)) - len(input_ids), max(end for _, end in segments)
            input_ids += input_ids[:1] * spare
            segments += [(0, min(longest, spare - start)) for start in range(0, spare, longest)]
    lengths, starts = [end - start for start, end in segments], [start for start, _ in segments]
    tensors = FlatBatch(
        input_ids=_sent(input_ids, device),
        layout=Layout.of(lengths, device, starts, images + [()] * (len(segments) - len(images))),
        label_positions=_sent([position for position, _ in predicted], device),
        labels=_sent([label for _, label in predicted], device),
        label_counts=_sent(counts, device, torch.float32) if any(count != 1 for count in counts) else None,
    )
    continuations = tuple(collate(later, packing, device) for later in batch.continuations)
    return CollatedBatch(batch, tensors, label_count, continuations)


def _sent(values: list[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return send(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _pieces(batch: MicroBatch) -> Iterator[tuple[Example, int, int]]:
    return zip(batch.rows, batch.starts, batch.ends, strict=True)


def _predictions(batch: MicroBatch) -> Iterator[list[_Prediction]]:
    """For each row, the labels that this micro-batch predicts, with the positions that predict them."""
    cached, computed = batch.starts[0], 0
    # Where the current row's tokens lie, from the first that is not in a KV cache.
    positions: list[int] = []
    for row, start, end in _pieces(batch):
        positions[start - cached :] = range(computed, computed + end - start)
        computed += end - start
        # Each row is shifted by itself, so that its last token never predicts the next row's first.
        pairs = zip(positions, row.labels[cached + 1 : end + 1], strict=False)
        yield [pair for pair in pairs if pair[1] != IGNORED]
