"""Rows and tables handed over from Python. Their libraries are never imported here: whoever made one has done so."""

import contextlib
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
from anytune.data.readers.rows import MOST_CHARACTERS, TOO_LONG, BadRow, Item, Origin, Reading, Source, listed
from anytune.data.readers.values import (
    Classes,
    by_question,
    classes_in_features,
    classes_in_schema,
    plain_row,
    with_class_names,
)
from anytune.errors import InputError, first_line

BATCH_ROWS = 256
# UTF-8 takes up to four bytes a character.
_MOST_BYTES = 4 * MOST_CHARACTERS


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


def read_arrow_file(file: DataFile, kind: str, classes: Classes) -> Iterator[Item]:
    """`kind` is "Parquet" or "Arrow"."""
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"Data file '{file.name}' is {kind}, which needs pyarrow. Run: pip install 'anytune[parquet]'"
        ) from error
    with file.seekable() as stream, _reading_arrow(file.name, kind):
        if kind == "Parquet":
            # Without a buffer, and reading ahead, it would hold whole row groups.
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
                if group.total_byte_size > _MOST_BYTES * group.num_rows:
                    check_expansion(file.name, file.path.stat().st_size, group.total_byte_size)
            batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
        elif file.start(6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        yield from rows_of_batches(f"{file.name}, row", batches, classes)


@contextlib.contextmanager
def _reading_arrow(name: str, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"Data file '{name}' cannot be read as {kind}: {first_line(error)}. Copy or export it again."
        ) from error


def rows_of_batches(place: str, batches: Iterable[Any], classes: Classes) -> Iterator[Item]:
    """A batch is a record batch or a table. `classes` win over the class names in its schema."""
    number = 0
    for batch in batches:
        # Damaged offsets would otherwise be followed out of their buffers.
        batch.validate(full=True)
        refuse_repeated_columns(place.removesuffix(", row"), batch.schema.names)
        if not number:
            classes = {**classes_in_schema(batch.schema), **classes}
        tidiers = {field.name: _tidier(field.type) for field in batch.schema}
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for fields in _as_python(batch.slice(start, BATCH_ROWS), tidiers):
                number += 1
                origin = Origin(place, number)
                row = BadRow(origin, fields) if isinstance(fields, str) else plain_row(origin, fields)
                yield with_class_names(row, classes)


def refuse_repeated_columns(name: str, columns: Iterable[object]) -> None:
    if repeated := [column for column, count in Counter(map(str, columns)).items() if count > 1]:
        raise InputError(f"Data '{name}' has the same column name twice: {listed(repeated)}. Rename or remove one.")


def _as_python(batch: Any, tidiers: dict[str, Callable[[Any], Any]]) -> Iterator[dict[str, Any] | str]:
    """Each row, or the reason why it cannot be read. A batch that fails is tried row by row."""
    reason = TOO_LONG
    if batch.nbytes <= _MOST_BYTES:
        try:
            rows = [{name: tidiers[name](value) for name, value in row.items()} for row in batch.to_pylist()]
        except (*DECODING_ERRORS, OverflowError, KeyError) as error:
            is_ours = isinstance(error, DECODING_ERRORS[1:])
            reason = (
                reason_for(error) if is_ours else f"a value cannot be read ({first_line(error)}). Mend or remove it"
            )
        else:
            yield from rows
            return
    if batch.num_rows == 1:
        yield reason
        return
    for index in range(batch.num_rows):
        yield from _as_python(batch.slice(index, 1), tidiers)


def _tidier(kind: Any) -> Callable[[Any], Any]:
    """Undoes what storing under one schema did to values of an Arrow type."""
    tidy = _tidier_of_values(kind)
    return lambda value: None if value is None else tidy(value)


def _tidier_of_values(kind: Any) -> Callable[[Any], Any]:
    import numpy
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        # Nulls in here are the owner's.
        return DECODER.decode
    if types.is_struct(kind):
        fields = {field.name: _tidier(field.type) for field in kind}
        return lambda value: {name: fields[name](member) for name, member in value.items() if member is not None}
    if types.is_map(kind):
        item = _tidier(kind.item_type)
        return lambda pairs: {key: item(member) for key, member in pairs}
    if hasattr(kind, "value_field"):
        element = _tidier(kind.value_type)
        return lambda values: [element(member) for member in values]
    return numpy.float32 if types.is_float32(kind) else lambda value: value
