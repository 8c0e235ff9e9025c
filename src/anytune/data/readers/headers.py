"""From a grid of cells, as CSV files and sheets are, to rows under their header."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from anytune.data.readers.rows import BadRow, Origin, Reading, Row, listed, plain_name
from anytune.errors import InputError

# The header is looked for among this many rows.
TOP_ROWS = 50
_LONGEST_NAME = 200


class Record(NamedTuple):
    number: int
    cells: list[str]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def known_count(cells: Sequence[str], known: frozenset[str]) -> int:
    return len(known.intersection(plain_name(cell) for cell in cells if len(cell) <= _LONGEST_NAME))


def find_header(top: Sequence[Sequence[str]], known: frozenset[str]) -> int | None:
    """The header's index among the first rows, or None if they are all empty."""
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
        # So is a line such as "User,Bob", if an empty row sets it apart from a row of several known names.
        follows_notes = best_count == 1 and not widths[index - 1] and count == widths[index]
        if count > best_count and is_plausible and (best is None or widths[index] > widths[best] or follows_notes):
            best, best_count = index, count
    if best is not None:
        return best
    usual = Counter(filter(None, widths)).most_common(1)[0][0]
    return next(index for index, width in enumerate(widths) if width >= min(usual, 2))


def rows_under_header(
    name: str, unit: str, records: Iterable[Record | BadRow], reading: Reading, *, is_ragged: bool = False
) -> Iterator[Row | BadRow]:
    """`unit` is "line" or "row". A ragged grid leaves out the empty cells at the end of a row."""
    place = f"{name}, {unit}"
    records = itertools.dropwhile(lambda record: isinstance(record, Record) and not filled(record.cells), records)
    top = list(itertools.islice(records, TOP_ROWS))
    index = find_header([record.cells if isinstance(record, Record) else [] for record in top], reading.known_columns)
    for record in top[:index]:
        if isinstance(record, BadRow):
            raise InputError(f"{record.origin}: {record.reason}.")
    if index is None:
        return
    header = top[index]
    assert isinstance(header, Record)
    names = _names(header.cells, Origin(place, header.number), reading.known_columns)
    if titles := [record for record in top[:index] if isinstance(record, Record) and filled(record.cells)]:
        starts = listed(next(cell for cell in title.cells if cell.strip()) for title in titles)
        reading.remark(f"{place} {header.number} is the header. What stands above it was passed over: {starts}.")
    below = itertools.chain(top[index + 1 :], records)
    yield from _rows(place, names, below, reading, is_ragged)


def _names(cells: Sequence[str], origin: Origin, known: frozenset[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if not known_count(names, known) and any(map(_looks_like_data, names)):
        raise InputError(
            f"{origin}: there seems to be no header, since the table starts with {listed(names)}. "
            "Add a first row that names the columns, or name these with --columns if they are its names."
        )
    counts = Counter(plain_name(name) for name in names if name)
    if repeated := [name for name in names if name and counts[plain_name(name)] > 1]:
        raise InputError(f"{origin}: the header has the same name twice: {listed(repeated)}. Rename or remove one.")
    return names


def _looks_like_data(cell: str) -> bool:
    return len(cell.split()) > 5 or len(cell) > 60 or bool(re.fullmatch(r"[-+]?[\d.,]+|.*\w{4}[.?!]", cell))


def _rows(
    place: str, names: list[str], records: Iterable[Record | BadRow], reading: Reading, is_ragged: bool
) -> Iterator[Row | BadRow]:
    width = len(names)
    plain_names = sorted(plain_name(name) for name in names if name)
    longest = max(map(len, names)) + 4
    has_repeated = has_index = False
    for record in records:
        if isinstance(record, BadRow):
            yield record
            continue
        origin, cells = Origin(place, record.number), record.cells
        if not any(map(str.strip, cells)):
            continue
        if max(map(len, cells)) <= longest and sorted(filter(None, map(plain_name, cells))) == plain_names:
            if not has_repeated:
                reading.remark(f"{origin} repeats the header, as joined files do. Such rows were passed over.")
            # The next file may have its columns in another order.
            spelled = {plain_name(name): name for name in names}
            names = [spelled.get(plain_name(cell), "") for cell in cells]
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
                if len(unnamed.get(1, "").split()) == 1:
                    if not has_index:
                        reading.remark(f"{origin} starts with an index, in a column with no name. It was passed over.")
                    has_index = bool(unnamed.pop(1))
                fields = {f"column {at}": cell for at, cell in unnamed.items()} | fields
            yield Row(origin, fields)
