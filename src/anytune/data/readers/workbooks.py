"""Reads Excel workbooks with openpyxl. Each cell becomes the text that Excel shows, for the usual number formats."""

import contextlib
import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator
from typing import Any

import openpyxl
from openpyxl import Workbook

from anytune.data.readers.decoding import DataFile, check_expansion
from anytune.data.readers.file_names import SplitRequest, choose_split, kind_of_split
from anytune.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    BadRow,
    Origin,
    ReadOptions,
    Row,
    ShownValue,
    normalised,
    quoted,
)
from anytune.data.readers.tables import TOP_ROWS, Record, filled, known_count, rows_under_header
from anytune.errors import InputError, did_you_mean, first_line

_MAX_SHEET_ROWS = 1 << 20

# A piece of a number format: quoted or escaped text, a currency, padding, a colour or condition, or a character.
_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(.)', re.DOTALL)
_DIGITS = re.compile(r"([#,]*[0,]*)(?:\.(0*)(#*))?")
_DATE_PIECE = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|am/pm|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
# These two formats mean "as this computer writes dates", which the file does not record.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def read_workbook(file: DataFile, request: SplitRequest, options: ReadOptions) -> Iterator[Row | BadRow]:
    with _workbook(file, with_formulas=False) as book:
        title = _choose_sheet(file.name, book, request, options)
        name = f"{file.name}, sheet '{title}'" if len(book.worksheets) > 1 else file.name
        with contextlib.closing(_formula_cells(file, title)) as formulas:
            records = _records(name, _cells(file.name, book[title]), formulas)
            yield from rows_under_header(name, "row", records, options, is_ragged=True)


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
def _workbook(file: DataFile, with_formulas: bool) -> Iterator[Workbook]:
    with file.seekable() as stream:
        with _reading_excel(file.name):
            with zipfile.ZipFile(stream) as archive:
                for member in archive.infolist():
                    check_expansion(file.name, member.compress_size, member.file_size)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=not with_formulas, keep_links=False)
        with contextlib.closing(book):
            yield book


def _cells(name: str, sheet: Any) -> Iterator[list[tuple[str, str | None]]]:
    """Yields each row as its cells' types and texts. The text is None for a cell that is stored without a value."""
    # Some programs record too small a size, which would cut rows off.
    sheet.reset_dimensions()
    rows = itertools.islice(sheet.iter_rows(), _MAX_SHEET_ROWS + 1)
    count = 0
    while True:
        with _reading_excel(name):
            batch = [list(map(_typed_text, cells)) for cells in itertools.islice(rows, TOP_ROWS)]
            count += len(batch)
            if count > _MAX_SHEET_ROWS:
                raise ValueError("a sheet has more rows than Excel allows")
        if not batch:
            return
        yield from batch


def _typed_text(cell: Any) -> tuple[str, str | None]:
    is_stored_empty = cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
    text = _cell_text(cell.value, number_format := cell.number_format or "General")
    if not isinstance(cell.value, str | None):
        text = ShownValue(text)
        text.value, text.number_format = cell.value, number_format
    return cell.data_type, None if is_stored_empty else text


def _formula_cells(file: DataFile, title: str) -> Generator[tuple[int, list[bool]], None, None]:
    """Yields which cells of each row are formulas. This second reading starts only if a cell has no value."""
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
        yield BadRow(origin, TOO_LONG) if sum(map(len, texts)) > MAX_ROW_CHARACTERS else Record(number, texts)


def _choose_sheet(name: str, book: Workbook, request: SplitRequest, options: ReadOptions) -> str:
    """The sheet that `subset` names, or else the only visible one with data, or else the wanted split's."""
    titles: list[str] = [sheet.title for sheet in book.worksheets]
    named = [title for title in titles if request.subset and normalised(title) == normalised(request.subset)]
    if request.subset is not None and not request.held_out:
        if not named:
            hint = did_you_mean(request.subset, titles)
            raise InputError(f"Data file '{name}' has no sheet '{request.subset}', only {quoted(titles)}.{hint}")
        return request.subset if request.subset in named else named[0]
    tops = {title: _top(name, book[title]) for title in titles if book[title].sheet_state == "visible"}
    used = [title for title, top in tops.items() if any(map(filled, top))]
    if not used:
        raise InputError(f"Data file '{name}' is empty: no visible sheet has cells near its top.")
    headed = [title for title in used if any(known_count(cells, options.known_columns) for cells in tops[title])]
    candidates = headed or used
    if len(candidates) > 1 and all(map(kind_of_split, candidates)):
        candidates = [choose_split(name, candidates, request, flag="--subset")]
    if len(candidates) > 1 and not named:
        fix = "Save the held-out one as a file of its own" if request.held_out else "Choose one with --subset"
        raise InputError(f"Data file '{name}' has several sheets with data: {quoted(candidates)}. {fix}.")
    chosen = candidates[0] if len(candidates) == 1 else named[0]
    if others := [title for title in titles if title != chosen and (title in used or title not in tops)]:
        options.remark(f"In '{name}', sheet '{chosen}' was read, and not {quoted(others)}. --subset chooses another.")
    return chosen


def _top(name: str, sheet: Any) -> list[list[str]]:
    return [[text or "" for _, text in cells] for cells in itertools.islice(_cells(name, sheet), TOP_ROWS)]


def _cell_text(value: Any, number_format: str) -> str:
    """A cell's value as Excel shows it in this number format. openpyxl gives only the raw value."""
    if value is None:
        return ""
    if isinstance(value, str):
        # The file format writes a CR as _x000D_.
        return re.sub(r"(?:\r|_x000D_)\n?", "\n", value)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, (int, float)):
        return _number(value, number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in number_format else "")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if number_format in _LOCAL_DATES or not re.search("[ymdhs]", number_format, re.IGNORECASE):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return _date(value, number_format.split(";")[0])


def _number(value: float, number_format: str) -> str:
    # Excel shows 15 digits, which hides the error in 0.1 + 0.2.
    general = str(value) if isinstance(value, int) else f"{value:.15g}".upper()
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    before, digits, after, scale = "", "", "", 1
    for piece in _PIECE.finditer(sections[1 if has_own_sign else 0]):
        code = piece[4] or ""
        if code and code in "#0,." and not after:
            digits += code
        elif code.isalpha() or (code and code in "#0?@/"):
            return general
        else:
            scale *= 100 if code == "%" else 1
            text = "".join(filter(None, piece.groups()))
            before, after = (before, after + text) if digits else (before + text, after)
    layout = _DIGITS.fullmatch(digits)
    if not digits or layout is None or layout[1].endswith(",") or not abs(value) < 1e15:
        return general
    fixed, optional = len(layout[2] or ""), len(layout[3] or "")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        whole, _, fraction = f"{abs(decimal.Decimal(general)) * scale:.{fixed + optional}f}".partition(".")
    whole = f"{int(whole):,}" if "," in layout[1] else whole.zfill(layout[1].count("0"))
    fraction = fraction[:fixed] + fraction[fixed:].rstrip("0")
    sign = "-" if value < 0 and not has_own_sign else ""
    return f"{sign}{before}{whole}{'.' if fraction else ''}{fraction}{after}".strip()


def _date(value: datetime.datetime, number_format: str) -> str:
    pieces = _DATE_PIECE.findall(number_format)
    codes = [piece.lower() for piece in pieces]
    month, day = _MONTHS.split()[value.month - 1], _DAYS.split()[value.weekday()]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    words = {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day, "am/pm": "AM" if value.hour < 12 else "PM"}
    words |= {"yy": f"{value.year % 100:02}", "yyyy": str(value.year)}
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    units = [(index, code[0]) for index, code in enumerate(codes) if code[0] in "ymdhs"]
    texts = []
    for index, (piece, code) in enumerate(zip(pieces, codes, strict=True)):
        if code in words:
            texts.append(words[code])
        elif code[0] in numbers:
            previous = [unit for at, unit in units if at < index][-1:]
            following = [unit for at, unit in units if at > index][:1]
            is_minute = code[0] == "m" and (previous == ["h"] or following == ["s"])
            texts.append(str(value.minute if is_minute else numbers[code[0]]).zfill(len(code)))
        elif code[0] != "[":
            texts.append(piece.strip('"').removeprefix("\\"))
    return "".join(texts)
