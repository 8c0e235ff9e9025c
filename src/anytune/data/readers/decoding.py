"""From a file's bytes to its text and lines."""

import codecs
import io
from collections.abc import Callable, Generator, Iterable, Iterator

from anytune.data.readers.code_pages import utf8_or_code_page
from anytune.data.readers.rows import MOST_CHARACTERS
from anytune.data.readers.streams import DataFile

BOM = "\ufeff"
DAMAGED = "it holds bytes that are not text in the file's encoding. Mend them, or save the whole file again as UTF-8"

# UTF-32's mark comes first, since it begins with UTF-16's.
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
# No decoder gives half a surrogate pair, so it can stand for damage until the row around it is known.
_MARK_DAMAGE = "anytune.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))


def is_damaged(text: str) -> bool:
    return "\udcff" in text


def text_blocks(file: DataFile, remark: Callable[[str], None]) -> Generator[str, None, None]:
    """The text in pieces, without its byte-order mark, and with line ends as they are."""
    decoder = None
    for index, block in enumerate(file.blocks()):
        encoding = _evident_encoding(block[:4096]) if index == 0 else None
        # ASCII reads the same in every other candidate, so the pass over the whole file can wait.
        if decoder is None and (encoding or not block.isascii()):
            decoder = codecs.getincrementaldecoder(encoding or utf8_or_code_page(file, remark))(_MARK_DAMAGE)
        text = block.decode("ascii") if decoder is None else decoder.decode(block)
        yield text.lstrip(BOM) if index == 0 else text
    if decoder is not None and (rest := decoder.decode(b"", final=True)):
        yield rest


def _evident_encoding(start: bytes) -> str | None:
    for encoding in _MARKED:
        if start.startswith(BOM.encode(encoding)):
            return encoding
    if start.count(0) < 2:
        return None
    for encoding in ("utf-32-le", "utf-32-be"):
        if "\ufffd" not in start.decode(encoding, "replace")[:-1] and _ascii_count(start, encoding):
            return encoding
    # In UTF-16 each ASCII character brings a zero byte, always on the same side.
    count, encoding = max((_ascii_count(start, encoding), encoding) for encoding in ("utf-16-be", "utf-16-le"))
    is_utf8 = "\ufffd" not in start.decode("utf-8", "replace")[:-1]
    is_wide = count >= max(2, 0.6 * start.count(0)) and (count >= len(start) / 20 or not is_utf8)
    return encoding if is_wide else None


def _ascii_count(start: bytes, encoding: str) -> int:
    return sum(" " <= character <= "~" or character in "\t\r\n" for character in start.decode(encoding, "replace"))


def with_line_feeds(blocks: Iterable[str]) -> Iterator[str]:
    """CRLF and CR become LF."""
    translator = io.IncrementalNewlineDecoder(None, translate=True)
    for block in blocks:
        yield translator.decode(block)
    yield translator.decode("", final=True)


def lines_of(blocks: Iterable[str]) -> Iterator[str | None]:
    """Lines without their line feeds. One beyond the limit is None, as soon as that is known, and is never held."""
    pieces: list[str] = []
    size = 0
    for block in blocks:
        first, *others = block.split("\n")
        if size <= MOST_CHARACTERS:
            pieces.append(first)
            size += len(first)
            if size > MOST_CHARACTERS:
                pieces = []
                yield None
        if others:
            if pieces:
                # Files joined with `cat` keep their byte-order marks.
                yield "".join(pieces).lstrip(BOM)
            pieces, size = [others[-1]], len(others[-1])
            for line in others[:-1]:
                yield line.lstrip(BOM)
    if 0 < size <= MOST_CHARACTERS:
        yield "".join(pieces).lstrip(BOM)
