"""Excel workbooks."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Generator, Iterator
from typing import Any

import openpyxl

from anytune.data.readers.cell_text import cell_text
from anytune.data.readers.headers import TOP_ROWS, Record, filled, known_count, rows_under_header
from anytune.data.readers.rows import MOST_CHARACTERS, TOO_LONG, BadRow, Origin, Reading, Row, listed, plain_name
from anytune.data.readers.splits import Request, choose_split, kind_of_split
from anytune.data.readers.streams import DataFile, check_expansion
from anytune.errors import InputError, did_you_mean, first_line

_MOST_SHEET_ROWS = 1 << 20


def read_workbook(file: DataFile, request: Request, reading: Reading) -> Iterator[Row | BadRow]:
    with _workbook(file, with_formulas=False) as book:
        title = _choose_sheet(file.name, book, request, reading)
        name = f"{file.name}, sheet '{title}'" if len(book.worksheets) > 1 else file.name
        with contextlib.closing(_formula_cells(file, title)) as formulas:
            records = _records(name, _cells(file.name, book[title]), formulas)
            yield from rows_under_header(name, "row", records, reading, is_ragged=True)


@contextlib.contextmanager
def _reading_excel(name: str) -> Iterator[None]:
    try:
        # openpyxl warns of what it would lose on saving.
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, in the XML parser or anywhere in openpyxl.
        raise InputError(
            f"Data file '{name}' cannot be read as an Excel workbook: {first_line(error)}. "
            "Save it again as .xlsx or CSV; if it is a zip archive, unpack it."
        ) from error


@contextlib.contextmanager
def _workbook(file: DataFile, with_formulas: bool) -> Iterator[Any]:
    with file.seekable() as stream:
        with _reading_excel(file.name):
            with zipfile.ZipFile(stream) as archive:
                for member in archive.infolist():
                    check_expansion(file.name, member.compress_size, member.file_size)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=not with_formulas, keep_links=False)
        with contextlib.closing(book):
            yield book


def _cells(name: str, sheet: Any) -> Iterator[list[tuple[str, str | None]]]:
    """Each cell's type and text. The text is None for a cell that is stored without a value."""
    # Some programs record too small a size, which would cut rows off.
    sheet.reset_dimensions()
    rows = itertools.islice(sheet.iter_rows(), _MOST_SHEET_ROWS + 1)
    count = 0
    while True:
        with _reading_excel(name):
            batch = [list(map(_typed_text, cells)) for cells in itertools.islice(rows, TOP_ROWS)]
            count += len(batch)
            if count > _MOST_SHEET_ROWS:
                raise ValueError("a sheet has more rows than Excel allows")
        if not batch:
            return
        yield from batch


def _typed_text(cell: Any) -> tuple[str, str | None]:
    is_stored_empty = cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
    return cell.data_type, None if is_stored_empty else cell_text(cell.value, cell.number_format or "General")


def _formula_cells(file: DataFile, title: str) -> Generator[tuple[int, list[bool]], None, None]:
    """A second reading of the sheet, which starts only if a cell has no value."""
    with _workbook(file, with_formulas=True) as book:
        for number, cells in enumerate(_cells(file.name, book[title]), start=1):
            yield number, [kind == "f" for kind, _ in cells]


def _records(
    name: str, rows: Iterator[list[tuple[str, str | None]]], formulas: Iterator[tuple[int, list[bool]]]
) -> Iterator[Record | BadRow]:
    for number, cells in enumerate(rows, start=1):
        origin = Origin(f"{name}, row", number)
        texts = [text or "" for _, text in cells]
        if any(text is None for _, text in cells):
            is_formula = next((flags for at, flags in formulas if at == number), [])
            if any(flag and text is None for flag, (_, text) in zip(is_formula, cells, strict=False)):
                yield BadRow(origin, "a formula has no saved result. Open the workbook in Excel and save it")
                continue
        yield BadRow(origin, TOO_LONG) if sum(map(len, texts)) > MOST_CHARACTERS else Record(number, texts)


def _choose_sheet(name: str, book: Any, request: Request, reading: Reading) -> str:
    titles: list[str] = [sheet.title for sheet in book.worksheets]
    named = [title for title in titles if request.subset and plain_name(title) == plain_name(request.subset)]
    if request.subset is not None and not request.held_out:
        if not named:
            hint = did_you_mean(request.subset, titles)
            raise InputError(f"Data file '{name}' has no sheet '{request.subset}', only {listed(titles)}.{hint}")
        return request.subset if request.subset in named else named[0]
    tops = {title: _top(name, book[title]) for title in titles if book[title].sheet_state == "visible"}
    used = [title for title, top in tops.items() if any(map(filled, top))]
    if not used:
        raise InputError(f"Data file '{name}' is empty: no visible sheet has cells near its top.")
    headed = [title for title in used if any(known_count(cells, reading.known_columns) for cells in tops[title])]
    candidates = headed or used
    if len(candidates) > 1 and all(map(kind_of_split, candidates)):
        candidates = [choose_split(name, candidates, request, flag="--subset")]
    if len(candidates) > 1 and not named:
        fix = "Save the held-out one as a file of its own" if request.held_out else "Choose one with --subset"
        raise InputError(f"Data file '{name}' has several sheets with data: {listed(candidates)}. {fix}.")
    chosen = candidates[0] if len(candidates) == 1 else named[0]
    if others := [title for title in titles if title != chosen and (title in used or title not in tops)]:
        reading.remark(f"Of '{name}', sheet '{chosen}' was read, and not {listed(others)}.")
    return chosen


def _top(name: str, sheet: Any) -> list[list[str]]:
    return [[text or "" for _, text in cells] for cells in itertools.islice(_cells(name, sheet), TOP_ROWS)]
