"""The same rows, saved in every way that people and their programs save them."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from anytune.data.readers.rows import ReadOptions, Row, normalised
from anytune.data.readers.sources import find_sources

KNOWN = frozenset({"messages", "conversations", "prompt", "completion", "response", "text", "system", "tools"})
WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def read(*data, known=KNOWN, encoding=None, **keys):
    """Everything that the data yields, and the remarks."""
    remarks = []
    sources = find_sources(tuple(str(entry) if isinstance(entry, Path) else entry for entry in data), **keys)
    return [item for source in sources for item in source.read(ReadOptions(remarks.append, known, encoding))], remarks


def fields_of(*data, **keys):
    items, _ = read(*data, **keys)
    assert all(isinstance(item, Row) for item in items), items
    return [{normalised(name): value for name, value in item.fields.items()} for item in items]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def saved_ways(rows, folder):
    """Yields (name, path), where a name starts with its format. The first is the clean JSON Lines file.

    Give at least two rows, whose text Windows-1252 can hold. Rows that all have the same columns, of text alone,
    are also saved as CSV, TSV and Excel.
    """
    ways = [_json_lines(rows), _json(rows), _arrow(rows)]
    if all(row.keys() == rows[0].keys() and all(isinstance(cell, str) for cell in row.values()) for row in rows):
        grid = [list(rows[0]), *([row[name] for name in rows[0]] for row in rows)]
        ways += [_delimited(grid, "csv", ","), _delimited(grid, "tsv", "\t"), _excel(grid)]
    for way in ways:
        yield from _written(way, folder)
    write(folder / "parts" / "part2.jsonl", _lines(rows[:1]))
    write(folder / "parts" / "part10.json", json.dumps(rows[1:]))
    write(folder / "parts" / "README.md", "About the data")
    yield "folder: of parts", folder / "parts"
    yield "folder: by a glob", folder / "parts" / "part*"
    write(folder / "splits" / "train.jsonl", _lines(rows))
    write(folder / "splits" / "test.jsonl", _lines(rows[:1]))
    yield "folder: of splits", folder / "splits"


def saved_texts(text, folder):
    """Yields (name, path) for a text file. The first is the clean one."""
    return _written([*_as_bytes("txt", text), ("txt: Markdown", "md", text)], folder)


def _written(ways, folder):
    for index, (name, ending, content) in enumerate(ways):
        yield name, write(folder / f"{name.partition(':')[0]}-{index}.{ending}", content)


def _as_bytes(kind, text):
    yield f"{kind}: clean", kind, text
    for encoding in ("utf-8-sig", *WIDE_ENCODINGS, "cp1252"):
        yield f"{kind}: {encoding}", kind, text.encode(encoding)
    yield f"{kind}: CRLF", kind, text.replace("\n", "\r\n")
    yield f"{kind}: CR", kind, text.replace("\n", "\r")
    yield f"{kind}: mixed line ends", kind, text.replace("\n", "\r\n", 2)
    yield f"{kind}: UTF-16 and CRLF", kind, text.replace("\n", "\r\n").encode("utf-16")
    yield f"{kind}: gzip", f"{kind}.gz", gzip.compress(text.encode())
    yield f"{kind}: gzip of UTF-16, not so named", kind, gzip.compress(text.encode("utf-16"))
    yield f"{kind}: ending in capitals", kind.upper(), text


def _as_rows(kind, text):
    yield from _as_bytes(kind, text)
    yield f"{kind}: no last line end", kind, text.rstrip("\n")
    yield f"{kind}: blank lines around", kind, f"\n \n{text}\n\n"
    yield f"{kind}: Markdown fence", kind, f"```{kind}\n{text}```\n"
    yield f"{kind}: unknown ending", "dat", text


def _lines(rows, between="\n", **options):
    return between.join(json.dumps(row, ensure_ascii=False, **options) for row in rows) + "\n"


def _json_lines(rows):
    yield from _as_rows("jsonl", _lines(rows))
    yield "jsonl: escaped to ASCII", "jsonl", "".join(json.dumps(row) + "\n" for row in rows)
    yield "jsonl: empty lines", "jsonl", _lines(rows, "\n \n\n")
    yield "jsonl: joined files with marks", "jsonl", "\ufeff" + _lines(rows, "\n\ufeff")
    yield "jsonl: joined files without last line ends", "jsonl", _lines(rows, "")
    yield "jsonl: commas after rows", "jsonl", _lines(rows, ",\n")
    yield "jsonl: pretty-printed", "jsonl", _lines(rows, indent=2)
    yield "jsonl: an array", "jsonl", json.dumps(rows, indent=1)
    for ending in ("json", "txt", "csv"):
        yield f"jsonl: named .{ending}", ending, _lines(rows)


def _json(rows):
    yield from _as_rows("json", json.dumps(rows, indent=2, ensure_ascii=False) + "\n")
    yield "json: one line", "json", json.dumps(rows)
    yield "json: a row on each line", "json", "[\n" + _lines(rows, ",\n") + "]"
    yield "json: comma after the last row", "json", json.dumps(rows)[:-1] + ",]"
    yield "json: joined arrays", "json", _lines([rows[:1], rows[1:]])
    yield "json: wrapped", "json", json.dumps({"data": rows})
    yield "json: wrapped with details", "json", json.dumps({"tags": ["a"], "examples": rows, "size": 2}, indent=2)
    if all(row.keys() == rows[0].keys() for row in rows):
        yield "json: pandas' default", "json", pd.DataFrame(rows).to_json()


def _as_table(grid):
    header, first, *others = grid
    yield "header in capitals", [[name.upper() for name in header], first, *others]
    yield "spaces around names", [[f" {name.title()} " for name in header], first, *others]
    yield "a title above", [["Support answers, 2024"], [], *grid]
    yield "a padded title above", [["Support answers"] + [""] * len(header[1:]), *grid]
    yield "export details above", [["Exported by", "Ann"], ["Rows", "12"], [], *grid]
    yield "empty rows", [header, [], first, [""] * len(header), *others, [""] * len(header)]
    yield "empty last columns", [[*cells, "", ""] for cells in grid]
    yield "empty first column", [["", *cells] for cells in grid]
    yield "an unnamed index", [[str(number or ""), *cells] for number, cells in enumerate(grid)]
    yield "repeated header", [header, first, header, *others]
    yield "joined with columns reversed", [header, first, *(cells[::-1] for cells in (header, *others))]


def _table(grid, separator, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(grid)
    return text.getvalue()


def _delimited(grid, kind, separator):
    yield from _as_rows(kind, _table(grid, separator))
    for name, changed in _as_table(grid):
        yield f"{kind}: {name}", kind, _table(changed, separator)
    for other in ",;\t|".replace(separator, ""):
        yield f"{kind}: separated by {other!r}", kind, _table(grid, other)
    yield f"{kind}: sep= line", kind, "sep=;\n" + _table(grid, ";")
    quoted = [_table(part, separator, quoting=csv.QUOTE_ALL) for part in (grid, grid[:2], [grid[0], *grid[2:]])]
    yield f"{kind}: every cell quoted", kind, quoted[0]
    yield f"{kind}: joined files with marks", kind, f"\ufeff{quoted[1]}\ufeff{quoted[2]}"
    spaced = [(separator + " ").join(_table([[cell]], separator)[:-1] for cell in cells) for cells in grid]
    yield f"{kind}: a space after separators", kind, "\n".join(spaced)
    if len(grid[0]) > 1:
        yield f"{kind}: Excel's Unicode text", "txt", _table(grid, separator).replace("\n", "\r\n").encode("utf-16")


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for cells in grid:
            sheet.append(cells)
    return book_bytes(book)


def book_bytes(book):
    stored = io.BytesIO()
    book.save(stored)
    return stored.getvalue()


def _excel(grid):
    clean = workbook(Data=grid)
    yield "xlsx: clean", "xlsx", clean
    for name, changed in _as_table(grid):
        yield f"xlsx: {name}", "xlsx", workbook(Data=changed)
    numbers = [[int(cell) if cell.isdecimal() and cell[0] != "0" else cell for cell in cells] for cells in grid]
    yield "xlsx: numbers as numbers", "xlsx", workbook(Data=numbers)
    yield "xlsx: among notes and empty sheets", "xlsx", workbook(Notes=[["Ask Ann"]], Data=grid, Sheet3=[])
    yield "xlsx: gzip", "xlsx.gz", gzip.compress(clean)
    yield "xlsx: named .csv", "csv", clean


def parquet(table, **options):
    stored = io.BytesIO()
    pq.write_table(table, stored, **options)
    return stored.getvalue()


def _arrow(rows):
    table = pa.Table.from_struct_array(pa.array(rows))
    yield "parquet: clean", "parquet", parquet(table)
    yield "parquet: small zstd groups", "parquet", parquet(table, row_group_size=1, compression="zstd")
    yield "parquet: gzip", "parquet.gz", gzip.compress(parquet(table))
    yield "parquet: unknown ending", "bin", parquet(table)
    for name, new in (("file", pa.ipc.new_file), ("stream", pa.ipc.new_stream)):
        stored = io.BytesIO()
        with new(stored, table.schema) as writer:
            writer.write(table)
        yield f"arrow: {name}", "arrow", stored.getvalue()
