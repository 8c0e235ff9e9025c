"""Reads rows and tables that are passed from Python, and Parquet and Arrow files, which hold the same tables.

pandas, polars and `datasets` are never imported here: a caller who has one of their objects has imported them already.
"""

import functools
import io
import pickle
import sys
import tempfile
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from anytune.data.readers.decoding import DataFile, check_expansion
from anytune.data.readers.json_files import DECODER, DECODING_ERRORS, reason_for
from anytune.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    ArrowRow,
    BadRow,
    Item,
    Origin,
    ReadOptions,
    Row,
    Source,
    UnreadableRowError,
    quoted,
)
from anytune.data.readers.values import (
    Classes,
    by_question,
    classes_in_features,
    classes_in_schema,
    plain_row,
    with_class_names,
)
from anytune.errors import InputError, first_line

# A batch of rows with images has fewer rows.
_BATCH_ROWS, _BATCH_BYTES = 256, 16 << 20
# UTF-8 takes up to four bytes a character.
_MAX_BYTES = 4 * MAX_ROW_CHARACTERS


@dataclass(frozen=True)
class PythonRows:
    """A source of rows that are mappings of Python values."""

    place: str
    # Returns the rows from their start, on each call.
    rows: Callable[[], Iterable[Any]]
    drops_nulls: bool = False
    classes: Classes = field(default_factory=dict)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for row in self.read(ReadOptions()):
            written = io.BytesIO()
            pickler = pickle.Pickler(written, protocol=5)
            # Without its memo, equal rows give equal bytes whichever objects they share. Nothing is unpickled.
            pickler.fast = True
            pickler.dump(row)
            digest.update(written.getvalue())
        return digest.hexdigest()

    def read(self, options: ReadOptions) -> Iterator[Item]:
        rows = (
            plain_row(Origin(self.place, number), fields, drops_nulls=self.drops_nulls)
            for number, fields in enumerate(self.rows(), start=1)
        )
        return by_question(with_class_names(row, self.classes) for row in rows)


class _StreamedRows:
    """A source for a stream, which may be endless or differ each time. Rows are read once, into a temporary file."""

    def __init__(self, place: str, rows: Callable[[], Iterable[Any]], classes: Classes) -> None:
        self._unread = PythonRows(place, rows, drops_nulls=True, classes=classes).read(ReadOptions())
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this source)
        weakref.finalize(self, self._copy.close)
        self._token = uuid.uuid4().hex

    def digest(self) -> str:
        """A random value, since a stream can never be known to equal one that was read before."""
        return self._token

    def read(self, options: ReadOptions) -> Iterator[Item]:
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
class _ArrowRows:
    place: str
    # Returns the tables from their start, on each call.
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

    def read(self, options: ReadOptions) -> Iterator[Item]:
        return by_question(_rows_of_batches(self.place, self.tables(), self.classes, options))


def _is(value: object, module: str, *classes: str) -> bool:
    """Whether a value is an instance of one of a module's classes, without importing the module."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def has_splits(value: object) -> bool:
    """Whether a value is a `datasets` dictionary of splits."""
    return _is(value, "datasets", "DatasetDict", "IterableDatasetDict")


def table_source(table: Any, place: str) -> Source:
    """The source for a `datasets` object, an Arrow table or a data frame."""
    if _is(table, "datasets", "IterableDataset"):
        return _StreamedRows(place, lambda: table.with_format(None), _classes_of(table))
    if _is(table, "datasets", "Dataset"):
        if table.format["type"] == "custom":
            # A custom transform runs only as rows are taken.
            return PythonRows(place, lambda: table, drops_nulls=True, classes=_classes_of(table))
        as_arrow = table.with_format("arrow", table.format["columns"])
        return _ArrowRows(place, lambda: as_arrow.iter(4 * _BATCH_ROWS), _classes_of(table))
    if _is(table, "pyarrow", "Table", "RecordBatch"):
        return _ArrowRows(place, lambda: (table.slice(at, _BATCH_ROWS) for at in range(0, len(table), _BATCH_ROWS)))
    if _is(table, "pandas", "DataFrame"):
        return PythonRows(place, lambda: _pandas_rows(table))
    if _is(table, "polars", "DataFrame", "LazyFrame"):
        return PythonRows(place, lambda: table.lazy().collect().iter_rows(named=True), drops_nulls=True)
    raise InputError(
        f"Data of type {type(table).__name__} cannot be read. "
        "Give file names, a list of dicts, a datasets.Dataset, a data frame or a pyarrow Table."
    )


def with_columns(table: Any, columns: Mapping[str, list[Any]]) -> Any:
    """A copy of a data frame, a `datasets.Dataset` or an Arrow table with more columns; None for other data."""
    if _is(table, "pandas", "DataFrame"):
        return table.assign(**columns)
    if _is(table, "polars", "DataFrame"):
        return table.with_columns(sys.modules["polars"].Series(*column) for column in columns.items())
    if _is(table, "datasets", "Dataset"):
        return functools.reduce(lambda rows, column: rows.add_column(*column), columns.items(), table)
    if _is(table, "pyarrow", "Table"):
        return functools.reduce(lambda rows, name: rows.append_column(name, [columns[name]]), columns, table)
    return None


def _classes_of(dataset: Any) -> Classes:
    """The class names of a `datasets` object. A stream does not always know its features."""
    return classes_in_features(dataset.features.to_dict()) if dataset.features else {}


def _pandas_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # A named index is a column that was set aside.
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    _refuse_repeated_columns("data frame", frame.columns)
    # A column's own array keeps a float32 as one.
    columns = [frame.iloc[:, index].array for index in range(frame.shape[1])]
    names = list(frame.columns)
    for values in zip(*columns, strict=True):
        yield dict(zip(names, values, strict=True))


def read_arrow_file(file: DataFile, kind: str, classes: Classes, options: ReadOptions) -> Iterator[Item]:
    """Streams the rows of a file, a batch at a time. `kind` is "Parquet" or "Arrow"."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"Data file '{file.name}' is {kind}, which needs pyarrow. Run: pip install 'anytune[parquet]'"
        ) from error
    with file.seekable() as stream:
        try:
            yield from _rows_of_batches(f"{file.name}, row", _batches_in(stream, file, kind), classes, options)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(
                f"Data file '{file.name}' cannot be read as {kind}: {first_line(error)}. Copy or export it again."
            ) from error


def _batches_in(stream: io.BufferedIOBase, file: DataFile, kind: str) -> Iterable[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "Parquet":
        # Without a buffer, or with reading ahead, pyarrow would hold whole row groups.
        parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        for group in groups:
            if group.total_byte_size > _MAX_BYTES * group.num_rows:
                check_expansion(file.name, file.path.stat().st_size, group.total_byte_size)
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        return parquet.iter_batches(min(_BATCH_BYTES // (row_bytes + 1) + 1, _BATCH_ROWS), use_threads=False)
    if file.start(6) == b"ARROW1":
        reader = pyarrow.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(stream)


def _rows_of_batches(place: str, batches: Iterable[Any], classes: Classes, options: ReadOptions) -> Iterator[Item]:
    """Yields the rows of record batches or tables. `classes` win over the class names in their schema."""
    number = 0
    for batch in batches:
        # Damaged offsets would otherwise be followed out of their buffers.
        batch.validate(full=True)
        _refuse_repeated_columns(place.removesuffix(", row"), batch.schema.names)
        if not number:
            classes = {**classes_in_schema(batch.schema), **classes}
        restorers = {field.name: _restorer(field.type) for field in batch.schema}
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for index, fields in enumerate(_as_python(batch.slice(start, _BATCH_ROWS), restorers), start):
                number += 1
                origin = Origin(place, number)
                row = BadRow(origin, fields) if isinstance(fields, str) else plain_row(origin, fields)
                item = with_class_names(row, classes)
                if options.keeps_all and isinstance(item, Row):
                    item = ArrowRow(origin, item.fields, batch.slice(index, 1), classes)
                yield item


def _refuse_repeated_columns(name: str, columns: Iterable[object]) -> None:
    if repeated := [column for column, count in Counter(map(str, columns)).items() if count > 1]:
        raise InputError(f"Data '{name}' has the same column name twice: {quoted(repeated)}. Rename or remove one.")


def _as_python(batch: Any, restorers: dict[str, Callable[[Any], Any]]) -> Iterator[dict[str, Any] | str]:
    """Yields each row, or the reason why it cannot be read. A batch that fails is tried again row by row."""
    reason = TOO_LONG
    if batch.nbytes <= _MAX_BYTES:
        try:
            rows = [{name: restorers[name](value) for name, value in row.items()} for row in batch.to_pylist()]
        except (*DECODING_ERRORS, OverflowError, KeyError) as error:
            reason = f"a value cannot be read ({first_line(error)}). Fix or remove it"
            if isinstance(error, (RecursionError, UnreadableRowError)):
                reason = reason_for(error)
        else:
            yield from rows
            return
    if batch.num_rows == 1:
        yield reason
        return
    for index in range(batch.num_rows):
        yield from _as_python(batch.slice(index, 1), restorers)


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """A function that restores a value of this Arrow type as its owner wrote it, without the schema's nulls."""
    restore = _restorer_of_values(kind)
    return lambda value: None if value is None else restore(value)


def _restorer_of_values(kind: Any) -> Callable[[Any], Any]:
    import numpy
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        # Nulls inside a JSON column are data, and stay.
        return DECODER.decode
    if types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {name: fields[name](member) for name, member in value.items() if member is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_type)
        return lambda pairs: {key: item(member) for key, member in pairs}
    if hasattr(kind, "value_field"):
        element = _restorer(kind.value_type)
        return lambda values: [element(member) for member in values]
    return numpy.float32 if types.is_float32(kind) else lambda value: value
