"""Reads CSV and TSV, and turns any grid of cells into rows under its header, a workbook's sheet included.

The csv module parses the cells. This module finds the separator and the header, and names the line of a broken row.
"""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anytune.data.readers.decoding import BOM, DAMAGED, is_damaged, lines_of, with_line_feeds
from anytune.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Origin, ReadOptions, Row, normalised, quoted
from anytune.errors import InputError

# The header is looked for among this many rows.
TOP_ROWS = 50
_LONGEST_NAME = 200

# For a table of one column, whose commas Excel leaves unquoted if its own separator is the semicolon.
_NO_SEPARATOR = "\udc80"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w\n"])"?[,;\t ]*\n', re.IGNORECASE)
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')

_QUOTING = 'Put double quotes around the whole cell, and write each quote inside it twice ("")'
_BLANKS = " \t" + BOM


class Record(NamedTuple):
    """A line or a sheet's row, with its number."""

    number: int
    cells: list[str]


def filled(cells: Sequence[str]) -> int:
    """The number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def known_count(cells: Sequence[str], known: frozenset[str]) -> int:
    """The number of known column names among these cells."""
    return len(known.intersection(normalised(cell) for cell in cells if len(cell) <= _LONGEST_NAME))


def _find_header(top: Sequence[Sequence[str]], known: frozenset[str]) -> int | None:
    """The index of the header among a table's first rows, or None if they are all empty."""
    widths = [filled(cells) for cells in top]
    if not any(widths):
        return None
    best, best_count = None, 0
    for index, cells in enumerate(top):
        count = known_count(cells, known)
        # One known word may be a value, such as the label "question", unless what is above it looks like a title.
        is_below_title = max(widths[:index], default=0) < max(widths[index], 2) or not widths[index - 1]
        is_plausible = (
            count > 1 or not any(widths[:index]) or (is_below_title and not any(map(_looks_like_data, cells)))
        )
        # A line such as "User,Bob" is a title too, if an empty row sets it apart from a row of several known names.
        follows_notes = best_count == 1 and not widths[index - 1] and count == widths[index]
        if count > best_count and is_plausible and (best is None or widths[index] > widths[best] or follows_notes):
            best, best_count = index, count
    if best is not None:
        return best
    usual = Counter(filter(None, widths)).most_common(1)[0][0]
    return next(index for index, width in enumerate(widths) if width >= min(usual, 2))


def rows_under_header(
    name: str, unit: str, records: Iterable[Record | BadRow], options: ReadOptions, *, is_ragged: bool = False
) -> Iterator[Row | BadRow]:
    """Finds the header, and yields the rows below it. `unit` is "line" or "row".

    A ragged grid, such as a sheet, leaves out the empty cells at the end of a row.
    """
    place = f"{name}, {unit}"
    records = itertools.dropwhile(lambda record: isinstance(record, Record) and not filled(record.cells), records)
    top = list(itertools.islice(records, TOP_ROWS))
    index = _find_header([record.cells if isinstance(record, Record) else [] for record in top], options.known_columns)
    for record in top[:index]:
        if isinstance(record, BadRow):
            raise InputError(f"{record.origin}: {record.reason}.")
    if index is None:
        return
    header = top[index]
    assert isinstance(header, Record)
    names = _column_names(header.cells, Origin(place, header.number), options.known_columns)
    if titles := [record for record in top[:index] if isinstance(record, Record) and filled(record.cells)]:
        starts = quoted(next(cell for cell in title.cells if cell.strip()) for title in titles)
        options.remark(f"{place} {header.number} is the header. What stands above it was passed over: {starts}.")
    below = itertools.chain(top[index + 1 :], records)
    yield from _rows(place, names, below, options, is_ragged)


def _column_names(cells: Sequence[str], origin: Origin, known: frozenset[str]) -> list[str]:
    """The column names in a header. Refuses a row of data, and a name that occurs twice."""
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if not known_count(names, known) and any(map(_looks_like_data, names)):
        raise InputError(
            f"{origin}: there seems to be no header, since the table starts with {quoted(names)}. "
            "Add a first row that names the columns, or name these with --columns if they are its names."
        )
    counts = Counter(normalised(name) for name in names if name)
    if repeated := [name for name in names if name and counts[normalised(name)] > 1]:
        raise InputError(f"{origin}: the header has the same name twice: {quoted(repeated)}. Rename or remove one.")
    return names


def _looks_like_data(cell: str) -> bool:
    return len(cell.split()) > 5 or len(cell) > 60 or bool(re.fullmatch(r"[-+]?[\d.,]+|.*\w{4}[.?!]", cell))


def _rows(
    place: str, names: list[str], records: Iterable[Record | BadRow], options: ReadOptions, is_ragged: bool
) -> Iterator[Row | BadRow]:
    width = len(names)
    plain_names = sorted(normalised(name) for name in names if name)
    longest = max(map(len, names)) + 4
    has_repeated = has_index = False
    blanks = 0
    for record in records:
        if isinstance(record, BadRow):
            yield record
            continue
        origin, cells = Origin(place, record.number), record.cells
        if not any(map(str.strip, cells)):
            # An empty line between rows of several cells is no row.
            blanks += options.keeps_all and (is_ragged or len(cells) == width)
            continue
        for number in range(record.number - blanks, record.number):
            yield Row(Origin(place, number), dict.fromkeys(filter(None, names), ""))
        blanks = 0
        if max(map(len, cells)) <= longest and sorted(filter(None, map(normalised, cells))) == plain_names:
            if not has_repeated:
                options.remark(f"{origin} repeats the header, as joined files do. Such rows were passed over.")
            # The next file may have its columns in another order.
            spelled = {normalised(name): name for name in names}
            names = [spelled.get(normalised(cell), "") for cell in cells]
            while not names[-1]:
                names.pop()
            has_repeated, width = True, len(names)
        elif len(cells) > width and filled(cells[width:]):
            fix = "Name its column" if is_ragged else "Put double quotes around each cell that holds the separator"
            yield BadRow(origin, f"the row has more cells than the header's {width}. {fix}")
        elif len(cells) < width and not is_ragged:
            fix = "Add the missing ones, or put double quotes around a cell that holds a line end"
            yield BadRow(origin, f"the row has only {len(cells)} of the header's {width} cells. {fix}")
        else:
            fields = dict(itertools.zip_longest(names, cells[:width], fillvalue=""))
            if fields.pop("", None) is not None:
                # A data frame saves its index first, under no name. Any other column may be wanted, so it gets one.
                unnamed = {at: x for at, x in enumerate(cells[:width], start=1) if x.strip() and not names[at - 1]}
                if len(unnamed.get(1, "").split()) == 1 and options.keeps_all:
                    fields = {"": unnamed.pop(1)} | fields
                elif len(unnamed.get(1, "").split()) == 1:
                    if not has_index:
                        options.remark(f"{origin} starts with an index, in a column with no name. It was passed over.")
                    has_index = bool(unnamed.pop(1))
                fields = {f"column {at}": cell for at, cell in unnamed.items()} | fields
            yield Row(origin, fields)


@dataclass(frozen=True)
class Dialect:
    """How a text table separates and quotes its cells."""

    separator: str
    # Whether the file starts with Excel's `sep=` line.
    has_separator_line: bool
    # Whether a space follows each separator, as in `prompt, response`.
    has_spaces: bool
    # False for a tab-separated file whose quotes are part of its text.
    has_quoting: bool
    width: int
    known_names: int


@contextlib.contextmanager
def _large_cells() -> Iterator[None]:
    """Raises the csv module's limit on a cell, and restores it, since it holds for the whole process."""
    before = csv.field_size_limit(2 * MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def find_dialect(head: str, known: frozenset[str], usual: str = ",") -> Dialect:
    """Finds a table's dialect from its first megabyte. `usual` is the separator that wins a tie."""
    head = head.replace("\r\n", "\n").replace("\r", "\n")
    declared = _SEPARATOR_LINE.match(head)
    text = head[declared.end() if declared else 0 :].lstrip("\n")
    separators = declared[1] if declared else usual + ",;\t|".replace(usual, "")
    tried = [_score_separator(text, separator, known, bool(declared)) for separator in separators]
    return max(tried, key=lambda pair: pair[0])[1]


def _score_separator(
    text: str, separator: str, known: frozenset[str], is_declared: bool
) -> tuple[tuple[int, float], Dialect]:
    """Reads the text with one separator, and scores it by its known names and then by how even its rows are."""
    lines = io.StringIO(text).readlines()
    with _large_cells():
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        numbered = [(cells, reader.line_num) for cells in itertools.islice(reader, TOP_ROWS)]
    top = [cells for cells, _ in numbered]
    index = _find_header(top, known)
    if index is None:
        return (0, 0.0), Dialect(separator, is_declared, False, True, 1, 0)
    width, count = len(top[index]), known_count(top[index], known)
    if width == 1:
        return (count, 0.5), Dialect(_NO_SEPARATOR, is_declared, False, True, 1, count)
    widths = [len(cells) for cells in top[index:] if filled(cells)]
    table = lines[numbered[index][1] - 1 :]
    spaces = table[0].rstrip(separator + " \n").count(separator + " ")
    has_spaces = spaces > 0 and spaces >= filled(top[index]) - 1
    has_quoting = separator != "\t" or not _has_bare_quotes(table, width)
    evenness = widths.count(width) / len(widths)
    return (count, 0.4 + evenness), Dialect(separator, is_declared, has_spaces, has_quoting, width, count)


def _has_bare_quotes(lines: list[str], width: int) -> bool:
    """Whether each line is a whole row, and some cell has a quote that no quoting writer would leave."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    # The last line may be cut off.
    if len(rows[-1]) < width and not lines[-1].endswith("\n"):
        rows.pop()
    cells = itertools.chain.from_iterable(rows)
    return all(len(row) == width for row in rows) and any(
        '"' in cell and not _WELL_QUOTED.fullmatch(cell.strip(" \ufeff")) for cell in cells
    )


def read_delimited(
    name: str, head: str, rest: Iterable[str], options: ReadOptions, usual: str
) -> Iterator[Row | BadRow]:
    """Reads a CSV or TSV file whose text is `head` and then `rest`."""
    dialect = find_dialect(head, options.known_columns, usual)
    if not dialect.has_quoting:
        options.remark(f"'{name}' does not quote its cells, so its double quotes were kept as text.")
    lines = lines_of(with_line_feeds(itertools.chain([head], rest)), _BLANKS + dialect.separator)
    records = _records(f"{name}, line", lines, dialect, options, is_fenced=head.lstrip().startswith("```"))
    return rows_under_header(name, "line", records, options)


def _records(
    place: str, lines: Iterator[tuple[int, str | None]], dialect: Dialect, options: ReadOptions, is_fenced: bool
) -> Iterator[Record | BadRow]:
    numbered = itertools.islice(lines, 1 if dialect.has_separator_line else 0, None)
    has_remarked = False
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
                    raise _unclosed_quote(origin, taken)
                if not has_remarked:
                    options.remark(
                        f"{origin} starts a quoted cell of {len(taken)} lines that each look like a row. "
                        "It was read as one cell; if they are rows, a quote is not closed."
                    )
                has_remarked = True
            yield record
        elif is_damaged(line):
            yield BadRow(Origin(place, number), DAMAGED)
        else:
            cells = line.split(dialect.separator)
            yield Record(number, [cell.lstrip(" ") for cell in cells] if dialect.has_spaces else cells)


def _quoted_record(
    origin: Origin, first: str, following: Iterator[tuple[int, str | None]], dialect: Dialect
) -> tuple[Record | BadRow, list[str]]:
    """Parses a line with quotes, and further lines while a quote is open. Returns the record and its lines."""
    taken = [first]

    def feed() -> Iterator[str]:
        size = len(first)
        yield first + "\n"
        for _, line in following:
            size += 1 + (MAX_ROW_CHARACTERS if line is None else len(line))
            if line is None or size > MAX_ROW_CHARACTERS:
                raise InputError(f"{origin}: a quote is not closed, or {TOO_LONG}.")
            taken.append(line)
            yield line + "\n"

    reader = csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.has_spaces, strict=True)
    try:
        with _large_cells():
            cells = next(reader)
    except csv.Error as error:
        if len(taken) > 1:
            # Which of these lines start rows cannot be known, so none after them can be trusted.
            raise _unclosed_quote(origin, taken) from error
        cells = first.split("\t")
        if dialect.separator != "\t" or len(cells) != dialect.width:
            return BadRow(origin, f"a cell starts with a quote that is not closed at its end. {_QUOTING}"), taken
    return BadRow(origin, DAMAGED) if any(map(is_damaged, taken)) else Record(origin.number, cells), taken


def _are_whole_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether each line of a quoted cell looks like a row. Two stray quotes make one cell of the rows between."""
    # A quote alone at a line's edge belongs to a cell that starts or ends with a line end.
    if len(lines) == 1 or dialect.width == 1 or lines[0].endswith('"') or lines[-1].startswith('"'):
        return False
    is_prose = not dialect.has_spaces and any(dialect.separator + " " in line for line in lines)
    return not is_prose and all(line.count(dialect.separator) == dialect.width - 1 for line in lines)


def _unclosed_quote(origin: Origin, lines: list[str]) -> InputError:
    last = origin.number + "\n".join(lines).count("\n")
    return InputError(
        f"{origin}: a quote opens a cell and is not closed properly, so it takes in the rows down to line "
        f"{last}. {_QUOTING}."
    )
