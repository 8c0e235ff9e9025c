"""A file as a source of rows: finds its format from its name and content, and calls that format's reader."""

import contextlib
import functools
import hashlib
import itertools
import re
import shutil
import tempfile
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from anytune.data.readers.decoding import BLOCK_BYTES, DataFile, read_text, text_blocks, unreadable
from anytune.data.readers.file_names import (
    SplitRequest,
    format_by_name,
    is_about_the_data,
    is_named_as_manifest,
    stem_and_ending,
)
from anytune.data.readers.json_files import BLANK, is_json, read_json
from anytune.data.readers.objects import read_arrow_file
from anytune.data.readers.rows import BadRow, Item, ReadOptions, Row, is_turn, normalised, quoted
from anytune.data.readers.tables import find_dialect, known_count, read_delimited
from anytune.data.readers.values import Classes, by_question, with_class_names
from anytune.errors import InputError

# Formats by their first bytes.
_BINARY = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow", b"PK\x03\x04": "Excel"}
_TITLE_LINES = 5
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old (.xls) or password-protected Office file. Save it as .xlsx, with no password",
    b"%PDF-": "is a PDF. Export its text to a .txt file",
    b"\x28\xb5\x2f\xfd": "is packed with zstd. Unpack it first",
    b"\xfd7zXZ": "is packed with xz. Unpack it first",
    b"BZh91AY": "is packed with bzip2. Unpack it first",
    b"\x1f\x8b": "is packed with gzip twice. Unpack it first",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run 'git lfs pull'",
}


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@dataclass(frozen=True)
class FileSource:
    name: str
    # Chooses a workbook's sheet. Other formats have no parts to choose from.
    request: SplitRequest
    # The class names that the data set's card gives.
    classes: Classes = field(default_factory=dict, kw_only=True)
    # Remarks about how the files were chosen, which are passed on before this one is read.
    remarks: tuple[str, ...] = field(default=(), kw_only=True)
    # A few other files of the same data, whose columns show whether this one is a manifest.
    peers: tuple["FileSource", ...] = field(default=(), kw_only=True, repr=False)

    def locate(self) -> Path:
        """The path at which the file's content can be read."""
        return Path(self.name)

    def digest(self) -> str:
        return digest_of(self.name, self.request, self.classes, self.remarks, self.content_digest())

    def content_digest(self) -> str:
        try:
            with self.locate().open("rb") as stream:
                return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
        except OSError as error:
            raise unreadable(self.name, error) from error

    def read(self, options: ReadOptions) -> Generator[Item, None, None]:
        for remark in self.remarks:
            options.remark(remark)
        with contextlib.closing(self._items(options)) as items:
            first = next(items, None)
            if first is None:
                raise InputError(f"Data file '{self.name}' has no rows. Export it again, or leave it out.")
            reason = self._why_a_manifest(first, options)
            for item in itertools.chain([first], items):
                is_bad = reason and isinstance(item, Row) and not _has_known_column(item, options.known_columns)
                yield BadRow(item.origin, reason) if is_bad else item

    def _items(self, options: ReadOptions) -> Generator[Item, None, None]:
        file = DataFile(self.locate(), self.name)
        with contextlib.closing(_read(file, self.request, self.classes, options)) as items:
            yield from by_question(items)

    def _why_a_manifest(self, first: Item, options: ReadOptions) -> str:
        """Why the file seems to describe the data, and not to hold it, or "" if it does not seem so."""
        known = options.known_columns
        if not known or not isinstance(first, Row) or _has_known_column(first, known):
            return ""
        cause = f"this file has only the columns {quoted(first.fields)}, so it seems to be a manifest that describes"
        for peer in self.peers:
            if peer.name != self.name and peer._starts_with_known_column(options):
                fix = "Move it away; if it is data too, name its columns with --columns"
                return f"{cause} the data in '{peer.name}'. {fix}"
        is_manifest = is_about_the_data(self.name) or (is_named_as_manifest(self.name) and len(self.peers) > 1)
        return f"{cause} other files. Give those as the data" if is_manifest else ""

    def _starts_with_known_column(self, options: ReadOptions) -> bool:
        silent = ReadOptions(known_columns=options.known_columns, encoding=options.encoding)
        with contextlib.suppress(InputError), contextlib.closing(self._items(silent)) as items:
            first = next(items, None)
            return isinstance(first, Row) and _has_known_column(first, options.known_columns)
        return False


class PipeSource(FileSource):
    """A pipe, which can be read only once and so is copied to a temporary file."""

    def locate(self) -> Path:
        return self._copy

    @functools.cached_property
    def _copy(self) -> Path:
        try:
            with Path(self.name).open("rb") as pipe, tempfile.NamedTemporaryFile(delete=False) as copy:
                weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
                shutil.copyfileobj(pipe, copy)
        except OSError as error:
            raise unreadable(self.name, error) from error
        return Path(copy.name)


def _read(file: DataFile, request: SplitRequest, classes: Classes, options: ReadOptions) -> Generator[Item, None, None]:
    named, binary = format_by_name(file.name), _binary_format(file)
    if binary is not None and named not in (None, binary):
        options.remark(f"'{file.name}' was read as {binary}, which its content is.")
    if binary == "Excel":
        # openpyxl is slow to import.
        from anytune.data.readers.workbooks import read_workbook

        for row in read_workbook(file, request, options):
            yield with_class_names(row, classes, numbers_are_text=True)
    elif request.subset is not None and not request.held_out:
        raise InputError(f"subset '{request.subset}' names a sheet, but '{file.name}' is no workbook. Leave it out.")
    elif binary is not None:
        yield from read_arrow_file(file, binary, classes, options)
    else:
        with contextlib.closing(text_blocks(file, options)) as blocks:
            for item in _read_text_file(file.name, blocks, options):
                yield with_class_names(item, classes, numbers_are_text=named != "JSON")


def _binary_format(file: DataFile) -> str | None:
    """The binary format that the file's first bytes show, or None. Refuses formats that no reader takes."""
    start = file.start(512)
    reason = next((reason for magic, reason in _REFUSED.items() if start.startswith(magic)), None)
    if start.startswith(b"PK") and b"opendocument" in start:
        reason = "is an OpenDocument file. Save it as .xlsx or CSV"
    elif start[257:263] in (b"ustar\0", b"ustar ") and 0 in start[:100]:
        reason = "is a tar archive. Unpack it first"
    if reason is not None:
        raise InputError(f"Data file '{file.name}' {reason}.")
    return next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None)


def _read_text_file(name: str, blocks: Iterator[str], options: ReadOptions) -> Iterator[Item]:
    head = next(blocks, "")
    if not head.strip(BLANK):
        head += next(blocks, "")
        if not head.strip(BLANK) and len(head) < BLOCK_BYTES // 4:
            raise InputError(f"Data file '{name}' is empty. Export it again, or leave it out.")
    named = format_by_name(name)
    kind = _text_format(name, named, head, options.known_columns)
    if named not in (None, kind):
        options.remark(f"'{name}' was read as {'a table' if kind == 'CSV' else kind}, which its content is.")
    if kind == "JSON":
        return read_json(name, head, blocks, options)
    if kind == "text":
        return read_text(name, itertools.chain([head], blocks))
    return read_delimited(name, head, blocks, options, usual="\t" if kind == "TSV" else ",")


def _text_format(name: str, named: str | None, head: str, known: frozenset[str]) -> str:
    """The format of a text file. The name decides, unless the content is plainly something else."""
    if named == "JSON" and head.lstrip(BLANK).startswith(("{", "[")):
        return "JSON"
    if head.count("\0") > max(3, len(head) / 20) or (named != "text" and _is_web_page(head)):
        what = "a web page, as a failed download leaves" if _is_web_page(head) else "binary data of an unknown kind"
        raise InputError(f"Data file '{name}' holds {what}. Give JSON, CSV, TSV, Excel, Parquet or text.")
    if stem_and_ending(name)[1] in (".md", ".markdown"):
        return "text"
    if is_json(head):
        return "JSON"
    if named in ("CSV", "TSV"):
        return named
    # Prose may mention "question, answer" anywhere, so only a first line counts. Excel saves tables as .txt too.
    first_line = re.match(r"(?:sep=.[\r\n]+)?[^\r\n]*", head.lstrip(BLANK))
    dialect = find_dialect(first_line[0] if first_line else "", known)
    if dialect.known_names >= (1 if named is None else 2):
        return "CSV"
    if named == "text" and _has_titled_header(head, known):
        return "TSV"
    if named in ("JSON", "text"):
        return named
    if named is not None:
        raise InputError(f"Data file '{name}' is not {named}, though its name says so. Copy or export it again.")
    raise InputError(
        f"The format of data file '{name}' shows in neither its name nor its content. "
        "Give it an ending that says what it is: .jsonl, .json, .csv, .tsv or .txt."
    )


def _has_titled_header(head: str, known: frozenset[str]) -> bool:
    """Whether one of the first lines has known column names between tabs, as prose would not."""
    lines = re.split(r"[\r\n]+", head.lstrip(BLANK), maxsplit=_TITLE_LINES)[:_TITLE_LINES]
    return any(known_count(line.split("\t"), known) >= 2 for line in lines)


def _is_web_page(head: str) -> bool:
    return head.lstrip()[:14].lower().startswith(("<!doctype html", "<html"))


def _has_known_column(row: Row, known: frozenset[str]) -> bool:
    """Whether a row has a column that could be trained on: one with a known name, or one that holds turns."""
    return any(
        normalised(name) in known or (isinstance(value, list) and any(map(is_turn, value[:1])))
        for name, value in row.fields.items()
    )
