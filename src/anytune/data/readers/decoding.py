"""Reads a file as bytes, as text, as lines or as passages of plain text, one block at a time.

gzip unpacks a file that starts with its magic number, whatever the file's name. chardet names the encoding.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import re
import tempfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from anytune.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, Origin, Passage, ReadOptions, quoted
from anytune.errors import InputError, first_line

BLOCK_BYTES = 1 << 20
# Text packs about 4 to 1, and chats that share a long system prompt about 100 to 1.
_MAX_EXPANSION = 500
# Past that expansion, a block may hold only this many lines and brackets, since each costs a reader time.
_MAX_ENTRIES = 100_000
_KINDS_OF_BYTE = bytes(ord("\n" if x in b"\r\n" else "[" if x in b"[{`" else "x") for x in range(256))

BOM = "\ufeff"
DAMAGED = "it holds bytes that are not text in the file's encoding. Fix them, or name the encoding with --encoding"

# chardet gets this many blocks, starting with the first that is not plain ASCII.
_DETECTED_BLOCKS = 16
# A long run of plain ASCII, which lacks UTF-16's zero bytes and ISO-2022's escapes. A search finds the first byte
# faster if it stands apart.
_ASCII_RUN = re.compile(rb"[^\0\x1b\x80-\xff][^\0\x1b\x80-\xff]{64,}")
# A block with more lines than this is mostly blank, or its lines are very short.
_MANY_LINES = 50_000
# Undecodable bytes become half a surrogate pair, which no decoder gives, until the row around them is known.
_MARK_DAMAGE = "anytune.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))

# A text file is passed on in parts of at most this size.
PART_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class DataFile:
    """A file on disk, which may be gzipped."""

    path: Path
    # What messages call the file. Its ending suggests the format.
    name: str

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        try:
            with self.path.open("rb") as stored:
                if stored.peek(2).startswith(b"\x1f\x8b"):
                    with gzip.GzipFile(fileobj=stored) as unpacked:
                        yield unpacked
                else:
                    yield stored
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(
                f"Data file '{self.name}' is a damaged gzip file: {first_line(error)}. Copy or download it again."
            ) from error
        except OSError as error:
            raise unreadable(self.name, error) from error

    def start(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def blocks(self) -> Iterator[bytes]:
        """Yields the unpacked content in blocks, and refuses a file that unpacks too far."""
        with self.open() as stream:
            unpacked = 0
            while block := stream.read(BLOCK_BYTES):
                unpacked += len(block)
                if isinstance(stream, gzip.GzipFile):
                    check_expansion(self.name, stream.fileobj.tell(), unpacked)  # type: ignore[union-attr]
                    if _count_entries(block) > _MAX_ENTRIES and len(block) > _MAX_EXPANSION * len(zlib.compress(block)):
                        raise _expands_too_far(self.name)
                yield block

    @contextlib.contextmanager
    def seekable(self) -> Iterator[io.BufferedIOBase]:
        """Opens the content for a format with an index at its end. Seeking back in gzip would unpack it all again."""
        with self.open() as stream:
            if not isinstance(stream, gzip.GzipFile):
                yield stream
                return
            with tempfile.TemporaryFile() as unpacked:
                unpacked.writelines(self.blocks())
                unpacked.seek(0)
                yield unpacked


def _count_entries(block: bytes) -> int:
    """Counts the lines that are not blank, and the opening brackets."""
    kinds = block.translate(_KINDS_OF_BYTE, b" \t,\0")
    return kinds.count(b"[") + (kinds.count(b"x\n") if b"x" in kinds and b"\n" in kinds else 0)


def check_expansion(name: str, stored: int, unpacked: int) -> None:
    """Refuses compressed content that would unpack to far more than real data does."""
    if unpacked > max(4 * MAX_ROW_CHARACTERS, _MAX_EXPANSION * stored):
        raise _expands_too_far(name)


def _expands_too_far(name: str) -> InputError:
    return InputError(
        f"Data file '{name}' unpacks to more than {_MAX_EXPANSION} times its size, which is the limit. "
        "If it is real data, store it without compression."
    )


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"Data '{name}' cannot be read: {error.strerror or first_line(error)}.")


def is_damaged(text: str) -> bool:
    """Whether the text came from bytes that its encoding could not decode."""
    return "\udcff" in text


def text_blocks(file: DataFile, options: ReadOptions) -> Generator[str, None, None]:
    """Yields a file's text in blocks, without its byte-order mark, and with its line ends unchanged.

    Plain ASCII reads the same in every encoding that is detected, so detection waits for the first block that is not
    ASCII.
    """
    blocks, encoding = file.blocks(), options.encoding
    if encoding is None:
        for block in blocks:
            if not block.isascii() or b"\0" in block or b"\x1b" in block:
                break
            yield block.decode("ascii")
        else:
            return
        ahead = [block, *itertools.islice(blocks, _DETECTED_BLOCKS - 1)]
        blocks, encoding = itertools.chain(ahead, blocks), _detect_encoding(ahead)
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_DAMAGE)
    is_remarked = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    for index, block in enumerate(itertools.chain(blocks, [b""])):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            raise InputError(
                f"Data file '{file.name}' cannot be read as {encoding}: {first_line(error)}. Check --encoding."
            ) from error
        if not is_remarked and text.encode("utf-8", "replace") != block:
            is_remarked = True
            options.remark(
                f"'{file.name}' was read as {encoding}, in which a line reads {quoted([_sample_line(text)])}. "
                "If that is wrong, name the encoding with --encoding (utf-8 for a damaged UTF-8 file)."
            )
        yield text.lstrip(BOM) if index == 0 else text


def _detect_encoding(blocks: list[bytes]) -> str:
    """Asks chardet for the encoding of these blocks, with each long run of ASCII cut down to its two ends.

    chardet scores only the first 16 KB, and takes GBK or Cyrillic that is thinly spread in English for cp1252.
    """
    import chardet

    # Cutting a multiple of four bytes keeps UTF-16 and UTF-32 in step. 256 shortened runs fill the 16 KB.
    sample = _ASCII_RUN.sub(lambda run: run[0][: 32 + len(run[0]) % 4] + run[0][-32:], b"".join(blocks), count=256)
    era = chardet.EncodingEra.MODERN_WEB
    name = chardet.detect(sample, encoding_era=era, max_bytes=len(sample), prefer_superset=True, compat_names=False)
    return name["encoding"] or "utf-8"


def _sample_line(text: str) -> str:
    """A line that shows whether the encoding is right: the first that is not ASCII, or else the first."""
    text = text.lstrip(BOM).lstrip()
    at = found.start() if (found := re.search(r"[^\0-\x7f]", text)) else 0
    before, after = text[max(at - 30, 0) : at], text[at : at + 200]
    return re.split("[\r\n]", before)[-1] + re.split("[\r\n]", after)[0]


def with_line_feeds(blocks: Iterable[str]) -> Iterator[str]:
    """Translates CRLF and CR to LF."""
    translator = io.IncrementalNewlineDecoder(None, translate=True)
    for block in blocks:
        yield translator.decode(block)
    yield translator.decode("", final=True)


def lines_of(blocks: Iterable[str], blanks: str) -> Iterator[tuple[int, str | None]]:
    """Yields numbered lines without their line feeds. A line past the limit comes as None, and is never held.

    In a block of very many lines, a run of lines with nothing but `blanks` comes as one, with its inner line feeds.
    """
    run_or_line = re.compile(f"([{re.escape(blanks)}\\n]*|.*)\\n")
    pieces: list[str] = []
    size, number = 0, 1
    for block in blocks:
        first, line_feed, rest = block.partition("\n")
        if size <= MAX_ROW_CHARACTERS:
            pieces.append(first)
            size += len(first)
            if size > MAX_ROW_CHARACTERS:
                pieces = []
                yield number, None
        if not line_feed:
            continue
        # Files joined with `cat` keep their byte-order marks.
        line, is_held, end = "".join(pieces).lstrip(BOM), bool(pieces), rest.rfind("\n") + 1
        pieces, size = [rest[end:]], len(rest) - end
        if is_held:
            yield number, line
        number += 1
        has_runs = rest.count("\n") > _MANY_LINES
        for line in run_or_line.findall(rest, 0, end) if has_runs else rest.split("\n")[:-1]:
            yield number, line.lstrip(BOM)
            number += 1 + (line.count("\n") if has_runs else 0)
    if 0 < size <= MAX_ROW_CHARACTERS:
        line, pieces = "".join(pieces).lstrip(BOM), []
        yield number, line


def read_text(name: str, blocks: Iterable[str]) -> Iterator[Passage | BadRow]:
    """Yields a text file as passages of up to a million characters, and each damaged line as a bad row."""
    place, line, has_text = f"{name}, line", 1, False
    for part, is_last in _parts(with_line_feeds(blocks)):
        kept = part
        if is_damaged(part):
            lines = [text + "\n" for text in part.split("\n")]
            lines[-1] = lines[-1].removesuffix("\n")
            for number, text in enumerate(lines, start=line):
                if is_damaged(text):
                    yield BadRow(Origin(place, number), DAMAGED)
            kept = "".join(text for text in lines if not is_damaged(text))
        is_blank = not kept.strip()
        has_text |= not is_blank
        # A million blanks in a row teach nothing, and are slow to tokenise. The last part still ends the text.
        if not is_blank or (is_last and has_text):
            # Files joined with `cat` keep their byte-order marks.
            yield Passage(Origin(place, line), kept.lstrip(BOM).replace("\n" + BOM, "\n"), is_last)
        line += part.count("\n")


def _parts(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yields each part, and whether it is the last. Cuts after a line end, or else before a space, or anywhere."""
    held = ""
    for block in blocks:
        held += block
        while len(held) > PART_CHARACTERS:
            end = held.rfind("\n", 0, PART_CHARACTERS) + 1 or max(held.rfind(" ", 0, PART_CHARACTERS), 0)
            end = end or PART_CHARACTERS
            yield held[:end], False
            held = held[end:]
    yield held, True
