"""Writes rows, one at a time, as CSV, JSON Lines, Excel or Parquet."""

import csv
import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.data.readers.rows import ArrowRow, Origin, Row, ShownValue, WrittenFloat
from anytune.errors import InputError
from anytune.notices import printable

Write = Callable[[Row], None]
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS = (1 << 20) - 1, 1 << 14, 32_767
_TOO_LONG = f"a cell has more than the {_EXCEL_CHARACTERS:,} characters that Excel holds."
# A row group ends at either limit, so that rows with images do not fill the memory.
_PARQUET_ROWS, _PARQUET_CHARACTERS = 4096, 64 << 20
# Characters that XML cannot hold, and text that Excel would take for the escape of one.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# A spreadsheet computes a cell that starts so, unless it is just a number.
_FORMULA = re.compile(r"(?![-+][\d.,]*\d\Z)\s*[-+=@\uff0b\uff0d\uff1d\uff20]")


class CellTooLongError(InputError):
    """A row cannot be written whole in the file's format."""


@dataclass
class Table:
    """What a writer has to know of all the rows beforehand."""

    # The columns in order, each with the types of its values.
    columns: dict[str, set[type]] = field(default_factory=dict)
    rows: int = 0
    # The first row with more characters in a cell than Excel's limit.
    too_long: Origin | None = None
    # The columns that hold a model's text.
    generated: Collection[str] = ()
    # The Arrow schema and the class names, if all rows have the same. Those columns then keep their types.
    arrow_types: tuple[Any, Mapping[str, Any]] | None = None
    # Excel reads a CSV file as UTF-8 only if it has a byte-order mark.
    has_bom: bool = False

    def add(self, row: Row) -> None:
        types = (row.stored.schema, row.classes) if isinstance(row, ArrowRow) else None
        self.arrow_types = types if not self.rows or types == self.arrow_types else None
        self.rows += 1
        for name, value in row.fields.items():
            self.columns.setdefault(name, set()).add(_type_of(value))
            if self.too_long is None and len(_as_excel_text(value)) > _EXCEL_CHARACTERS:
                self.too_long = row.origin


def _stored(value: Any) -> Any:
    """A workbook's value in place of the text that shows it, which may be rounded. A date or a time stays text."""
    if not isinstance(value, ShownValue):
        return value
    return value.value if isinstance(value.value, int | float) else str(value.value).removesuffix(" 00:00:00")


def _type_of(value: Any) -> type:
    """`object` stands for anything that a column of one plain type could not hold."""
    value = _stored(value)
    kind = next((x for x in (bool, int, float, str, type(None)) if isinstance(value, x)), object)
    is_large = kind is int and abs(value) >= 1 << 63
    return object if is_large or (kind is str and re.search("[\ud800-\udfff]", value)) else kind


def _as_json(value: Any, is_ascii: bool = False) -> str:
    """Like `json.dumps`, but a number keeps its spelling."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_json(k, is_ascii)}: {_as_json(x, is_ascii)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_as_json(x, is_ascii) for x in value) + "]"
    if isinstance(value, WrittenFloat):
        # JSON has no infinity.
        return value.written if value.written[-1].isdigit() else json.dumps(value.written)
    return json.dumps(_stored(value), ensure_ascii=is_ascii)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else _as_json(value)


def _as_excel_text(value: Any) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(value))


def as_json_line(values: Mapping[str, Any]) -> bytes:
    """Text in any script stays readable, unless it has characters that a terminal or a line reader would act on."""
    text = _as_json(values)
    is_safe = printable(text) == text and len(text.splitlines()) == 1
    return (text if is_safe else _as_json(values, is_ascii=True)).encode("utf-8") + b"\n"


@contextmanager
def _json_lines(path: Path, table: Table) -> Iterator[Write]:
    def write(row: Row) -> None:
        file.write(as_json_line(row.fields))
        file.flush()

    with path.open("wb") as file:
        yield write


@contextmanager
def _csv(path: Path, table: Table) -> Iterator[Write]:
    def write(row: Row) -> None:
        cells = ((name, _as_text(row.fields.get(name))) for name in table.columns)
        writer.writerow(
            f"'{text}" if name in table.generated and _FORMULA.match(text) else text for name, text in cells
        )
        file.flush()

    with path.open(
        "w", encoding="utf-8-sig" if table.has_bom else "utf-8", errors="backslashreplace", newline=""
    ) as file:
        # Every cell is quoted, so that a spreadsheet whose separator is another one cannot cut a text into formulas.
        writer = csv.writer(file, "excel-tab" if path.suffix.lower() == ".tsv" else "excel", quoting=csv.QUOTE_ALL)
        writer.writerow(table.columns)
        yield write


@contextmanager
def _excel(path: Path, table: Table) -> Iterator[Write]:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell_of(value: Any) -> Any:
        if isinstance(value, ShownValue):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        # Excel keeps 15 digits of a number.
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
            return float(value) if isinstance(value, float) else value
        if len(text := _as_excel_text(value)) > _EXCEL_CHARACTERS:
            raise CellTooLongError(_TOO_LONG)
        cell = WriteOnlyCell(sheet, text)
        # openpyxl would otherwise store "=1+1" as a formula, and "#N/A" as an error.
        cell.data_type = "s"
        return cell

    with path.open("wb") as file:
        sheet = (book := Workbook(write_only=True)).create_sheet()
        sheet.append(list(map(cell_of, table.columns)))
        try:
            yield lambda row: sheet.append([cell_of(row.fields.get(name)) for name in table.columns])
        finally:
            book.save(file)


@contextmanager
def _parquet(path: Path, table: Table) -> Iterator[Write]:
    import pyarrow
    import pyarrow.parquet

    plain = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}
    schema = table.arrow_types[0] if table.arrow_types else pyarrow.schema([])
    try:
        pyarrow.parquet.write_table(schema.empty_table(), pyarrow.MockOutputStream())
    except pyarrow.ArrowNotImplementedError:
        # Arrow has types that Parquet lacks, such as an object without keys.
        schema = pyarrow.schema([])
    kept, rows, characters = len(schema), list[Row](), 0
    for name in [name for name in table.columns if name not in schema.names]:
        kind, *others = table.columns[name] - {type(None)} or {str}
        schema = schema.append(pyarrow.field(name, plain[kind] if kind in plain and not others else pyarrow.json_()))

    def flush() -> None:
        # Each slice is copied, since pyarrow cannot write a slice of the nested strings that polars makes.
        stored = [pyarrow.concat_batches([row.stored]) for row in rows if isinstance(row, ArrowRow)]
        columns = pyarrow.Table.from_batches(stored).columns if kept else []
        for column in list(schema)[kept:]:
            values = [_stored(row.fields.get(column.name)) for row in rows]
            if column.type not in plain.values():
                values = [None if x is None else _as_json(x, is_ascii=True) for x in values]
            columns.append(pyarrow.array(values, column.type))
        rows.clear()
        writer.write_table(pyarrow.table(columns, schema=schema))

    def write(row: Row) -> None:
        nonlocal characters
        characters = (characters if rows else 0) + len(_as_json(row.fields))
        rows.append(row)
        if len(rows) == _PARQUET_ROWS or characters >= _PARQUET_CHARACTERS:
            flush()

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        try:
            yield write
        finally:
            if rows:
                flush()


_WRITERS = {".csv": _csv, ".tsv": _csv, ".jsonl": _json_lines, ".xlsx": _excel, ".parquet": _parquet}


def check_writable(path: Path, table: Table) -> None:
    """Refuse a name whose ending is no format, or whose format cannot hold the table."""
    if (ending := path.suffix.lower()) not in _WRITERS:
        raise InputError(f"'{path}' should end in {', '.join(_WRITERS)}, which picks the format.")
    if ending == ".parquet" and importlib.util.find_spec("pyarrow") is None:
        raise InputError(f"'{path}' is Parquet, which needs pyarrow. Run: pip install 'anytune[parquet]'")
    if ending == ".xlsx" and (table.rows > _EXCEL_ROWS or len(table.columns) > _EXCEL_COLUMNS):
        raise InputError(f"A sheet holds {_EXCEL_ROWS:,} rows of {_EXCEL_COLUMNS:,} columns. Write .csv or .jsonl.")
    if ending == ".xlsx" and table.too_long:
        raise InputError(f"{table.too_long}: {_TOO_LONG} Write .csv or .jsonl.")


def writing_rows(path: Path, table: Table) -> AbstractContextManager[Write]:
    """Gives a function that writes a row. If an error ends the context, the file still has the rows so far."""
    return _WRITERS[path.suffix.lower()](path, table)
