"""Parquet and Arrow, a batch at a time."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anytune.data.readers.class_labels import Classes, classes_in_schema, with_class_names
from anytune.data.readers.json_values import DECODER, DECODING_ERRORS, reason_for
from anytune.data.readers.plain import plain_row
from anytune.data.readers.rows import MOST_CHARACTERS, TOO_LONG, BadRow, Item, Origin, listed
from anytune.data.readers.streams import DataFile, check_expansion
from anytune.errors import InputError, first_line

BATCH_ROWS = 256
# UTF-8 takes up to four bytes a character.
_MOST_BYTES = 4 * MOST_CHARACTERS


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
