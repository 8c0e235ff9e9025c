"""Rows and tables handed over from Python. Their libraries are never imported here: whoever made one has done so."""

import io
import pickle
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from anytune.data.readers.arrow import BATCH_ROWS, refuse_repeated_columns, rows_of_batches
from anytune.data.readers.class_labels import Classes, classes_in_features, with_class_names
from anytune.data.readers.plain import plain_row
from anytune.data.readers.rows import Item, Origin, Reading, Source
from anytune.data.readers.squad import by_question
from anytune.errors import InputError


@dataclass(frozen=True)
class PythonRows:
    place: str
    # Gives the rows anew on each call.
    rows: Callable[[], Iterable[Any]]
    drops_nulls: bool = False
    classes: Classes = field(default_factory=dict)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for row in self.read(Reading(lambda remark: None)):
            written = io.BytesIO()
            pickler = pickle.Pickler(written, protocol=5)
            # Without its memo, equal rows give equal bytes whichever objects they share. Nothing is unpickled.
            pickler.fast = True
            pickler.dump(row)
            digest.update(written.getvalue())
        return digest.hexdigest()

    def read(self, reading: Reading) -> Iterator[Item]:
        rows = (
            plain_row(Origin(self.place, number), fields, drops_nulls=self.drops_nulls)
            for number, fields in enumerate(self.rows(), start=1)
        )
        return by_question(with_class_names(row, self.classes) for row in rows)


class StreamedRows:
    """A stream may be endless, or differ each time. So it is read once, and its rows are kept in a temporary file."""

    def __init__(self, place: str, rows: Callable[[], Iterable[Any]], classes: Classes) -> None:
        self._unread = PythonRows(place, rows, drops_nulls=True, classes=classes).read(Reading(lambda remark: None))
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this source)
        weakref.finalize(self, self._copy.close)
        self._token = uuid.uuid4().hex

    def digest(self) -> str:
        """It never passes for a stream that was read before."""
        return self._token

    def read(self, reading: Reading) -> Iterator[Item]:
        position = 0
        while True:
            if position < self._copy.seek(0, io.SEEK_END):
                self._copy.seek(position)
                # Only this object ever writes the file.
                row = pickle.load(self._copy)
            elif (row := next(self._unread, None)) is not None:
                pickle.dump(row, self._copy)
            else:
                return
            position = self._copy.tell()
            yield row


@dataclass(frozen=True)
class ArrowRows:
    place: str
    # Gives the tables anew on each call.
    tables: Callable[[], Iterable[Any]]
    classes: Classes = field(default_factory=dict)

    def digest(self) -> str:
        import pyarrow.ipc

        digest = xxhash.xxh3_128(ascii((self.place, self.classes)).encode())
        for table in self.tables():
            written = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(written, table.schema) as writer:
                writer.write(table)
            digest.update(written.getvalue())
        return digest.hexdigest()

    def read(self, reading: Reading) -> Iterator[Item]:
        return by_question(rows_of_batches(self.place, self.tables(), self.classes))


def _is(value: object, module: str, *classes: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def has_splits(value: object) -> bool:
    return _is(value, "datasets", "DatasetDict", "IterableDatasetDict")


def is_table(value: object) -> bool:
    """Whether `find_sources` takes this as a collection of rows, and not as one row."""
    return has_splits(value) or (not isinstance(value, (str, Mapping)) and _source(value, "row") is not None)


def table_source(table: Any, place: str) -> Source:
    source = _source(table, place)
    if source is None:
        raise InputError(
            f"Data of type {type(table).__name__} cannot be read. "
            "Give file names, a list of dicts, a datasets.Dataset, a data frame or a pyarrow Table."
        )
    return source


def _source(table: Any, place: str) -> Source | None:
    if _is(table, "datasets", "IterableDataset"):
        return StreamedRows(place, lambda: table.with_format(None), _classes_of(table))
    if _is(table, "datasets", "Dataset"):
        if table.format["type"] == "custom":
            # Its transform runs only as rows are taken.
            return PythonRows(place, lambda: table, drops_nulls=True, classes=_classes_of(table))
        as_arrow = table.with_format("arrow", table.format["columns"])
        return ArrowRows(place, lambda: as_arrow.iter(4 * BATCH_ROWS), _classes_of(table))
    if _is(table, "pyarrow", "Table", "RecordBatch"):
        return ArrowRows(place, lambda: (table.slice(at, BATCH_ROWS) for at in range(0, len(table), BATCH_ROWS)))
    if _is(table, "pandas", "DataFrame"):
        return PythonRows(place, lambda: _pandas_rows(table))
    if _is(table, "polars", "DataFrame", "LazyFrame"):
        return PythonRows(place, lambda: table.lazy().collect().iter_rows(named=True), drops_nulls=True)
    return None


def _classes_of(dataset: Any) -> Classes:
    """A stream does not always know its features."""
    return classes_in_features(dataset.features.to_dict()) if dataset.features else {}


def _pandas_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # A named index is a column that was set aside.
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    refuse_repeated_columns("data frame", frame.columns)
    # A column's own array keeps a float32 as one.
    columns = [frame.iloc[:, index].array for index in range(frame.shape[1])]
    names = list(frame.columns)
    for values in zip(*columns, strict=True):
        yield dict(zip(names, values, strict=True))
