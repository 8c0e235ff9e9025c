"""Finds how a text table separates and quotes its cells, from its first megabyte."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from anytune.data.readers.headers import TOP_ROWS, filled, find_header, known_count
from anytune.data.readers.rows import MOST_CHARACTERS

# Excel leaves commas unquoted in a lone column where its separator is the semicolon, so nothing may cut those.
NO_SEPARATOR = "\udc80"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w\n"])"?[,;\t ]*\n', re.IGNORECASE)
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Dialect:
    separator: str
    has_separator_line: bool
    # As in `prompt, response`.
    has_spaces: bool
    # False for a tab-separated file whose quotes are part of its text.
    has_quoting: bool
    width: int
    known_names: int


@contextlib.contextmanager
def large_cells() -> Iterator[None]:
    """The csv module's limit is the whole process's, so it is put back."""
    before = csv.field_size_limit(2 * MOST_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def find_dialect(head: str, known: frozenset[str], usual: str = ",") -> Dialect:
    """`usual` wins where nothing tells separators apart."""
    head = head.replace("\r\n", "\n").replace("\r", "\n")
    declared = _SEPARATOR_LINE.match(head)
    text = head[declared.end() if declared else 0 :].lstrip("\n")
    separators = declared[1] if declared else usual + ",;\t|".replace(usual, "")
    tried = [_try(text, separator, known, bool(declared)) for separator in separators]
    return max(tried, key=lambda pair: pair[0])[1]


def _try(text: str, separator: str, known: frozenset[str], is_declared: bool) -> tuple[tuple[int, float], Dialect]:
    lines = io.StringIO(text).readlines()
    with large_cells():
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        numbered = [(cells, reader.line_num) for cells in itertools.islice(reader, TOP_ROWS)]
    top = [cells for cells, _ in numbered]
    index = find_header(top, known)
    if index is None:
        return (0, 0.0), Dialect(separator, is_declared, False, True, 1, 0)
    width, count = len(top[index]), known_count(top[index], known)
    if width == 1:
        return (count, 0.5), Dialect(NO_SEPARATOR, is_declared, False, True, 1, count)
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
