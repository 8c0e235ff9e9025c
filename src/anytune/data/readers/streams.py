"""A file's bytes, unpacked where it is gzip."""

import contextlib
import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from anytune.data.readers.rows import MOST_CHARACTERS
from anytune.errors import InputError, first_line

BLOCK_BYTES = 1 << 20
# Text packs about 4 to 1, and chats that share a long system prompt about 100 to 1.
MOST_EXPANSION = 500
# Beyond that expansion, a block may hold only so many lines and brackets, since readers take them one at a time.
_MOST_ENTRIES = 100_000
_KINDS_OF_BYTE = bytes(ord("\n" if x in b"\r\n" else "[" if x in b"[{`" else "x") for x in range(256))


@dataclass(frozen=True)
class DataFile:
    path: Path
    # What messages call it. Its ending suggests the format.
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
        with self.open() as stream:
            unpacked = 0
            while block := stream.read(BLOCK_BYTES):
                unpacked += len(block)
                if isinstance(stream, gzip.GzipFile):
                    check_expansion(self.name, stream.fileobj.tell(), unpacked)  # type: ignore[union-attr]
                    if _entries(block) > _MOST_ENTRIES and len(block) > MOST_EXPANSION * len(zlib.compress(block)):
                        raise _expands_too_far(self.name)
                yield block

    @contextlib.contextmanager
    def seekable(self) -> Iterator[io.BufferedIOBase]:
        """For formats whose index is at the end: gzip would unpack from the start at each jump back."""
        with self.open() as stream:
            if not isinstance(stream, gzip.GzipFile):
                yield stream
                return
            with tempfile.TemporaryFile() as unpacked:
                unpacked.writelines(self.blocks())
                unpacked.seek(0)
                yield unpacked


def _entries(block: bytes) -> int:
    """The lines that are not blank, and the opening brackets."""
    kinds = block.translate(_KINDS_OF_BYTE, b" \t,\0")
    return kinds.count(b"[") + (kinds.count(b"x\n") if b"x" in kinds and b"\n" in kinds else 0)


def check_expansion(name: str, stored: int, unpacked: int) -> None:
    if unpacked > max(4 * MOST_CHARACTERS, MOST_EXPANSION * stored):
        raise _expands_too_far(name)


def _expands_too_far(name: str) -> InputError:
    return InputError(
        f"Data file '{name}' unpacks to more than {MOST_EXPANSION} times its size, which is the limit. "
        "If it is real data, store it without compression."
    )


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"Data '{name}' cannot be read: {error.strerror or first_line(error)}.")
