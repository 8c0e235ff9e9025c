"""CSV and TSV."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from anytune.data.readers.decoding import BOM, DAMAGED, is_damaged, lines_of, with_line_feeds
from anytune.data.readers.dialects import Dialect, find_dialect, large_cells
from anytune.data.readers.headers import Record, rows_under_header
from anytune.data.readers.rows import MOST_CHARACTERS, TOO_LONG, BadRow, Origin, Reading, Row
from anytune.errors import InputError

_QUOTING = 'Put double quotes around the whole cell, and write each quote inside it twice ("")'
_BLANKS = " \t" + BOM


def read_delimited(name: str, head: str, rest: Iterable[str], reading: Reading, usual: str) -> Iterator[Row | BadRow]:
    dialect = find_dialect(head, reading.known_columns, usual)
    if not dialect.has_quoting:
        reading.remark(f"'{name}' does not quote its cells, so its double quotes were kept as text.")
    lines = lines_of(with_line_feeds(itertools.chain([head], rest)), _BLANKS + dialect.separator)
    records = _records(f"{name}, line", lines, dialect, reading, is_fenced=head.lstrip().startswith("```"))
    return rows_under_header(name, "line", records, reading)


def _records(
    place: str, lines: Iterator[tuple[int, str | None]], dialect: Dialect, reading: Reading, is_fenced: bool
) -> Iterator[Record | BadRow]:
    numbered = itertools.islice(lines, dialect.has_separator_line, None)
    is_doubted = False
    for number, line in numbered:
        if line is None:
            yield BadRow(Origin(place, number), TOO_LONG)
        elif "\n" in line:
            yield Record(number, [])
        elif line == "\x1a" or (is_fenced and line.startswith("```") and dialect.separator not in line):
            continue
        elif dialect.has_quoting and '"' in line:
            origin = Origin(place, number)
            record, taken = _quoted_record(origin, line, numbered, dialect)
            if _are_whole_rows(taken, dialect):
                # Prose may have a comma on each line, but seldom a tab.
                if dialect.separator == "\t":
                    raise _swallows(origin, taken)
                if not is_doubted:
                    reading.remark(
                        f"{origin} starts a quoted cell of {len(taken)} lines that each look like a row. "
                        "It was read as one cell; if they are rows, a quote is not closed."
                    )
                is_doubted = True
            yield record
        elif is_damaged(line):
            yield BadRow(Origin(place, number), DAMAGED)
        else:
            cells = line.split(dialect.separator)
            yield Record(number, [cell.lstrip(" ") for cell in cells] if dialect.has_spaces else cells)


def _quoted_record(
    origin: Origin, first: str, following: Iterator[tuple[int, str | None]], dialect: Dialect
) -> tuple[Record | BadRow, list[str]]:
    """The record and its lines, for which it takes from `following` while a quote is open."""
    taken = [first]

    def feed() -> Iterator[str]:
        size = len(first)
        yield first + "\n"
        for _, line in following:
            size += 1 + (MOST_CHARACTERS if line is None else len(line))
            if line is None or size > MOST_CHARACTERS:
                raise InputError(f"{origin}: a quote is not closed, or {TOO_LONG}.")
            taken.append(line)
            yield line + "\n"

    reader = csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.has_spaces, strict=True)
    try:
        with large_cells():
            cells = next(reader)
    except csv.Error as error:
        if len(taken) > 1:
            # Which of these lines start rows cannot be known, so none after them can be trusted.
            raise _swallows(origin, taken) from error
        cells = first.split("\t")
        if dialect.separator != "\t" or len(cells) != dialect.width:
            return BadRow(origin, f"a cell starts with a quote that is not closed at its end. {_QUOTING}"), taken
    return BadRow(origin, DAMAGED) if any(map(is_damaged, taken)) else Record(origin.number, cells), taken


def _are_whole_rows(lines: list[str], dialect: Dialect) -> bool:
    """Two stray quotes make one valid cell of the rows between them."""
    # A quote alone at a line's edge belongs to a cell that starts or ends with a line end.
    if len(lines) == 1 or dialect.width == 1 or lines[0].endswith('"') or lines[-1].startswith('"'):
        return False
    is_prose = not dialect.has_spaces and any(dialect.separator + " " in line for line in lines)
    return not is_prose and all(line.count(dialect.separator) == dialect.width - 1 for line in lines)


def _swallows(origin: Origin, lines: list[str]) -> InputError:
    last = origin.number + "\n".join(lines).count("\n")
    return InputError(
        f"{origin}: a quote opens a cell and is not closed properly, so it takes in the rows down to line "
        f"{last}. {_QUOTING}."
    )
