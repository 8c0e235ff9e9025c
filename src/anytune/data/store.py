"""Tokenised rows in one memory-mapped file, and the cache that keeps such files between runs.

A store holds the tokens, an index with a record for each example or omitted row, notes in JSON, and a trailer. Its name
in the cache is a hash of everything that the tokens depend on. Images that have no file of their own lie among the
tokens, each once.
"""

import functools
import hashlib
import json
import mmap
import os
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, overload

import numpy as np
import tokenizers
import transformers
import xxhash
from numpy.typing import NDArray

from anytune.data.examples import IGNORED, CountedExamples, Counts, Example, Task
from anytune.data.readers.rows import Origin
from anytune.errors import InputError
from anytune.hardware.host import cache_folder
from anytune.images import files
from anytune.images.files import EncodedImage
from anytune.images.spans import ImageSpan, Spans, cut_outside, images_digest, spans_before
from anytune.notices import notify

# A token's highest bit says whether it is trained.
_TRAINED = 1 << 31
_FIELDS = {
    "start": "Q",
    # The number of tokens kept, and the number before cutting.
    "length": "I",
    "full_length": "I",
    # The number of trained tokens, and the position of the first.
    "label_count": "I",
    "first_label": "I",
    # The row's origin: an index into the notes' "places", and a line or row number.
    "place": "I",
    "number": "Q",
    # An index into the notes' "reasons" for leaving a row out. 0 is for a row that is kept.
    "reason": "I",
    # Hashes of this example's tokens and labels, and of its row's uncut tokens, which the row's examples share.
    "digest": "Q",
    "row_digest": "Q",
    # A hash of the row's content, before any template renders it.
    "content_digest": "Q",
    # Examples that share this hash are held out together: a row's, or under feedback all that answer one prompt.
    "split_digest": "Q",
    # The `images_digest` of the row before any cut.
    "images_digest": "Q",
    "starts_row": "B",
    # 1 for a chosen answer or one labelled true, 0 for a rejected or false one, and -1 without feedback.
    "preferred": "b",
    # The bytes of a prompt's task, whose JSON follows its tokens. 0 for any other example.
    "task": "I",
    # The index of the entry of `data` that the row comes from.
    "part": "I",
    # The bytes of the JSON of its images' spans, which follows any task.
    "images": "I",
    # The patches of all its images, and of its largest.
    "patches": "Q",
    "most_patches": "Q",
}
_RECORD = struct.Struct("<" + "".join(_FIELDS.values()))
_INDEX = np.dtype([(name, "<" + code) for name, code in _FIELDS.items()])
# The size in bytes of the tokens and of the index, and a checksum of everything before the trailer.
_TRAILER = struct.Struct("<QQQ")
_CHUNK = 1 << 20
# Pages that were read count towards the process's memory until they are handed back.
_READS_BETWEEN_RELEASES = 128

# Past either limit, the cache loses the files that were used longest ago.
_MAX_BYTES = 20 * 10**9
_MAX_DAYS = 30
_SUFFIX, _UNFINISHED = ".tokens", ".unfinished"


class _DamagedStoreError(Exception):
    """A store's file is cut short, or does not match its checksum."""


class RowDigests(NamedTuple):
    """A row's "row_digest", "content_digest", "split_digest" and "images_digest"."""

    tokens: int
    content: int
    split: int
    images: int


def packed(example: Example) -> NDArray[np.uint32]:
    """An example's ids with the trained bit set. A long example's array is changed in place, to save memory."""
    ids = np.asarray(example.input_ids, "<i4").view("<u4")
    return np.bitwise_or(ids, _TRAINED, out=ids, where=np.asarray(example.labels, np.int32) != IGNORED)


def digest_of_tokens(tokens: NDArray[np.uint32]) -> int:
    """A hash of packed tokens that ignores which of them are trained."""
    digest = xxhash.xxh3_64()
    for start in range(0, len(tokens), _CHUNK):
        digest.update((tokens[start : start + _CHUNK] & (_TRAINED - 1)).data)
    return digest.intdigest()


def prompt_of(tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The packed tokens before the first that is trained."""
    return tokens[: (tokens[1:] >= _TRAINED).argmax() + 1]


def has_labels(tokens: NDArray[np.uint32]) -> bool:
    """Whether any of these packed tokens is trained. The first does not count, since nothing predicts it."""
    return bool(tokens[1:].max(initial=0) >= _TRAINED)


def _as_words(value: Any) -> bytes:
    """A value as JSON that fills whole tokens' places. None takes none."""
    text = b"" if value is None else json.dumps(value).encode("ascii")
    return text + b" " * (-len(text) % 4)


class StoreWriter:
    def __init__(self, file: IO[bytes], scratch: IO[bytes]) -> None:
        """The index is collected in `scratch`, and copied into `file` after the tokens."""
        self._file, self._index, self._checksum = file, scratch, xxhash.xxh3_64()
        self._tokens = 0
        self._places: dict[str, int] = {}
        self._reasons = {"": 0}
        # By an image's digest, the range of bytes at which it is stored.
        self._embedded: dict[str, tuple[int, int]] = {}
        # The "part" of the examples that are kept from now on.
        self.part = 0

    def keep(
        self,
        origin: Origin,
        tokens: NDArray[np.uint32],
        full_length: int,
        row: RowDigests,
        starts_row: bool,
        is_preferred: bool | None = None,
        task: Task | None = None,
        images: Spans = (),
    ) -> None:
        """Adds an example. `starts_row` is true for the first example that a row gives.

        If `tokens` end inside an image, the example ends before that image.
        """
        tokens = tokens[: cut_outside(images, len(tokens))]
        images = spans_before(images, len(tokens))
        spans = _as_words([(span.to_json(), self._location(span.image)) for span in images] or None)
        is_trained, content = tokens[1:] >= _TRAINED, tokens.tobytes() + (text := _as_words(task))
        first_label = len(tokens) if task else is_trained.argmax() + 1
        # In the order of _FIELDS.
        sizes = self._tokens, len(tokens), full_length, np.count_nonzero(is_trained), first_label
        digests = xxhash.xxh3_64_intdigest(content, seed=is_preferred is False) ^ images_digest(images), *row
        flags = starts_row, -1 if is_preferred is None else is_preferred, len(text), self.part
        patches = [span.patches for span in images]
        of_images = len(spans), sum(patches), max(patches, default=0)
        self._index.write(_RECORD.pack(*sizes, self._place(origin), origin.number, 0, *digests, *flags, *of_images))
        self._write_words(content + spans)

    def _location(self, image: EncodedImage) -> str | tuple[int, int]:
        """An image's path, or else the range of bytes at which it is now stored."""
        if not image.path and image.digest not in self._embedded:
            content = image.read()
            self._embedded[image.digest] = 4 * self._tokens, 4 * self._tokens + len(content)
            self._write_words(content + bytes(-len(content) % 4))
        return image.path or self._embedded[image.digest]

    def _write_words(self, content: bytes) -> None:
        self._write(content)
        self._tokens += len(content) // 4

    def leave_out(self, origin: Origin, reason: str, full_length: int = 0) -> None:
        number = self._reasons.setdefault(reason, len(self._reasons))
        given = {"full_length": full_length, "place": self._place(origin), "number": origin.number, "reason": number}
        self._index.write(_RECORD.pack(*(given.get(name, 0) for name in _FIELDS)))

    def finish(self, notes: Mapping[str, Any]) -> None:
        index_bytes = self._index.tell()
        self._index.seek(0)
        while chunk := self._index.read(_CHUNK):
            self._write(chunk)
        self._write(json.dumps({**notes, "places": list(self._places), "reasons": list(self._reasons)}).encode())
        self._file.write(_TRAILER.pack(4 * self._tokens, index_bytes, self._checksum.intdigest()))
        self._file.flush()

    def _place(self, origin: Origin) -> int:
        return self._places.setdefault(origin.place, len(self._places))

    def _write(self, content: bytes) -> None:
        self._checksum.update(content)
        self._file.write(content)


class Store:
    def __init__(self, file: IO[bytes]) -> None:
        """Checks and maps the file, which may then be closed or removed."""
        if (size := file.seek(0, 2) - _TRAILER.size) < 0:
            raise _DamagedStoreError
        file.seek(0)
        checksum = xxhash.xxh3_64()
        while file.tell() < size:
            checksum.update(file.read(min(_CHUNK, size - file.tell())))
        token_bytes, index_bytes, expected = _TRAILER.unpack(file.read(_TRAILER.size))
        if checksum.intdigest() != expected or token_bytes + index_bytes > size:
            raise _DamagedStoreError
        self._map, self._reads = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
        try:
            self.index = np.frombuffer(self._map, _INDEX, index_bytes // _INDEX.itemsize, token_bytes)
            self.notes: dict[str, Any] = json.loads(self._map[token_bytes + index_bytes : size])
        except ValueError as error:
            raise _DamagedStoreError from error

    def origin(self, record: int) -> Origin:
        return Origin(self.notes["places"][self.index["place"][record]], int(self.index["number"][record]))

    def count_rows(self, records: NDArray[np.intp]) -> int:
        """The number of distinct source rows that these records come from."""
        return len(np.unique(self.index[["place", "number"]][records]))

    def example(self, record: int) -> Example:
        start, length, preferred = (int(self.index[name][record]) for name in ("start", "length", "preferred"))
        tokens = np.frombuffer(self._map, "<u4", length, 4 * start).astype(np.int64)
        ids = tokens & (_TRAINED - 1)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        labels = np.where(tokens >= _TRAINED, ids, IGNORED)
        extras: dict[str, Any] = {} if preferred < 0 else {"preferred": bool(preferred)}
        if size := int(self.index["task"][record]):
            extras["task"] = json.loads(self._map[(end := 4 * (start + length)) : end + size])
        return Example(
            str(self.origin(record)), ids.tolist(), labels.tolist(), extras=extras, images=self.spans(record)
        )

    def spans(self, record: int) -> Spans:
        if not (size := int(self.index["images"][record])):
            return ()
        start, length, task = (int(self.index[name][record]) for name in ("start", "length", "task"))
        stored = json.loads(self._map[(end := 4 * (start + length) + task) : end + size])
        return tuple(ImageSpan.from_json(x, {x["image"]: self._image(x["image"], where)}) for x, where in stored)

    def _image(self, digest: str, where: str | list[int]) -> EncodedImage:
        if isinstance(where, str):
            return EncodedImage.at(where, digest)
        return EncodedImage(digest, lambda: self._map[where[0] : where[1]])

    def trained_span(self, start: int, first_label: int, label_count: int) -> bytes:
        """As many packed tokens as an example has labels, from its first label on."""
        return self._map[(first := 4 * (start + first_label)) : first + 4 * label_count]


class StoredExamples(CountedExamples):
    """A selection of a store's records, as a sequence of examples."""

    def __init__(self, store: Store, records: NDArray[np.intp]) -> None:
        self.store, self.records = store, records

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | Sequence[Example]:
        if isinstance(index, slice):
            return list(map(self.store.example, self.records[index]))
        return self.store.example(self.records[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.store.example, self.records)

    def column(self, name: str) -> NDArray[Any]:
        return self.store.index[name][self.records]

    def where(self, chosen: NDArray[np.bool_]) -> "StoredExamples":
        return StoredExamples(self.store, self.records[chosen])

    def good(self) -> "StoredExamples":
        """All but the answers that feedback has rejected or labelled false."""
        return self.where(self.column("preferred") != 0)

    def prompts(self) -> "StoredExamples":
        """The examples that the model is to complete."""
        return self.where(self.column("task") > 0)

    def spans(self) -> Iterator[ImageSpan]:
        return (span for record in self.records[self.column("images") > 0] for span in self.store.spans(record))

    def answers(self, most: int) -> Counter[tuple[int, ...]] | None:
        """How many examples have each answer. None if there are over `most`, or an example has several."""
        spans: Counter[bytes] = Counter()
        for place in zip(*(self.column(x).tolist() for x in ("start", "first_label", "label_count")), strict=True):
            spans[self.store.trained_span(*place)] += 1
            if len(spans) > most:
                return None
        tokens = [np.frombuffer(span, "<u4") for span in spans]
        if any((x < _TRAINED).any() for x in tokens):
            return None
        return Counter({tuple((x - _TRAINED).tolist()): rows for x, rows in zip(tokens, spans.values(), strict=True)})

    def lengths(self) -> Counts:
        return self.column("length").astype(np.int64)

    def label_counts(self) -> Counts:
        return self.column("label_count").astype(np.int64)

    def first_labels(self) -> Counts:
        return self.column("first_label").astype(np.int64)

    def row_digests(self) -> NDArray[np.uint64]:
        """One digest for each source row that these examples come from."""
        return self.column("row_digest")[self.column("starts_row") > 0]

    def fingerprint(self) -> str:
        """A hash of all tokens, labels and images, in order. A resume checks it, so its definition is fixed."""
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()


@functools.cache
def _source_hash() -> str:
    """A hash of this package's source, so that no change to it ever reuses older tokens, even within a release."""
    digest = hashlib.sha256(f"{transformers.__version__} {tokenizers.__version__}".encode())
    for file in sorted(x for package in (__file__, files.__file__) for x in Path(package).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def cached_store(
    describe: Callable[[], str], write: Callable[[StoreWriter], None], is_current: Callable[[Store], bool]
) -> tuple[Store, bool]:
    """Returns the cached store, or writes it, and whether it was cached.

    `describe` lists what `write` reads. `is_current` checks what only the rows name, such as their images.
    """
    description, folder = describe(), cache_folder() / "tokens"
    path = folder / (hashlib.sha256(f"{_source_hash()} {description}".encode()).hexdigest()[:32] + _SUFFIX)
    try:
        with path.open("rb") as file:
            store = Store(file)
        if is_current(store):
            with suppress(OSError):
                path.touch()
            return store, True
        # Windows cannot replace a file that is mapped.
        del store
    except _DamagedStoreError:
        notify(f"the cached tokens in '{path}' are damaged, and are made again.")
    except OSError:
        pass

    def write_unchanged(writer: StoreWriter) -> None:
        write(writer)
        if describe() != description:
            raise InputError("The data changed while it was being read. Start again once it is complete.")

    try:
        return _write_to_cache(path, write_unchanged), False
    except OSError as error:
        notify(f"tokens cannot be cached in '{folder}' ({error.strerror}), so they go to a temporary file.")
    try:
        with tempfile.TemporaryFile() as tokens, tempfile.TemporaryFile() as scratch:
            write_unchanged(StoreWriter(tokens, scratch))
            return Store(tokens), False
    except OSError as error:
        raise InputError(f"The tokens cannot be written to '{tempfile.gettempdir()}': {error.strerror}.") from error


def _write_to_cache(path: Path, write: Callable[[StoreWriter], None]) -> Store:
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_old(path.parent)
    # mkstemp makes the file readable by its owner alone, which matters since tokens can be decoded to the text.
    descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file, tempfile.TemporaryFile(dir=path.parent) as scratch:
            write(StoreWriter(file, scratch))
        # Windows refuses while another process has a file of this name mapped. That file has the same tokens.
        with suppress(PermissionError):
            Path(unfinished).replace(path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    with path.open("rb") as finished:
        try:
            return Store(finished)
        except _DamagedStoreError as error:
            raise OSError(0, "a damaged file there cannot be replaced") from error


def _remove_old(folder: Path) -> None:
    found = []
    for path in folder.iterdir():
        with suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for status, path in sorted(found, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        days = (time.time() - status.st_mtime) / 86_400
        # An unfinished file may be another process's work in progress.
        is_old = days > 1 if path.suffix == _UNFINISHED else days > _MAX_DAYS or (total > _MAX_BYTES and days > 1)
        if is_old and path.suffix in (_SUFFIX, _UNFINISHED):
            with suppress(OSError):
                path.unlink()
