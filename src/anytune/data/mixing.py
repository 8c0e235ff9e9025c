"""Several entries of `data` as one data set: each entry's files, the rows that it gives, and its weight."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from anytune.data.readers.hub import hub_id
from anytune.data.readers.rows import Item, ReadOptions, Source
from anytune.data.readers.sources import is_pipe, sources_by_entry
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.recipe.mixing import ALL_ROWS, MixEntry, RowRange, keys_of, split_and_range

# A longer list of plain names is most likely one data set's shards, and its entries get no figures of their own.
_MOST_PLAIN = 16


@dataclass(frozen=True)
class Part:
    """One entry of `data`. Users know it as a source."""

    name: str = ""
    # The number of its files, which follow those of the part before it. None stands for all.
    files: int | None = None
    # Whether the entry was a mapping.
    has_keys: bool = False
    weight: float = 1.0
    columns: Mapping[str, str] | None = None
    rows: RowRange = ALL_ROWS
    max_rows: int | None = None


def find_parts(
    data: Sequence[Any], split: str, subset: str | None, held_out: bool
) -> tuple[list[Source], tuple[Part, ...]]:
    """The files of all entries, and each entry's part. `split` and `subset` are those of the training data."""
    split, rows = split_and_range(split)
    rows = ALL_ROWS if held_out else rows
    if not any(isinstance(entry, MixEntry) for entry in data):
        found = sources_by_entry(data, split, subset, held_out)
        parts = [Part(files=len(files), rows=rows) for files in found]
    elif pipe := next(filter(is_pipe, data), None):
        raise InputError(f"Data '{pipe}' is a pipe, which a run with such entries could not read again. Save it first.")
    else:
        found, parts = [], []
        # The recipe's split and subset must be of use to some entry that has none of its own.
        others = [str(x) for x in data if keys_of(x).keys().isdisjoint({"split", "subset"})]
        if others and (subset or split != "train"):
            sources_by_entry(others, split, subset, held_out)
        for entry in data:
            keys = keys_of(entry)
            own_split, own_rows = split_and_range(keys["split"]) if "split" in keys else (split, rows)
            found += sources_by_entry(
                [str(entry)], own_split, keys.get("subset", subset), held_out and "split" not in keys, must_use=keys
            )
            own = {key: keys[key] for key in ("weight", "columns", "max_rows") if key in keys}
            parts.append(Part(files=len(found[-1]), has_keys=True, rows=own_rows, **own))
    if held_out and any(part.weight != 1 for part in parts):
        raise InputError("An entry of eval_data has a weight, but held-out rows count once. Leave it out.")
    named = (replace(part, name=name) for part, name in zip(parts, _names(data[: len(parts)]), strict=True))
    return [file for files in found for file in files], tuple(named)


def _names(entries: Sequence[Any]) -> list[str]:
    """Names that tell the entries apart and hold no path, since loggers get them."""
    texts = (x if isinstance(x, str) else "table" for x in entries)
    names = [re.sub("@[^/]*", "", hub_id(x) or "") or PurePath(x).name or "data" for x in texts]
    return [str(x) if names.count(x) == 1 else f"{x} {number}" for number, x in enumerate(names, 1)]


def read_parts(
    sources: Sequence[Source], parts: Sequence[Part], options_for: Callable[[int], ReadOptions]
) -> Iterator[tuple[tuple[int, int], Item]]:
    """The rows that each part gives, each with the indices of its part and its file."""
    numbered = enumerate(sources)
    for index, part in enumerate(parts):
        files, options = list(itertools.islice(numbered, part.files)), options_for(index)
        start, end = _bounds(part.rows, [file for _, file in files], replace(options, remark=lambda _: None))
        items = (((index, number), item) for number, file in files for item in file.read(options))
        yield from itertools.islice(itertools.islice(items, start, end), part.max_rows)


def _bounds(rows: RowRange, files: Sequence[Source], options: ReadOptions) -> tuple[int | None, int | None]:
    """As in `datasets`, a percentage is rounded to the nearest row, and a negative bound counts from the end."""
    needs_size = any(bound and not bound.isdigit() for bound in rows)
    size = sum(1 for file in files for _ in file.read(options)) if needs_size else 0

    def index(bound: str) -> int:
        number = round(int(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
        return max(size + number, 0) if number < 0 else number

    start, end = (None if bound is None else index(bound) for bound in rows)
    return start, end


def by_part(examples: StoredExamples, parts: Sequence[Part]) -> dict[str, StoredExamples]:
    """The examples of each part, by its name. Empty if the parts are not worth telling apart."""
    if not (parts[0].has_keys or 1 < len(parts) <= _MOST_PLAIN):
        return {}
    numbers = examples.column("part")
    return {part.name: examples.where(numbers == index) for index, part in enumerate(parts)}


def weighted(examples: StoredExamples, parts: Sequence[Part]) -> StoredExamples:
    """An epoch's examples. A weight of 2.5 gives each of a part's rows twice, and half of them a third time."""
    if not parts[0].has_keys:
        return examples
    records = []
    for part, own in zip(parts, by_part(examples, parts).values(), strict=True):
        if not own:
            raise InputError(f"Source '{part.name}' gives no row to train on. Check its keys, or leave it out.")
        fraction, times = math.modf(part.weight)
        # Rows are chosen by their hash, which the examples of a row and the answers of a pair share.
        distinct, ranks = np.unique(own.column("row_digest"), return_inverse=True)
        extra = max(round(fraction * len(distinct)), not times)
        records += [np.tile(own.records, int(times)), own.records[ranks < extra]]
    return StoredExamples(examples.store, np.concatenate(records))
